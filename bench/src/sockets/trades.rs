//! The rows that look for a bad trade: work in which the library could cost more than the kernel alone.

use anyhow::Result;

use super::Placement::{Apart, OneCore, Unpinned};
use super::run::Run;
use super::{Kind, PROMOTED, TCP, haproxy, micro, zeromq};
use crate::harness::Proof::{Preloaded, StaysInKernel};
use crate::harness::Target::{AddsAtMost, AtMost, TimesAtLeast, TimesAtMost};
use crate::harness::{Row, Sample, Side};
use crate::probe::{Cost, Endpoint, Metric, Probe};

const IDLE: usize = 5000;
const CPU: Kind = Kind { unit: "CPU, µs", sides: TCP, proof: Preloaded };

/// `most` is how many connections the limit on descriptors allows.
pub fn rows(most: usize) -> Vec<Row> {
    [short_connections(), beside_idle_sockets(), many_connections(most), programs()].into_iter().flatten().collect()
}

fn short_connections() -> Vec<Row> {
    let mut rows = Vec::new();
    for (name, transport, side) in [("tcp", "TCP", Side::Kernel), ("unix", "Unix", Side::Unix)] {
        for (idle, suffix, beside) in [(0, "", ""), (IDLE, "-crowd", " beside 5,000 idle ones")] {
            rows.extend([20, 132, 200, 300].map(|calls| {
                let work = format!("a {transport} connection of {calls} calls{beside}");
                CPU.row(&format!("calls-{calls}-{name}{suffix}"), &work, Apart, TimesAtMost(1.1), move |run| {
                    let server = micro::serve_at(run, Endpoint::unused(run.setup, side)?, Probe::EpollEcho)?;
                    run.beside_idle(idle).probe(&server, 0, 0, Metric::Cost(Cost::Connection(calls)))
                })
            }));
        }
    }
    let calls = Kind { unit: "calls in the kernel", sides: TCP, proof: PROMOTED };
    let work = "a second connection to one server";
    rows.push(calls.row("known-peer", work, Apart, AtMost(16.0), with_echo(0, 1, Metric::Cost(Cost::CallsInKernel))));
    rows
}

fn beside_idle_sockets() -> Vec<Row> {
    let (target, cost) = (TimesAtMost(1.6), |busy, cost| with_echo(IDLE, busy, Metric::Cost(cost)));
    vec![
        CPU.row("fork", "`fork` with 5,000 idle sockets", Apart, target, cost(0, Cost::Fork)),
        CPU.row("spawn", "`posix_spawn` with 5,000 idle sockets", Apart, target, cost(0, Cost::Spawn)),
        CPU.row("fresh-epoll", "a new epoll set for each reply, on descriptor 5,000", Apart, target, {
            cost(1, Cost::FreshEpoll)
        }),
    ]
}

fn many_connections(most: usize) -> Vec<Row> {
    let (cpu, slowest) = (Kind { proof: PROMOTED, ..CPU }, Kind { unit: "slowest, ms", ..CPU });
    vec![
        cpu.row("poll-1000", "`poll` over 1,000 connections, one of them active", Apart, TimesAtMost(1.0), {
            with_echo(0, 1000, Metric::Cost(Cost::Poll))
        }),
        Kind { proof: PROMOTED, ..slowest }.row(
            "broadcast",
            "one non-blocking write each to 500 subscribers, as they fill",
            Apart,
            TimesAtMost(1.5),
            with_echo(0, 500, Metric::Cost(Cost::Broadcast)),
        ),
        slowest.row("threads-1000", "a reply to any of 1,000 busy threads", OneCore, TimesAtMost(2.0), |run| {
            run.probe(&micro::serve(run, Probe::ThreadedEcho)?, 0, 0, Metric::Cost(Cost::SlowestThread(500)))
        }),
        Kind { unit: "KiB/connection", ..cpu }.row(
            "memory-after-burst",
            "resident at both ends, 2 seconds after 256 KiB each way",
            Apart,
            AddsAtMost(32.0),
            with_echo(0, 200, Metric::MemoryAfterBurst),
        ),
        cpu.row("all-promoted", &format!("one request on each of {most} connections"), Apart, TimesAtMost(1.0), {
            with_echo(0, most, Metric::Cost(Cost::Sweep))
        }),
    ]
}

fn programs() -> Vec<Row> {
    let spliced = Kind { unit: "requests/s", sides: TCP, proof: StaysInKernel };
    let promoted = Kind { sides: super::TCP_AND_UNIX, proof: super::SOON_PROMOTED, ..spliced };
    vec![
        spliced.row("haproxy-splice", "Redis GET through HAProxy, which splices", Unpinned, TimesAtLeast(1.0), {
            haproxy::spliced
        }),
        promoted.row("zeromq", "ZeroMQ's request and reply", Unpinned, TimesAtLeast(1.2), zeromq::requests),
    ]
}

/// Measures the epoll echo server, with so many idle connections and so many busy ones.
fn with_echo(idle: usize, busy: usize, metric: Metric) -> impl Fn(&Run) -> Result<Sample> {
    move |run| run.beside_idle(idle).probe(&micro::serve(run, Probe::EpollEcho)?, busy, busy, metric)
}
