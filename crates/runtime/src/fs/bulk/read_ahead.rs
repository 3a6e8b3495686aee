//! Direct reads ahead of a reader, wherever the page cache does not have the file.

use std::io;
use std::ops::Range;

use super::block::{ALIGNMENT, BLOCK, Block};
use super::direct::{DirectQueue, Direction, Finished, LEAST_DIRECT};
use super::page_cache::is_mostly_cached;
use crate::fs::file::File;

/// The choice between buffered and direct reads is made for this much of the file at a time. The kernel's own
/// read-ahead fills less than half of it.
const EXTENT: u64 = 32 << 20;

#[derive(Default)]
pub struct ReadAhead {
    queue: Option<DirectQueue>,
    /// Where the last read in flight ends.
    requested: u64,
    /// `is_direct` holds up to this offset.
    chosen: u64,
    is_direct: bool,
    /// Direct I/O has failed on this file, and is not tried again.
    is_refused: bool,
}

impl ReadAhead {
    /// The bytes from `position` on, as a block and their range in it. `None` asks the caller for a buffered read.
    pub fn take(&mut self, file: &File, position: u64) -> io::Result<Option<(Block, Range<usize>)>> {
        if self.queue.as_ref().is_some_and(DirectQueue::is_inherited) {
            *self = Self::default();
        }
        self.top_up(file, position);
        let Some(queue) = &mut self.queue else { return Ok(None) };
        while let Some(Finished { block, offset, count }) = queue.wait_oldest()? {
            let filled = count.unwrap_or(0);
            if (offset..offset + filled as u64).contains(&position) {
                return Ok(Some((block, (position - offset) as usize..filled)));
            }
            // The read failed, or the file has shrunk. The reads after it would leave a gap.
            self.is_refused |= count.is_none();
            self.chosen = position + EXTENT;
            self.is_direct = false;
        }
        queue.free_spare_blocks();
        Ok(None)
    }

    pub fn give_back(&mut self, block: Block) {
        if let Some(queue) = &mut self.queue {
            queue.give_back(block);
        }
    }

    fn top_up(&mut self, file: &File, position: u64) {
        if self.queue.as_ref().is_none_or(DirectQueue::is_empty) {
            self.requested = position;
        }
        while !self.is_refused && !self.queue.as_ref().is_some_and(DirectQueue::is_full) {
            if self.requested >= self.chosen {
                self.choose(file);
            }
            if !self.is_direct {
                return;
            }
            let Some(queue) = &mut self.queue else { return };
            let block = queue.block();
            let offset = self.requested - self.requested % ALIGNMENT;
            queue.submit(block, offset);
            self.requested = offset + BLOCK as u64;
        }
    }

    fn choose(&mut self, file: &File) {
        let start = self.requested;
        let length = file.metadata().map_or(0, |about| about.len());
        let end = length.min(start + EXTENT);
        let least = if self.is_direct { 1 } else { LEAST_DIRECT };
        self.is_direct = end >= start + least && !is_mostly_cached(file, start..end);
        self.chosen = if self.is_direct { end } else { start + EXTENT };
        if self.is_direct && self.queue.is_none() {
            self.queue = DirectQueue::open(file, Direction::Read);
            self.is_refused = self.queue.is_none();
        }
    }
}
