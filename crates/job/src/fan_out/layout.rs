//! A writer's region, and the greeting that describes it.
//!
//! ```text
//!  | state, pulse | an entry for each of the last `depth` frames | slots |
//! ```
//!
//! Frame number `n` has entry `n % depth`: a **stamp**, which is `n + 1`, and a **place**, which is its slot and its
//! length. A frame whose entry has been taken over is **retired**. A reader's word is its cursor, times two, plus one
//! while it has **pinned** the frame at the cursor.
//!
//! ```text
//!   reader: pin, fence, check that the entry is unchanged      writer: retire, fence, check that no reader has a pin
//! ```
//!
//! So a slot is never used again under a reader. There is a slot for every possible pin, and only those that have been
//! used take memory.

use std::io::{Error, ErrorKind, Result};
use std::sync::atomic::AtomicU64;

use tollfree_rma::port::HOST_WIDE;

use crate::cause::invalid;
use crate::words::{self, VERSION};

pub const MAX_READERS: usize = 1024;
const MAX_DEPTH: usize = 1 << 15;
const MAX_FRAME: usize = 1 << 30;
/// How many retired slots may wait, so that short frames share one look at the readers' words.
const MAX_BATCH: usize = 32;
const LINE: usize = 64;

/// The state's values besides zero: no more frames will come, since the writer has ended or is lost to the relay.
pub const ENDED: u64 = 1;
pub const LOST: u64 = 2;
/// The place of a frame that a mirror never got.
pub const HOLE: u64 = u64::MAX;

/// What happens when a reader is as many frames behind as the writer keeps.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum SlowReader {
    /// The writer's next loan waits for it.
    HoldsBack,
    /// The writer goes on, and the reader is told how many frames it has [missed](crate::Frame::missed).
    Misses,
}

#[derive(Clone, Copy, Debug)]
pub struct Layout {
    /// No other writer has it.
    pub id: u64,
    pub frame_len: usize,
    pub depth: u64,
    pub slow_reader: SlowReader,
}

/// The length of a layout and a first cursor, as they travel.
pub const GREETING: usize = 6 * 8;

impl Layout {
    pub fn new(id: u64, frame_len: usize, depth: usize, slow_reader: SlowReader) -> Result<Self> {
        if !(1..=MAX_FRAME).contains(&frame_len) {
            return Err(invalid(format!("a frame has from 1 to {MAX_FRAME} bytes, not {frame_len}")));
        }
        if !(1..=MAX_DEPTH).contains(&depth) {
            return Err(invalid(format!("a writer keeps from 1 to {MAX_DEPTH} frames, not {depth}")));
        }
        Ok(Self { id, frame_len, depth: depth as u64, slow_reader })
    }

    pub fn greeting(&self, cursor: u64) -> Vec<u8> {
        let holds_back = self.slow_reader == SlowReader::HoldsBack;
        words::pack(&[VERSION, self.id, self.frame_len as u64, self.depth, holds_back.into(), cursor])
    }

    pub fn from_greeting(mut bytes: &[u8]) -> Result<(Self, u64)> {
        let [version, id, frame_len, depth, holds_back, cursor] = words::take(&mut bytes)?;
        if version != VERSION {
            let why = format!("the name is no publisher's, or not one that speaks version {VERSION} of the protocol");
            return Err(Error::new(ErrorKind::Unsupported, why));
        }
        let slow_reader = if holds_back == 1 { SlowReader::HoldsBack } else { SlowReader::Misses };
        Ok((Self::new(id, frame_len as usize, depth as usize, slow_reader).map_err(|_| words::garbage())?, cursor))
    }

    pub fn region_name(&self) -> String {
        format!("{HOST_WIDE}{:016x}", self.id)
    }

    pub fn mirror_name(&self, generation: usize) -> String {
        format!("{}.mirror{generation}", self.region_name())
    }

    #[inline]
    fn stride(&self) -> usize {
        self.frame_len.next_multiple_of(LINE)
    }

    pub fn batch(&self) -> usize {
        ((64 << 10) / self.stride()).clamp(1, MAX_BATCH)
    }

    #[inline]
    pub fn slots(&self) -> usize {
        self.depth as usize + MAX_READERS + MAX_BATCH + 1
    }

    #[inline]
    pub fn offset_of(&self, slot: usize) -> usize {
        (2 * LINE * (1 + self.depth as usize)).next_multiple_of(4096) + slot * self.stride()
    }

    pub fn size(&self) -> usize {
        self.offset_of(self.slots())
    }
}

/// One process's mapping of a writer's region. A reader may only load from it, and only with `Relaxed`.
pub struct View {
    pub layout: Layout,
    start: *mut u8,
}

// SAFETY: it points at shared memory, which belongs to no thread.
unsafe impl Send for View {}
// SAFETY: a shared reference gives out only pointers, and references to atomics.
unsafe impl Sync for View {}

impl View {
    /// # Safety
    ///
    /// `start` must be the start of a region of the layout's size, which stays mapped for as long as this is used.
    pub unsafe fn new(layout: Layout, start: *mut u8) -> Self {
        Self { layout, start }
    }

    #[inline]
    pub fn state(&self) -> &AtomicU64 {
        // SAFETY: it is the region's first word.
        unsafe { &*self.start.cast() }
    }

    /// A count that changes for as long as a mirror's relay runs. It orders nothing.
    pub fn pulse(&self) -> &AtomicU64 {
        // SAFETY: it starts the region's second line, which lies before the first entry.
        unsafe { &*self.start.add(LINE).cast() }
    }

    /// A frame's stamp and place.
    #[inline]
    pub fn entry(&self, number: u64) -> &[AtomicU64; 2] {
        // SAFETY: the entries lie between the state and the first slot, and are aligned.
        unsafe { &*self.start.add(2 * LINE * (1 + (number % self.layout.depth) as usize)).cast() }
    }

    /// The bytes at a place, if they lie within one slot.
    #[inline]
    pub fn bytes(&self, place: u64) -> Option<*mut [u8]> {
        let (slot, len) = ((place >> 32) as usize, place as u32 as usize);
        (slot < self.layout.slots() && len <= self.layout.frame_len)
            .then(|| std::ptr::slice_from_raw_parts_mut(self.start.wrapping_add(self.layout.offset_of(slot)), len))
    }
}

#[inline]
pub fn place(slot: usize, len: usize) -> u64 {
    (slot as u64) << 32 | len as u64
}
