//! `cargo xtask soak`: real servers under checked load and seeded faults. See `docs/reference/testing.md`.
//!
//! Each server runs twice at once, with tollfree and on the kernel. Such a `scene` is a process with a network
//! namespace of its own, which starts the `server` and two of `load`, and plays the `schedule` on them.

mod client;
mod dialogue;
mod family;
mod load;
mod report;
mod scene;
mod schedule;
mod server;
mod verdict;

use std::path::PathBuf;
use std::process::Command;
use std::time::Duration;
use std::{env, fs};

use anyhow::{Context, Result, ensure};
use clap::ValueEnum;
use serde::{Deserialize, Serialize};

use crate::harness::{self, Process, Setup, catch_interrupts, pause};
use load::Load;
use scene::Scene;
use server::Service;

#[derive(clap::Args)]
pub struct Options {
    /// How long the faults go on; 16 is just enough for one of each kind
    #[arg(long, value_name = "S", default_value_t = 1200, value_parser = clap::value_parser!(u32).range(16..=86_400))]
    seconds: u32,
    /// Chooses the faults and the requests
    #[arg(long, value_name = "N", default_value_t = 1)]
    seed: u64,
    /// Soak only these servers
    #[arg(long, value_name = "SERVER,...", value_delimiter = ',')]
    only: Vec<Service>,
    /// Write soak-rate.svg and soak-share.svg to this folder
    #[arg(long, value_name = "DIR")]
    plots: Option<PathBuf>,
    /// The `tollfree` command to soak [default: build target/release/tollfree]
    #[arg(long, value_name = "PATH")]
    launcher: Option<PathBuf>,
}

/// What this executable turns into for the soak.
#[derive(Clone, Serialize, Deserialize)]
pub enum Role {
    Scene(Scene),
    Load(Load),
}

impl Role {
    pub fn run(self) -> Result<()> {
        match self {
            Self::Scene(scene) => scene.run(),
            Self::Load(load) => load.run(),
        }
    }

    /// Starts `command`, which runs this executable, in this role.
    fn start(&self, mut command: Command) -> Result<Process> {
        Process::start(command.arg("soak-role").arg(serde_json::to_string(self)?), &[])
    }
}

pub fn run(options: &Options) -> Result<()> {
    catch_interrupts();
    let (launcher, time) = (options.launcher.clone(), Duration::from_secs(options.seconds.into()));
    let setup = Setup::new(&harness::Options { check: true, only: vec![], list: false, rounds: 1, time, launcher })?;
    // The checkout may be closed to PostgreSQL's user, and may be rebuilt meanwhile.
    let launcher = setup.scratch.path().join("tollfree");
    fs::copy(&setup.launcher, &launcher)?;

    let mut running = Vec::new();
    for &service in Service::value_variants().iter().filter(|one| options.only.is_empty() || options.only.contains(one))
    {
        for launched in [true, false] {
            let folder = setup.scratch.path().join(running.len().to_string());
            let scene = Scene { service, launched, launcher: launcher.clone(), folder, seed: options.seed, time };
            running.push((Role::Scene(scene.clone()).start(Command::new(env::current_exe()?))?, scene));
        }
    }

    let mut histories = Vec::new();
    while !running.is_empty() {
        pause(Duration::from_millis(200))?;
        for (process, scene) in running.extract_if(.., |(process, _)| process.has_ended()) {
            let failed = || format!("{} with seed {}", scene.name(), scene.seed);
            let history: verdict::History = serde_json::from_str(&process.finish(time).with_context(failed)?)?;
            histories.push((scene, history));
        }
    }
    histories.sort_by_key(|(scene, _)| (scene.service, !scene.launched));

    report::print(&histories);
    if let Some(folder) = &options.plots {
        report::plot(&histories, folder)?;
    }
    let problems = histories.iter().flat_map(|(scene, history)| {
        history.problems(scene.launched).into_iter().map(|problem| format!("{}: {problem}", scene.name()))
    });
    let problems: Vec<_> = problems.collect();
    ensure!(problems.is_empty(), "with seed {}:\n{}", options.seed, problems.join("\n"));
    Ok(())
}
