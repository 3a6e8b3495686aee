//! The order of one direction's bytes, which travel by two routes.
//!
//! A direction alternates between the kernel and the ring in numbered **epochs**: even ones are the kernel's, odd ones
//! the ring's. The epoch and two flags are the ring's tag.
//!
//! ```text
//!              reader: invite          writer: open
//!   epoch 0  ----------------->  even  ------------->  odd          either end: seal
//!                                      <-------------            ---------------------->  the kernel, for good
//!                                      writer: close
//! ```
//!
//! The writer opens only an empty ring, and records in `mark` how many kernel bytes precede it. So at any moment the
//! unread stream is at most three stretches, and the reader takes them in this order:
//!
//! ```text
//!   | kernel bytes up to the mark | the ring's bytes | later kernel bytes, if the ring is closed |
//! ```
//!
//! The kernel does not show where its first stretch ends. While the ring may open again, the reader therefore takes
//! from the kernel only as many bytes as it knew of **before** it saw the ring empty.
//!
//! Nothing here touches a socket.

use core::sync::atomic::Ordering::{Acquire, Relaxed, Release};

use tollfree_shm::ring::{Consumer, Corrupt, Producer, Span};

use crate::layout::Half;

const SEALED: u32 = 1 << 31;
const INVITED: u32 = 1 << 30;
const EPOCH: u32 = INVITED - 1;

/// Whether this tag lets the writer publish.
fn is_open(tag: u32) -> bool {
    tag & (SEALED | 1) == 1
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
    mark: i64,
    sent: i64,
    /// The ring's tail when it last opened.
    opened_at: u32,
    abandoned: bool,
}

impl Sender {
    /// Looks at what the reader has asked for.
    #[inline(always)]
    pub fn route(&mut self, half: &Half) -> Result<Route, Corrupt> {
        if !self.is_sealed() {
            let tag = self.producer.tag(&half.ring)?;
            if tag & (EPOCH | self.tag) != self.tag {
                return Err(Corrupt);
            }
            self.tag = tag;
        }
        Ok(match self.tag {
            tag if is_open(tag) => Route::Ring,
            tag if tag & (SEALED | INVITED) == INVITED => Route::Invited,
            _ => Route::Kernel,
        })
    }

    /// Starts a ring epoch if the ring is empty. The route must be `Invited`, with no kernel write in progress.
    pub fn open(&mut self, half: &Half) -> Result<bool, Corrupt> {
        if self.producer.unconsumed(&half.ring)?.size() > 0 {
            return Ok(false);
        }
        self.mark = self.sent;
        self.opened_at = half.ring.state().tail();
        // Release: pairs with `Receiver::next`, which may load it before it sees the new epoch.
        half.extension.mark.store(self.mark, Release);
        Ok(self.next_epoch(half))
    }

    /// Ends the ring epoch, if there is one, so that the next bytes may go to the kernel.
    pub fn close(&mut self, half: &Half) {
        if is_open(self.tag) && !self.next_epoch(half) {
            self.seal(half);
        }
    }

    fn next_epoch(&mut self, half: &Half) -> bool {
        let tag = self.tag & !EPOCH | (self.tag + 1) & EPOCH;
        let changed = self.producer.publish(&half.ring, 0, self.tag, tag);
        if changed {
            self.tag = tag;
        }
        changed
    }

    /// Where the next bytes go. The route must be `Ring`.
    #[inline]
    pub fn room(&mut self, half: &Half, wanted: usize) -> Result<Span, Corrupt> {
        self.producer.room(&half.ring, wanted)
    }

    /// Publishes bytes that were copied to `room`. If it fails they are not sent, and the route has changed.
    #[inline]
    #[must_use]
    pub fn publish(&mut self, half: &Half, count: usize) -> bool {
        self.producer.publish(&half.ring, count, self.tag, self.tag)
    }

    /// Counts bytes that the kernel has taken. There is no channel before promotion.
    pub fn sent_by_kernel(&mut self, half: Option<&Half>, count: usize) {
        self.sent += count as i64;
        if let Some(half) = half {
            // Release: pairs with `Receiver::next`, so that whoever counts these bytes sees the ring's before them.
            half.extension.sent.store(self.sent, Release);
        }
    }

    /// Ends the use of the ring for good. What is in it stays to be read.
    pub fn seal(&mut self, half: &Half) {
        self.tag |= SEALED;
        half.ring.raise(SEALED);
    }

    /// Seals the ring and stops caring for what is in it.
    pub fn abandon(&mut self, half: &Half) {
        self.seal(half);
        self.abandoned = true;
    }

    /// The bytes in the ring that the reader has not taken.
    pub fn unconsumed(&mut self, half: &Half) -> Result<Span, Corrupt> {
        if self.abandoned { Ok(Span::EMPTY) } else { self.producer.unconsumed(&half.ring) }
    }

    /// Whether the ring was sealed at the last look.
    pub fn is_sealed(&self) -> bool {
        self.tag & SEALED != 0
    }

    /// Whether the ring was open at the last look. Looking again is a cache miss, and `publish` checks anyway.
    pub(crate) fn is_open(&self) -> bool {
        is_open(self.tag)
    }

    #[inline]
    pub(crate) fn producer(&self) -> Producer {
        self.producer
    }

    pub(crate) fn has_opened(&self) -> bool {
        self.tag & EPOCH != 0
    }

    /// Whether the reader has taken any byte of this ring epoch, and so every kernel byte before it.
    pub(crate) fn has_been_read_from(&mut self, half: &Half) -> bool {
        let published = half.ring.state().tail().wrapping_sub(self.opened_at) as usize;
        self.unconsumed(half).is_ok_and(|unread| unread.size() != published)
    }

