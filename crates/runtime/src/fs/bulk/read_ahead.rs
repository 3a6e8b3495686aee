//! Direct reads ahead of a reader, wherever the page cache does not have the file.

use std::io;
use std::ops::Range;

use super::block::{ALIGNMENT, BLOCK, Block};
use super::direct::{DirectQueue, Direction, Finished, LEAST_DIRECT};
use super::page_cache::is_mostly_cached;
use crate::fs::file::File;

/// How much of the file one choice of way holds for. The kernel's own read-ahead fills less than half of it.
const EXTENT: u64 = 32 << 20;

#[derive(Default)]
pub struct ReadAhead {
    queue: Option<DirectQueue>,
    /// Where the last read in flight ends.
    requested: u64,
    /// The way is chosen up to here.
    chosen: u64,
    is_direct: bool,
    is_refused: bool,
}

impl ReadAhead {
    /// The bytes from `position` on, as a block and their place in it. `None` means that the caller reads plainly.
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
            // It failed, or the file has shrunk. Those after it would leave a gap.
            self.is_refused |= count.is_none();
            (self.chosen, self.is_direct) = (position + EXTENT, false);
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
            let Some(queue) = self.queue.as_mut().filter(|_| self.is_direct) else { return };
            let (block, offset) = (queue.block(), self.requested - self.requested % ALIGNMENT);
            queue.submit(block, offset);
            self.requested = offset + BLOCK as u64;
        }
    }

    fn choose(&mut self, file: &File) {
        let (start, length) = (self.requested, file.metadata().map_or(0, |about| about.len()));
        let (end, least) = (length.min(start + EXTENT), if self.is_direct { 1 } else { LEAST_DIRECT });
        self.is_direct = end >= start + least && !is_mostly_cached(file, start..end);
        self.chosen = if self.is_direct { end } else { start + EXTENT };
        if self.is_direct && self.queue.is_none() {
            self.queue = DirectQueue::open(file, Direction::Read);
            self.is_refused = self.queue.is_none();
        }
    }
}
