//! The rows for other runtimes than glibc's C: Go, Node and musl. `--only runtime-` runs them all.

mod go;
mod node;
mod programs;

use anyhow::Result;

use super::placement::Placement::{Apart, Unpinned};
use super::run::{End, Run};
use super::{Kind, PROMOTED, TCP, TCP_AND_UNIX};
use crate::harness::Proof::{Preloaded, StaysInKernel};
use crate::harness::Target::{AddsAtMost, TimesAtLeast, TimesAtLeastWithP99};
use crate::harness::{Row, Sample};
use crate::probe::Probe;
use programs::Built;

const PREFIX: &str = "runtime-";

pub fn rows() -> Vec<Row> {
    rates().into_iter().flatten().chain([unpromoted()]).chain(starts()).collect()
}

pub fn prepare(chosen: &[&Row]) -> Result<()> {
    if chosen.iter().any(|row| row.name.starts_with(PREFIX)) { programs::build() } else { Ok(()) }
}

fn rates() -> [[Row; 2]; 7] {
    let any = Kind { unit: "requests/s", sides: TCP_AND_UNIX, proof: PROMOTED };
    let tcp = Kind { sides: TCP, ..any };
    [
        one_and_many(any, "go-redis", "Redis GET from Go", [8.0, 10.0], go::redis),
        one_and_many(any, "go-echo", "Go echo", [8.0, 10.0], go::echo),
        one_and_many(tcp, "nats", "nats-server", [6.0, 3.5], go::nats),
        one_and_many(any, "go-http", "net/http at both ends", [2.5, 1.5], go::http),
        one_and_many(any, "caddy", "Caddy from net/http", [2.5, 1.5], go::caddy),
        one_and_many(any, "go-grpc", "gRPC in Go", [1.4, 1.1], go::grpc),
        one_and_many(tcp, "node", "Node's `http` under wrk", [2.0, 2.0], node::requests),
    ]
}

fn one_and_many(
    kind: Kind,
    name: &str,
    work: &str,
    times: [f64; 2],
    rate: fn(&Run, u32) -> Result<Sample>,
) -> [Row; 2] {
    let cases = [(1, "connection", TimesAtLeast(times[0])), (64, "connections", TimesAtLeastWithP99(times[1]))];
    cases.map(|(count, noun, target)| {
        let (name, work) = (format!("{PREFIX}{name}-{count}"), format!("{work}, {count} {noun}"));
        kind.row(&name, &work, Unpinned, target, move |run| rate(run, count))
    })
}

fn unpromoted() -> Row {
    let kind = Kind { unit: "requests/s", sides: TCP, proof: StaysInKernel };
    kind.row(&format!("{PREFIX}go-plain"), "Go echo, 64 clients without tollfree", Apart, TimesAtLeast(0.97), |run| {
        go::echo(&run.without_tollfree_at(End::Client), 64)
    })
}

fn starts() -> [Row; 4] {
    let kind = Kind { unit: "µs", sides: TCP, proof: Preloaded };
    let cases = [
        ("go-static", "static Go", Built::StaticGo, 1000.0),
        ("go-dynamic", "dynamically linked Go", Built::DynamicGo, 1000.0),
        ("musl-static", "static C on musl", Built::StaticMusl, 2000.0),
        ("musl-dynamic", "dynamically linked C on musl", Built::DynamicMusl, 2000.0),
    ];
    cases.map(|(name, what, program, bound)| {
        kind.row(
            &format!("{PREFIX}start-{name}"),
            &format!("starting {what}"),
            Unpinned,
            AddsAtMost(bound),
            move |run| {
                let probe = Probe::Starts(program.path(), run.setup.time / 2);
                probe.sample(run.setup, run.launch(End::Client), run.cpus(End::Client))
            },
        )
    })
}
