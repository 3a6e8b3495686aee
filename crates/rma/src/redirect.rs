//! The receiver's side of transfer redirection. `tollfree_rma_protocol::board` has the protocol.

use std::hint::spin_loop;
use std::io::{Error, ErrorKind, Result};
use std::ops::Range;
use std::sync::atomic::Ordering::Relaxed;
use std::time::{Duration, Instant};

use tollfree_rma_protocol::board::{Board, SLOTS, Target};
use tollfree_rma_protocol::link::Fault;
use tollfree_shm::policy::{Peer, may_spin};
use tollfree_sys::Linux;

use super::error::{self, invalid, within};
use super::{Access, Region, lock, secret};

/// A piece takes microseconds. A sender that holds one for longer is not running, so polling it slowly costs nothing.
const BRIEFLY: Duration = Duration::from_micros(20);
const LONGEST_PAUSE: Duration = Duration::from_millis(10);
/// How long an unexport waits for a sender that is not running.
const RECALL: Duration = Duration::from_millis(500);

/// The exporter's own record of its board, which senders can overwrite.
#[derive(Default)]
pub(crate) struct Posts {
    buffers: [Option<Range<usize>>; SLOTS],
    /// A bit for each grant in use.
    grants: u32,
    /// A bit for each post whose holder was cut off by an unexport, and may still be copying.
    spoiled: u32,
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
    ///
    /// # Errors
    ///
    /// `ReadOnlyFilesystem` if either region is read-only. `InvalidInput` if a range is out of bounds, or `buffer` is
    /// empty or overlaps its destination or another default buffer. `QuotaExceeded` if either region has as many
    /// redirections as it can hold.
    pub fn redirect<'a>(
        &'a self,
        buffer: Range<usize>,
        destination: &'a Region,
        offset: usize,
    ) -> Result<Redirect<'a>> {
        self.shared.lobby.bell.home.check().and(destination.shared.lobby.bell.home.check())?;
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
            posts.grants |= 1 << slot;
            let ticket = (secret() / SLOTS as u64).max(1) * SLOTS as u64 + slot as u64;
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
            posts.spoiled &= !(1 << slot);
            board.pin(slot, buffer, target);
            Ok(slot)
        })
    }

    /// Closes every post before an unexport, and waits a while for their holders. The beacon must be out.
    pub(crate) fn recall_posts(&self) {
        let start = Instant::now();
        let held = |board: &Board, posts: &mut Posts| {
            let held = (0..SLOTS).filter(|&slot| posts.buffers[slot].is_some() && !self.close(board, slot));
            let held = held.fold(0, |bits, slot| bits | 1 << slot);
            let is_late = start.elapsed() > RECALL;
            posts.spoiled |= if is_late { held } else { 0 };
            held != 0 && !is_late
        };
        while self.with_board(held) {
            std::thread::sleep(Duration::from_millis(1));
        }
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
    /// came late. This waits for a sender to finish the piece of at most 64 KiB that it is copying, or to die.
    pub fn finish(&mut self) -> Result<Range<usize>> {
        self.region.shared.lobby.bell.home.check()?;
        if let Some(run) = &self.run {
            return Ok(run.clone());
        }
        let (region, slot, mut since) = (self.region, self.slot, None);
        let run = loop {
            if let Some(run) = region.with_board(|board, _| region.close(board, slot).then(|| board.run(slot))) {
                break run.unwrap_or(self.buffer.start..self.buffer.start);
            }
            match since.get_or_insert_with(Instant::now).elapsed() {
                waited if waited < BRIEFLY && may_spin(&Linux, Peer::Running) => spin_loop(),
                waited => tollfree_fiber::sleep(waited.clamp(BRIEFLY, LONGEST_PAUSE))?,
            }
        };
        if lock(&region.shared.posts).spoiled & 1 << slot != 0 {
            let message = "the region was unexported under a stalled sender, which may yet write to the destination";
            return Err(Error::new(ErrorKind::BrokenPipe, message));
        }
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
            if let Some(bytes) = self.region.bytes().slice(rest) {
                place.copy_from(bytes);
            }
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
        if !self.region.shared.lobby.bell.home.is_here() {
            return;
        }
        // A slot that is still held is not posted again until its holder has let go.
        if self.run.is_none()
            && tollfree_fiber::with_deadline(Instant::now() + LONGEST_PAUSE, || self.finish()).is_err()
        {
            self.release();
        }
    }
}
