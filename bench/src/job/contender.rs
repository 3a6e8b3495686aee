//! The programs that are compared. Each does several works in one run, and prints a line for each.

use std::collections::BTreeMap;
use std::fmt;
use std::path::{Path, PathBuf};
use std::process::Command;
use std::time::Duration;

use anyhow::{Context, Result, ensure};

use crate::harness::network::metered;
use crate::harness::{Process, Program};

const MPICC: Program = Program { name: "mpicc.openmpi", package: "libopenmpi-dev" };
const MPIRUN: Program = Program { name: "mpirun.openmpi", package: "openmpi-bin" };

/// The figures of each work. The first is nanoseconds.
pub type Figures = BTreeMap<String, Vec<f64>>;

#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub enum Contender {
    /// So many nodes, which are on one host or use TCP.
    Tollfree {
        nodes: usize,
        is_remote: bool,
    },
    /// The name of some settings, and those.
    OpenMpi {
        name: &'static str,
        settings: &'static str,
        is_remote: bool,
    },
    Iceoryx,
}

impl fmt::Display for Contender {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Tollfree { nodes, .. } => write!(out, "{nodes} node{}", if *nodes == 1 { "" } else { "s" }),
            Self::OpenMpi { name, .. } => write!(out, "Open MPI, {name}"),
            Self::Iceoryx => out.write_str("iceoryx2"),
        }
    }
}

fn built(name: &str) -> PathBuf {
    Path::new(env!("CARGO_MANIFEST_DIR")).join("target/release").join(name)
}

impl Contender {
    /// tollfree's must be built first.
    pub fn build(self) -> Result<()> {
        match self {
            Self::Tollfree { .. } => crate::fabric::build_peer("job-peer"),
            Self::Iceoryx => crate::mem::build_iceoryx(),
            Self::OpenMpi { .. } => {
                let (mut compiler, source) =
                    (Command::new(MPICC.find()?), concat!(env!("CARGO_MANIFEST_DIR"), "/src/job/mpi.c"));
                ensure!(
                    compiler.args(["-O2", source, "-o"]).arg(built("mpi-peer")).status()?.success(),
                    "cannot build {source}"
                );
                Ok(())
            }
        }
    }

    pub fn measure(self, works: &[&str], time: Duration, cpus: [usize; 2]) -> Result<Figures> {
        let (seconds, expected) = (time.as_secs_f64().to_string(), 2 * time * works.len() as u32);
        let (output, crossed) = metered(|| match self {
            Self::Tollfree { nodes, is_remote } => {
                let start = |node: usize| {
                    let mut command = Command::new(built("job-peer"));
                    command.arg(&seconds).args(works).env("TOLLFREE_JOB", "bench");
                    command.env("TOLLFREE_NODE", node.to_string()).env("TOLLFREE_NODES", nodes.to_string());
                    if is_remote {
                        // The ports are free, because the network namespace is new.
                        command.env("TOLLFREE_ROOT", "127.0.0.1:7000").env("TOLLFREE_TRANSPORT", "fabric");
                        command.env("TOLLFREE_SECRET", "a-private-namespace").env("FI_PROVIDER", "tcp");
                    }
                    Process::start(&mut command, &[cpus[node.min(1)]])
                };
                let all = (0..nodes).map(start).collect::<Result<Vec<_>>>()?;
                all.into_iter().map(|node| node.finish(expected)).collect::<Result<String>>()
            }
            Self::OpenMpi { settings, .. } => {
                let mut command = Command::new(MPIRUN.find()?);
                command.args(["--allow-run-as-root", "-n", "2", "--bind-to", "core"]).args(settings.split_whitespace());
                Process::start(command.arg(built("mpi-peer")).arg(&seconds).args(works), &cpus)?.finish(expected)
            }
            Self::Iceoryx => Ok(format!("{} {}", works[0], crate::mem::iceoryx_frames(64, time, cpus)? / 2.0)),
        })?;
        if let Self::Tollfree { nodes: 2.., is_remote: true } | Self::OpenMpi { is_remote: true, .. } = self {
            ensure!(crossed > 200_000.0, "the bytes did not cross the loopback device");
        }
        let figures_of = |work: &&str| {
            let line = output.lines().find_map(|line| line.strip_prefix(*work)?.strip_prefix(' '));
            let figures = line.with_context(|| format!("no result in:\n{output}"))?.split(' ').map(str::parse);
            Ok((work.to_string(), figures.collect::<Result<_, _>>()?))
        };
        works.iter().map(figures_of).collect()
    }
}
