//! A web server under wrk.
//!
//! wrk has no warm-up, and promoting a thousand connections takes longer than a run. So the rate comes from the server's
//! own request counter, read twice while wrk runs. The p99 is wrk's, and includes the time before promotion.

use std::io::{Read, Write};
use std::time::{Duration, Instant};

use anyhow::{Context, Result, ensure};

use super::run::{End, Run};
use crate::harness::{Program, Sample, Usage, pause};
use crate::probe::Endpoint;

const WRK: Program = Program { name: "wrk", package: "wrk" };

/// Requests a second, once `warm_up` has returned. `options` are for wrk, and `served` reads the server's counter.
pub fn load(
    run: &Run,
    port: u16,
    connections: u32,
    options: &[&str],
    served: impl Fn() -> Result<f64>,
    warm_up: impl Fn() -> Result<()>,
) -> Result<Sample> {
    let mut command = run.command(End::Client, &WRK)?;
    let limit = format!("{}s", run.setup.time.as_secs() + 60);
    command.args(["--latency", "--threads", "1", "--timeout", "5s", "--duration", &limit]).args(options);
    command.args([
        "--connections",
        &connections.to_string(),
        &format!("http://{}:{port}/page.html", run.addresses().1),
    ]);
    let wrk = run.start(End::Client, &mut command)?;

    pause(Duration::from_millis(200))?;
    warm_up()?;
    let count = || Ok((served()?, Instant::now()));
    let (before, start) = count()?;
    let ((after, end), usage) = Usage::of(|| pause(run.setup.time).and_then(|()| count()))?;
    wrk.interrupt();
    let output = wrk.finish(Duration::ZERO)?;
    ensure!(!output.contains("Socket errors") && !output.contains("Non-2xx"), "some requests failed:\n{output}");

    let p99_us = Some(p99_us(&output).with_context(|| format!("no result from wrk:\n{output}"))?);
    let requests = after - before;
    Ok(usage.rate(requests / (end - start).as_secs_f64(), requests, p99_us))
}

/// The whole response to a request for `/status`.
pub fn status(port: u16) -> Result<String> {
    let mut status = String::new();
    let mut connection = Endpoint::Loopback(port).connect_with_timeout()?;
    connection.write_all(b"GET /status HTTP/1.0\r\n\r\n")?;
    connection.read_to_string(&mut status).context("the server does not answer")?;
    Ok(status)
}

fn p99_us(output: &str) -> Option<f64> {
    let time = output.lines().find_map(|line| line.trim().strip_prefix("99%"))?.trim();
    let in_unit = |(unit, scale): (&str, f64)| Some(time.strip_suffix(unit)?.parse::<f64>().ok()? * scale);
    [("us", 1.0), ("ms", 1e3), ("s", 1e6)].into_iter().find_map(in_unit)
}

#[test]
fn reads_latency_in_each_unit() {
    let p99 = |time| p99_us(&format!("    Latency 1.00ms 2.00ms 9.00ms 88.99%\n     90%  1.00us\n     99%  {time}\n"));
    assert_eq!(["250.00us", "1.50ms", "2.00s ", "soon"].map(p99), [Some(250.0), Some(1500.0), Some(2e6), None]);
}
