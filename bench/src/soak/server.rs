//! The servers that are soaked.

use std::net::{Ipv4Addr, TcpStream};
use std::os::unix::{fs::chown, process::CommandExt};
use std::path::{Path, PathBuf};
use std::{fs, process::Command, time::Duration};

use anyhow::Result;
use serde::{Deserialize, Serialize};

use super::network::{Network, PORT};
use super::{Scene, dialogue, family};
use crate::harness::{Process, Program, wait_until};

/// In the server's own network namespace.
pub const ADDRESS: (Ipv4Addr, u16) = (Ipv4Addr::LOCALHOST, PORT);
const NOBODY: u32 = 65_534;

#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize, clap::ValueEnum)]
pub enum Service {
    Redis,
    Postgres,
    Serve,
    Nginx,
    Go,
    Node,
}

impl Service {
    pub fn name(self) -> &'static str {
        match self {
            Self::Redis => "Redis",
            Self::Postgres => "PostgreSQL",
            Self::Serve => "serve",
            Self::Nginx => "nginx",
            Self::Go => "static Go",
            Self::Node => "Node's cluster",
        }
    }

    /// Whether it takes `SIGHUP` as the order to reload.
    pub fn reloads(self) -> bool {
        !matches!(self, Self::Redis | Self::Serve)
    }

    /// How many rings its processes may have mapped for talking to each other.
    pub fn own_rings(self) -> u64 {
        if self == Self::Node { 4 } else { 0 }
    }

    pub fn collects_garbage(self) -> bool {
        matches!(self, Self::Go | Self::Node)
    }

    /// Who runs the server, if not we: PostgreSQL refuses to run as root.
    fn user(self) -> Option<u32> {
        (self == Self::Postgres).then_some(NOBODY)
    }
}

/// The version that `.ci/test-programs` has put at `installed`, or else the system's.
fn newest(installed: &str, program: &Program) -> Result<PathBuf> {
    let installed = Path::new(env!("CARGO_MANIFEST_DIR")).join("../target/programs").join(installed);
    installed.canonicalize().or_else(|_| program.find())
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
        Service::Serve | Service::Nginx => {
            let text = dialogue::text(scene.seed);
            dialogue::FILES.iter().try_for_each(|&(name, length)| fs::write(home.join(name), &text[..length]))?;
            fs::write(home.join("nginx.conf"), include_str!("servers/nginx.conf").replace("PORT", &PORT.to_string()))?;
        }
        Service::Go => {
            fs::write(home.join("echo.go"), include_str!("servers/echo.go"))?;
            let mut go = Command::new(newest("go/newest/bin/go", &Program { name: "go", package: "golang-go" })?);
            go.args(["build", "-ldflags=-s -w", "echo.go"]).env("CGO_ENABLED", "0").env_remove("GOROOT");
            at_home(scene, go)?.finish(Duration::from_secs(240))?;
        }
        Service::Node => fs::write(home.join("echo.js"), include_str!("servers/echo.js"))?,
    }
    Ok(())
}

pub fn start(scene: &Scene, network: &Network) -> Result<Process> {
    // The kernel closes a killed process's io_uring, and the listener that it holds, a moment later.
    wait_until("the port to be free", || Ok(TcpStream::connect(ADDRESS).is_err()))?;
    let port = PORT.to_string();
    let (command, banner) = match scene.service {
        Service::Redis => {
            let mut redis = scene.command(Program { name: "redis-server", package: "redis-server" }.find()?);
            redis.args(["--port", &port, "--protected-mode", "no"]);
            // Redis forks to save every few seconds.
            redis.args(["--save", "3 1", "--stop-writes-on-bgsave-error", "no"]);
            (redis, "ready to accept connections")
        }
        Service::Postgres => {
            let mut postgres = scene.command(Program { name: "postgres", package: "postgresql" }.find()?);
            postgres.args(["-D", "data", "-h", "127.0.0.1", "-p", &port, "-k", "", "--fsync=off", "--autovacuum=off"]);
            // Shared memory of the default kind would outlive a kill.
            postgres.args(["--dynamic_shared_memory_type=mmap", "--shared_buffers=8MB"]);
            (postgres, "ready to accept connections")
        }
        Service::Serve => {
            let mut serve = Command::new(&scene.launcher);
            serve.args(["serve", ".", "--threads", "2", "--listen", &format!("0.0.0.0:{port}")]);
            serve.env("TOLLFREE_PROMOTE_AFTER", super::scene::PROMOTE_AFTER);
            (serve, "serving")
        }
        Service::Nginx => {
            let mut nginx = scene.command(Program { name: "nginx", package: "nginx-light" }.find()?);
            nginx.args(["-e", "stderr", "-c", "nginx.conf", "-p"]).arg(scene.folder.join("server"));
            (nginx, "start worker process ")
        }
        Service::Go => {
            let mut echo = scene.command("./echo");
            echo.arg(&port);
            (echo, "listening")
        }
        Service::Node => {
            let mut node = scene.command(newest("bin/node", &Program { name: "node", package: "nodejs" })?);
            node.args(["echo.js", &port]);
            (node, "listening")
        }
    };
    at_home(scene, network.at_server(command))?.ready(banner)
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
