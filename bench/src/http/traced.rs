//! What `tollfree trace` costs a busy server while it records.

use std::fs;
use std::process::Command;
use std::time::{Duration, Instant};

use anyhow::{Result, ensure};
use serde_json::Value;

use super::load::{self, Sample};
use super::server::Contender::{Cluster, TracedCluster};
use super::server::Server;
use super::targets::{CONNECTIONS, judge, tabulate};
use super::{Report, Run};
use crate::harness::{Process, Setup, wait_until};

/// How much longer than the measured stretch a trace lasts, for wrk's start, warm-up and end.
const MARGIN: Duration = Duration::from_millis(600);

pub fn compare(run: &Run) -> Result<Report> {
    let measure = |server: &Server| match server.contender {
        TracedCluster => traced(run.setup, server),
        _ => load::wrk(run.setup, server, CONNECTIONS),
    };
    let (rounds, mut report) = tabulate(run, &[Cluster, TracedCluster], measure)?;
    let ratios = rounds.ratios(TracedCluster, Cluster, |sample| 1.0 / sample.cpu_us);
    judge(&mut report, "requests per CPU second, traced over not", &ratios, 0.95, "x");
    Ok(report)
}

/// The tracer shares wrk's CPU. The run counts only if the trace covered it, and has events for every request.
fn traced(setup: &Setup, server: &Server) -> Result<Sample> {
    let (file, period) = (setup.scratch.path().join("trace.json"), setup.time + MARGIN);
    let mut command = Command::new(&setup.launcher);
    command.args(["trace", &server.process.id().to_string(), "--json", "--for", &period.as_secs_f64().to_string()]);
    let started = Instant::now();
    let tracer = Process::start(command.arg("--output").arg(&file), &setup.cpus[1..])?;
    wait_until("the trace to begin", || Ok(file.exists()))?;
    let sample = load::wrk(setup, server, CONNECTIONS)?;
    let needed = started.elapsed();
    let summary: Value = serde_json::from_str(&tracer.finish(period)?)?;
    fs::remove_file(file)?;
    let [length, events] = ["length_ns", "events"].map(|key| summary[key].as_f64().unwrap_or_default());
    ensure!(length >= needed.as_nanos() as f64, "the trace ended before the run did");
    ensure!(events >= sample.rate * setup.time.as_secs_f64(), "the trace has only {events} events");
    Ok(sample)
}
