//! The counters' layout, version 1: 64-byte rows of eight native 64-bit words.
//!
//! | row | word 0 | words 1 to 5 | word 6 |
//! |---|---|---|---|
//! | 0 | magic and version | the counters, summed over closed connections | rows in use |
//! | 1.. | status: descriptor, reason << 32, 1 << 63 while open | the counters | unused |
//!
//! Every access is relaxed: a counter orders nothing, and a reader may see a row in mid-change.

use std::sync::atomic::{AtomicU64, Ordering::Relaxed};

use crate::Reason;

pub(crate) const NAME: &str = "tollfree-counters";
pub(crate) const MAGIC: u64 = u64::from_le_bytes(*b"tollcnt\x01");
pub(crate) const WORDS: usize = 8;
pub(crate) const ROWS: usize = 1 << 17;
pub(crate) const ROWS_IN_USE: usize = 6;
pub(crate) const OPEN: u64 = 1 << 63;

/// What is counted for each connection. The value is its word in the row.
#[derive(Clone, Copy, Debug)]
pub enum Counter {
    /// Bytes read from the ring.
    RingIn = 1,
    /// Bytes written to the ring.
    RingOut = 2,
    /// Bytes read from the kernel.
    KernelIn = 3,
    /// Bytes written to the kernel.
    KernelOut = 4,
    /// System calls made to wake the peer.
    Doorbells = 5,
}

/// One connection's row. One thread at a time writes it.
#[derive(Debug, Default)]
#[repr(C, align(64))]
pub struct Record(pub(crate) [AtomicU64; WORDS]);

impl Record {
    /// A row that belongs to no page, for counts that nobody will read.
    pub const fn detached() -> Self {
        Self([const { AtomicU64::new(0) }; WORDS])
    }

    /// Adds to a counter.
    #[inline]
    pub fn add(&self, counter: Counter, amount: usize) {
        let word = &self.0[counter as usize];
        word.store(word.load(Relaxed).wrapping_add(amount as u64), Relaxed);
    }

    /// Shows the connection as open, and either promoted or in the kernel for a reason.
    pub fn describe(&self, fd: i32, reason: Option<Reason>) {
        let code = reason.map_or(0, |reason| reason as u64);
        self.0[0].store(OPEN | code << 32 | u64::from(fd as u32), Relaxed);
    }
}
