//! `cargo xtask bench`: measures tollfree against the kernel. `docs/reference/benchmarks.md` has the method.
//!
//! `harness` runs and judges rows, a suite such as `sockets` lists them, and `probe` holds the small programs that
//! this executable turns into when a row needs one.

mod calls;
mod fabric;
mod figures;
mod files;
mod harness;
mod http;
mod instructions;
mod job;
mod mem;
mod probe;
mod soak;
mod sockets;

use std::process::ExitCode;

use anyhow::Result;
use clap::{Parser, ValueEnum};

use harness::Options;
use probe::Probe;

#[derive(Parser)]
#[command(bin_name = "cargo xtask", about = "Development tasks for tollfree")]
enum Task {
    /// Measure tollfree against the kernel and print Markdown tables
    Bench {
        #[arg(default_value = "sockets")]
        suite: Suite,
        #[command(flatten)]
        options: Options,
        /// Keep the figures in bench/figures.jsonl, and write them into the manual
        #[arg(long)]
        record: bool,
    },
    /// Write the tables and charts of the README and docs/performance.md from bench/figures.jsonl
    Figures,
    /// Put real servers through seeded faults under checked load
    Soak(soak::Options),
    #[command(hide = true)]
    SoakRole {
        #[arg(value_parser = |json: &str| serde_json::from_str::<soak::Role>(json))]
        role: soak::Role,
    },
    #[command(hide = true)]
    Probe {
        #[arg(value_parser = |json: &str| serde_json::from_str::<Probe>(json))]
        probe: Probe,
    },
    #[command(hide = true)]
    MemTrial {
        #[arg(value_parser = |json: &str| serde_json::from_str::<mem::Trial>(json))]
        trial: mem::Trial,
    },
}

#[derive(Clone, Copy, ValueEnum)]
enum Suite {
    /// Fibers and cluster calls, against a bare ring and other runtimes
    Calls,
    /// Sequential file streams, against fio
    Files,
    /// Unmodified programs under `tollfree run`, against loopback TCP
    Sockets,
    /// `tollfree serve` against nginx, and its four models against each other
    Http,
    /// Mapped memory and RPC, against bare hardware, UCX, iceoryx2 and a Unix socket
    Mem,
    /// Between hosts: unmodified programs against kernel TCP, and mapped memory against libfabric alone, iperf3 and UCX
    Fabric,
    /// Messages, collectives, fan-out and shared virtual memory, against Open MPI and iceoryx2
    Job,
    /// The instructions that one promoted `write`, `epoll_wait` and `read` take
    Instructions,
}

fn measure(suite: Suite, options: &Options) -> Result<()> {
    match suite {
        Suite::Calls => calls::run(options),
        Suite::Files => files::run(options),
        Suite::Sockets => harness::run(&sockets::suite(), options.clone()),
        Suite::Http => http::run(options),
        Suite::Mem => mem::run(options),
        Suite::Fabric => fabric::run(options),
        Suite::Job => job::run(options),
        Suite::Instructions => instructions::run(options),
    }
}

fn run(task: Task) -> Result<()> {
    match task {
        Task::Bench { suite, options, record } => {
            let outcome = measure(suite, &options);
            // The rows that did run are kept, even if another could not.
            outcome.and(if record { figures::record(&options) } else { Ok(()) })
        }
        Task::Figures => figures::write(),
        Task::Probe { probe } => probe.run(),
        Task::MemTrial { trial } => trial.run(),
        Task::Soak(options) => soak::run(&options),
        Task::SoakRole { role } => role.run(),
    }
}

fn main() -> ExitCode {
    match run(Task::parse()) {
        Ok(()) => ExitCode::SUCCESS,
        Err(error) => {
            eprintln!("xtask: {error:#}");
            ExitCode::FAILURE
        }
    }
}
