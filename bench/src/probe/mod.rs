//! Small programs for what no outside tool measures. Each is this executable again, given one `Probe` as JSON.
//!
//! They reach the kernel through libc, as an ordinary program does, except where they say otherwise.

mod bare;
mod client;
mod costs;
mod echo;
mod endpoint;
pub mod exchange;
mod starts;
mod usage;
mod wrapper;

use std::{path::PathBuf, process::Command, time::Duration};

use anyhow::{Context, Result};
use serde::{Deserialize, Serialize};

pub use client::{Client, Metric, Protocol};
pub use costs::Cost;
pub use endpoint::Endpoint;
pub use wrapper::Descriptor;

use crate::harness::{Process, Sample, Setup};

#[derive(Clone, Serialize, Deserialize)]
pub enum Probe {
    /// Burns a CPU until stopped.
    Hog,
    /// Echoes one connection with blocking calls.
    Echo(Endpoint),
    /// The same, but it retries a non-blocking read instead of sleeping.
    PollingEcho(Endpoint),
    /// Echoes each connection on a thread of its own.
    ThreadedEcho(Endpoint),
    /// Echoes any number of connections from one epoll set.
    EpollEcho(Endpoint),
    Client(Client),
    /// A ping-pong in shared memory with a 64-byte payload.
    Bare([usize; 2], Duration),
    /// The same with no payload: one cache line each way.
    Floor([usize; 2], Duration),
    /// What the preloaded `read` and `write` cost over libc's own.
    Wrapper(Descriptor, Duration),
    /// Repeats `write`, `epoll_wait` and `read` on a connection to itself, until stopped.
    Exchange,
    /// Starts a program again and again, and waits for its end.
    Starts(PathBuf, Duration),
}

impl Probe {
    /// Starts the probe in a process of its own, under `tollfree run` if there are `options` for that.
    pub fn start(&self, setup: &Setup, options: Option<&[&str]>, cpus: &[usize]) -> Result<Process> {
        self.start_as(&mut setup.command(options, std::env::current_exe()?), cpus)
    }

    /// Starts the probe by a `command` that runs this executable.
    pub fn start_as(&self, command: &mut Command, cpus: &[usize]) -> Result<Process> {
        Process::start(command.arg("probe").arg(serde_json::to_string(self)?), cpus)
    }

    /// Starts an echo probe and waits until it listens.
    pub fn serve(&self, setup: &Setup, options: Option<&[&str]>, cpus: &[usize]) -> Result<Process> {
        self.start(setup, options, cpus)?.ready(echo::BANNER)
    }

    /// Starts a measuring probe and waits for its result.
    pub fn sample(&self, setup: &Setup, options: Option<&[&str]>, cpus: &[usize]) -> Result<Sample> {
        let output = self.start(setup, options, cpus)?.finish(setup.time)?;
        serde_json::from_str(output.lines().last().unwrap_or_default())
            .with_context(|| format!("no result in:\n{output}"))
    }

    /// The other side of `start`.
    pub fn run(self) -> Result<()> {
        let sample = match self {
            Self::Hog => loop {
                // No `spin_loop`: a hypervisor takes that hint to run someone else.
                std::hint::black_box(());
            },
            Self::Echo(endpoint) => return echo::single(&endpoint, false),
            Self::PollingEcho(endpoint) => return echo::single(&endpoint, true),
            Self::ThreadedEcho(endpoint) => return echo::threaded(&endpoint),
            Self::EpollEcho(endpoint) => return echo::epoll(&endpoint),
            Self::Exchange => return exchange::run(),
            Self::Client(client) => client.run()?,
            Self::Bare(cpus, time) => bare::ping_pong::<{ echo::MESSAGE }>(cpus, time)?,
            Self::Floor(cpus, time) => bare::ping_pong::<0>(cpus, time)?,
            Self::Wrapper(descriptor, time) => wrapper::overhead(descriptor, time)?,
            Self::Starts(program, time) => starts::time(&program, time)?,
        };
        println!("{}", serde_json::to_string(&sample)?);
        Ok(())
    }
}
