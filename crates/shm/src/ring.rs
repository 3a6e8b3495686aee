//! A byte ring between one producer and one consumer that do not trust each other.
//!
//! ```text
//!            base           head               tail
//!  stream:    |  consumed    |     unread       |    free
//!  buffer:    0                                             CAPACITY
//! ```
//!
//! `head` and `tail` count bytes, and wrap at 2^32. A position lies at `(position - base) % CAPACITY` in the buffer.
//!
//! - The producer asks for [`room`](Producer::room), copies, and [`publish`](Producer::publish)es.
//! - The consumer asks what is [`unread`](Consumer::unread), copies, and [`consume`](Consumer::consume)s.
//! - Every 4 KiB, if the ring is empty, the producer **rewinds**: it moves `base` up to `tail`. Small
//!   messages therefore stay in the first page, and the rest of the buffer is never made resident.
//!
//! `tail` shares a word with a **tag**, whose meaning is the user's. Publishing is a compare-and-swap of that word, so
//! either side can raise a flag in the tag and know for certain which bytes were published before it. Likewise `head`
//! shares a word with a **claim**, so that several consumers, or the producer, can [compete](Consumer::take) for bytes.
//!
//! Each side keeps its own position privately, loads each of the other's once, and bounds it. A peer that lies can
//! cause [`Corrupt`] or wrong bytes, but never a [`Span`] outside the buffer.

use tollfree_sys::CachePadded;

use crate::atomic::Ordering::{AcqRel, Acquire, Relaxed, Release, SeqCst};
use crate::atomic::{AtomicI64, AtomicU32, AtomicU64};
use crate::window::Window;

/// The size of a ring's buffer.
pub const CAPACITY: usize = 256 << 10;

/// An empty ring is rewound before a write crosses a multiple of this. No page is smaller, and any value is correct.
pub const REWIND_INTERVAL: usize = 4 << 10;

/// The length of [`Control::spare`].
pub const SPARE: usize = 116;

/// The bit of the tag that is the consumer's to change, and so is never news to it.
pub const CONSUMERS_FLAG: u32 = 1 << 30;

/// The peer wrote a position that cannot be.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Corrupt;

/// The shared positions. All zeros is an empty ring.
#[derive(Debug, Default)]
#[repr(C)]
pub struct Control {
    produced: CachePadded<Produced>,
    consumed: CachePadded<Consumed>,
}

#[derive(Debug, Default)]
#[repr(C)]
struct Consumed {
    head: AtomicU64,
    /// A count of the consumer's, which travels with the head. The ring makes no use of it.
    count: AtomicI64,
}

#[derive(Debug, Default)]
#[repr(C)]
struct Produced {
    state: AtomicU64,
    base: AtomicU32,
    /// The rest of the tail's lines, which travel with it. The ring makes no use of them.
    spare: [AtomicU32; SPARE / 4],
}

/// The tail and the tag at one moment.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[repr(transparent)]
pub struct State(u64);

impl State {
    fn new(tail: u32, tag: u32) -> Self {
        Self(u64::from(tag) << 32 | u64::from(tail))
    }

    /// How many bytes have been published, modulo 2^32.
    pub fn tail(self) -> u32 {
        self.0 as u32
    }

    /// The user's part of the word.
    pub fn tag(self) -> u32 {
        (self.0 >> 32) as u32
    }

    /// Whether the producer has done anything between two moments, or anyone has raised a flag other than the consumer's.
    #[inline(always)]
    pub fn differs_from(self, other: Self) -> bool {
        (self.0 ^ other.0) & !Self::new(0, CONSUMERS_FLAG).0 != 0
    }
}

/// The head and the claim at one moment.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Head(u64);

impl Head {
    /// A head with a claim, whose meaning is the user's.
    #[inline(always)]
    pub fn new(position: u32, claim: u32) -> Self {
        Self(u64::from(claim) << 32 | u64::from(position))
    }

    /// How many bytes have been consumed, modulo 2^32.
    #[inline(always)]
    pub fn position(self) -> u32 {
        self.0 as u32
    }

    /// The user's part of the word.
    #[inline(always)]
    pub fn claim(self) -> u32 {
        (self.0 >> 32) as u32
    }
}

impl Control {
    /// Loads the tail and the tag.
    #[inline]
    pub fn state(&self) -> State {
        // Acquire: pairs with `Producer::publish` and `raise`.
        State(self.produced.state.load(Acquire))
    }

    /// Sets bits of the tag, which makes any `publish` that has not seen them fail.
    pub fn raise(&self, flags: u32) {
        // AcqRel: pairs with `Producer::publish` and `state`.
        self.produced.state.fetch_or(State::new(0, flags).0, AcqRel);
    }

    /// Clears bits of the tag, likewise.
    pub fn lower(&self, flags: u32) {
        // AcqRel: as in `raise`.
        self.produced.state.fetch_and(!State::new(0, flags).0, AcqRel);
    }

