//! Node's `http` under wrk.

use std::time::Duration;

use anyhow::{Context, Result};

use crate::harness::{Program, Sample, pause};
use crate::probe::Endpoint;
use crate::sockets::run::{End, Run};
use crate::sockets::wrk;

const NODE: Program = Program { name: "node", package: "nodejs" };
const WARM_UP: Duration = Duration::from_millis(500);

pub fn requests(run: &Run, connections: u32) -> Result<Sample> {
    let port = Endpoint::unused_port()?;
    let mut command = run.command(End::Server, &NODE)?;
    command.args(["--eval", include_str!("server.js"), &port.to_string()]);
    let _server = run.start(End::Server, &mut command)?.ready("listening")?;
    let served = || {
        let status = wrk::status(port)?;
        status.lines().last().and_then(|count| count.parse().ok()).with_context(|| format!("no count in:\n{status}"))
    };
    let load = || wrk::load(run, port, connections, &[], served, || pause(WARM_UP));
    // wrk's p99 covers its whole run, so an earlier run warms Node's compiler.
    load()?;
    load()
}
