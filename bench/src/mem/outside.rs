//! The peers that are programs of their own.

use std::path::{Path, PathBuf};
use std::process::Command;
use std::time::Duration;
use std::{env, fs};

use anyhow::{Context, Result, ensure};

use super::Trial;
use super::contender::last_figure;
use crate::harness::{Process, Program, wait_until};

const UCX: Program = Program { name: "ucx_perftest", package: "ucx-utils" };
/// Free, because the network namespace is new.
const PORT: u16 = 13337;

/// UCX's own mean for half a round trip. A first, short run finds the count that fills the time.
pub fn ucx(trial: Trial, is_isolated: bool) -> Result<f64> {
    ensure!(is_isolated, "ucx_perftest listens on every interface, so it runs only in a private network namespace");
    let guess = ucx_once(trial, (100_000 / (1 + trial.size / 1024)).max(20) as f64)?;
    ucx_once(trial, trial.time.as_nanos() as f64 / (2.0 * guess))
}

fn ucx_once(trial: Trial, count: f64) -> Result<f64> {
    let start = |host: &[&str], cpu: usize| {
        let mut command = Command::new(UCX.find()?);
        command.env("UCX_TLS", "sm").args(host).args(["-t", "ucp_put_lat", "-f", "-v"]);
        let numbers =
            [("-p", PORT.into()), ("-s", trial.size), ("-n", count as usize + 1), ("-w", count as usize / 10)];
        command.args(numbers.into_iter().flat_map(|(option, number)| [option.to_owned(), number.to_string()]));
        Process::start(&mut command, &[cpu])
    };
    let server = start(&[], trial.cpus[1])?;
    let listening = format!(":{PORT:04X} 00000000:0000 0A");
    wait_until("ucx_perftest to listen", || Ok(fs::read_to_string("/proc/net/tcp")?.contains(&listening)))?;
    let output = start(&["127.0.0.1"], trial.cpus[0])?.finish(trial.time)?;
    server.finish(trial.time)?;
    overall_nanos(&output).with_context(|| format!("no result in:\n{output}"))
}

/// The last field is the overall count of messages in a second, which has more digits than the latency has.
pub fn overall_nanos(output: &str) -> Option<f64> {
    let rate: f64 = output.lines().rev().find(|line| line.contains(','))?.rsplit(',').next()?.trim().parse().ok()?;
    Some(1e9 / rate)
}

fn iceoryx_folder() -> PathBuf {
    Path::new(env!("CARGO_MANIFEST_DIR")).join("iceoryx2")
}

pub fn build_iceoryx() -> Result<()> {
    let mut cargo = Command::new(env::var_os("CARGO").unwrap_or("cargo".into()));
    cargo.args(["build", "--release", "--target-dir", "target"]).current_dir(iceoryx_folder());
    ensure!(cargo.status()?.success(), "cannot build the iceoryx2 peer (on Debian: apt install libclang-dev)");
    Ok(())
}

/// A round trip by request and response.
pub fn iceoryx(trial: Trial) -> Result<f64> {
    iceoryx_as(["client", "server"], (trial.size, trial.time, trial.cpus))
}

/// A round trip by two publishers.
pub fn iceoryx_frames(size: usize, time: Duration, cpus: [usize; 2]) -> Result<f64> {
    iceoryx_as(["publisher", "mirror"], (size, time, cpus))
}

/// The size of a message, the time to run, and a CPU for each side.
type Setting = (usize, Duration, [usize; 2]);

fn iceoryx_as(roles: [&str; 2], setting: Setting) -> Result<f64> {
    let scratch = tempfile::TempDir::with_prefix("tollfree-bench-")?;
    let result = iceoryx_in(roles, setting, scratch.path());
    // It always leaves a segment behind, whose name starts with the folder's.
    let prefix = scratch.path().file_name().unwrap_or_default().as_encoded_bytes();
    let segments = fs::read_dir("/dev/shm")?.flatten();
    for segment in segments.filter(|segment| segment.file_name().as_encoded_bytes().starts_with(prefix)) {
        fs::remove_file(segment.path())?;
    }
    result
}

fn iceoryx_in(roles: [&str; 2], (size, time, cpus): Setting, folder: &Path) -> Result<f64> {
    let start = |role: &str, cpu: usize| {
        let mut command = Command::new(iceoryx_folder().join("target/release/iceoryx2-peer"));
        command.arg(role).arg(folder).args([size.to_string(), time.as_secs_f64().to_string()]);
        Process::start(&mut command, &[cpu])
    };
    let server = start(roles[1], cpus[1])?.ready("serving")?;
    let output = start(roles[0], cpus[0])?.finish(time)?;
    server.finish(time)?;
    last_figure(&output)
}
