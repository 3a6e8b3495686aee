//! A copy of a process's socket traffic, for `tollfree tap`.
//!
//! The copy is a queue of records in the process's **private** memory, and the page has only its address and indices. The
//! tap reads it through `/proc/PID/mem`, so the kernel lets only someone who may trace the process see a byte.
//!
//! ```text
//!   tail: the tap has read this far          head: the process has written this far
//!     v                                        v
//!     [Header|payload][Header|payload][Header|…]      indices count bytes, and wrap at CAPACITY
//! ```
//!
//! The process never waits: what does not fit is left out, and the positions in later headers show the gap. The tap holds a
//! **lease**. Once that runs out, the process discards the queue's pages and returns to its fast path.

use core::sync::atomic::AtomicU64;
use core::sync::atomic::Ordering::{Acquire, Relaxed, Release, SeqCst};

/// The size of the queue.
pub const CAPACITY: usize = 4 << 20;
/// Room for a `sockaddr_un`, and so for any socket's name.
pub const NAME: usize = 112;

/// What precedes the bytes of one read or write.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Header {
    /// When the call ended, in nanoseconds on the wall clock.
    pub time: u64,
    /// The socket's inode.
    pub inode: u64,
    /// How many bytes this process had moved on the socket, in this direction, before the call, if it counts them.
    pub position: Option<u64>,
    /// How many bytes follow. The call may have moved more.
    pub size: u64,
    /// Whether the call was a write.
    pub is_write: bool,
    /// The socket's own name and its peer's, as the kernel gives them, and then zeros.
    pub names: [[u8; NAME]; 2],
}

impl Header {
    const WORDS: usize = 5;
    /// Its size in the queue.
    pub const SIZE: usize = 8 * Self::WORDS + 2 * NAME;

    /// Its form in the queue.
    pub fn encode(&self) -> [u8; Self::SIZE] {
        let position = self.position.unwrap_or(u64::MAX);
        let words = [self.time, self.inode, position, self.size, self.is_write.into()].map(u64::to_ne_bytes);
        let mut bytes = [0; Self::SIZE];
        let parts = words.as_flattened().iter().chain(self.names.as_flattened());
        bytes.iter_mut().zip(parts).for_each(|(byte, part)| *byte = *part);
        bytes
    }

    /// Takes a record off the front of some bytes, if a whole one is there.
    pub fn split<'a>(bytes: &mut &'a [u8]) -> Option<(Self, &'a [u8])> {
        let word = |index: usize| bytes.get(8 * index..)?.first_chunk().copied().map(u64::from_ne_bytes);
        let name = |index: usize| bytes.get(8 * Self::WORDS + NAME * index..)?.first_chunk().copied();
        let (time, inode, position, size, is_write) = (word(0)?, word(1)?, word(2)?, word(3)?, word(4)? != 0);
        let position = (position != u64::MAX).then_some(position);
        let header = Self { time, inode, position, size, is_write, names: [name(0)?, name(1)?] };
        let payload;
        (payload, *bytes) = bytes.get(Self::SIZE..)?.split_at_checked(size as usize)?;
        Some((header, payload))
    }
}

/// The page's part of the queue. Neither side trusts it for more than the order of the records.
#[derive(Debug)]
#[repr(C, align(64))]
pub struct Tap {
    /// When the lease ends, on the wall clock.
    pub(crate) until: AtomicU64,
    /// A number that the newest tap chose.
    owner: AtomicU64,
    address: AtomicU64,
    head: AtomicU64,
    tail: AtomicU64,
    /// The process has discarded the bytes before this index.
    discarded: AtomicU64,
    /// The bytes that were moved under a lease, and that no row of counters has.
    without_row: AtomicU64,
}

/// The process's side, which [`recorder`](crate::recorder) calls. One thread at a time may change the queue.
impl Tap {
    /// Counts bytes that no row counts, so that a tap knows if it has missed them.
    pub fn count_without_row(&self, bytes: usize) {
        self.without_row.fetch_add(bytes as u64, Relaxed);
    }

    /// Whether the lease still holds at this time.
    pub(crate) fn is_leased(&self, now: u64) -> bool {
        now <= self.until.load(Relaxed)
    }

    /// The index of the next record, and how many bytes are free from there.
    pub(crate) fn room(&self) -> (usize, usize) {
        // Acquire: pairs with `release`, so the tap has copied what is now overwritten.
        let (head, tail) = (self.head.load(Relaxed), self.tail.load(Acquire).max(self.discarded.load(Relaxed)));
        (head as usize, CAPACITY.saturating_sub(head.wrapping_sub(tail) as usize))
    }

    /// Shows the records up to `head`, in the queue at `address`.
    pub(crate) fn publish(&self, address: usize, head: usize) {
        self.address.store(address as u64, Relaxed);
        // Release: pairs with `unread`.
        self.head.store(head as u64, Release);
    }

    /// Call this before the queue's pages are freed.
    pub(crate) fn discard(&self) {
        // Sequentially consistent: pairs with the fence in `release`, so a tap that copied a freed page sees this.
        self.discarded.store(self.head.load(Relaxed), SeqCst);
    }
}

/// The tap's side.
#[cfg(feature = "std")]
impl Tap {
    /// Takes the queue over from any other tap. Returns the index to read from, which is after the records that another
    /// tap has asked for. A child that has only inherited its lease keeps its records.
    pub fn claim(&self, owner: u64) -> u64 {
        let start = if self.owner.swap(owner, SeqCst) == 0 { 0 } else { self.head.load(Relaxed) };
        self.tail.store(start, Relaxed);
        start
    }

    /// The sum of what [`count_without_row`](Self::count_without_row) was given.
    pub fn without_row(&self) -> u64 {
        self.without_row.load(Relaxed)
    }

    /// Whether no tap has ever claimed it.
    pub fn is_unclaimed(&self) -> bool {
        self.is_owned_by(0)
    }

    /// Whether that tap still has it.
    pub fn is_owned_by(&self, owner: u64) -> bool {
        self.owner.load(Relaxed) == owner
    }

    /// Has calls recorded until this time, while the page's [switch](crate::Switches::set_tapped) is on. Zero stops it.
    pub fn lease(&self, until: u64) {
        self.until.store(until, Relaxed);
    }

    /// The queue's address, and the indices of what has not been read or discarded from `tail` on.
    pub fn unread(&self, tail: u64) -> (u64, core::ops::Range<u64>) {
        // Acquire: pairs with `publish`.
        let head = self.head.load(Acquire);
        let start = tail.max(self.discarded.load(Relaxed));
        let is_sound = head.checked_sub(start).is_some_and(|size| size <= CAPACITY as u64);
        (self.address.load(Relaxed), if is_sound { start..head } else { head..head })
    }

    /// Frees a stretch that `owner` has just copied. Returns whether the copy is whole.
    pub fn release(&self, owner: u64, copied: core::ops::Range<u64>) -> bool {
        // Sequentially consistent: pairs with `discard` and with `claim`, each of which comes before the bytes can change.
        core::sync::atomic::fence(SeqCst);
        if !self.is_owned_by(owner) {
            return false;
        }
        let is_whole = self.discarded.load(Relaxed) <= copied.start;
        // Release: pairs with `room`.
        self.tail.store(copied.end, Release);
        is_whole
    }
}
