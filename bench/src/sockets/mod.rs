//! The `sockets` suite: every row, with its target and its proof.
//!
//! A proof compares a launched run's loopback bytes for each request with those of the plain run in the same round.
//! A rate's CPU time is the whole machine's, from `/proc/stat`. wrk, iperf3 and nats-server cannot use a Unix socket,
//! so their rows show none. redis-benchmark's p99 moves in steps of 8 µs, and pgbench's comes from a 5% sample.

mod application;
mod containers;
mod delay;
mod haproxy;
pub mod hosts;
mod iperf;
mod micro;
mod nginx;
mod placement;
mod postgres;
mod redis;
pub mod route;
mod run;
mod runtimes;
mod trades;
mod wrk;
mod zeromq;

use anyhow::Result;

use crate::harness::Proof::{LeavesKernel, Preloaded, StaysInKernel};
use crate::harness::Side::{Kernel, Reference, Tollfree, Unix};
use crate::harness::Target::{AddsAtMost, TimesAtLeast, TimesAtLeastAndUnix, TimesAtMost};
use crate::harness::{Proof, Row, Sample, Side, Suite, Target};
use crate::probe::{Descriptor, Metric};
use placement::Placement::{self, Apart, Hogs, OneCore, Unpinned};
use run::{End, Run};

const TCP: &[Side] = &[Kernel, Tollfree];
const TCP_AND_UNIX: &[Side] = &[Unix, Kernel, Tollfree];

/// For runs that wait for promotion before they measure.
const PROMOTED: Proof = LeavesKernel(0.01);
/// For runs that start in the kernel.
const SOON_PROMOTED: Proof = LeavesKernel(0.1);

pub fn suite() -> Suite {
    let most = micro::make_room_for_connections(10_000);
    let groups = [
        redis_rates(),
        transfers(),
        postgres_rates(),
        nginx_rates(),
        whole_application(),
        unpromoted(),
        containers::rows(),
        server_cpu(),
        crowds(most),
        trades::rows(most),
        fixed_costs(),
        runtimes::rows(),
    ];
    Suite {
        floors: micro::floors,
        shares_cache: micro::shares_cache,
        control: control(),
        rows: groups.into_iter().flatten().collect(),
        prepare: runtimes::prepare,
    }
}

/// What the rows of one group share.
#[derive(Clone, Copy)]
struct Kind {
    unit: &'static str,
    sides: &'static [Side],
    proof: Proof,
}

impl Kind {
    fn row(
        self,
        name: &str,
        work: &str,
        placement: Placement,
        target: Target,
        measure: impl Fn(&Run) -> Result<Sample> + 'static,
    ) -> Row {
        let Self { unit, sides, proof } = self;
        let measure = Box::new(move |setup: &_, side| {
            let _hogs = placement.start_hogs(setup)?;
            let sample = measure(&Run::new(setup, side, placement))?;
            // Hogs take whatever CPU time is left.
            Ok(Sample { cpu_us: sample.cpu_us.filter(|_| placement != Hogs), ..sample })
        });
        Row {
            name: name.into(),
            work: format!("{work}, {}", placement.describe()),
            unit,
            sides,
            target,
            proof,
            measure,
        }
    }

    /// The row itself, then the same on one core and beside hogs.
    fn also_crowded(
        self,
        name: &str,
        work: &str,
        target: Target,
        measure: impl Fn(&Run) -> Result<Sample> + Copy + 'static,
    ) -> [Row; 3] {
        [
            self.row(&format!("{name}-unpinned"), work, Unpinned, target, measure),
            self.row(&format!("{name}-one-core"), work, OneCore, TimesAtLeast(1.1), measure),
            self.row(&format!("{name}-hogs"), work, Hogs, TimesAtLeast(1.1), measure),
        ]
    }
}

fn control() -> Row {
    let kind = Kind { unit: "requests/s", sides: TCP, proof: StaysInKernel };
    kind.row("control", "Redis GET, 50 clients, with no tollfree on either side", Apart, Target::Control, |run| {
        redis::get(&Run::new(run.setup, Kernel, run.placement), 50)
    })
}

fn redis_rates() -> Vec<Row> {
    let kind = Kind { unit: "requests/s", sides: TCP_AND_UNIX, proof: SOON_PROMOTED };
    vec![
        kind.row("redis-1-apart", "Redis GET, 1 client", Apart, TimesAtLeast(25.0), |run| redis::get(run, 1)),
        kind.row("redis-50-unpinned", "Redis GET, 50 clients", Unpinned, TimesAtLeast(25.0), |run| redis::get(run, 50)),
        kind.row("redis-1-one-core", "Redis GET, 1 client", OneCore, TimesAtLeast(3.0), |run| redis::get(run, 1)),
    ]
}

fn transfers() -> Vec<Row> {
    let bulk = Kind { unit: "Gbit/s", sides: TCP, proof: SOON_PROMOTED };
    let small = Kind { unit: "ns", sides: &[Unix, Kernel, Reference, Tollfree], proof: PROMOTED };
    let with = |options| move |run: &Run| iperf::throughput(run, options);
    vec![
        bulk.row("iperf3-default", "iperf3", Unpinned, TimesAtLeast(2.5), with(&[])),
        bulk.row("iperf3-tuned", "iperf3, 1 MiB blocks by `sendfile`", Unpinned, TimesAtLeast(2.5), with(iperf::TUNED)),
        small.row(
            "round-trip",
            "64-byte round trip, against the bare ping-pong",
            Apart,
            TimesAtMost(1.25),
            micro::round_trip,
        ),
        Kind { sides: TCP, ..small }.row(
            "round-trip-polled",
            "64-byte round trip, against TCP that both ends busy-poll",
            Apart,
            TimesAtMost(1.0),
            micro::round_trip_against_polling,
        ),
    ]
}

