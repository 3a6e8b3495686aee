//! The rows that need no outside program.

use std::{fs::File, io::Read, process::Command, time::Duration};

use anyhow::{Context, Result, ensure};
use rustix::process::{Resource, Rlimit, getppid, getrlimit, setrlimit};

use super::run::{End, Run, Server};
use crate::harness::{Process, Sample, Setup, Side, stats};
use crate::probe::{Descriptor, Endpoint, Metric, Probe, Protocol};

pub fn floors(setup: &Setup) -> Result<String> {
    let time = Duration::from_millis(200);
    let line = Probe::Floor(setup.cpus, time).sample(setup, None, &[])?.value;
    let cheapest = stats::repeat(time, || {
        let _ = getppid();
        Ok(())
    })?;
    let mut zero = File::open("/dev/zero")?;
    let read = stats::repeat(time, || Ok(zero.read_exact(&mut [0; 64])?))?;
    Ok(format!(
        "| floor | ns |\n|---|--:|\n\
         | one cache line each way between two cores | {line:.0} |\n\
         | one system call: a raw `getppid` | {:.0} |\n\
         | one system call: libc's `read` of 64 bytes from `/dev/zero` | {:.0} |\n",
        cheapest.mean_ns, read.mean_ns
    ))
}

/// Between cores with no cache in common, a line's trip there and back takes several times as long.
pub fn shares_cache(setup: &Setup) -> Result<bool> {
    const LONGEST_SHARED_NS: f64 = 250.0;
    Ok(Probe::Floor(setup.cpus, Duration::from_millis(5)).sample(setup, None, &[])?.value < LONGEST_SHARED_NS)
}

pub fn round_trip(run: &Run) -> Result<Sample> {
    if run.side == Side::Reference {
        return Probe::Bare(run.setup.cpus, run.setup.time).sample(run.setup, None, &[]);
    }
    run.probe(&serve(run, Probe::Echo)?, 1, 1, Metric::RoundTrip)
}

/// The kernel's side never sleeps, so what is left of the gain is not from wake-ups.
pub fn round_trip_against_polling(run: &Run) -> Result<Sample> {
    match run.side {
        Side::Kernel => run.probe(&serve(run, Probe::PollingEcho)?, 1, 1, Metric::PolledRoundTrip),
        _ => round_trip(run),
    }
}

/// Ten busy connections among `count`; for the reference, among no others.
pub fn crowd(run: &Run, count: usize, metric: Metric) -> Result<Sample> {
    // Early promotion only shortens the warm-up.
    let run = run.with_options(&["--promote-after", "8"]);
    run.probe(&serve(&run, Probe::EpollEcho)?, if run.side == Side::Reference { 10 } else { count }, 10, metric)
}

/// Few enough connections that each carries far more than 32 KiB in a run.
pub fn memory(run: &Run) -> Result<Sample> {
    run.probe(&serve(run, Probe::EpollEcho)?, 200, 200, Metric::Memory)
}

pub fn wrapped_call(run: &Run, descriptor: Descriptor) -> Result<Sample> {
    Probe::Wrapper(descriptor, run.setup.time / 2).sample(run.setup, run.launch(End::Client), run.cpus(End::Client))
}

/// Microseconds to start `/bin/true` and see it end, with the library but without the launcher.
pub fn start(run: &Run) -> Result<Sample> {
    let mut library = String::new();
    if run.is_launched() {
        let mut printenv = run.setup.command(Some(&[]), "printenv");
        let output = Process::start(printenv.arg("LD_PRELOAD"), &[])?.finish(Duration::ZERO);
        library = output.context("the launcher does not set LD_PRELOAD")?;
    }
    let preloading = |program| {
        let mut command = Command::new(program);
        // Cargo's library path would add failed look-ups to every start.
        command.env("LD_PRELOAD", &library).env_remove("LD_LIBRARY_PATH");
        command
    };
    let maps = Process::start(preloading("cat").arg("/proc/self/maps"), &[])?.finish(Duration::ZERO)?;
    let mut command = preloading("/bin/true");
    let timing = stats::repeat(run.setup.time / 2, || {
        ensure!(command.status()?.success(), "/bin/true failed");
        Ok(())
    })?;
    Ok(Sample { value: timing.mean_ns / 1e3, preloaded: maps.contains("libtollfree"), ..Sample::default() })
}

/// Raises the descriptor limits that children inherit, and returns how many of `wanted` promoted connections fit.
/// The soft limit covers the sockets, and leaves as much room above it for tollfree's internal descriptors.
pub fn make_room_for_connections(wanted: u64) -> usize {
    const SPARE: u64 = 32;
    let set = |soft, hard| setrlimit(Resource::Nofile, Rlimit { current: Some(soft), maximum: Some(hard) }).is_ok();
    let hard = getrlimit(Resource::Nofile).maximum.unwrap_or(u64::MAX);
    let soft = wanted + SPARE;
    if set(soft, hard.max(2 * soft)) {
        return wanted as usize;
    }
    set(hard / 2, hard);
    (hard / 2).saturating_sub(SPARE).max(10) as usize
}

pub fn serve(run: &Run, probe: fn(Endpoint) -> Probe) -> Result<Server> {
    serve_at(run, Endpoint::unused(run.setup, run.side)?, probe)
}

pub fn serve_at(run: &Run, endpoint: Endpoint, probe: fn(Endpoint) -> Probe) -> Result<Server> {
    let process = probe(endpoint.clone()).serve(run.setup, run.launch(End::Server), run.cpus(End::Server))?;
    Ok(Server { process, endpoint, protocol: Protocol::Echo })
}
