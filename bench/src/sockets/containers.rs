//! The rows whose ends are in different network namespaces. Each is judged against the kernel on the same route.

use anyhow::Result;

use super::placement::Placement::{Apart, Unpinned};
use super::route::{Route, Way};
use super::{Kind, Run, SOON_PROMOTED, TCP, nginx, redis};
use crate::harness::Proof::StaysInKernel;
use crate::harness::Side::{Kernel, Reference, Tollfree};
use crate::harness::Target::TimesAtLeast;
use crate::harness::{Row, Sample};

/// The reference stays on loopback.
fn over(way: Way, measure: impl Fn(&Run) -> Result<Sample>) -> impl Fn(&Run) -> Result<Sample> {
    move |run| if run.side == Reference { measure(run) } else { measure(&run.over(&Route::new(way)?)) }
}

pub fn rows() -> Vec<Row> {
    let promoted = Kind { unit: "requests/s", sides: TCP, proof: SOON_PROMOTED };
    let (level, unpromoted) =
        (Kind { sides: &[Kernel, Reference, Tollfree], ..promoted }, Kind { proof: StaysInKernel, ..promoted });
    let mut rows = Vec::new();
    for (name, way, route) in
        [("bridge", Way::Bridge, "over a bridge"), ("published", Way::Published, "by a published port")]
    {
        let row = |program, work, placement, times, measure: fn(&Run) -> Result<Sample>| {
            promoted.row(
                &format!("{name}-{program}"),
                &format!("{work}, {route}"),
                placement,
                TimesAtLeast(times),
                over(way, measure),
            )
        };
        rows.extend([
            row("redis-1", "Redis GET, 1 client", Apart, 12.0, |run| redis::get(run, 1)),
            row("redis-50", "Redis GET, 50 clients", Unpinned, 10.0, |run| redis::get(run, 50)),
            row("nginx", "nginx, 64 connections", Unpinned, 3.0, |run| nginx::kept_alive(run, 64)),
        ]);
    }
    let (same, kept) = (TimesAtLeast(0.95), TimesAtLeast(0.97));
    rows.extend([
        level.row(
            "bridge-as-loopback",
            "nginx, 64 connections, once promoted, over a bridge, against tollfree on loopback",
            Apart,
            same,
            over(Way::Bridge, |run| nginx::kept_alive(run, 64)),
        ),
        unpromoted.row(
            "bridge-short",
            "nginx, one request per connection, over a bridge",
            Apart,
            kept,
            over(Way::Bridge, nginx::short_lived),
        ),
        unpromoted.row(
            "bridge-other-host",
            "Redis GET, 50 clients, each end with a folder of its own",
            Apart,
            kept,
            over(Way::Unshared, |run| redis::get(run, 50)),
        ),
    ]);
    rows
}
