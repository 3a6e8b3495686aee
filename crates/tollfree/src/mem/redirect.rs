//! The receiver's side of transfer redirection. `tollfree_mem::board` has the protocol.

use std::hint::spin_loop;
use std::io::{Error, ErrorKind, Result};
use std::ops::Range;
use std::sync::atomic::Ordering::Relaxed;
use std::time::{Duration, Instant};

use tollfree_mem::board::{Board, SLOTS, Target};
use tollfree_mem::link::Fault;

use super::error::{self, invalid, within};
use super::region::random;
use super::{Access, Region, lock};

/// A piece takes microseconds. A sender that holds one for longer is not running, so polling it slowly costs nothing.
const BRIEFLY: Duration = Duration::from_micros(20);
const LONGEST_PAUSE: Duration = Duration::from_millis(10);

/// The exporter's own record of its board, which senders can overwrite.
#[derive(Default)]
pub(super) struct Posts {
    buffers: [Option<Range<usize>>; SLOTS],
    /// A bit for each grant in use.
    grants: u32,
    /// Counts up from a random start.
    tickets: u64,
}

/// A destination that is posted for part of a region, its *default buffer*.
///
/// Senders go on addressing the default buffer. One run of consecutive bytes lands in the destination instead: from the
/// first piece that comes after the post, until a send into the buffer does not continue the run, or until
/// [`finish`](Self::finish). So keep one message at a time in flight to a default buffer.
///
/// Dropping it ends the redirection too, but waits only a moment for a sender that is in the middle of a copy.
#[must_use = "only finishing tells where the bytes went"]
#[derive(Debug)]
pub struct Redirect<'a> {
    region: &'a Region,
    buffer: Range<usize>,
    slot: usize,
    destination: &'a Region,
    offset: usize,
    ticket: u64,
    run: Option<Range<usize>>,
}

fn overlap(a: &Range<usize>, b: &Range<usize>) -> bool {
    a.start < b.end && b.start < a.end
}

fn crowded(what: &str) -> Error {
    Error::new(ErrorKind::QuotaExceeded, format!("the region is the {what} of {SLOTS} redirections already"))
}

impl Region {
    /// Has sends to `buffer` in this region land from `offset` in `destination`, which may be this region too.
    ///
    /// Only a process that has imported the destination is redirected. Any other's bytes go to the default buffer.
    pub fn redirect<'a>(
        &'a self,
        buffer: Range<usize>,
        destination: &'a Region,
        offset: usize,
    ) -> Result<Redirect<'a>> {
        if self.shared.access == Access::Read || destination.shared.access == Access::Read {
            return Err(error::read_only());
        }
        if buffer.is_empty() {
            return Err(invalid(format!("the default buffer {buffer:?} is empty")));
        }
        within(self.bytes(), buffer.start, buffer.len())?;
        within(destination.bytes(), offset, buffer.len())?;
        let place = offset..offset + buffer.len();
        if self.as_ptr() == destination.as_ptr() && overlap(&buffer, &place) {
            return Err(invalid(format!("the destination {place:?} overlaps the default buffer {buffer:?}")));
        }
        let ticket = destination.grant(place)?;
        // Relaxed: a stale id only sends the bytes to the default buffer.
        let target = Target { region: destination.shared.id.load(Relaxed), ticket };
        let slot = self.pin(buffer.clone(), target).inspect_err(|_| destination.revoke(ticket))?;
        Ok(Redirect { region: self, buffer, slot, destination, offset, ticket, run: None })
    }

    fn with_board<T>(&self, change: impl FnOnce(&Board, &mut Posts) -> T) -> T {
        let _pages = self.shared.pages.read();
        change(Board::of(&self.shared.memory), &mut lock(&self.shared.posts))
    }

    fn grant(&self, place: Range<usize>) -> Result<u64> {
        self.with_board(|board, posts| {
            let slot = posts.grants.trailing_ones() as usize;
            if slot == SLOTS {
                return Err(crowded("destination"));
            }
            posts.tickets = if posts.tickets == 0 { random()? >> 8 } else { posts.tickets } + 1;
            posts.grants |= 1 << slot;
            let ticket = posts.tickets * SLOTS as u64 + slot as u64;
            board.grant(ticket, place);
            Ok(ticket)
        })
    }

    fn revoke(&self, ticket: u64) {
        self.with_board(|board, posts| {
            board.revoke(ticket);
            posts.grants &= !(1 << (ticket as usize % SLOTS));
        });
    }

    fn pin(&self, buffer: Range<usize>, target: Target) -> Result<usize> {
        self.with_board(|board, posts| {
            if let Some(other) = posts.buffers.iter().flatten().find(|other| overlap(other, &buffer)) {
                return Err(invalid(format!("the default buffer {buffer:?} overlaps {other:?}, which is redirected")));
            }
            let is_free = |&slot: &usize| posts.buffers[slot].is_none() && self.close(board, slot);
            let slot = (0..SLOTS).find(is_free).ok_or_else(|| crowded("source"))?;
            posts.buffers[slot] = Some(buffer.clone());
            board.pin(slot, buffer, target);
            Ok(slot)
        })
    }

    /// Closes a post. Returns whether no living sender holds it.
    fn close(&self, board: &Board, slot: usize) -> bool {
        board.close(slot).is_none_or(|holder| !self.shared.lobby.is_present(holder))
    }
}