fn postgres_rates() -> Vec<Row> {
    // Beside hogs, the transactions before promotion are a large part of a short run.
    let kind = Kind { unit: "transactions/s", sides: TCP_AND_UNIX, proof: LeavesKernel(0.25) };
    let one = kind
        .also_crowded("pgbench-1", "pgbench select-only, 1 client", TimesAtLeast(3.0), |run| postgres::select(run, 1));
    let many =
        kind.also_crowded("pgbench-32", "pgbench select-only, 32 clients", TimesAtLeastAndUnix(1.5, 1.1), |run| {
            postgres::select(run, 32)
        });
    one.into_iter().chain(many).collect()
}

fn nginx_rates() -> Vec<Row> {
    let kind = Kind { unit: "requests/s", sides: TCP, proof: SOON_PROMOTED };
    let few =
        kind.also_crowded("nginx-64", "nginx, 64 connections", TimesAtLeast(4.0), |run| nginx::kept_alive(run, 64));
    let many = kind
        .also_crowded("nginx-1000", "nginx, 1,000 connections", TimesAtLeast(2.0), |run| nginx::kept_alive(run, 1000));
    few.into_iter().chain(many).collect()
}

fn whole_application() -> Vec<Row> {
    // The bytes between wrk and nginx stay in the kernel, and are about a third of all.
    let kind = Kind { unit: "requests/s", sides: TCP_AND_UNIX, proof: LeavesKernel(0.5) };
    let work = "nginx, Python, Redis and PostgreSQL, 8 outside clients";
    vec![kind.row("application", work, Unpinned, TimesAtLeast(1.0), application::requests)]
}

fn unpromoted() -> Vec<Row> {
    let (kind, target) = (Kind { unit: "requests/s", sides: TCP, proof: StaysInKernel }, TimesAtLeast(0.97));
    let without = |end| move |run: &Run| redis::get(&run.without_tollfree_at(end), 50);
    vec![
        kind.row("short-connections", "nginx, one request per connection", Apart, target, nginx::short_lived),
        kind.row("plain-client", "Redis GET, 50 clients without tollfree", Apart, target, without(End::Client)),
        kind.row("plain-server", "Redis GET, 50 clients, server without tollfree", Apart, target, without(End::Server)),
    ]
}

fn server_cpu() -> Vec<Row> {
    let paced = Kind { unit: "server CPU, µs/request", sides: TCP, proof: PROMOTED };
    let idle = Kind { unit: "server CPU, µs/s", ..paced };
    let at = |rate| move |run: &Run| redis::server_cpu(run, 1, Metric::PacedCpu(rate));
    vec![
        paced.row("paced-1k", "Redis GET, 1,000 a second", Apart, TimesAtMost(1.0), at(1000)),
        paced.row("paced-10k", "Redis GET, 10,000 a second", Apart, TimesAtMost(1.0), at(10_000)),
        // Both sides should be equal, so the bound is the noise: 0.05% of a core.
        idle.row("idle", "Redis, 50 idle connections", Apart, AddsAtMost(500.0), |run| {
            redis::server_cpu(run, 50, Metric::IdleCpu)
        }),
    ]
}

fn crowds(count: usize) -> Vec<Row> {
    let busy = Kind { unit: "ns/request", sides: &[Kernel, Reference, Tollfree], proof: PROMOTED };
    let paced = Kind { unit: "server CPU, µs/request", ..busy };
    let memory = Kind { unit: "KiB/connection", sides: TCP, ..busy };
    let work = format!("epoll, 10 busy connections of {count}, against 10 of 10, with `--promote-after 8`");
    let among = |metric| move |run: &Run| micro::crowd(run, count, metric);
    vec![
        busy.row("epoll-busy", &work, Apart, TimesAtMost(1.25), among(Metric::RoundTrip)),
        paced.row(
            "epoll-sleeping",
            &format!("{work}, 2,000 requests a second"),
            Apart,
            TimesAtMost(1.25),
            among(Metric::PacedCpu(2000)),
        ),
        memory.row("memory", "resident at both ends after small messages", Apart, AddsAtMost(32.0), micro::memory),
    ]
}

fn fixed_costs() -> Vec<Row> {
    let call = Kind { unit: "ns over a bare call", sides: TCP, proof: Preloaded };
    let start = Kind { unit: "µs", ..call };
    let on = |descriptor| move |run: &Run| micro::wrapped_call(run, descriptor);
    vec![
        call.row("call-file", "`write` or `read` on a file", OneCore, AddsAtMost(20.0), on(Descriptor::File)),
        call.row("call-pipe", "`write` or `read` on a pipe", OneCore, AddsAtMost(20.0), on(Descriptor::Pipe)),
        start.row("start", "starting `/bin/true`", Unpinned, AddsAtMost(500.0), micro::start),
    ]
}
