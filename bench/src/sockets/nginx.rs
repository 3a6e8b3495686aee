//! nginx under wrk.
//!
//! wrk has no warm-up, and promoting a thousand connections takes longer than a run. So the rate comes from nginx's
//! own request counter, read twice while wrk runs. The p99 is wrk's, and includes the time before promotion.

use std::io::{Read, Write};
use std::time::{Duration, Instant};

use anyhow::{Context, Result, ensure};

use super::run::{End, Run};
use crate::harness::{Process, Program, Sample, network::metered, pause, wait_until};
use crate::probe::Endpoint;

const NGINX: Program = Program { name: "nginx", package: "nginx" };
const WRK: Program = Program { name: "wrk", package: "wrk" };
const PROXY: &str = r#"proxy_pass http://pool; proxy_http_version 1.1; proxy_set_header Connection "";"#;

/// What nginx serves, and how wrk asks for it.
pub struct Site<'a> {
    /// The address that requests are passed on to. Without one, nginx serves a file.
    pub upstream: Option<&'a str>,
    pub connections: u32,
    /// For wrk.
    pub options: &'a [&'a str],
}

pub fn kept_alive(run: &Run, connections: u32) -> Result<Sample> {
    load(run, &Site { upstream: None, connections, options: &[] }, |port| {
        if run.is_launched() {
            // A connection falls due after 64 requests, and about 2,000 are promoted in a second.
            wait_until("promotions to fall due", || {
                pause(Duration::from_millis(50))?;
                Ok(served(port)?.0 > f64::from(80 * connections))
            })?;
            pause(Duration::from_micros(600) * connections)?;
        }
        Ok(())
    })
}

pub fn short_lived(run: &Run) -> Result<Sample> {
    load(run, &Site { upstream: None, connections: 16, options: &["--header", "Connection: close"] }, |_| Ok(()))
}

pub fn load(run: &Run, site: &Site, warm_up: impl Fn(u16) -> Result<()>) -> Result<Sample> {
    let Site { upstream, connections, options } = *site;
    let port = Endpoint::unused_port()?;
    let _server = start(run, port, upstream)?;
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
    warm_up(port)?;
    let (before, start) = served(port)?;
    let ((after, end), bytes) = metered(|| pause(run.setup.time).and_then(|()| served(port)))?;
    wrk.interrupt();
    let output = wrk.finish(Duration::ZERO)?;
    ensure!(!output.contains("Socket errors") && !output.contains("Non-2xx"), "some requests failed:\n{output}");

    let p99_us = Some(p99_us(&output).with_context(|| format!("no result from wrk:\n{output}"))?);
    let requests = after - before;
    Ok(Sample {
        value: requests / (end - start).as_secs_f64(),
        p99_us,
        kernel_bytes: bytes / requests,
        preloaded: false,
    })
}

fn start(run: &Run, port: u16, upstream: Option<&str>) -> Result<Process> {
    let folder = run.setup.scratch.path();
    std::fs::write(folder.join("page.html"), [b'x'; 612])?;
    let (pool, page) = match upstream {
        Some(address) => {
            (format!("upstream pool {{ server {address}; keepalive 64; keepalive_requests 1000000000; }}"), PROXY)
        }
        None => (String::new(), "root .;"),
    };
    let settings =
        include_str!("nginx.conf").replace("ADDRESS", &format!("{}:{port}", run.addresses().0)).replace("PAGE", page);
    std::fs::write(folder.join("nginx.conf"), settings.replace("UPSTREAM", &pool))?;
    let mut command = run.command(End::Server, &NGINX)?;
    command.args(["-e", "stderr", "-c", "nginx.conf", "-p"]).arg(folder);
    run.start(End::Server, &mut command)?.ready("start worker process ")
}

/// How many requests nginx has served, and when it said so.
fn served(port: u16) -> Result<(f64, Instant)> {
    let mut status = String::new();
    let mut connection = Endpoint::Loopback(port).connect_with_timeout()?;
    connection.write_all(b"GET /status HTTP/1.0\r\n\r\n")?;
    connection.read_to_string(&mut status).context("nginx does not answer")?;
    Ok((requests(&status).with_context(|| format!("no count in nginx's status:\n{status}"))?, Instant::now()))
}

fn requests(status: &str) -> Option<f64> {
    status.split_once("accepts handled requests")?.1.split_whitespace().nth(2)?.parse().ok()
}

fn p99_us(output: &str) -> Option<f64> {
    let time = output.lines().find_map(|line| line.trim().strip_prefix("99%"))?.trim();
    let in_unit = |(unit, scale): (&str, f64)| Some(time.strip_suffix(unit)?.parse::<f64>().ok()? * scale);
    [("us", 1.0), ("ms", 1e3), ("s", 1e6)].into_iter().find_map(in_unit)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn reads_the_request_counter() {
        assert_eq!(
            requests("Active connections: 1 \nserver accepts handled requests\n 7 7 912 \nReading: 0"),
            Some(912.0)
        );
    }

    #[test]
    fn reads_latency_in_each_unit() {
        let p99 =
            |time| p99_us(&format!("    Latency 1.00ms 2.00ms 9.00ms 88.99%\n     90%  1.00us\n     99%  {time}\n"));
        assert_eq!(["250.00us", "1.50ms", "2.00s ", "soon"].map(p99), [Some(250.0), Some(1500.0), Some(2e6), None]);
    }
}
