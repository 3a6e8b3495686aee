//! The page of a launched process, version 2: its switches, a row for each connection, and its threads' events.
//!
//! A forked child **reports** its sums to its parent's page when it ends, so that a server's counts outlast its workers. A
//! reader may report on the child's behalf at any time, which saves the counts of one that is later killed. The child's
//! page remembers how far its reports have got, so each count moves once.

use core::sync::atomic::Ordering::Relaxed;
use core::sync::atomic::{AtomicU32, AtomicU64};

use crate::page::Layout;
use crate::reason::Reason;
use crate::tap::Tap;
use crate::trace::Trace;

const ROWS: usize = 1 << 17;
const OPEN: u64 = 1 << 63;
const COUNTERS: usize = 7;
const REASONS: usize = 64;

/// Every [`Counter`], and then how many connections have closed, by the code of their last reason.
#[derive(Clone, Copy, Debug)]
pub struct Sums(pub(crate) [u64; COUNTERS + REASONS]);

/// A launched process's counters.
#[derive(Debug)]
#[repr(C)]
pub struct Sockets {
    magic: AtomicU64,
    /// What `tollfree ctl` sets.
    pub switches: Switches,
    /// The sum of the closed connections' rows.
    pub(crate) closed: Record,
    rows_in_use: AtomicU64,
    /// How many connections have closed, by the code of their last reason. Zero is for those that were promoted.
    pub(crate) endings: [AtomicU64; REASONS],
    /// The bytes of rings that count against `--max-memory`.
    pub memory: AtomicU64,
    /// The inodes of this page's file and of its parent's, or zero.
    lineage: [AtomicU64; 2],
    /// What its children have reported, and what has been reported of this page, as in [`Sums`].
    pub(crate) children: [AtomicU64; COUNTERS + REASONS],
    pub(crate) reported: [AtomicU64; COUNTERS + REASONS],
    /// What `tollfree tap` follows.
    pub tap: Tap,
    rows: [Record; ROWS],
    /// What `tollfree trace` reads.
    pub trace: Trace,
}

#[allow(unsafe_code)] // Only this file knows the fields.
// SAFETY: it is `repr(C)`, holds only atomics, and starts with the magic.
unsafe impl Layout for Sockets {
    const NAME: &'static str = "tollfree-counters";
    const MAGIC: [u8; 8] = *b"tollcnt\x02";
    const MOST: usize = 3;
}

impl Sockets {
    /// The row for the connection with this index, unless the index is beyond the page.
    pub fn record(&self, index: usize) -> Option<&Record> {
        let record = self.rows.get(index)?;
        if self.rows_in_use.load(Relaxed) <= index as u64 {
            self.rows_in_use.fetch_max(index as u64 + 1, Relaxed);
        }
        Some(record)
    }

    /// Moves a closed connection's counts to the totals, and clears its row. Only one thread at a time may call this.
    pub fn retire(&self, record: &Record) {
        let code = record.ending();
        self.endings[code].store(self.endings[code].load(Relaxed).wrapping_add(1), Relaxed);
        record.status.store(0, Relaxed);
        for (own, sum) in record.counts.iter().zip(&self.closed.counts) {
            let count = own.load(Relaxed);
            own.store(0, Relaxed);
            sum.store(sum.load(Relaxed).wrapping_add(count), Relaxed);
        }
    }

    pub(crate) fn set_lineage(&self, inode: u64, parent: Option<&Self>) {
        self.lineage[0].store(inode, Relaxed);
        self.lineage[1].store(parent.map_or(0, |parent| parent.lineage[0].load(Relaxed)), Relaxed);
    }

    /// The inode of the page that this one reports to, by the process's own word.
    pub fn parent(&self) -> u64 {
        self.lineage[1].load(Relaxed)
    }

    /// Adds what has not been reported yet to the parent's page. If the process `is_ending`, so are its open connections.
    pub fn report_to(&self, parent: &Self, is_ending: bool) {
        let Sums(mut sums) = self.sums();
        for row in self.rows().iter().filter(|row| is_ending && row.status().is_some()) {
            sums[COUNTERS + row.ending()] = sums[COUNTERS + row.ending()].wrapping_add(1);
        }
        for ((sum, reported), total) in
            sums.into_iter().zip(&self.reported).zip(&parent.children).filter(|it| it.0.0 > 0)
        {
            total.fetch_add(sum.saturating_sub(reported.fetch_max(sum, Relaxed)), Relaxed);
        }
    }

    /// The sums of its own connections and of its children's reports. The closed rows are read first, so a sum that races
    /// with [`retire`](Self::retire) is too low for a moment, and not too high.
    pub(crate) fn sums(&self) -> Sums {
        let mut sums = self.children.each_ref().map(|sum| sum.load(Relaxed));
        let add = |(sum, count): (&mut u64, &AtomicU64)| *sum = sum.wrapping_add(count.load(Relaxed));
        sums.iter_mut().zip(self.closed.counts.iter().chain(&self.endings)).for_each(add);
        self.rows().iter().for_each(|row| sums.iter_mut().zip(&row.counts).for_each(add));
        Sums(sums)
    }

