//! HAProxy in TCP mode, between redis-benchmark and Redis.

use std::fs;

use anyhow::Result;

use super::redis;
use super::run::{End, Run, Server};
use crate::harness::{Program, Sample, wait_until};
use crate::probe::{Endpoint, Protocol};

const HAPROXY: Program = Program { name: "haproxy", package: "haproxy" };
const CLIENTS: u32 = 10;

/// Requests a second, with `splice` in both directions.
pub fn spliced(run: &Run) -> Result<Sample> {
    let (redis, port) = (redis::start(run)?, Endpoint::unused_port()?);
    let settings = run.setup.scratch.path().join("haproxy.cfg");
    let text = include_str!("haproxy.cfg").replace("FRONT", &port.to_string());
    fs::write(&settings, text.replace("BACK", &redis.endpoint.port_or_path()))?;
    let process = run.start(End::Server, run.command(End::Server, &HAPROXY)?.arg("-db").arg("-f").arg(settings))?;
    let proxy = Server { process, endpoint: Endpoint::Loopback(port), protocol: Protocol::RedisGet };
    wait_until("HAProxy to listen", || Ok(proxy.endpoint.connect().is_ok()))?;
    redis::get_from(run, &proxy, CLIENTS)
}
