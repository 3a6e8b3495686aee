//! Direct reads ahead of a reader, wherever the page cache does not have the file.

use std::io;
use std::ops::Range;

use super::LEAST_DIRECT;
use super::block::{ALIGNMENT, BLOCK, Block};
use super::flight::{Direction, Flight, Landed};
use super::residence::is_mostly_cached;
use crate::fs::file::File;

/// How much of the file one choice of way holds for. The kernel's own read-ahead fills less than half of it.
const STRETCH: u64 = 32 << 20;

#[derive(Default)]
pub struct ReadAhead {
    flight: Option<Flight>,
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
        if self.flight.as_ref().is_some_and(Flight::is_orphaned) {
            *self = Self::default();
        }
        self.top_up(file, position);
        let Some(flight) = &mut self.flight else { return Ok(None) };
        while let Some(Landed { block, offset, count }) = flight.land()? {
            let filled = count.unwrap_or(0);
            if (offset..offset + filled as u64).contains(&position) {
                return Ok(Some((block, (position - offset) as usize..filled)));
            }
            // It failed, or the file has shrunk. Those after it would leave a gap.
            self.is_refused |= count.is_none();
            (self.chosen, self.is_direct) = (position + STRETCH, false);
        }
        flight.free_spare_blocks();
        Ok(None)
    }

    pub fn give_back(&mut self, block: Block) {
        if let Some(flight) = &mut self.flight {
            flight.give_back(block);
        }
    }

    fn top_up(&mut self, file: &File, position: u64) {
        if self.flight.as_ref().is_none_or(Flight::is_empty) {
            self.requested = position;
        }
        while !self.is_refused && !self.flight.as_ref().is_some_and(Flight::is_full) {
            if self.requested >= self.chosen {
                self.choose(file);
            }
            let Some(flight) = self.flight.as_mut().filter(|_| self.is_direct) else { return };
            let (block, offset) = (flight.block(), self.requested - self.requested % ALIGNMENT);
            flight.launch(block, offset);
            self.requested = offset + BLOCK as u64;
        }
    }

    fn choose(&mut self, file: &File) {
        let (start, length) = (self.requested, file.metadata().map_or(0, |about| about.len()));
        let (end, least) = (length.min(start + STRETCH), if self.is_direct { 1 } else { LEAST_DIRECT });
        self.is_direct = end >= start + least && !is_mostly_cached(file, start..end);
        self.chosen = if self.is_direct { end } else { start + STRETCH };
        if self.is_direct && self.flight.is_none() {
            self.flight = Flight::open(file, Direction::Read);
            self.is_refused = self.flight.is_none();
        }
    }
}
