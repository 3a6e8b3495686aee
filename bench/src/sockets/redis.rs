//! Redis, under redis-benchmark or the client probe.

use std::io::{Read, Write};

use anyhow::{Context, Result, ensure};

use super::run::{End, Run, Server};
use crate::harness::{Program, Sample, Usage};
use crate::probe::{Endpoint, Metric, Protocol};

const SERVER: Program = Program { name: "redis-server", package: "redis-server" };
const BENCHMARK: Program = Program { name: "redis-benchmark", package: "redis-tools" };

/// Requests a second.
pub fn get(run: &Run, clients: u32) -> Result<Sample> {
    get_from(run, &start(run)?, clients)
}

/// redis-benchmark takes a count, not a time, so the count is raised until a run fills the time.
pub fn get_from(run: &Run, server: &Server, clients: u32) -> Result<Sample> {
    let (mut requests, seconds) = (5000.0, run.setup.time.as_secs_f64());
    loop {
        let sample = benchmark(run, server, clients, requests)?;
        if requests / sample.value > 0.75 * seconds {
            return Ok(sample);
        }
        requests = sample.value * seconds;
    }
}

pub fn server_cpu(run: &Run, connections: usize, metric: Metric) -> Result<Sample> {
    run.probe(&start(run)?, connections, connections, metric)
}

pub fn start(run: &Run) -> Result<Server> {
    let endpoint = Endpoint::unused(run.setup, run.side)?;
    let mut command = run.command(End::Server, &SERVER)?;
    command
        .args(["--save", "", "--bind", run.addresses().0, "--protected-mode", "no", "--maxclients", "600"])
        .current_dir(&run.setup.scratch);
    match &endpoint {
        Endpoint::Loopback(port) => command.args(["--port", &port.to_string()]),
        Endpoint::Unix(path) => command.args(["--port", "0", "--unixsocket"]).arg(path),
    };
    let process = run.start(End::Server, &mut command)?.ready("ready to accept connections")?;
    store_key(&endpoint)?;
    Ok(Server { process, endpoint, protocol: Protocol::RedisGet })
}

/// Without this every GET would be a miss.
fn store_key(endpoint: &Endpoint) -> Result<()> {
    let mut reply = [0; 5];
    let mut connection = endpoint.connect_with_timeout()?;
    connection.write_all(b"SET key:__rand_int__ xxx\r\n")?;
    connection.read_exact(&mut reply)?;
    ensure!(&reply == b"+OK\r\n", "Redis refused a SET");
    Ok(())
}

fn benchmark(run: &Run, server: &Server, clients: u32, requests: f64) -> Result<Sample> {
    let requests = requests.ceil();
    let mut command = run.command(End::Client, &BENCHMARK)?;
    command.args(["--csv", "-t", "get", "-c", &clients.to_string(), "-n", &requests.to_string()]);
    match &server.endpoint {
        Endpoint::Loopback(port) => command.args(["-h", run.addresses().1, "-p", &port.to_string()]),
        Endpoint::Unix(path) => command.arg("-s").arg(path),
    };
    let (output, usage) = Usage::of(|| run.start(End::Client, &mut command)?.finish(run.setup.time))?;
    let (value, p99_us) =
        rate_and_p99(&output).with_context(|| format!("no result from redis-benchmark:\n{output}"))?;
    Ok(usage.rate(value, requests, Some(p99_us)))
}

fn rate_and_p99(csv: &str) -> Option<(f64, f64)> {
    let line =
        |first| Some(csv.lines().find(|line| line.starts_with(first))?.split(',').map(|cell| cell.trim_matches('"')));
    let column = |name| line("\"test\"")?.zip(line("\"GET\"")?).find(|&(head, _)| head == name)?.1.parse::<f64>().ok();
    Some((column("rps")?, column("p99_latency_ms")? * 1e3))
}

#[test]
fn columns_are_found_by_name() {
    let csv =
        "WARNING: noise\n\"test\",\"rps\",\"p95_latency_ms\",\"p99_latency_ms\"\n\"GET\",\"51282.05\",\"0.1\",\"0.25\"";
    assert_eq!(rate_and_p99(csv), Some((51282.05, 250.0)));
    assert_eq!(rate_and_p99("Could not connect"), None);
}