    pub(crate) fn has_spilled(&self) -> bool {
        self.sent != self.mark
    }

    pub(crate) fn kernel_position(&self) -> i64 {
        self.sent
    }
}

/// Where a reader's next bytes are.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Next {
    /// The kernel has, or will have, this many. The ring's bytes follow them.
    Before(usize, Span),
    /// They are in the ring.
    Ring(Span),
    /// The ring is open and empty.
    Nothing,
    /// In the kernel, but the ring may open again. This many are known to precede it, and so are any that the kernel
    /// held before this look.
    Spilled(usize),
    /// Everything is in the kernel.
    Kernel,
}

/// The reading end's private state.
#[derive(Clone, Copy, Debug, Default)]
pub struct Receiver {
    consumer: Consumer,
    /// The tag at the last look.
    tag: u32,
    /// The kernel bytes read, less those that were sent again from the ring.
    received: i64,
    abandoned: bool,
}

impl Receiver {
    /// Lets the writer open the ring. No kernel read may be in progress.
    pub fn invite(&mut self, half: &Half) {
        self.tag |= INVITED;
        half.ring.raise(INVITED);
    }

    /// Looks at what the writer has done.
    #[inline(always)]
    pub fn next(&mut self, half: &Half) -> Result<Next, Corrupt> {
        if self.abandoned {
            return Ok(Next::Kernel);
        }
        // Acquire: pairs with `Sender::sent_by_kernel`. It must be loaded before the ring's state.
        let sent = half.extension.sent.load(Acquire);
        let state = half.ring.state();
        let unread = self.consumer.unread(&half.ring, state)?;
        let tag = state.tag();
        let uninvited = !self.is_invited() && (tag & !SEALED != 0 || unread.size() > 0);
        if uninvited || self.tag & !EPOCH & !tag != 0 {
            return Err(Corrupt);
        }
        self.tag = tag;
        let beyond = |count: i64| count.saturating_sub(self.received).max(0) as usize;
        if unread.size() == 0 && !is_open(tag) {
            return Ok(if tag & !EPOCH == INVITED { Next::Spilled(beyond(sent)) } else { Next::Kernel });
        }
        // Acquire: pairs with `Sender::open`. It cannot change while the ring holds bytes. If the ring is empty, a
        // later epoch's mark is as good as this one's.
        let mark = half.extension.mark.load(Acquire);
        // The kernel has delivered bytes that the writer never counted. The first mark is checked by the caller.
        if mark < self.received && tag & EPOCH > 2 {
            return Err(Corrupt);
        }
        Ok(match beyond(mark) {
            0 if unread.size() == 0 => Next::Nothing,
            0 => Next::Ring(unread),
            before => Next::Before(before, unread),
        })
    }

    /// Gives bytes of the ring back to the writer.
    #[inline]
    pub fn consume(&mut self, half: &Half, count: usize) {
        self.consumer.consume(&half.ring, count);
    }

    /// Counts bytes that were read from the kernel.
    pub fn received_from_kernel(&mut self, count: usize) {
        self.received += count as i64;
    }

    /// Notes that the writer has sent the first `count` unread bytes of the ring again, through the kernel.
    pub fn resent(&mut self, half: &Half, count: usize) {
        self.consume(half, count);
        self.received -= count as i64;
    }

    /// Ends the use of the ring for good. What is in it stays to be read.
    pub fn seal(&mut self, half: &Half) {
        self.tag |= SEALED;
        half.ring.raise(SEALED);
    }

    /// Seals the ring and never looks at it again.
    pub fn abandon(&mut self, half: &Half) {
        self.seal(half);
        self.abandoned = true;
    }

    /// Whether the ring was open at the last look.
    pub fn is_open(&self) -> bool {
        is_open(self.tag)
    }

    /// Whether the ring was sealed at the last look.
    pub fn is_sealed(&self) -> bool {
        self.tag & SEALED != 0
    }

    fn is_invited(&self) -> bool {
        self.tag & INVITED != 0
    }

    pub(crate) fn tag(&self) -> u32 {
        self.tag
    }

    /// Where in the ring the next byte will probably lie. `None` if the ring is closed, or kernel bytes must come first.
    #[inline]
    pub(crate) fn next_offset(&self, half: &Half, tag: u32) -> Option<usize> {
        // Relaxed: only a hint.
        (is_open(tag) && half.extension.mark.load(Relaxed) <= self.received).then(|| self.consumer.offset(&half.ring))
    }

    /// By how many the kernel's bytes exceed the writer's count, given how many are still queued.
    pub(crate) fn surplus(&self, half: &Half, queued: usize) -> i64 {
        // Acquire: pairs with `Sender::sent_by_kernel`.
        let sent = half.extension.sent.load(Acquire);
        // Acquire: pairs with `Sender::open`. The mark is the larger if the kernel has had no write since the handshake.
        (self.received + queued as i64).saturating_sub(sent.max(half.extension.mark.load(Acquire)))
    }

    pub(crate) fn epoch(&self) -> u32 {
        self.tag & EPOCH
    }

    pub(crate) fn kernel_position(&self) -> i64 {
        self.received
    }

    /// Corrects the count of kernel bytes read, given how many really remain before the mark.
    pub(crate) fn recount(&mut self, half: &Half, remaining: usize) -> bool {
        // Acquire: pairs with `Sender::open`.
        let position = half.extension.mark.load(Acquire).clamp(0, i64::MAX / 2) - remaining as i64;
        core::mem::replace(&mut self.received, position) != position
    }
}
