//! Every model from 1 to 2,000 connections, as a table and three plots.

use std::path::Path;

use anyhow::Result;

use super::load::Sample;
use super::rounds::Rounds;
use super::server::Contender::{self, Async, Cluster, Nginx, Pool, Thread};
use super::server::Server;
use super::{Report, Run};
use crate::harness::plot::{Axis, Plot};
use crate::harness::{Setup, figure};

const CONNECTIONS: [u32; 7] = [1, 4, 16, 64, 400, 1000, 2000];
const CONTENDERS: [Contender; 5] = [Cluster, Thread, Pool, Async, Nginx];

struct Quantity {
    name: &'static str,
    label: &'static str,
    axis: fn(&str) -> Axis,
    value: fn(&Sample) -> f64,
}

const QUANTITIES: [Quantity; 3] = [
    Quantity { name: "rate", label: "requests/s", axis: Axis::linear, value: |sample| sample.rate },
    Quantity { name: "p99", label: "p99, ms", axis: |label| Axis::log(label, 10), value: |sample| sample.p99_us / 1e3 },
    Quantity { name: "cpu", label: "server CPU, µs/request", axis: Axis::linear, value: |sample| sample.cpu_us },
];

pub fn sweep(run: &Run, tool: &str, title: &str, load: fn(&Setup, &Server, u32) -> Result<Sample>) -> Result<Report> {
    let point = |connections| {
        eprintln!("  {connections} connections");
        Ok((
            connections,
            Rounds::run(run.setup, run.rounds, &CONTENDERS, |server| load(run.setup, server, connections))?,
        ))
    };
    let points = CONNECTIONS.into_iter().map(point).collect::<Result<Vec<_>>>()?;

    let mut text = format!("| | connections | {} |\n", CONTENDERS.map(Contender::name).join(" | "));
    text += &format!("|---|--:|{}\n", "--:|".repeat(CONTENDERS.len()));
    let folder = Path::new(env!("CARGO_MANIFEST_DIR")).with_file_name("target/plots");
    for Quantity { name, label, axis, value } in QUANTITIES {
        for (index, (connections, rounds)) in points.iter().enumerate() {
            let cells = CONTENDERS.map(|contender| figure(rounds.median(contender, value))).join(" | ");
            text += &format!("| {} | {connections} | {cells} |\n", if index == 0 { label } else { "" });
        }
        let mut plot = Plot::new(title, Axis::log("connections", 10), axis(label));
        for contender in CONTENDERS {
            let line =
                points.iter().map(|(connections, rounds)| (f64::from(*connections), rounds.median(contender, value)));
            plot = plot.series(contender.name(), line);
        }
        plot.save(&folder.join(format!("http-{tool}-{name}.svg")))?;
    }
    Ok(format!("{text}\nThe plots are in {}.\n", folder.display()).into())
}
