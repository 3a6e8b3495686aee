//! The writing end of one direction.

use core::sync::atomic::Ordering::Relaxed;

use tollfree_shm::ring::{CAPACITY, Corrupt, Producer, Span};

use crate::layout::Half;

use super::{Claim, INVITED, KEPT, OPEN, SEALED, seal};

/// The route of a writer's next bytes.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Route {
    /// The ring is open.
    Ring,
    /// The kernel, unless the writer opens the ring first.
    Invited,
    /// The kernel.
    Kernel,
}

/// The writing end's private state.
#[derive(Clone, Copy, Debug, Default)]
pub struct Sender {
    producer: Producer,
    tag: u32,
    /// The bytes that the kernel has taken, and that count when the ring last opened.
    sent: i64,
    opened_at: Option<i64>,
    abandoned: bool,
    /// It has no room beyond the ring's first pages.
    pub(crate) is_narrow: bool,
}

impl Sender {
    /// The state for a new ring, after this many kernel bytes.
    pub fn after(sent: i64) -> Self {
        Self { sent, ..Self::default() }
    }

    /// Seals a ring that another process has been writing, and takes up its state.
    pub fn take_over(half: &Half) -> Self {
        seal(half);
        Self { producer: Producer::resume(&half.ring), tag: SEALED, ..Self::default() }
    }

    /// Looks at what the reader has asked for.
    #[inline(always)]
    pub fn route(&mut self, half: &Half) -> Result<Route, Corrupt> {
        if !self.is_sealed() {
            let tag = self.producer.tag(&half.ring)?;
            if tag & !(SEALED | INVITED | self.tag & OPEN) != 0 {
                return Err(Corrupt);
            }
            self.tag = tag;
        }
        Ok(match self.tag {
            INVITED => Route::Invited,
            tag if tag == INVITED | OPEN => Route::Ring,
            _ => Route::Kernel,
        })
    }

    /// Opens the ring, unless the reader has withdrawn. It must have read every kernel byte, and no more be on their way.
    pub fn open(&mut self, half: &Half) -> bool {
        let is_open = self.producer.publish(&half.ring, 0, INVITED, INVITED | OPEN);
        if is_open {
            (self.tag, self.opened_at) = (INVITED | OPEN, Some(self.sent));
        }
        is_open
    }

    /// Closes the ring if it is open, so that the next bytes may go to the kernel.
    pub fn close(&mut self, half: &Half) {
        if self.tag & OPEN != 0 {
            self.tag &= !OPEN;
            half.ring.lower(OPEN);
        }
    }

    /// Where the next bytes go. The route must be `Ring`.
    #[inline]
    pub fn room(&mut self, half: &Half, wanted: usize) -> Result<Span, Corrupt> {
        let room = self.producer.room(&half.ring, wanted)?;
        if room.offset() + room.size() > KEPT {
            if self.is_narrow {
                return Ok(Span::EMPTY);
            }
            // Relaxed: it is only a hint.
            half.extension.spread.store(self.producer.position() | 1, Relaxed);
        }
        Ok(room)
    }

    /// Publishes bytes that were copied to `room`. If it fails they are not sent, and the route has changed.
    #[inline]
    #[must_use]
    pub fn publish(&mut self, half: &Half, count: usize) -> bool {
        self.producer.publish(&half.ring, count, INVITED | OPEN, INVITED | OPEN)
    }

    /// Counts bytes that the kernel has taken.
    pub fn sent_by_kernel(&mut self, count: usize) {
        self.sent += count as i64;
    }

    /// Ends the use of the ring for good. What is in it stays to be read.
    pub fn seal(&mut self, half: &Half) {
        self.tag |= SEALED;
        seal(half);
    }

    /// Seals the ring and stops caring for what is in it.
    pub fn abandon(&mut self, half: &Half) {
        self.seal(half);
        self.abandoned = true;
    }

    /// The bytes in the ring that the reader has not taken.
    pub fn unconsumed(&mut self, half: &Half) -> Result<Span, Corrupt> {
        if self.abandoned || matches!(Claim::of(half.ring.head()), Claim::Exported(_)) {
            return Ok(Span::EMPTY);
        }
        self.producer.unconsumed(&half.ring)
    }

    /// Whether the ring was sealed at the last look.
    pub fn is_sealed(&self) -> bool {
        self.tag & SEALED != 0
    }

    /// Whether the route was `Ring` at the last look. Looking again is a cache miss, and `publish` checks anyway.
    #[inline(always)]
    pub(crate) fn takes_ring(&self) -> bool {
        self.tag == INVITED | OPEN
    }

    /// Whether the kernel must have no byte, as of the last look.
    pub(crate) fn is_open(&self) -> bool {
        self.tag & (SEALED | OPEN) == OPEN
    }

    /// Whether this writer has given the kernel nothing since it opened the ring, even if that has been sealed since.
    pub(crate) fn has_left_open(&self) -> bool {
        self.tag & OPEN != 0 && !self.has_spilled() && !self.abandoned
    }

    #[inline]
    pub(crate) fn producer(&self) -> &Producer {
        &self.producer
    }

    /// Puts the next bytes at the start of the ring, if that is empty.
    pub(crate) fn rewind(&mut self, half: &Half) {
        let _ = self.producer.room(&half.ring, CAPACITY);
    }

    pub(crate) fn set_limit(&mut self, limit: usize) {
        self.producer.set_limit(limit);
    }

    pub(crate) fn has_opened(&self) -> bool {
        self.opened_at.is_some()
    }

    /// Whether the kernel may have bytes that follow the ring's.
    pub(crate) fn has_spilled(&self) -> bool {
        self.opened_at != Some(self.sent)
    }

    pub(crate) fn kernel_position(&self) -> i64 {
        self.sent
    }

    pub(crate) fn set_kernel_position(&mut self, sent: i64) {
        self.sent = sent;
    }
}
