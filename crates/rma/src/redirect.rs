//! The receiver's side of transfer redirection. `tollfree_rma_protocol::posted` has the protocol.

use std::hint::spin_loop;
use std::io::{Error, ErrorKind, Result};
use std::ops::Range;
use std::sync::atomic::Ordering::Relaxed;
use std::time::{Duration, Instant};

use tollfree_fiber::lock;
use tollfree_rma_protocol::link::Fault;
use tollfree_rma_protocol::posted::{DestinationId, SLOTS};
use tollfree_shm::policy::{Peer, may_spin};
use tollfree_sys::Linux;

use crate::access::Access;
use crate::error::{self, invalid, within};
use crate::random::secret;
use crate::region::Region;

/// A piece takes microseconds. A sender that holds one for longer is not running, so polling it slowly costs nothing.
const SPIN_TIME: Duration = Duration::from_micros(20);
const LONGEST_PAUSE: Duration = Duration::from_millis(10);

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
    key: u64,
    run: Option<Range<usize>>,
}

fn overlap(a: &Range<usize>, b: &Range<usize>) -> bool {
    a.start < b.end && b.start < a.end
}

fn too_many(what: &str) -> Error {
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
        self.shared.peers.wait_set.creator.check().and(destination.shared.peers.wait_set.creator.check())?;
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
        let key = destination.add_destination(place)?;
        // Relaxed: a stale id only sends the bytes to the default buffer.
        let id = DestinationId { region: destination.shared.id.load(Relaxed), key };
        let slot = self.post(buffer.clone(), id).inspect_err(|_| destination.remove_destination(key))?;
        Ok(Redirect { region: self, buffer, slot, destination, offset, key, run: None })
    }

    fn add_destination(&self, place: Range<usize>) -> Result<u64> {
        self.with_posted(|posted, posts| {
            let slot = posts.destinations.trailing_ones() as usize;
            if slot == SLOTS {
                return Err(too_many("destination"));
            }
            posts.destinations |= 1 << slot;
            let key = (secret() / SLOTS as u64).max(1) * SLOTS as u64 + slot as u64;
            posted.add_destination(key, place);
            Ok(key)
        })
    }

    fn remove_destination(&self, key: u64) {
        self.with_posted(|posted, posts| {
            posted.remove_destination(key);
            posts.destinations &= !(1 << (key as usize % SLOTS));
        });
    }

    fn post(&self, buffer: Range<usize>, destination: DestinationId) -> Result<usize> {
        self.with_posted(|posted, posts| {
            if let Some(other) = posts.buffers.iter().flatten().find(|other| overlap(other, &buffer)) {
                return Err(invalid(format!("the default buffer {buffer:?} overlaps {other:?}, which is redirected")));
            }
            let is_free = |&slot: &usize| posts.buffers[slot].is_none() && self.close_post(posted, slot);
            let slot = (0..SLOTS).find(is_free).ok_or_else(|| too_many("source"))?;
            posts.buffers[slot] = Some(buffer.clone());
            posts.abandoned &= !(1 << slot);
            posted.post(slot, buffer, destination);
            Ok(slot)
        })
    }
}

impl Redirect<'_> {
    /// Ends the redirection. Returns the offsets in the default buffer whose bytes are in the destination instead.
    ///
    /// That is all of a message if the post came in time, its end if the post came half-way, and an empty range if it
    /// came late. This waits for a sender to finish the piece of at most 64 KiB that it is copying, or to die.
    pub fn finish(&mut self) -> Result<Range<usize>> {
        self.region.shared.peers.wait_set.creator.check()?;
        if let Some(run) = &self.run {
            return Ok(run.clone());
        }
        let (region, slot, mut since) = (self.region, self.slot, None);
        let run = loop {
            if let Some(run) = region.with_posted(|posted, _| region.close_post(posted, slot).then(|| posted.run(slot)))
            {
                break run.unwrap_or(self.buffer.start..self.buffer.start);
            }
            match since.get_or_insert_with(Instant::now).elapsed() {
                waited if waited < SPIN_TIME && may_spin(&Linux, Peer::Running) => spin_loop(),
                waited => tollfree_fiber::sleep(waited.clamp(SPIN_TIME, LONGEST_PAUSE))?,
            }
        };
        if lock(&region.shared.posts).abandoned & 1 << slot != 0 {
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
        self.destination.remove_destination(self.key);
        lock(&self.region.shared.posts).buffers[self.slot] = None;
    }
}

impl Drop for Redirect<'_> {
    fn drop(&mut self) {
        if !self.region.shared.peers.wait_set.creator.is_current() {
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
