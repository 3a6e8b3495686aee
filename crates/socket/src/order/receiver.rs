//! The reading end of one direction.

use core::sync::atomic::Ordering::Acquire;

use tollfree_shm::ring::{Consumer, Corrupt, Span};

use crate::layout::Half;

use super::{Claim, FINAL, INVITED, NEWS, OPEN, SEALED, seal};

/// Where a reader's next bytes are.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Next {
    /// They are in the ring.
    Ring(Span),
    /// There are none, whatever the kernel holds.
    Nothing,
    /// The ring is closed and empty. If the writer is not invited, all that the kernel has or gets is next.
    Kernel,
}

impl Next {
    /// The ring's bytes.
    pub fn span(self) -> Span {
        if let Self::Ring(span) = self { span } else { Span::EMPTY }
    }
}

/// The reading end's private state.
#[derive(Clone, Copy, Debug, Default)]
pub struct Receiver {
    consumer: Consumer,
    /// The tag at the last look, with the invitation as this end left it.
    tag: u32,
    /// The kernel bytes read.
    received: i64,
    has_invited: bool,
    abandoned: bool,
    /// If a gateway writes the ring: how many kernel bytes were granted at the last look.
    granted: Option<i64>,
    /// Another process has been reading, so `received` is not known.
    has_taken_over: bool,
}

impl Receiver {
    /// The state for a new ring, after this many kernel bytes.
    pub fn after(received: i64) -> Self {
        Self { received, ..Self::default() }
    }

    /// Seals a ring that another process has been reading.
    pub fn take_over(half: &Half) -> Self {
        seal(half);
        Self {
            tag: half.ring.state().tag() & (INVITED | FINAL) | SEALED,
            has_invited: true,
            has_taken_over: true,
            ..Self::default()
        }
    }

    /// The same state, for a ring that a gateway writes if it `is_remote`.
    #[must_use]
    pub fn for_peer(self, is_remote: bool) -> Self {
        Self { granted: is_remote.then_some(0), ..self }
    }

    /// Takes this many kernel bytes as granted, since they have arrived before the first invitation.
    pub(crate) fn allow(&mut self, arrived: i64) {
        self.granted = self.granted.map(|granted| granted.max(arrived));
    }

    /// Lets the writer use the ring, and tells it how many kernel bytes are read. No kernel read may be in progress.
    pub fn invite(&mut self, half: &Half) {
        if !self.is_inviting() {
            (self.tag, self.has_invited) = (self.tag | INVITED, true);
            half.ring.raise(INVITED);
        }
        // A writer that waits for the count then finds the invitation too.
        self.publish_count(half);
    }

    /// Tells the writer how many kernel bytes are read.
    pub fn publish_count(&self, half: &Half) {
        if half.ring.count() != self.received {
            half.ring.set_count(self.received);
        }
    }

    /// Keeps the writer from publishing. What it has published shows at the next look. Between hosts it does nothing.
    pub fn withdraw(&mut self, half: &Half) {
        if self.is_inviting() && self.granted.is_none() {
            self.tag &= !INVITED;
            half.ring.lower(INVITED);
        }
    }

    /// Withdraws the invitation, and closes the ring if it is empty. Returns whether it did. Whatever the writer has copied
    /// by then, it copies again after the next invitation.
    pub fn close_if_empty(&mut self, half: &Half) -> bool {
        self.withdraw(half);
        let is_empty = matches!(self.next(half), Ok(Next::Nothing | Next::Kernel)) && !self.is_sealed();
        if is_empty {
            self.tag &= !OPEN;
            half.ring.lower(OPEN);
        }
        is_empty
    }

    /// Looks at what the writer has done.
    #[inline(always)]
    pub fn next(&mut self, half: &Half) -> Result<Next, Corrupt> {
        let state = half.ring.state();
        let tag = state.tag();
        if tag != self.tag || tag & (SEALED | OPEN) != OPEN {
            return self.next_slowly(half);
        }
        let unread = self.consumer.unread(&half.ring, state)?;
        Ok(if unread.size() > 0 { Next::Ring(unread) } else { Next::Nothing })
    }

