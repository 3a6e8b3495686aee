//! ZeroMQ's request and reply, from Python. Each end has a thread for its socket beside the program's own.

use anyhow::{Context, Result};

use super::run::{End, Run};
use crate::harness::{Program, Sample, Usage};
use crate::probe::Endpoint;

/// Debian's own, which is the one that has its modules.
const PYTHON: Program = Program { name: "/usr/bin/python3", package: "python3-zmq" };

/// Requests a second.
pub fn requests(run: &Run) -> Result<Sample> {
    PYTHON.can_import("zmq")?;
    let address = match Endpoint::unused(run.setup, run.side)? {
        Endpoint::Loopback(port) => format!("tcp://127.0.0.1:{port}"),
        Endpoint::Unix(path) => format!("ipc://{}", path.display()),
    };
    let start = |end, role: &str| {
        let mut command = run.command(end, &PYTHON)?;
        command.args(["-uc", include_str!("zeromq.py"), role, &address, &run.setup.time.as_secs_f64().to_string()]);
        run.start(end, &mut command)?.ready("ready")
    };
    let _server = start(End::Server, "reply")?;
    let client = start(End::Client, "request")?;
    let (output, usage) = Usage::of(|| client.finish(run.setup.time))?;
    let figures = Vec::from_iter(output.split_whitespace().filter_map(|word| word.parse::<f64>().ok()));
    let [requests, seconds, p99_us] = figures.try_into().ok().with_context(|| format!("no result in:\n{output}"))?;
    Ok(usage.rate(requests / seconds, requests, Some(p99_us)))
}
