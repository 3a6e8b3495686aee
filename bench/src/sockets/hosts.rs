//! The `fabric` suite's rows for unmodified programs on two hosts, against kernel TCP on the same link.
//!
//! A host is a network namespace and one CPU, which its gateway shares with its program. The gateways have their default
//! settings, so they choose whether to carry a row's connections. Each launched run has new gateways and new connections, so
//! its figures include the time before that choice. The forwarder of the delayed rows runs on the same two CPUs.

use anyhow::Result;

use super::placement::Placement::Apart;
use super::route::{Route, Way};
use super::{End, Kind, Run, TCP, control, iperf, micro, nginx, redis};
use crate::harness::Proof::{self, Either, LeavesKernel, StaysInKernel};
use crate::harness::Target::TimesAtLeast;
use crate::harness::{Process, Row, Sample, Side, Suite, wait_until};

/// The gateways' messages cross the same link, so a proof counts packets.
const SHARED: Proof = LeavesKernel(0.25);
const PORT: u16 = 7400;

pub fn suite() -> Suite {
    let rows = rows("gateway", Way::Hosts).chain(rows("delayed", Way::Delayed)).collect();
    Suite {
        floors: |_| Ok(String::new()),
        shares_cache: micro::shares_cache,
        control: control(),
        rows,
        prepare: |_| Ok(()),
    }
}

fn rows(prefix: &'static str, way: Way) -> impl Iterator<Item = Row> {
    let row = |name, work, unit, (times, proof), measure: fn(&Run) -> Result<Sample>| {
        // The delay sets the rate of all but the largest crowd, and nothing can gain on it.
        let (times, proof, link) =
            if way == Way::Hosts { (times, proof, "") } else { (0.95, Either, ", 1 ms each way") };
        let (name, work) = (format!("{prefix}-{name}"), format!("{work}, between two hosts{link}"));
        Kind { unit, sides: TCP, proof }.row(&name, &work, Apart, TimesAtLeast(times), move |run| {
            let route = Route::new(way)?;
            let run = &run.over(&route);
            let _gateways = (run.side == Side::Tollfree).then(|| start_gateways(run, &route)).transpose()?;
            measure(run)
        })
    };
    let (rate, level) = ("requests/s", (0.95, StaysInKernel));
    [
        row("redis-1", "Redis GET, 1 client", rate, level, |run| redis::get(run, 1)),
        row("redis-8", "Redis GET, 8 clients", rate, level, |run| redis::get(run, 8)),
        row("redis-50", "Redis GET, 50 clients", rate, (2.5, SHARED), |run| redis::get(run, 50)),
        row("redis-500", "Redis GET, 500 clients", rate, (3.0, SHARED), |run| redis::get(run, 500)),
        row("nginx", "nginx, 64 connections", rate, (1.3, SHARED), |run| nginx::kept_alive(run, 64)),
        row("iperf3", "iperf3", "Gbit/s", level, |run| iperf::throughput(run, &[])),
        row("short", "nginx, one request per connection", rate, level, nginx::short_lived),
    ]
    .into_iter()
}

fn start_gateways(run: &Run, route: &Route) -> Result<[Process; 2]> {
    let start = |end, own: &str, peer: &str| {
        let mut command = std::process::Command::new(&run.setup.launcher);
        command.args(["gateway", "--listen", &format!("{own}:{PORT}"), "--peer", &format!("{peer}:{PORT}")]);
        let mut command = if end == End::Server { route.at_server(command) } else { route.at_client(&command)? };
        command.env("TOLLFREE_SECRET", "the secret of one benchmark").env("FI_PROVIDER", "tcp");
        run.start(end, &mut command)?.ready("gateway listening")
    };
    let gateways =
        [start(End::Server, route.address(), Route::CLIENT)?, start(End::Client, Route::CLIENT, route.address())?];
    for gateway in &gateways {
        wait_until("the gateways to link", || Ok(gateway.last_lines()?.contains("linked to")))?;
    }
    Ok(gateways)
}
