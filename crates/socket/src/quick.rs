//! The common case, with nothing else in the way: one copy to or from an open ring.
//!
//! These do what [`read`](Stream::read) and [`write`](Stream::write) would, or else nothing at all. Whatever does not
//! have to come before the bytes move comes after, while the peer is already at work.

#![allow(unsafe_code)] // It copies to and from the ring.

use tollfree_mem::bulk::{LONG, Stores};
use tollfree_mem::clock;
use tollfree_observe::Counter;

use crate::bell::Ringer;
use crate::buffers::Source;
use crate::end::Stream;
use crate::lane::Next;
use crate::write;

/// What a quick read found.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Quick {
    /// It read this many bytes.
    Read(usize),
    /// The ring is open and empty.
    Empty,
    /// This is not the common case.
    Declined,
}

impl Stream<'_> {
    /// Reads up to `size` bytes, which must not be zero.
    ///
    /// # Safety
    ///
    /// `to` must be writable for `size` bytes.
    #[inline(always)]
    pub unsafe fn read_quickly(&mut self, to: *mut u8, size: usize) -> Quick {
        let Some(view) = self.view().filter(|_| self.end.counted && self.end.reason.is_none()) else {
            return Quick::Declined;
        };
        let span = match self.end.rx.next(view.incoming()) {
            Ok(Next::Ring(span)) if self.end.rx.is_open() => span.take(size),
            Ok(Next::Nothing) => return Quick::Empty,
            _ => return Quick::Declined,
        };
        view.claim_line(&self.end.tx);
        let Some(from) = view.incoming_bytes(span) else { return Quick::Declined };
        // SAFETY: the span lies within the ring, and fits in `to`. What a peer writes meanwhile changes only the bytes.
        unsafe { from.copy_to_nonoverlapping(to, span.size()) };
        self.end.rx.consume(view.incoming(), span.size());
        self.count(Counter::RingIn, span.size());
        self.offer_room(view);
        self.heed_switches(view);
        Quick::Read(span.size())
    }

    /// Writes all that the source has, which must not be nothing. Returns whether it did.
    #[inline(always)]
    pub fn write_quickly(&mut self, source: &impl Source, ringer: &mut Ringer) -> bool {
        let size = source.size();
        let Some(view) = self.view().filter(|_| size < LONG && self.end.reason.is_none()) else { return false };
        let lane = view.outgoing();
        if !self.end.tx.is_open() || clock::coarse_now() > self.end.ring_until {
            return false;
        }
        let Some(room) = self.end.tx.room(lane, size).ok().filter(|room| room.size() == size) else { return false };
        if write::copy(view, room, source, 0, Stores::Cached) != Some(size) || !self.end.tx.publish(lane, size) {
            return false;
        }
        view.claim_line(&self.end.tx);
        self.wake_reader(view, ringer);
        view.note_cpu();
        let now = ringer.clock.now();
        if self.is_check_due(now) && self.was_written_in_vain(view, size, now) {
            return false;
        }
        self.count(Counter::RingOut, size);
        self.heed_switches(view);
        true
    }
}
