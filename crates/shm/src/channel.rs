//! A ring each way between two processes that do not trust each other.
//!
//! ```text
//!  file:              | half 0 | half 1 | buffer 0 | buffer 1 |
//!  mirrored mapping:  | half 0 | half 1 | buffer 0 | buffer 0 | buffer 1 | buffer 1 |
//! ```
//!
//! Side `n` writes buffer `n`, and half `n` has that ring's positions and what that side says of itself. A protocol adds
//! words of its own to each half, as an [`Extension`]. The layout belongs to that protocol's version.
//!
//! Beside the memory, the two processes share a Unix socket: the **doorbell**. A write to it ends the peer's sleep.

#![allow(unsafe_code)] // It views a mapping as two halves and two buffers.

use core::ffi::CStr;
use core::ptr::{self, NonNull};

use rustix::fd::{AsFd, BorrowedFd};
use tollfree_sys::arch::{MAX_PAGE_SIZE, prefetch, prefetch_to_write};
use tollfree_sys::fd::Owned;
use tollfree_sys::{CachePadded, Kernel, RawFd, Result};

use crate::atomic::AtomicU32;
use crate::atomic::Ordering::{Acquire, Relaxed, Release};
use crate::mapping::Mapping;
use crate::policy::Peer;
use crate::ring::{CAPACITY, Control, Span, State};
use crate::sleep::Sleeper;
use crate::window::Window;

const HEADER_SIZE: usize = MAX_PAGE_SIZE;

/// The size of a channel's file.
pub const FILE_SIZE: usize = HEADER_SIZE + 2 * CAPACITY;

/// A protocol's own words in each [`Half`].
///
/// # Safety
///
/// The type must be made only of atomics, so that any bits are valid and the peer may change them.
pub unsafe trait Extension: Sync {
    /// Whether each buffer is mapped twice, so that a stretch that wraps is still contiguous.
    const MIRRORED: bool;
}

/// One side's outgoing ring and status. All zeros is the starting state.
#[derive(Debug, Default)]
#[repr(C)]
pub struct Half<X = ()> {
    /// The ring's positions.
    pub ring: Control,
    /// Who waits for the ring. These words seldom change, so both sides keep them cached.
    pub sleepers: CachePadded<Sleepers>,
    status: CachePadded<Status>,
    /// The protocol's own words.
    pub extension: X,
}

/// Where sleeps on one ring are announced.
#[derive(Debug, Default)]
#[repr(C)]
pub struct Sleepers {
    /// Until there are bytes.
    pub reader: Sleeper,
    /// Until there is room.
    pub writer: Sleeper,
}

#[derive(Debug, Default)]
#[repr(C)]
struct Status {
    /// One more than the CPU on which this side last used the channel. Only a hint, so every access is relaxed.
    cpu: AtomicU32,
    flags: AtomicU32,
}

impl<X> Half<X> {
    /// Sets some of this side's flags, whose meaning is the protocol's.
    pub fn declare(&self, flags: u32) {
        // Release: pairs with `has_declared`.
        self.status.flags.fetch_or(flags, Release);
    }

    /// Clears some of this side's flags.
    pub fn withdraw(&self, flags: u32) {
        // Relaxed: nothing is published with it.
        self.status.flags.fetch_and(!flags, Relaxed);
    }

    /// Whether this side has set any of these flags.
    #[inline]
    pub fn has_declared(&self, flags: u32) -> bool {
        self.declared() & flags != 0
    }

    /// All of this side's flags.
    #[inline]
    pub fn declared(&self) -> u32 {
        // Acquire: pairs with `declare`.
        self.status.flags.load(Acquire)
    }

    /// Publishes which CPU this side is on. Writing only a change keeps the line cached at both sides.
    #[inline(always)]
    pub fn note_cpu(&self, kernel: &impl Kernel) {
        let here = kernel.cpu() + 1;
        if self.status.cpu.load(Relaxed) != here {
            self.status.cpu.store(here, Relaxed);
        }
    }

    #[inline(always)]
    fn without_extension(&self) -> &Half {
        // SAFETY: both are `repr(C)`, and one is a prefix of the other.
        unsafe { &*ptr::from_ref(self).cast() }
    }
}

/// A process's mapping of a channel, from one side.
#[derive(Debug)]
pub struct Channel<X> {
    own: NonNull<Half<X>>,
    peer: NonNull<Half<X>>,
    outgoing: NonNull<u8>,
    incoming: NonNull<u8>,
    _mapping: Option<Mapping>,
}

// SAFETY: the pointers lead to shared memory, which belongs to no thread.
unsafe impl<X: Extension> Send for Channel<X> {}
// SAFETY: a shared reference gives out only windows, and references to atomics.
unsafe impl<X: Extension> Sync for Channel<X> {}

