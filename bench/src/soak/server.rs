//! The servers that are soaked.

use std::net::{Ipv4Addr, TcpStream};
use std::os::unix::{fs::chown, process::CommandExt};
use std::{fs, process::Command, time::Duration};

use anyhow::Result;
use serde::{Deserialize, Serialize};

use super::{Scene, dialogue, family};
use crate::harness::{Process, Program, wait_until};

/// In the scene's own network namespace.
pub const ADDRESS: (Ipv4Addr, u16) = (Ipv4Addr::LOCALHOST, 7000);
const NOBODY: u32 = 65_534;

#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize, clap::ValueEnum)]
pub enum Service {
    Redis,
    Postgres,
    Serve,
}

impl Service {
    pub fn name(self) -> &'static str {
        match self {
            Self::Redis => "Redis",
            Self::Postgres => "PostgreSQL",
            Self::Serve => "serve",
        }
    }

    /// Who runs the server, if not we: PostgreSQL refuses to run as root.
    fn user(self) -> Option<u32> {
        (self == Self::Postgres && rustix::process::geteuid().is_root()).then_some(NOBODY)
    }
}

/// Makes the server's folder, and what it needs there.
pub fn prepare(scene: &Scene) -> Result<()> {
    let (home, user) = (scene.folder.join("server"), scene.service.user());
    fs::create_dir_all(&home)?;
    chown(&home, user, user)?;
    match scene.service {
        Service::Redis => {}
        Service::Postgres => {
            let mut initdb = Command::new(Program { name: "initdb", package: "postgresql" }.find()?);
            initdb.args(["-D", "data", "-U", "soak", "-A", "trust", "--no-sync"]);
            at_home(scene, initdb)?.finish(Duration::ZERO)?;
        }
        Service::Serve => {
            let text = dialogue::text(scene.seed);
            dialogue::FILES.iter().try_for_each(|&(name, length)| fs::write(home.join(name), &text[..length]))?;
        }
    }
    Ok(())
}

pub fn start(scene: &Scene) -> Result<Process> {
    // The kernel closes a killed process's io_uring, and the listener that it holds, a moment later.
    wait_until("the port to be free", || Ok(TcpStream::connect(ADDRESS).is_err()))?;
    let (host, port) = (ADDRESS.0.to_string(), ADDRESS.1.to_string());
    let (command, banner) = match scene.service {
        Service::Redis => {
            let mut redis = scene.command(Program { name: "redis-server", package: "redis-server" }.find()?);
            // Redis forks to save every few seconds.
            redis.args(["--bind", &host, "--port", &port, "--save", "3 1", "--stop-writes-on-bgsave-error", "no"]);
            (redis, "ready to accept connections")
        }
        Service::Postgres => {
            let mut postgres = scene.command(Program { name: "postgres", package: "postgresql" }.find()?);
            postgres.args(["-D", "data", "-h", &host, "-p", &port, "-k", "", "--fsync=off", "--autovacuum=off"]);
            // Shared memory of the default kind would outlive a kill.
            postgres.args(["--dynamic_shared_memory_type=mmap", "--shared_buffers=8MB"]);
            (postgres, "ready to accept connections")
        }
        Service::Serve => {
            let mut serve = Command::new(&scene.launcher);
            serve.args(["serve", ".", "--threads", "2", "--listen", &format!("{host}:{port}")]);
            serve.env("TOLLFREE_PROMOTE_AFTER", super::scene::PROMOTE_AFTER);
            (serve, "serving")
        }
    };
    at_home(scene, command)?.ready(banner)
}

/// Call this once the server has had a client.
pub fn limit_descriptors(scene: &Scene, server: &Process) -> Result<()> {
    family::limit_descriptors(server.id(), scene.service.user())
}

fn at_home(scene: &Scene, mut command: Command) -> Result<Process> {
    let home = scene.folder.join("server");
    if let Some(user) = scene.service.user() {
        command.uid(user).gid(user).env("HOME", &home).env_remove("XDG_CACHE_HOME");
    }
    Process::start(command.current_dir(home), &[])
}
