//! A whole application: nginx, then Python under gunicorn, then Redis and PostgreSQL.
//!
//! wrk stands for the world outside, so it is never launched and always uses TCP. The three hops behind nginx keep their
//! connections, and are what the sides change.

use std::fs;
use std::time::Duration;

use anyhow::Result;

use super::postgres::Cluster;
use super::run::{End, Run};
use super::{nginx, redis};
use crate::harness::{Program, Sample, Side, pause};
use crate::probe::Endpoint;

const GUNICORN: Program = Program { name: "gunicorn", package: "gunicorn" };
/// The one that runs Debian's gunicorn.
const PYTHON: Program = Program { name: "/usr/bin/python3", package: "python3-redis python3-psycopg2" };
const CONNECTIONS: u32 = 8;

pub fn requests(run: &Run) -> Result<Sample> {
    PYTHON.can_import("redis, psycopg2")?;
    let (folder, cluster) = (run.setup.scratch.path(), Cluster::open(run.setup)?);
    let (_database, cache) = (cluster.start(run)?, redis::start(run)?);
    let address = match run.side {
        Side::Unix => format!("unix:{}", folder.join("application.socket").display()),
        _ => format!("127.0.0.1:{}", Endpoint::unused_port()?),
    };
    fs::write(folder.join("application.py"), include_str!("application.py"))?;
    let mut command = run.command(End::Server, &GUNICORN)?;
    cluster.point_at(run, &mut command).current_dir(folder).env("PYTHONDONTWRITEBYTECODE", "1");
    match &cache.endpoint {
        Endpoint::Loopback(port) => command.env("REDIS_URL", format!("redis://127.0.0.1:{port}")),
        Endpoint::Unix(path) => command.env("REDIS_URL", format!("unix://{}", path.display())),
    };
    // Only the threaded worker keeps connections alive.
    command.args(["--worker-class=gthread", "--workers=2", "--keep-alive=60", "--bind", &address, "application:serve"]);
    let _application = run.start(End::Server, &mut command)?.ready("booting worker")?;

    let site = nginx::Site { upstream: Some(&address), connections: CONNECTIONS, options: &[] };
    nginx::load(&run.without_tollfree_at(End::Client), &site, |_| pause(Duration::from_millis(1500)))
}