impl<X: Extension> Channel<X> {
    const BUFFER_SIZE: usize = if X::MIRRORED { 2 * CAPACITY } else { CAPACITY };

    /// Makes side 0, and the file from which a peer can [`open`](Self::open) side 1.
    pub fn create(name: &CStr) -> Result<(Self, Owned)> {
        let (mapping, file) = Mapping::create_unlocked(name, FILE_SIZE)?;
        Ok((if X::MIRRORED { Self::open(file.as_fd(), 0)? } else { Self::own_mapping(mapping, 0) }, file))
    }

    /// Maps one side of a file from a peer. What is not fit to be a channel is refused with `INVAL`.
    pub fn open(file: BorrowedFd<'_>, side: usize) -> Result<Self> {
        let pieces = [(0, HEADER_SIZE + CAPACITY), (HEADER_SIZE, 2 * CAPACITY), (HEADER_SIZE + CAPACITY, CAPACITY)];
        let mapping = if X::MIRRORED {
            Mapping::stitch(file, FILE_SIZE, &pieces)
        } else {
            Mapping::open_unlocked(file, FILE_SIZE)
        };
        Ok(Self::own_mapping(mapping?, side))
    }

    /// Makes side 0 of a channel that has no peer, and is not [mirrored](Extension::MIRRORED).
    pub fn private() -> Result<Self> {
        const { assert!(!X::MIRRORED) };
        Ok(Self::own_mapping(Mapping::private(FILE_SIZE)?, 0))
    }

    fn own_mapping(mapping: Mapping, side: usize) -> Self {
        // SAFETY: each caller has mapped it in this layout, and the channel keeps the mapping.
        let channel = unsafe { Self::at(mapping.as_ptr(), side) };
        Self { _mapping: Some(mapping), ..channel }
    }

    /// One side of a channel in memory that someone else owns.
    ///
    /// # Safety
    ///
    /// `start` must be a writable mapping in this channel's layout, which outlasts it and is used for nothing else.
    pub unsafe fn at(start: *mut u8, side: usize) -> Self {
        const { assert!(size_of::<Half<X>>() <= HEADER_SIZE / 2) };
        // SAFETY: the caller answers for the mapping, and each place lies within it.
        let place = |offset: usize| unsafe { NonNull::new_unchecked(start).add(offset) };
        let [own, peer] = [side & 1, !side & 1].map(|side| place(side * size_of::<Half<X>>()).cast());
        let [outgoing, incoming] = [side & 1, !side & 1].map(|side| place(HEADER_SIZE + side * Self::BUFFER_SIZE));
        Self { own, peer, outgoing, incoming, _mapping: None }
    }

    /// Where its memory starts, as [`at`](Self::at) takes it.
    pub fn start(&self) -> *mut u8 {
        self.own.min(self.peer).as_ptr().cast()
    }

    /// The outgoing ring, and this side's status.
    #[inline(always)]
    pub fn own(&self) -> &Half<X> {
        // SAFETY: it is mapped for as long as the channel lasts, and is all atomics.
        unsafe { self.own.as_ref() }
    }

    /// The incoming ring, and the peer's status.
    #[inline(always)]
    pub fn peer(&self) -> &Half<X> {
        // SAFETY: as in `own`.
        unsafe { self.peer.as_ref() }
    }

    /// A span of the outgoing buffer: up to where it wraps, and the rest. A mirrored channel leaves no rest.
    #[inline(always)]
    pub fn outgoing(&self, span: Span) -> [Window<'_>; 2] {
        self.pieces(self.outgoing, span)
    }

    /// Like [`outgoing`](Self::outgoing), for the incoming buffer.
    #[inline(always)]
    pub fn incoming(&self, span: Span) -> [Window<'_>; 2] {
        self.pieces(self.incoming, span)
    }

    /// All of the outgoing buffer.
    pub fn outgoing_buffer(&self) -> Window<'_> {
        self.outgoing(Span::WHOLE)[0]
    }

    /// All of the incoming buffer.
    pub fn incoming_buffer(&self) -> Window<'_> {
        self.incoming(Span::WHOLE)[0]
    }

    #[inline(always)]
    fn pieces(&self, buffer: NonNull<u8>, span: Span) -> [Window<'_>; 2] {
        let first = span.size().min(Self::BUFFER_SIZE - span.offset());
        // SAFETY: a span starts within `CAPACITY` and is no longer than that. Only windows ever cover a buffer.
        unsafe {
            [Window::new(buffer.as_ptr().add(span.offset()), first), Window::new(buffer.as_ptr(), span.size() - first)]
        }
    }

    /// Starts taking from the peer the cache line at this offset of the outgoing buffer. A write would stall on that miss.
    #[inline(always)]
    pub fn prefetch_outgoing(&self, offset: usize) {
        prefetch_to_write(self.outgoing.as_ptr().addr().wrapping_add(offset));
    }

    /// The incoming ring as it is now. `next` is where its next byte will probably lie, if the peer writes to the ring.
    #[inline(always)]
    pub fn watch(&self, next: impl FnOnce(State) -> Option<usize>) -> Watch<'_> {
        let seen = self.peer().ring.state();
        let next = next(seen).map_or(0, |offset| self.incoming.as_ptr().addr().wrapping_add(offset));
        Watch { own: self.own().without_extension(), peer: self.peer().without_extension(), seen, next }
    }

    /// What a waiter can hope of the peer, given whether this thread has just woken one.
    #[inline]
    pub fn peer_state(&self, kernel: &impl Kernel, woke_peer: bool) -> Peer {
        self.watch(|_| None).reader_state(kernel, woke_peer)
    }
}

