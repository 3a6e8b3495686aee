//! Servers under the load in `go/peer`. Each function gives requests a second over so many connections.

use std::fs;

use anyhow::{Context, Result};

use super::programs::Built;
use crate::harness::{Process, Program, Sample, Usage};
use crate::probe::Endpoint;
use crate::sockets::redis;
use crate::sockets::run::{End, Run};

const NATS: Program = Program { name: "nats-server", package: "nats-server" };
const CADDY: Program = Program { name: "caddy", package: "caddy" };

pub fn echo(run: &Run, connections: u32) -> Result<Sample> {
    with_itself(run, "echo", connections)
}

pub fn http(run: &Run, connections: u32) -> Result<Sample> {
    with_itself(run, "http", connections)
}

pub fn grpc(run: &Run, connections: u32) -> Result<Sample> {
    with_itself(run, "grpc", connections)
}

pub fn redis(run: &Run, connections: u32) -> Result<Sample> {
    let server = redis::start(run)?;
    load(run, "redis", &server.endpoint, connections)
}

pub fn nats(run: &Run, connections: u32) -> Result<Sample> {
    let endpoint = Endpoint::Loopback(Endpoint::unused_port()?);
    let mut command = run.command(End::Server, &NATS)?;
    command.args(["--addr", "127.0.0.1", "--port", &endpoint.port_or_path()]);
    let _server = run.start(End::Server, &mut command)?.ready("server is ready")?;
    load(run, "nats", &endpoint, connections)
}

pub fn caddy(run: &Run, connections: u32) -> Result<Sample> {
    let (folder, endpoint) = (run.setup.scratch.path(), Endpoint::unused(run.setup, run.side)?);
    let (port, host) = match &endpoint {
        Endpoint::Loopback(port) => (*port, "127.0.0.1".into()),
        // A site must have a port, which a Unix socket ignores.
        Endpoint::Unix(path) => (80, format!("unix/{}", path.display())),
    };
    let site = format!("http://:{port} {{\nbind {host}\nrespond {}\n}}\n", "x".repeat(64));
    fs::write(folder.join("Caddyfile"), format!("{{\nadmin off\n}}\n{site}"))?;
    let mut command = run.command(End::Server, &CADDY)?;
    command.arg("run").current_dir(folder).env("XDG_CONFIG_HOME", folder).env("XDG_DATA_HOME", folder);
    let _server = run.start(End::Server, &mut command)?.ready("serving initial configuration")?;
    load(run, "http", &endpoint, connections)
}

fn with_itself(run: &Run, protocol: &str, connections: u32) -> Result<Sample> {
    let endpoint = Endpoint::unused(run.setup, run.side)?;
    let _server = start_peer(run, End::Server, &["serve", protocol, &endpoint.port_or_path()])?.ready("listening")?;
    load(run, protocol, &endpoint, connections)
}

fn start_peer(run: &Run, end: End, arguments: &[&str]) -> Result<Process> {
    run.start(end, run.setup.command(run.launch(end), Built::Peer.path()).args(arguments))
}

fn load(run: &Run, protocol: &str, endpoint: &Endpoint, connections: u32) -> Result<Sample> {
    let duration = format!("{}s", run.setup.time.as_secs_f64());
    let arguments = ["load", protocol, &endpoint.port_or_path(), &connections.to_string(), &duration];
    let client = start_peer(run, End::Client, &arguments)?.ready("measuring")?;
    let (output, usage) = Usage::of(|| client.finish(run.setup.time))?;
    let [requests, seconds, p99_us] = figures(&output).with_context(|| format!("no result in:\n{output}"))?;
    Ok(usage.rate(requests / seconds, requests, Some(p99_us)))
}

fn figures(output: &str) -> Option<[f64; 3]> {
    let numbers = output.lines().last()?.split(' ').map(|word| word.parse().ok());
    numbers.collect::<Option<Vec<_>>>()?.try_into().ok()
}

#[test]
fn a_result_is_three_numbers_on_the_last_line() {
    assert_eq!(figures("measuring\n700 0.5 1e+03"), Some([700.0, 0.5, 1000.0]));
    assert_eq!(figures("measuring"), None);
}
