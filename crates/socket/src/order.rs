//! The order of one direction's bytes, which travel by two routes.
//!
//! At any moment the unread stream is two stretches, either of which may be empty:
//!
//! ```text
//!   | the ring's bytes | the kernel's bytes |
//! ```
//!
//! Three flags in the ring's tag keep it so. They share a word with the tail, so bytes are published only under the
//! flags that their writer saw.
//!
//! | flag | who changes it | rule |
//! |---|---|---|
//! | open | the writer | It closes the ring before it gives the kernel a byte, and opens it only once all of those are read. The reader may close an empty one. |
//! | invited | the reader | It withdraws this before it reads from the kernel or sleeps there, and then looks at the ring again. |
//! | sealed | any holder of either end | The ring takes no more bytes, ever. |
//!
//! A sealed ring needs no lock and no private state. Its bytes belong to whoever moves the head past them, so any
//! number of processes can drain it, and one that is stopped or killed on the way holds nobody up.
//!
//! Between hosts a [gateway](crate::gateway) writes the ring, and has two more marks in the tag. Nothing here touches a socket.

use core::sync::atomic::Ordering::{Acquire, Relaxed};

use tollfree_shm::ring::{CAPACITY, CONSUMERS_FLAG, Consumer, Corrupt, Head, Producer, REWIND_INTERVAL, Span, State};
use tollfree_sys::clock::{MILLI, Nanos};

use crate::layout::Half;

const OPEN: u32 = 1;
const INVITED: u32 = CONSUMERS_FLAG;
const SEALED: u32 = 1 << 31;
/// A gateway has put the last byte into a sealed ring.
const FINAL: u32 = 1 << 29;
/// A gateway counts its other news in these bits, so that whoever watches the ring sees a change.
const NEWS: u32 = 0xffff << 8;

/// The part of a ring that small messages use.
pub(crate) const KEPT: usize = 2 * REWIND_INTERVAL;

/// Ends the use of a ring for good. What is in it stays to be read.
pub(crate) fn seal(half: &Half) {
    half.ring.raise(SEALED);
}

/// Whether anyone has done so.
#[inline]
pub(crate) fn is_sealed(half: &Half) -> bool {
    has_seal(half.ring.state())
}

#[inline]
pub(crate) fn has_seal(state: State) -> bool {
    state.tag() & SEALED != 0
}

#[inline]
pub(crate) fn has_invitation(state: State) -> bool {
    state.tag() & INVITED != 0
}

/// Whether the reader of a ring from a gateway depends on that gateway for what comes next.
pub(crate) fn is_bound(half: &Half) -> bool {
    half.ring.state().tag() & (INVITED | FINAL) == INVITED
}

pub(crate) fn is_final(half: &Half) -> bool {
    half.ring.state().tag() & FINAL != 0
}

/// Says that a gateway will put no more bytes into a ring.
pub(crate) fn finalize(half: &Half) {
    half.ring.raise(SEALED | FINAL);
}

/// Passes the far reader's invitation on to the writer.
pub(crate) fn invite_for_gateway(half: &Half) {
    half.ring.raise(INVITED);
}

/// Has the reader look at its grant whenever the ring is empty.
pub(crate) fn close_for_gateway(half: &Half) {
    half.ring.lower(OPEN);
}

/// Ends a wait for the ring, although no bytes have come.
pub(crate) fn announce_news(half: &Half) {
    half.ring.change_tag(|tag| tag & !NEWS | tag.wrapping_add(1 << NEWS.trailing_zeros()) & NEWS);
}

/// Publishes bytes to a bound reader, even if that has sealed the ring.
#[inline]
pub(crate) fn publish_for_gateway(half: &Half, producer: &mut Producer, count: usize) -> Result<(), Corrupt> {
    // An honest reader changes the tag only once, to seal it.
    for _ in 0..4 {
        let tag = producer.tag(&half.ring)?;
        if tag & (INVITED | FINAL) == INVITED && producer.publish(&half.ring, count, tag, tag | OPEN) {
            return Ok(());
        }
    }
    Err(Corrupt)
}

/// How long the gateway that writes this ring may be out of reach.
pub(crate) fn gateway_timeout(half: &Half) -> Nanos {
    // Relaxed: any value will do.
    Nanos::from(half.extension.timeout.load(Relaxed)) * MILLI
}

/// Call this when the reading program learns of the ring's bytes without taking them.
#[inline]
pub(crate) fn note_seen(half: &Half) {
    // Relaxed: the writer reads it only once this process has gone.
    half.extension.seen.store(half.ring.state().tail(), Relaxed);
}

/// Whether a reader that has gone was still there for the last bytes: it saw them, or sealed the ring after them.
pub(crate) fn has_reached_reader(half: &Half) -> bool {
    let state = half.ring.state();
    // Relaxed: the kernel has ordered the reader's end before this.
    state.tag() & SEALED != 0 || half.extension.seen.load(Relaxed) == state.tail()
}

/// What is being done with the unread bytes of a sealed ring. It shares a word with the head: see `resend` and `export`.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Claim {
    /// Nothing.
    None,
    /// A reader asks for them through the kernel.
    Asked,
    /// The writer is sending them so. Nobody knows yet how many of the kernel's bytes repeat the ring's.
    Resending,
    /// The kernel's next bytes, this many, repeat the ring's.
    Repeated(u32),
    /// One of several holders is discarding some of them. There were this many, which tells one discarding from the next.
    Discarding(u32),
    /// They have been copied for other programs. The head stays, and the socket's marks count what is read, from here.
    Exported(u32),
}

impl Claim {
    /// The largest number that a claim can hold.
    pub const MOST: u32 = (1 << 29) - 1;

    /// The claim beside a head.
    pub fn of(head: Head) -> Self {
        match (head.claim() >> 29, head.claim() & Self::MOST) {
            (1, _) => Self::Asked,
            (2, _) => Self::Resending,
            (3, count @ 1..) => Self::Repeated(count),
            (4, start) => Self::Exported(start),
            (5, count) => Self::Discarding(count),
            _ => Self::None,
        }
    }

    /// A head with this claim.
    pub fn at(self, position: u32) -> Head {
        let (kind, number) = match self {
            Self::None | Self::Repeated(0) => (0, 0),
            Self::Asked => (1, 0),
            Self::Resending => (2, 0),
            Self::Repeated(count) => (3, count),
            Self::Exported(start) => (4, start),
            Self::Discarding(count) => (5, count),
        };
        Head::new(position, kind << 29 | number & Self::MOST)
    }

    /// Changes a ring's claim to what `change` makes of it, if anything. Returns the new head.
    pub fn update(half: &Half, change: impl Fn(Self) -> Option<Self>) -> Option<Head> {
        // An honest reader moves the head at most once for each byte, and seldom just then.
        (0..1 << 10).find_map(|_| {
            let old = half.ring.head();
            let Some(new) = change(Self::of(old)).map(|claim| claim.at(old.position())) else { return Some(None) };
            half.ring.move_head(old, new).then_some(Some(new))
        })?
    }

    /// Whether the kernel may hold bytes that are in the ring too.
    pub fn may_repeat(self) -> bool {
        matches!(self, Self::Resending | Self::Repeated(_) | Self::Discarding(_))
    }
}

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
