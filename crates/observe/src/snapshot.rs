//! The reading side: another process's counters at one moment.

use std::collections::BTreeMap;
use std::io;
use std::prelude::rust_2024::*;
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::Relaxed;

use crate::page::Page;
use crate::reason::Reason;
use crate::sockets::{Counter, Record, Sockets, Sums};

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

    fn of(get: impl Fn(Counter) -> u64) -> Self {
        Self {
            ring_in: get(Counter::RingIn),
            ring_out: get(Counter::RingOut),
            kernel_in: get(Counter::KernelIn),
            kernel_out: get(Counter::KernelOut),
            doorbells: get(Counter::Doorbells),
            spin_ns: get(Counter::Spin),
            spills: get(Counter::Spills),
        }
    }
}

impl Sums {
    /// The values of the counters.
    pub fn counts(&self) -> Counts {
        Counts::of(|counter| self.0[counter as usize])
    }

    /// How many connections have closed, by the reason that they were never promoted, or `None` if they were.
    pub fn closed(&self) -> Vec<(Option<Reason>, u64)> {
        let mut closed = BTreeMap::new();
        for (code, &count) in (0..).zip(&self.0[Counter::Spills as usize + 1..]).filter(|&(_, &count)| count > 0) {
            let sum: &mut u64 = closed.entry(Reason::from_code(code)).or_default();
            *sum = sum.saturating_add(count);
        }
        closed.into_iter().collect()
    }

    fn less(mut self, other: &[AtomicU64]) -> Self {
        self.0.iter_mut().zip(other).for_each(|(sum, part)| *sum = sum.saturating_sub(part.load(Relaxed)));
        self
    }

    fn plus(mut self, other: Self) -> Self {
        self.0.iter_mut().zip(other.0).for_each(|(sum, part)| *sum = sum.wrapping_add(part));
        self
    }
}

impl Sockets {
    /// The sums, with its children's reports, that are in no parent's page.
    pub fn unreported(&self) -> Sums {
        self.sums().less(&self.reported)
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
    /// The bytes of rings that count against `--max-memory`.
    pub memory: u64,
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
        Self::read(pages, |page| page.sums().less(&page.children))
    }

    /// Reads a process's pages, and counts in its children that have ended. `living` gives the pages of a page's other
    /// children.
    pub fn with_ended_children<'a>(
        pages: impl Iterator<Item = &'a Sockets> + Clone,
        living: impl Fn(&Sockets) -> Vec<&'a Sockets>,
    ) -> Option<Self> {
        Self::read(pages, |page| living(page).into_iter().fold(page.sums(), |sums, child| sums.less(&child.reported)))
    }

    fn read<'a>(pages: impl Iterator<Item = &'a Sockets> + Clone, sums: impl Fn(&Sockets) -> Sums) -> Option<Self> {
        let (first, sums) = (pages.clone().next()?, pages.clone().map(sums).reduce(Sums::plus)?);
        let connection = |row: &Record| {
            let (fd, reason) = row.status()?;
            Some(Connection { fd, reason, counts: Counts::of(|counter| row.get(counter)) })
        };
        Some(Self {
            off: first.switches.is_off(),
            spin: first.switches.may_spin(),
            memory: pages.clone().fold(0, |sum, page| sum.saturating_add(page.memory.load(Relaxed))),
            totals: sums.counts(),
            connections: pages.flat_map(Sockets::rows).filter_map(connection).collect(),
            closed: sums.closed(),
        })
    }
}
