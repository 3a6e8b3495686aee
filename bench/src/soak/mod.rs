//! `cargo xtask soak`: real servers under checked load and seeded faults. See `docs/reference/testing.md`.
//!
//! All scenes run at once. A `scene` is a process with namespaces of its own, which lays out a `network`, starts the
//! `server` and two of `load` on it, and has a `stage` play the `schedule` on them.

mod client;
mod dialogue;
mod family;
mod gateways;
mod leftovers;
mod load;
mod network;
mod report;
mod scene;
mod schedule;
mod server;
mod stage;
mod turn;
mod verdict;

use std::path::PathBuf;
use std::process::Command;
use std::time::Duration;
use std::{env, fs};

use anyhow::{Context, Result, ensure};
use serde::{Deserialize, Serialize};

use crate::harness::{self, Process, Program, Setup, catch_interrupts, pause};
use load::Load;
use network::Topology;
use scene::Scene;
use server::Service;

const SCENES: &[(Service, Topology)] = &[
    (Service::Redis, Topology::Loopback),
    (Service::Postgres, Topology::Loopback),
    (Service::Serve, Topology::Loopback),
    (Service::Go, Topology::Loopback),
    (Service::Node, Topology::Loopback),
    (Service::Nginx, Topology::Containers),
    (Service::Go, Topology::Containers),
    (Service::Redis, Topology::Hosts),
    (Service::Go, Topology::Hosts),
];

#[derive(clap::Args)]
pub struct Options {
    /// How long the faults go on; each kind comes at least once
    #[arg(long, value_name = "S", default_value_t = 1200, value_parser = clap::value_parser!(u32).range(16..=86_400))]
    seconds: u32,
    /// Chooses the faults and the requests
    #[arg(long, value_name = "N", default_value_t = 1)]
    seed: u64,
    /// Soak only these servers
    #[arg(long, value_name = "SERVER,...", value_delimiter = ',')]
    only: Vec<Service>,
    /// Soak only on these networks
    #[arg(long, value_name = "NETWORK,...", value_delimiter = ',')]
    over: Vec<Topology>,
    /// Run without tollfree, to see whether a failure is tollfree's
    #[arg(long)]
    kernel: bool,
    /// The `tollfree` command to soak [default: build target/release/tollfree]
    #[arg(long, value_name = "PATH")]
    launcher: Option<PathBuf>,
}

/// What this executable turns into for the soak.
#[derive(Clone, Serialize, Deserialize)]
pub enum Role {
    Scene(Scene),
    Load(Load),
    /// Reads at most so many bytes from a socket that comes in a message.
    Receiver(usize),
}

impl Role {
    pub fn run(self) -> Result<()> {
        match self {
            Self::Scene(scene) => scene.run(),
            Self::Load(load) => load.run(),
            Self::Receiver(most) => turn::receive(most),
        }
    }

    /// What makes this executable take the role.
    fn arguments(&self) -> [String; 2] {
        ["soak-role".into(), serde_json::to_string(self).expect("a role has only plain fields")]
    }
}

pub fn run(options: &Options) -> Result<()> {
    catch_interrupts();
    ensure!(rustix::process::geteuid().is_root(), "the soak needs root, for its namespaces and their firewalls");
    let is_chosen = |(service, topology): &&(_, _)| {
        (options.only.is_empty() || options.only.contains(service))
            && (options.over.is_empty() || options.over.contains(topology))
    };
    let chosen: Vec<_> = SCENES.iter().filter(is_chosen).collect();
    ensure!(!chosen.is_empty(), "no scene has one of those servers on one of those networks");

    let (launcher, time) = (options.launcher.clone(), Duration::from_secs(options.seconds.into()));
    let setup = Setup::new(&harness::Options { check: true, only: vec![], list: false, rounds: 1, time, launcher })?;
    // The checkout may be closed to PostgreSQL's user, and may be rebuilt meanwhile.
    let [launcher, xtask] = ["tollfree", "xtask"].map(|name| setup.scratch.path().join(name));
    fs::copy(&setup.launcher, &launcher)?;
    fs::copy(env::current_exe()?, &xtask)?;

    let mut scenes = Vec::new();
    for &(service, topology) in chosen {
        let (launched, folder) = (!options.kernel, setup.scratch.path().join(scenes.len().to_string()));
        let scene = Scene { service, topology, launched, launcher: launcher.clone(), folder, seed: options.seed, time };
        server::prepare(&scene)?;
        scenes.push(scene);
    }
    let mut running = Vec::new();
    for scene in scenes {
        let mut unshare = Command::new(Program { name: "unshare", package: "util-linux" }.find()?);
        unshare.arg("--ipc").arg(&xtask).args(Role::Scene(scene.clone()).arguments());
        running.push((Process::start(&mut unshare, &[])?, scene));
    }

    let (mut histories, mut problems) = (Vec::new(), Vec::new());
    while !running.is_empty() {
        pause(Duration::from_millis(200))?;
        for (process, scene) in running.extract_if(.., |(process, _)| process.has_ended()) {
            let read = |output: String| serde_json::from_str(&output).context(output);
            match process.finish(time).and_then(read) {
                Ok(history) => histories.push((scene, history)),
                // The other scenes go on, so that one long run shows all that is wrong.
                Err(error) => {
                    eprintln!("{}: {error:#}\n", scene.name());
                    problems.push(format!("{}: it failed, as above", scene.name()));
                }
            }
        }
    }
    histories.sort_by_key(|(scene, _)| (scene.topology, scene.service));

    report::print(&histories);
    for (scene, history) in &histories {
        let found = history.problems(scene.launched, scene.service.collects_garbage());
        problems.extend(found.iter().map(|problem| format!("{}: {problem}", scene.name())));
    }
    ensure!(problems.is_empty(), "with seed {}:\n{}", options.seed, problems.join("\n"));
    Ok(())
}