impl Redirect<'_> {
    /// Ends the redirection. Returns the offsets in the default buffer whose bytes are in the destination instead.
    ///
    /// That is all of a message if the post came in time, its end if the post came half-way, and an empty range if it
    /// came late. This waits for a sender to finish the piece of at most 32 KiB that it is copying, or to die.
    pub fn finish(&mut self) -> Result<Range<usize>> {
        if let Some(run) = &self.run {
            return Ok(run.clone());
        }
        let (region, slot, mut since) = (self.region, self.slot, None);
        let run = loop {
            if let Some(run) = region.with_board(|board, _| region.close(board, slot).then(|| board.run(slot))) {
                break run.unwrap_or(self.buffer.start..self.buffer.start);
            }
            match since.get_or_insert_with(Instant::now).elapsed() {
                waited if waited < BRIEFLY => spin_loop(),
                waited => crate::sleep(waited.min(LONGEST_PAUSE))?,
            }
        };
        if !(self.buffer.start <= run.start && run.start <= run.end && run.end <= self.buffer.end) {
            return Err(error::fault(Fault::Garbage, "a sender"));
        }
        self.release();
        Ok(self.run.insert(run).clone())
    }

    /// Finishes, and copies the part of `message` that went to the default buffer, so that the destination has it all.
    pub fn gather(&mut self, message: Range<usize>) -> Result<Range<usize>> {
        if !(self.buffer.start <= message.start && message.start <= message.end && message.end <= self.buffer.end) {
            return Err(invalid(format!("the message {message:?} is not inside the default buffer {:?}", self.buffer)));
        }
        let run = self.finish()?;
        let _pages = self.destination.shared.pages.read();
        for rest in [message.start..run.start.min(message.end), run.end.max(message.start)..message.end] {
            let place = self.destination.bytes().skip(self.offset + (rest.start - self.buffer.start));
            self.region.bytes().slice(rest).inspect(|&bytes| place.copy_from(bytes));
        }
        Ok(run)
    }

    fn release(&self) {
        self.destination.revoke(self.ticket);
        lock(&self.region.shared.posts).buffers[self.slot] = None;
    }
}

impl Drop for Redirect<'_> {
    fn drop(&mut self) {
        // A slot that is still held is not posted again until its holder has let go.
        if self.run.is_none() && crate::with_deadline(Instant::now() + LONGEST_PAUSE, || self.finish()).is_err() {
            self.release();
        }
    }
}
