//! The memory of one direct transfer.

#![allow(unsafe_code)] // `madvise`.

use std::ops::{Deref, DerefMut};

use rustix::mm::{Advice, madvise};

/// The usual size of a huge page, which the kernel pins in one step and gives to the device in one piece.
pub const BLOCK: usize = 2 << 20;
/// A direct transfer starts at a multiple of this, the largest block size of a Linux file system.
pub const ALIGNMENT: u64 = 64 << 10;

/// [`BLOCK`] bytes, aligned to their size.
pub struct Block {
    /// Twice as large. The half that is never touched takes no memory.
    room: Box<[u8]>,
    start: usize,
}

impl Block {
    pub fn new() -> Self {
        let room = vec![0; 2 * BLOCK].into_boxed_slice();
        let mut block = Self { start: room.as_ptr().addr().wrapping_neg() % BLOCK, room };
        // SAFETY: these pages are the block's own, and the advice changes none of their bytes.
        let _ = unsafe { madvise(block.as_mut_ptr().cast(), BLOCK, Advice::LinuxHugepage) };
        block
    }
}

impl Deref for Block {
    type Target = [u8];

    fn deref(&self) -> &[u8] {
        &self.room[self.start..][..BLOCK]
    }
}

impl DerefMut for Block {
    fn deref_mut(&mut self) -> &mut [u8] {
        &mut self.room[self.start..][..BLOCK]
    }
}
