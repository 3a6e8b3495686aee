//! A process and its children: stopping and killing them, and what they hold.

use std::os::fd::OwnedFd;
use std::os::unix::process::CommandExt;
use std::{fs, iter, process::Command, time::Duration};

use anyhow::{Context, Result};
use rustix::event::{PollFd, PollFlags, Timespec, poll};
use rustix::process::{Pid, PidfdFlags, Signal, pidfd_open, pidfd_send_signal};
use serde::{Deserialize, Serialize};

use crate::harness::{Process, Program, wait_until};

const PRLIMIT: Program = Program { name: "prlimit", package: "util-linux" };
/// Each process's limit, soft and hard, so that internal descriptors compete with the program's.
pub const DESCRIPTORS: usize = 80;

/// Lowers the limit of a running process, which belongs to `user` if not to us.
///
/// By then a server has sized itself for more, so it will really meet `EMFILE`. And its counters lie above the new
/// limit, so they are not given up and `ctl` goes on working.
pub fn limit_descriptors(pid: u32, user: Option<u32>) -> Result<()> {
    let mut command = Command::new(PRLIMIT.find()?);
    command.args([format!("--pid={pid}"), format!("--nofile={DESCRIPTORS}")]);
    if let Some(user) = user {
        command.uid(user).gid(user);
    }
    Process::start(&mut command, &[])?.finish(Duration::ZERO).map(drop)
}

/// The value of a line of /proc/PID/status.
fn status(pid: u32, name: &str) -> Option<String> {
    let status = fs::read_to_string(format!("/proc/{pid}/status")).ok()?;
    Some(status.lines().find_map(|line| line.strip_prefix(name))?.split_whitespace().next()?.into())
}

/// Those of all its threads.
pub fn children(parent: u32) -> Vec<u32> {
    let threads = fs::read_dir(format!("/proc/{parent}/task")).into_iter().flatten().flatten();
    let lists: String = threads.filter_map(|thread| fs::read_to_string(thread.path().join("children")).ok()).collect();
    lists.split_whitespace().filter_map(|pid| pid.parse().ok()).collect()
}

fn pidfd(pid: u32) -> Result<OwnedFd> {
    Ok(pidfd_open(Pid::from_raw(pid as i32).context("a process has the id 0")?, PidfdFlags::empty())?)
}

pub fn hang_up(pid: u32) -> Result<()> {
    Ok(pidfd_send_signal(pidfd(pid)?, Signal::HUP)?)
}

/// Stopped processes, which go on when this is dropped.
pub struct Stopped(Vec<OwnedFd>);

impl Stopped {
    pub fn new(parent: &Process) -> Result<Self> {
        let mut stopped = Self(Vec::new());
        // A stopped parent neither forks nor reaps, so the list of its children holds.
        stopped.add(parent.id())?;
        children(parent.id()).into_iter().try_for_each(|child| stopped.add(child))?;
        Ok(stopped)
    }

    fn add(&mut self, pid: u32) -> Result<()> {
        let pidfd = pidfd(pid)?;
        pidfd_send_signal(&pidfd, Signal::STOP)?;
        self.0.push(pidfd);
        wait_until("a process to stop", || Ok(matches!(status(pid, "State:").as_deref(), Some("T" | "Z") | None)))
    }

    /// None of them sees another die, so none sends its clients an error message.
    pub fn kill(self) -> Result<()> {
        for pidfd in self.0.iter().rev() {
            pidfd_send_signal(pidfd, Signal::KILL)?;
        }
        let has_ended = |pidfd| poll(&mut [PollFd::new(pidfd, PollFlags::IN)], Some(&Timespec::default())) == Ok(1);
        wait_until("killed processes to end", || Ok(self.0.iter().all(has_ended)))
    }
}

impl Drop for Stopped {
    fn drop(&mut self) {
        for pidfd in &self.0 {
            // Fails only if it has ended.
            let _ = pidfd_send_signal(pidfd, Signal::CONT);
        }
    }
}

/// Sums over a process and its children.
#[derive(Clone, Copy, Default, Serialize, Deserialize)]
pub struct Footprint {
    pub descriptors: u64,
    pub mappings: u64,
    /// Those of the mappings that hold a connection's rings.
    pub rings: u64,
    /// Resident anonymous and shared memory.
    pub kibibytes: u64,
}

impl Footprint {
    pub fn of(parent: &Process) -> Result<Self> {
        let own = Self::of_one(parent.id()).with_context(|| format!("cannot inspect process {}", parent.id()))?;
        // A child may end at any moment.
        let all = iter::once(own).chain(children(parent.id()).into_iter().filter_map(Self::of_one));
        Ok(all.fold(Self::default(), |sum, one| Self {
            descriptors: sum.descriptors + one.descriptors,
            mappings: sum.mappings + one.mappings,
            rings: sum.rings + one.rings,
            kibibytes: sum.kibibytes + one.kibibytes,
        }))
    }

    fn of_one(pid: u32) -> Option<Self> {
        let resident = |kind| status(pid, kind)?.parse::<u64>().ok();
        let maps = fs::read_to_string(format!("/proc/{pid}/maps")).ok()?;
        Some(Self {
            descriptors: fs::read_dir(format!("/proc/{pid}/fd")).ok()?.count() as u64,
            mappings: maps.lines().count() as u64,
            rings: maps.matches("memfd:tollfree-ring").count() as u64,
            kibibytes: resident("RssAnon:")? + resident("RssShmem:")?,
        })
    }
}