    /// Changes the tag, likewise. It gives up if a peer keeps changing the word meanwhile.
    pub fn change_tag(&self, change: impl Fn(u32) -> u32) {
        let attempt = |_| {
            let old = self.state();
            // AcqRel: as in `raise`.
            self.produced
                .state
                .compare_exchange(old.0, State::new(old.tail(), change(old.tag())).0, AcqRel, Acquire)
                .is_ok()
        };
        let _ = (0..16).any(attempt);
    }

    /// Loads the head and the claim.
    #[inline]
    pub fn head(&self) -> Head {
        // Acquire: pairs with `Consumer::consume` and `move_head`, so that a copy ends before its bytes are written again.
        Head(self.consumed.head.load(Acquire))
    }

    /// Changes them, unless they are no longer `old`.
    #[inline]
    #[must_use]
    pub fn move_head(&self, old: Head, new: Head) -> bool {
        // SeqCst: pairs with `head` and with itself, and with `sleep::fence` in a producer that waits for it.
        self.consumed.head.compare_exchange(old.0, new.0, SeqCst, Acquire).is_ok()
    }

    /// The count that travels with the head.
    #[inline]
    pub fn count(&self) -> i64 {
        // Acquire: pairs with `set_count`.
        self.consumed.count.load(Acquire)
    }

    /// Sets that count.
    pub fn set_count(&self, count: i64) {
        // Release: pairs with `count`.
        self.consumed.count.store(count, Release);
    }

    /// Bytes that the consumer gets with the tail at no further cost. They start four bytes before a multiple of 16.
    #[inline]
    #[allow(unsafe_code)] // It makes a window.
    pub fn spare(&self) -> Window<'_> {
        // SAFETY: they are all atomics, so they may change under a shared reference.
        unsafe { Window::new(self.produced.spare.as_ptr().cast_mut().cast(), SPARE) }
    }

    /// The same bytes as words.
    #[inline]
    pub fn spare_words(&self) -> &[AtomicU32] {
        &self.produced.spare
    }

    /// How far the consumer says that it has read. It is not bounded: use it only to notice progress.
    pub fn head_hint(&self) -> u32 {
        self.consumed.head.load(Relaxed) as u32
    }
}

/// A stretch of the buffer, which may wrap round its end.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Span {
    offset: usize,
    size: usize,
}

impl Span {
    /// No bytes.
    pub const EMPTY: Self = Self { offset: 0, size: 0 };

    /// The whole buffer.
    pub const WHOLE: Self = Self { offset: 0, size: CAPACITY };

    fn new(position: u32, base: u32, size: usize) -> Self {
        Self { offset: position.wrapping_sub(base) as usize % CAPACITY, size }
    }

    /// Its length in bytes.
    pub fn size(self) -> usize {
        self.size
    }

    /// Where in the buffer it starts.
    pub fn offset(self) -> usize {
        self.offset
    }

    /// Whether it does not wrap.
    pub fn is_contiguous(self) -> bool {
        self.offset + self.size <= CAPACITY
    }

    /// Its first `limit` bytes, or all if it has fewer.
    pub fn take(self, limit: usize) -> Self {
        Self { size: self.size.min(limit), ..self }
    }

    /// All but its first `count` bytes.
    pub fn skip(self, count: usize) -> Self {
        let count = count.min(self.size);
        Self { offset: (self.offset + count) % CAPACITY, size: self.size - count }
    }

    /// The offset and length of each contiguous piece, in order.
    #[inline]
    pub fn pieces(self) -> impl Iterator<Item = (usize, usize)> {
        let first = self.size.min(CAPACITY - self.offset);
        [(self.offset, first), (0, self.size - first)].into_iter().filter(|&(_, size)| size > 0)
    }
}

fn distance(from: u32, to: u32) -> Result<usize, Corrupt> {
    let bytes = to.wrapping_sub(from) as usize;
    if bytes <= CAPACITY { Ok(bytes) } else { Err(Corrupt) }
}

/// The producer's private positions.
#[derive(Clone, Copy, Debug, Default)]
pub struct Producer {
    tail: u32,
    base: u32,
    /// How far the tail may go, by the head as it was last loaded. That costs a cache miss, so it happens about once in 4 KiB.
    end: u32,
    /// How much of the capacity must stay unused.
    reserve: u32,
}

impl Producer {
    /// Goes on where another producer stopped.
    pub fn resume(control: &Control) -> Self {
        let tail = control.state().tail();
        // Relaxed: loading the state acquired it.
        Self { tail, base: control.produced.base.load(Relaxed), end: tail, reserve: 0 }
    }

    /// The most bytes that it leaves unconsumed.
    #[inline]
    pub fn limit(&self) -> usize {
        CAPACITY - self.reserve as usize
    }

    /// Sets that limit, up to [`CAPACITY`].
    pub fn set_limit(&mut self, limit: usize) {
        (self.reserve, self.end) = (CAPACITY.saturating_sub(limit) as u32, self.tail);
    }

