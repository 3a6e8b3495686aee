//! One measurement, in a fresh process.

use std::process::Command;
use std::time::Duration;

use anyhow::{Context, Result, ensure};
use serde::{Deserialize, Serialize};

use super::{bare, library, outside};
use crate::harness::{Process, stats};

#[derive(Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
pub enum Contender {
    // Half of a ping-pong.
    Send,
    Notify {
        sleeps: bool,
    },
    BarePingPong,
    BareWakeUp,
    Ucx,
    // One copy.
    BulkSend,
    BulkFetch,
    Memcpy,
    // One message, asked for and put in its place, and perhaps `read` there.
    Redirected {
        read: bool,
    },
    Buffered {
        read: bool,
    },
    // One round trip.
    Rpc {
        sleeps: bool,
    },
    Iceoryx,
    UnixSocket,
    /// The time for each call, when this many fibers share a client.
    Fibers(usize),
}

impl Contender {
    pub fn name(self) -> &'static str {
        match self {
            Self::Send => "send, polled",
            Self::Notify { sleeps: false } => "notify",
            Self::Notify { sleeps: true } => "notify, asleep",
            Self::BarePingPong => "bare ping-pong",
            Self::BareWakeUp => "bare wake-up",
            Self::Ucx => "ucp_put_lat",
            Self::BulkSend => "send",
            Self::BulkFetch => "fetch",
            Self::Memcpy => "memcpy",
            Self::Redirected { read: false } => "redirected",
            Self::Redirected { read: true } => "redirected, read",
            Self::Buffered { read: false } => "default buffer",
            Self::Buffered { read: true } => "default buffer, read",
            Self::Rpc { sleeps: false } => "rpc",
            Self::Rpc { sleeps: true } => "rpc, asleep",
            Self::Iceoryx => "iceoryx2",
            Self::UnixSocket => "Unix socket",
            Self::Fibers(1) => "rpc, on a fiber",
            Self::Fibers(_) => "rpc, many fibers",
        }
    }

    fn sleeps(self) -> bool {
        matches!(self, Self::Notify { sleeps: true } | Self::Rpc { sleeps: true } | Self::BareWakeUp)
    }
}

#[derive(Clone, Copy, Serialize, Deserialize)]
pub struct Trial {
    pub contender: Contender,
    /// At least 8, and a multiple of it.
    pub size: usize,
    pub time: Duration,
    pub cpus: [usize; 2],
}

impl Trial {
    /// Nanoseconds.
    pub(super) fn measure(self, is_isolated: bool) -> Result<f64> {
        let mut command = match self.contender {
            Contender::Ucx => return outside::ucx(self, is_isolated),
            Contender::Iceoryx => return outside::iceoryx(self),
            _ => Command::new(std::env::current_exe()?),
        };
        command.arg("mem-trial").arg(serde_json::to_string(&self)?);
        command.env("TOLLFREE_SPIN", if self.contender.sleeps() { "off" } else { "auto" });
        last_figure(&Process::start(&mut command, &[])?.finish(self.time)?)
    }

    /// The other side of `measure`.
    pub fn run(self) -> Result<()> {
        let nanos = match self.contender {
            Contender::Send => library::send(self)? / 2.0,
            Contender::Notify { .. } => library::notify(self)? / 2.0,
            Contender::BarePingPong => bare::ping_pong(self)? / 2.0,
            Contender::BareWakeUp => bare::wake_up(self)? / 2.0,
            Contender::BulkSend | Contender::BulkFetch => library::bulk(self)?,
            Contender::Memcpy => bare::memcpy(self)?,
            Contender::Redirected { read } => library::deliver(self, true, read)?,
            Contender::Buffered { read } => library::deliver(self, false, read)?,
            Contender::Rpc { .. } | Contender::Fibers(_) => library::rpc(self)?,
            Contender::UnixSocket => bare::unix_socket(self)?,
            Contender::Ucx | Contender::Iceoryx => anyhow::bail!("that is another program"),
        };
        println!("{nanos}");
        Ok(())
    }

    /// The mean nanoseconds of `operation`, after a warm-up. It is told how many times it has been called.
    pub(super) fn time(self, mut operation: impl FnMut(u64) -> Result<()>) -> Result<f64> {
        /// The harness reads the clock twice in 31 calls, which would swamp the shortest copies.
        const BATCH: u64 = 16;
        let (batch, mut count) = (if self.size <= 4096 { BATCH } else { 1 }, 0);
        let mut run = || {
            (0..batch).try_for_each(|_| {
                count += 1;
                operation(count)
            })
        };
        stats::repeat(self.time / 10, &mut run)?;
        let mean = stats::repeat(self.time, run)?.mean_ns / batch as f64;
        if self.contender.sleeps() {
            let sleeps = sleeps_so_far()?;
            ensure!(2 * sleeps >= count, "it slept only {sleeps} times in {count} round trips");
        }
        Ok(mean)
    }
}

fn sleeps_so_far() -> Result<u64> {
    let status = std::fs::read_to_string("/proc/thread-self/status")?;
    let count = status.lines().find_map(|line| line.strip_prefix("voluntary_ctxt_switches:"));
    Ok(count.context("no count of context switches")?.trim().parse()?)
}

/// The last line that is a number. Warnings may follow it.
pub fn last_figure(output: &str) -> Result<f64> {
    output.lines().rev().find_map(|line| line.parse().ok()).with_context(|| format!("no result in:\n{output}"))
}