    #[inline(never)]
    fn next_slowly(&mut self, half: &Half) -> Result<Next, Corrupt> {
        if self.abandoned {
            return Ok(Next::Kernel);
        }
        // Acquire: pairs with the gateway's store, so that the state below has the bytes that come before those granted.
        self.granted = self.granted.map(|granted| granted.max(half.extension.sent.load(Acquire)));
        let state = half.ring.state();
        let tag = state.tag();
        if tag & SEALED != 0 {
            self.consumer = Consumer::at(half.ring.head());
        } else if (tag ^ self.tag) & !(OPEN | if self.granted.is_some() { NEWS } else { 0 }) != 0 {
            return Err(Corrupt);
        }
        // A gateway adds to a sealed ring, so another holder may have read beyond the tail above.
        let is_growing = self.granted.is_some() && tag & (SEALED | FINAL) == SEALED;
        let unread = self.consumer.unread(&half.ring, if is_growing { half.ring.state() } else { state })?;
        if !self.has_invited && (tag & OPEN != 0 || unread.size() > 0) {
            return Err(Corrupt);
        }
        self.tag = tag;
        Ok(match unread.size() {
            1.. => Next::Ring(unread),
            0 if self.is_open() || self.claim().may_repeat() || self.kernel_room() == 0 => Next::Nothing,
            0 => Next::Kernel,
        })
    }

    /// Takes the first bytes of the last look. If it fails, the ring has been sealed and someone else was quicker.
    #[inline(always)]
    #[must_use]
    pub fn take(&mut self, half: &Half, count: usize) -> bool {
        self.consumer.take(&half.ring, count)
    }

    /// The claim at the last look.
    pub fn claim(&self) -> Claim {
        Claim::of(self.consumer.head())
    }

    /// Replaces that claim, unless it or the head has changed since.
    #[must_use]
    pub fn change_claim(&mut self, half: &Half, claim: Claim) -> bool {
        let new = claim.at(self.consumer.position());
        let is_changed = half.ring.move_head(self.consumer.head(), new);
        if is_changed {
            self.consumer = Consumer::at(new);
        }
        is_changed
    }

    /// Counts bytes that were read from the kernel.
    pub fn received_from_kernel(&mut self, count: usize) {
        self.received += count as i64;
    }

    /// Ends the use of the ring for good. What is in it stays to be read.
    pub fn seal(&mut self, half: &Half) {
        self.tag |= SEALED;
        seal(half);
    }

    /// Seals the ring and never looks at it again.
    pub fn abandon(&mut self, half: &Half) {
        self.seal(half);
        (self.abandoned, self.consumer) = (true, Consumer::default());
    }

    /// Whether the ring was open at the last look.
    #[inline(always)]
    pub fn is_open(&self) -> bool {
        self.tag & (SEALED | OPEN) == OPEN
    }

    /// Whether the ring was sealed at the last look.
    #[inline(always)]
    pub fn is_sealed(&self) -> bool {
        self.tag & SEALED != 0
    }

    /// Whether it depended on its gateway at the last look.
    #[inline]
    pub(crate) fn is_bound(&self) -> bool {
        self.granted.is_some() && self.tag & (INVITED | FINAL) == INVITED && !self.abandoned
    }

    /// How many of the kernel's bytes may follow those of the last look.
    #[inline]
    pub(crate) fn kernel_room(&self) -> usize {
        match self.granted.filter(|_| self.is_bound()) {
            Some(granted) if self.tag & OPEN == 0 && !self.has_taken_over => {
                granted.saturating_sub(self.received).max(0) as usize
            }
            Some(_) => 0,
            None => usize::MAX,
        }
    }

    pub(crate) fn is_inviting(&self) -> bool {
        self.tag & INVITED != 0
    }

    /// Where in the ring the next byte will probably lie, if the writer may put one there under this tag.
    #[inline]
    pub(crate) fn next_offset(&self, half: &Half, tag: u32) -> Option<usize> {
        (tag & (SEALED | INVITED) == INVITED).then(|| self.consumer.offset(&half.ring))
    }

    pub(crate) fn kernel_position(&self) -> i64 {
        self.received
    }

    pub(crate) fn set_kernel_position(&mut self, received: i64) {
        self.received = received;
    }
}
