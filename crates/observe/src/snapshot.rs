//! The reading side: another process's counters at one moment.

use std::io;
use std::prelude::rust_2024::*;
use std::sync::atomic::Ordering::Relaxed;

use crate::page::Page;
use crate::reason::Reason;
use crate::sockets::{Counter, Record, Sockets};

/// The values of every [`Counter`].
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct Counts {
    /// Bytes read from rings.
    pub ring_in: u64,
    /// Bytes written to rings.
    pub ring_out: u64,
    /// Bytes read from the kernel.
    pub kernel_in: u64,
    /// Bytes written to the kernel.
    pub kernel_out: u64,
    /// System calls made to wake a peer.
    pub doorbells: u64,
    /// Nanoseconds spent spinning.
    pub spin_ns: u64,
    /// Writes that found the ring full, and went to the kernel.
    pub spills: u64,
}

impl Counts {
    /// The bytes that rings carried, either way.
    pub fn by_ring(&self) -> u64 {
        self.ring_in.saturating_add(self.ring_out)
    }

    /// The bytes that the kernel carried, either way.
    pub fn by_kernel(&self) -> u64 {
        self.kernel_in.saturating_add(self.kernel_out)
    }

    fn sum<'a>(rows: impl Iterator<Item = &'a Record> + Clone) -> Self {
        let sum = |counter| rows.clone().fold(0, |sum: u64, row| sum.wrapping_add(row.get(counter)));
        Self {
            ring_in: sum(Counter::RingIn),
            ring_out: sum(Counter::RingOut),
            kernel_in: sum(Counter::KernelIn),
            kernel_out: sum(Counter::KernelOut),
            doorbells: sum(Counter::Doorbells),
            spin_ns: sum(Counter::Spin),
            spills: sum(Counter::Spills),
        }
    }
}

/// An open connection that the process has used.
#[derive(Clone, Copy, Debug)]
#[non_exhaustive]
pub struct Connection {
    /// One of its descriptor numbers.
    pub fd: i32,
    /// Why it is in the kernel, or `None` if it is promoted.
    pub reason: Option<Reason>,
    /// What it has carried.
    pub counts: Counts,
}

/// A process's counters.
#[derive(Clone, Debug, Default)]
#[non_exhaustive]
pub struct Snapshot {
    /// Whether it is switched off.
    pub off: bool,
    /// Whether it may spin.
    pub spin: bool,
    /// The sum over all connections, closed ones too.
    pub totals: Counts,
    /// The open connections.
    pub connections: Vec<Connection>,
    /// How many connections have closed, by the reason that they were never promoted, or `None` if they were.
    pub closed: Vec<(Option<Reason>, u64)>,
}

impl Snapshot {
    /// Reads a process's counters. `None` means that it keeps none: it is not launched, or has used no socket.
    pub fn of(pid: u32) -> io::Result<Option<Self>> {
        Ok(Self::take(Page::<Sockets>::find(pid)?.iter().map(|found| &*found.page)))
    }

    /// Reads a process's pages, if there are any. The preloaded library and the runtime of fibers each have one.
    pub fn take<'a>(pages: impl Iterator<Item = &'a Sockets> + Clone) -> Option<Self> {
        let (first, rows) = (pages.clone().next()?, pages.clone().flat_map(Sockets::rows));
        let connection = |row: &Record| {
            let (fd, reason) = row.status()?;
            Some(Connection { fd, reason, counts: Counts::sum([row].into_iter()) })
        };
        let ended =
            |code: usize| pages.clone().fold(0, |sum: u64, page| sum.wrapping_add(page.endings[code].load(Relaxed)));
        let endings = (0..first.endings.len()).map(|code| (Reason::from_code(code as u8), ended(code)));
        Some(Self {
            off: first.switches.is_off(),
            spin: first.switches.may_spin(),
            totals: Counts::sum(rows.clone().chain(pages.clone().map(|page| &page.closed))),
            connections: rows.filter_map(connection).collect(),
            closed: endings.filter(|&(_, count)| count > 0).collect(),
        })
    }
}