    pub(crate) fn rows(&self) -> &[Record] {
        &self.rows[..ROWS.min(self.rows_in_use.load(Relaxed) as usize)]
    }
}

/// What an operator can change in a running process. The process reads them on its way through a wrapper.
#[derive(Debug, Default)]
#[repr(C)]
pub struct Switches {
    /// `OFF` and `TAPPED`, in one word, so that the fast path tests both at once.
    diverted: AtomicU32,
    no_spin: AtomicU32,
}

impl Switches {
    const OFF: u32 = 1;
    const TAPPED: u32 = 2;

    /// On, and free to spin.
    pub const fn new() -> Self {
        Self { diverted: AtomicU32::new(0), no_spin: AtomicU32::new(0) }
    }

    /// Whether all bytes are to go through the kernel.
    #[inline]
    pub fn is_off(&self) -> bool {
        self.diverted.load(Relaxed) & Self::OFF != 0
    }

    /// Whether a tap may be listening.
    #[inline]
    pub fn is_tapped(&self) -> bool {
        self.diverted.load(Relaxed) & Self::TAPPED != 0
    }

    /// Whether it is off or tapped.
    #[inline]
    pub fn is_diverted(&self) -> bool {
        self.diverted.load(Relaxed) != 0
    }

    /// Whether a waiting thread may spin or yield before it sleeps.
    #[inline]
    pub fn may_spin(&self) -> bool {
        self.no_spin.load(Relaxed) == 0
    }

    /// Sets what [`is_off`](Self::is_off) says.
    pub fn set_off(&self, off: bool) {
        self.set(Self::OFF, off);
    }

    /// Sets what [`is_tapped`](Self::is_tapped) says.
    pub fn set_tapped(&self, tapped: bool) {
        self.set(Self::TAPPED, tapped);
    }

    fn set(&self, bit: u32, is_on: bool) {
        let _ = if is_on { self.diverted.fetch_or(bit, Relaxed) } else { self.diverted.fetch_and(!bit, Relaxed) };
    }

    /// Sets what [`may_spin`](Self::may_spin) says.
    pub fn set_spin(&self, spin: bool) {
        self.no_spin.store((!spin).into(), Relaxed);
    }
}

/// What is counted for each connection. The value is its place in the row.
#[derive(Clone, Copy, Debug)]
pub enum Counter {
    /// Bytes read from the ring.
    RingIn,
    /// Bytes written to the ring.
    RingOut,
    /// Bytes read from the kernel.
    KernelIn,
    /// Bytes written to the kernel.
    KernelOut,
    /// System calls made to wake the peer.
    Doorbells,
    /// Nanoseconds that a thread spun or yielded before it next used this connection.
    Spin,
    /// Writes that went to the kernel because the ring was full.
    Spills,
}

/// One connection's row. One thread at a time writes it.
#[derive(Debug, Default)]
#[repr(C, align(64))]
pub struct Record {
    /// The descriptor, the reason's code << 32, and `OPEN`.
    status: AtomicU64,
    counts: [AtomicU64; COUNTERS],
}

impl Record {
    /// Adds to a counter.
    #[inline]
    pub fn add(&self, counter: Counter, amount: usize) {
        self.counts[counter as usize].store(self.get(counter).wrapping_add(amount as u64), Relaxed);
    }

    #[inline]
    pub(crate) fn get(&self, counter: Counter) -> u64 {
        self.counts[counter as usize].load(Relaxed)
    }

    /// How many bytes have been written, or read, by either route.
    pub fn position(&self, is_write: bool) -> u64 {
        let routes =
            if is_write { [Counter::RingOut, Counter::KernelOut] } else { [Counter::RingIn, Counter::KernelIn] };
        self.get(routes[0]).wrapping_add(self.get(routes[1]))
    }

    /// Shows the connection as open, and either promoted or in the kernel for a reason.
    pub fn describe(&self, fd: i32, reason: Option<Reason>) {
        let code = reason.map_or(0, |reason| reason as u64);
        self.status.store(OPEN | code << 32 | u64::from(fd as u32), Relaxed);
    }

    /// The code under which its connection would count if it closed now.
    fn ending(&self) -> usize {
        let promoted = self.get(Counter::RingIn) > 0 || self.get(Counter::RingOut) > 0;
        self.status().and_then(|(_, reason)| reason).filter(|_| !promoted).map_or(0, |why| why as usize)
    }

    /// What `describe` was given, if the connection is open.
    pub(crate) fn status(&self) -> Option<(i32, Option<Reason>)> {
        let status = self.status.load(Relaxed);
        (status & OPEN != 0).then(|| (status as i32, Reason::from_code((status >> 32) as u8)))
    }
}