    /// How many bytes have been published, modulo 2^32.
    #[inline]
    pub fn position(&self) -> u32 {
        self.tail
    }

    /// Where the next bytes go: `wanted` of them, or as many as fit.
    #[inline(always)]
    pub fn room(&mut self, control: &Control, wanted: usize) -> Result<Span, Corrupt> {
        let offset = self.offset();
        let may_rewind = offset.next_multiple_of(REWIND_INTERVAL) - offset < wanted;
        if (may_rewind || self.free() < wanted) && self.unconsumed(control)?.size == 0 {
            self.base = self.tail;
            // Relaxed: the next `publish` releases it, and the consumer loads it only for published bytes.
            control.produced.base.store(self.base, Relaxed);
        }
        Ok(Span::new(self.tail, self.base, wanted.min(self.free())))
    }

    /// Where the next byte will lie, unless the ring is rewound first.
    #[inline]
    pub fn offset(&self) -> usize {
        Span::new(self.tail, self.base, 0).offset
    }

    /// The first `size` bytes of the last `room` again. Asking for room again could rewind, and so move them.
    pub fn last_room(&self, size: usize) -> Span {
        Span::new(self.tail, self.base, size.min(self.free()))
    }

    fn free(&self) -> usize {
        self.end.wrapping_sub(self.tail) as usize
    }

    /// The published bytes that the consumer has not taken.
    pub fn unconsumed(&mut self, control: &Control) -> Result<Span, Corrupt> {
        let unconsumed = self.since(control.head().position())?;
        self.end = self.tail.wrapping_add(self.limit().saturating_sub(unconsumed.size) as u32);
        Ok(unconsumed)
    }

    /// The published bytes from a position on.
    #[inline]
    pub fn since(&self, position: u32) -> Result<Span, Corrupt> {
        Ok(Span::new(position, self.base, distance(position, self.tail)?))
    }

    /// Loads the tag.
    #[inline]
    pub fn tag(&self, control: &Control) -> Result<u32, Corrupt> {
        let state = control.state();
        if state.tail() == self.tail { Ok(state.tag()) } else { Err(Corrupt) }
    }

    /// Publishes the first `count` bytes of the last `room` and sets the tag to `new`, unless it is no longer `old`.
    #[inline]
    #[must_use]
    pub fn publish(&mut self, control: &Control, count: usize, old: u32, new: u32) -> bool {
        let tail = self.tail.wrapping_add(count.min(self.free()) as u32);
        let (old, new) = (State::new(self.tail, old), State::new(tail, new));
        // AcqRel: pairs with `Control::state` and `Control::raise`.
        let published = control.produced.state.compare_exchange(old.0, new.0, AcqRel, Acquire).is_ok();
        if published {
            self.tail = tail;
        }
        published
    }
}

/// The consumer's private position.
#[derive(Clone, Copy, Debug, Default)]
pub struct Consumer {
    head: Head,
}

impl Consumer {
    /// Goes on from a head that others may have moved.
    pub fn at(head: Head) -> Self {
        Self { head }
    }

    /// The head and the claim, as it last knew them.
    #[inline]
    pub fn head(&self) -> Head {
        self.head
    }

    /// How many bytes have been consumed, modulo 2^32.
    #[inline]
    pub fn position(&self) -> u32 {
        self.head.position()
    }

    /// The bytes that `state` shows as published and that are not consumed yet.
    #[inline]
    pub fn unread(&self, control: &Control, state: State) -> Result<Span, Corrupt> {
        // Relaxed: loading `state` acquired it, and it changes only while the ring is empty.
        let base = control.produced.base.load(Relaxed);
        Ok(Span::new(self.position(), base, distance(self.position(), state.tail())?))
    }

    /// Where the next byte will lie, unless the producer rewinds first.
    #[inline]
    pub fn offset(&self, control: &Control) -> usize {
        // Relaxed: only a hint.
        Span::new(self.position(), control.produced.base.load(Relaxed), 0).offset
    }

    /// Gives the first `count` unread bytes back to the producer.
    #[inline]
    pub fn consume(&mut self, control: &Control, count: usize) {
        self.head = self.after(count);
        // Release: pairs with `Control::head`.
        control.consumed.head.store(self.head.0, Release);
    }

    /// Like [`consume`](Self::consume), unless someone else has moved the head or changed the claim. The bytes are then
    /// not this consumer's, whatever it has copied.
    #[inline(always)]
    #[must_use]
    pub fn take(&mut self, control: &Control, count: usize) -> bool {
        let new = self.after(count);
        let is_taken = control.move_head(self.head, new);
        if is_taken {
            self.head = new;
        }
        is_taken
    }

    #[inline(always)]
    fn after(&self, count: usize) -> Head {
        Head::new(self.position().wrapping_add(count as u32), self.head.claim())
    }
}
