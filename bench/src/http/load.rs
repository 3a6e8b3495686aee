//! Loads from wrk and ab, on the CPU that the server does not use.

use std::ffi::OsString;
use std::fs;
use std::process::Command;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, ensure};

use super::server::Server;
use crate::harness::network::metered;
use crate::harness::{Process, Program, Setup, pause, wait_until};

const WRK: Program = Program { name: "wrk", package: "wrk" };
const AB: Program = Program { name: "ab", package: "apache2-utils" };
const PERF: Program = Program { name: "perf", package: "linux-perf" };

const WARM_UP: Duration = Duration::from_millis(100);
/// ab runs for a number of requests. It gets this many for each second asked for.
const AB_PACE: f64 = 15_000.0;

#[derive(Clone, Copy)]
pub struct Sample {
    /// Requests a second.
    pub rate: f64,
    pub p99_us: f64,
    /// The server's, for each request.
    pub cpu_us: f64,
}

/// Connections that are kept alive. The rate and the CPU time leave out their opening and closing.
///
/// wrk counts only the whole run, so the measured stretch gets its share of the requests by its share of the bytes.
pub fn wrk(setup: &Setup, server: &Server, connections: u32) -> Result<Sample> {
    let words = wrk_words(setup, server, connections, setup.time + Duration::from_secs(60))?;
    // The connection that checked the page may still be open.
    let busy = server.descriptors()? + connections as usize - 1;
    let ((output, (seconds, cpu_seconds), measured_bytes), all_bytes) = metered(|| {
        let wrk = Process::start(Command::new(&words[0]).args(&words[1..]), &setup.cpus[1..])?;
        wait_until("every connection to be accepted", || Ok(server.descriptors()? >= busy))?;
        pause(WARM_UP)?;
        let (((), spent), bytes) = metered(|| timed(server, || pause(setup.time)))?;
        wrk.interrupt();
        Ok((wrk.finish(Duration::ZERO)?, spent, bytes))
    })?;
    let requests = wrk_requests(&output)? * measured_bytes / all_bytes;
    Ok(Sample { rate: requests / seconds, p99_us: after("p99:", &output)?, cpu_us: 1e6 * cpu_seconds / requests })
}

/// A whole run of wrk, perhaps under `run`. Also gives the bytes that crossed the loopback device for each request.
pub fn whole_wrk(setup: &Setup, server: &Server, connections: u32, launch: Option<&[&str]>) -> Result<(Sample, f64)> {
    let time = setup.whole_seconds(1.0);
    let words = wrk_words(setup, server, connections, time)?;
    let mut command = setup.command(launch, &words[0]);
    let work = || Process::start(command.args(&words[1..]), &setup.cpus[1..])?.finish(time);
    let ((output, (_, cpu_seconds)), bytes) = metered(|| timed(server, work))?;
    let requests = wrk_requests(&output)?;
    let (rate, p99_us) = (after("Requests/sec:", &output)?, after("p99:", &output)?);
    Ok((Sample { rate, p99_us, cpu_us: 1e6 * cpu_seconds / requests }, bytes / requests))
}

/// A connection for each request.
pub fn ab(setup: &Setup, server: &Server, connections: u32) -> Result<Sample> {
    let requests = (AB_PACE * setup.time.as_secs_f64()).round().max(f64::from(4 * connections));
    let percentiles = setup.scratch.path().join("percentiles.csv");
    let mut command = Command::new(AB.find()?);
    command.args(["-q", "-n", &requests.to_string(), "-c", &connections.to_string(), "-e"]);
    command.arg(&percentiles).arg(&server.url);
    let (output, (_, cpu_seconds)) =
        timed(server, || Process::start(&mut command, &setup.cpus[1..])?.finish(setup.time))?;
    ensure!(after("Failed requests:", &output)? == 0.0 && !output.contains("Non-2xx"), "requests failed:\n{output}");
    Ok(Sample {
        rate: after("Requests per second:", &output)?,
        p99_us: 1e3 * after("\n99,", &fs::read_to_string(percentiles)?)?,
        cpu_us: 1e6 * cpu_seconds / requests,
    })
}

/// The server's system calls for each request, by the kernel's tracepoint, over a whole run of wrk.
pub fn crossings(setup: &Setup, server: &Server, connections: u32) -> Result<f64> {
    let time = setup.whole_seconds(2.0);
    let mut command = Command::new(PERF.find()?);
    command.args(["stat", "-x", ",", "-e", "raw_syscalls:sys_enter", "-p", &server.process.id().to_string(), "--"]);
    command.args(wrk_words(setup, server, connections, time)?);
    let output = Process::start(&mut command, &setup.cpus[1..])?.finish(time)?;
    let count = output.lines().find(|line| line.contains(",raw_syscalls:sys_enter,"));
    let count = count.and_then(|line| line.split(',').next()?.parse::<f64>().ok()).filter(|&count| count > 0.0);
    Ok(count.with_context(|| format!("perf counted nothing:\n{output}"))? / wrk_requests(&output)?)
}

fn wrk_words(setup: &Setup, server: &Server, connections: u32, time: Duration) -> Result<Vec<OsString>> {
    let script = setup.scratch.path().join("summary.lua");
    fs::write(&script, include_str!("summary.lua"))?;
    let options = format!("--threads 1 --connections {connections} --duration {} --timeout 5 --script", time.as_secs());
    let options = options.split(' ').map(OsString::from);
    Ok([WRK.find()?.into()].into_iter().chain(options).chain([script.into(), server.url.clone().into()]).collect())
}

fn wrk_requests(output: &str) -> Result<f64> {
    let requests = after("requests:", output)?;
    ensure!(requests > 0.0 && after("failures:", output)? == 0.0, "requests failed:\n{output}");
    Ok(requests)
}

/// Also gives the seconds that `work` took, and those that the server spent on a CPU meanwhile.
fn timed<T>(server: &Server, work: impl FnOnce() -> Result<T>) -> Result<(T, (f64, f64))> {
    let (start, cpu_before) = (Instant::now(), server.process.cpu_seconds()?);
    Ok((work()?, (start.elapsed().as_secs_f64(), server.process.cpu_seconds()? - cpu_before)))
}

/// The number that follows `label`.
fn after(label: &str, output: &str) -> Result<f64> {
    let number = output.split_once(label).and_then(|(_, rest)| rest.split_whitespace().next()?.parse().ok());
    number.with_context(|| format!("no `{}` in:\n{output}", label.trim()))
}

#[test]
fn a_run_with_a_failure_has_no_result() {
    assert_eq!(wrk_requests("12 requests in 1s\nrequests: 12\nfailures: 0\n").unwrap(), 12.0);
    assert!(wrk_requests("requests: 12\nfailures: 1\n").is_err());
    assert!(wrk_requests("unable to connect").is_err());
}
