//! What must be gone once a scene's programs have ended.

use std::fs;
use std::path::Path;
use std::process::{self, Command};
use std::time::Duration;

use anyhow::{Context, Result, ensure};
use rustix::process::{WaitOptions, getpid, set_child_subreaper, wait};

use super::network::Network;
use super::{Scene, family};
use crate::harness::{Process, wait_until};

/// Makes each orphan, such as a relay, this process's child.
pub fn adopt_orphans() -> Result<()> {
    Ok(set_child_subreaper(Some(getpid()))?)
}

pub fn check(scene: &Scene, network: Network) -> Result<()> {
    for folder in network.folders() {
        // A killed process's names stay until the next `run`.
        let mut run = Command::new(&scene.launcher);
        Process::start(run.args(["run", "--rendezvous"]).arg(folder).args(["--", "true"]), &[])?
            .finish(Duration::ZERO)?;
        let names = names(folder)?;
        ensure!(names.is_empty(), "the rendezvous folder still has {names:?}");
    }
    drop(network);
    let no_orphan_runs = || loop {
        match wait(WaitOptions::NOHANG) {
            Ok(Some(_)) => {}
            outcome => break Ok(outcome.is_err()),
        }
    };
    wait_until("the scene's last process to end", no_orphan_runs).with_context(|| {
        let name = |pid| fs::read_to_string(format!("/proc/{pid}/comm")).unwrap_or_default();
        format!("left are {:?}", Vec::from_iter(family::children(process::id()).into_iter().map(name)))
    })?;
    // The scene has an IPC namespace of its own, and the table's first line is its heading.
    let segments = fs::read_to_string("/proc/sysvipc/shm")?;
    ensure!(segments.lines().count() == 1, "shared memory is left:\n{segments}");
    Ok(())
}

fn names(folder: &Path) -> Result<Vec<String>> {
    fs::read_dir(folder)?.map(|entry| Ok(entry?.file_name().to_string_lossy().into_owned())).collect()
}