/// Wakes the peer through a doorbell. It fails only if the peer is gone, or has hundreds of wake-ups unread.
pub fn notify(kernel: &impl Kernel, doorbell: RawFd) -> bool {
    kernel.send(doorbell, &[0]).is_ok()
}

/// Reads the wake-ups that are in a doorbell. Returns false if there are none because the peer has hung up.
pub fn drain(kernel: &impl Kernel, doorbell: RawFd) -> bool {
    kernel.recv(doorbell, &mut [0; 512], 0) != Ok(0)
}

/// A channel's incoming ring at one moment, so that a waiter can see it change without taking a lock.
#[derive(Clone, Copy, Debug)]
#[repr(C)]
pub struct Watch<'a> {
    own: &'a Half,
    peer: &'a Half,
    seen: State,
    /// The address at which the next byte will probably land, or zero if it is to come by another route.
    next: usize,
}

impl<'a> Watch<'a> {
    /// The outgoing ring, and this side's status.
    #[inline]
    pub fn own(&self) -> &'a Half {
        self.own
    }

    /// The incoming ring, and the peer's status.
    #[inline]
    pub fn peer(&self) -> &'a Half {
        self.peer
    }

    /// Where a sleep on the incoming ring is announced.
    #[inline]
    pub fn sleeper(&self) -> &'a Sleeper {
        &self.peer.sleepers.reader
    }

    /// Whether the peer has written, or changed the tag. If so, this starts fetching the bytes. Fetching them sooner
    /// would take their cache line from the writer.
    #[inline]
    pub fn has_changed(&self) -> bool {
        let changed = self.peer.ring.state().differs_from(self.seen);
        if changed {
            self.prefetch_bytes();
        }
        changed
    }

    /// The same ring as it is now.
    #[must_use]
    pub fn renewed(self) -> Self {
        Self { seen: self.peer.ring.state(), ..self }
    }

    /// The ring's tail and tag at that moment.
    #[inline]
    pub fn state(&self) -> State {
        self.seen
    }

    /// The ring's tail at that moment.
    #[inline]
    pub fn tail(&self) -> u32 {
        self.seen.tail()
    }

    /// What a wait for bytes can hope of the peer, given whether this thread has just woken one.
    #[inline]
    pub fn writer_state(&self, kernel: &impl Kernel, woke_peer: bool) -> Peer {
        if self.next == 0 { Peer::Absent } else { self.reader_state(kernel, woke_peer) }
    }

    /// The same for a wait for room.
    #[inline]
    pub fn reader_state(&self, kernel: &impl Kernel, woke_peer: bool) -> Peer {
        if self.own.sleepers.reader.is_announced() || self.peer.sleepers.writer.is_announced() {
            Peer::Absent
        } else if self.peer.status.cpu.load(Relaxed) == kernel.cpu() + 1 {
            Peer::Here
        } else if woke_peer {
            Peer::Waking
        } else {
            Peer::Running
        }
    }

    /// Starts fetching the next bytes.
    #[inline]
    pub fn prefetch_bytes(&self) {
        prefetch(self.next);
    }

    /// Starts fetching what `has_changed` looks at.
    #[inline]
    pub fn prefetch_tail(&self) {
        prefetch(ptr::from_ref(self.peer).addr());
    }

    /// Starts fetching all that a read and its reply will touch. After a long wait none of it is cached, and the misses
    /// cost less together than one by one.
    #[inline]
    pub fn prefetch_all(&self) {
        self.prefetch_bytes();
        // One line further reaches the start of the extension.
        for offset in (0..=size_of::<Half>()).step_by(align_of::<Half>()) {
            [self.own, self.peer].into_iter().for_each(|half| prefetch(ptr::from_ref(half).addr() + offset));
        }
    }

    /// Starts taking the tail of the **outgoing** ring from the peer, who is spinning on it. Under a prompt reply, that
    /// cache miss then passes while the program runs.
    #[inline]
    pub fn prepare_reply(&self) {
        prefetch_to_write(ptr::from_ref(self.own).addr());
    }
}
