//! A process's hold on a connection's shared memory.

#![allow(unsafe_code)] // It turns the mapping into a header and two buffers.

use std::os::fd::RawFd;
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};

use tollfree_mem::arch::{self, prefetch, prefetch_to_write};
use tollfree_mem::region::{PAGE, Region};
use tollfree_mem::ring::{CAPACITY, Span, State};
use tollfree_mem::sleep::{Nap, Sleeper};
use tollfree_mem::wait::Peer;

use crate::budget::Allowance;
use crate::header::{Header, Lane, Party};
use crate::lane::{self, Sender};

/// The resources behind a [`View`].
#[derive(Debug)]
pub(crate) struct Link {
    pub view: View,
    /// Hidden. Only holders that were there for the handshake, and their children, have it.
    pub bell: Option<RawFd>,
    /// Hidden. The memory's file, kept only for holders that have not mapped it.
    pub file: Option<RawFd>,
    pub _region: Option<Region>,
    pub _allowance: Option<Allowance>,
}

/// The shared memory, from one end's side.
#[derive(Clone, Copy, Debug)]
#[repr(C)]
pub(crate) struct View {
    start: *mut u8,
    side: usize,
}

impl View {
    /// # Safety
    ///
    /// `start` must be a mapping of `REGION_SIZE` bytes that outlasts every use of the view and of what it returns.
    pub unsafe fn new(start: *mut u8, side: usize) -> Self {
        Self { start, side: side & 1 }
    }

    pub fn side(self) -> usize {
        self.side
    }

    fn header(self) -> &'static Header {
        // SAFETY: the mapping is as `new` requires, and a header is atomics, which are valid with any bits.
        unsafe { &*self.start.cast() }
    }

    #[inline]
    pub fn outgoing(self) -> &'static Lane {
        &self.header().lanes[self.side & 1]
    }

    #[inline]
    pub fn incoming(self) -> &'static Lane {
        &self.header().lanes[!self.side & 1]
    }

    /// The address and length of each piece of a span of the outgoing buffer.
    #[inline]
    pub fn outgoing_pieces(self, span: Span) -> impl Iterator<Item = (*mut u8, usize)> {
        self.pieces(self.side, span)
    }

    /// The address and length of each piece of a span of the incoming buffer.
    #[inline]
    pub fn incoming_pieces(self, span: Span) -> impl Iterator<Item = (*mut u8, usize)> {
        self.pieces(self.side ^ 1, span)
    }

    /// The address of a span of the outgoing buffer, if it is in one piece.
    #[inline(always)]
    pub fn outgoing_bytes(self, span: Span) -> Option<*mut u8> {
        span.is_contiguous().then(|| self.buffer(self.side).wrapping_add(span.offset()))
    }

    /// The address of a span of the incoming buffer, if it is in one piece.
    #[inline(always)]
    pub fn incoming_bytes(self, span: Span) -> Option<*mut u8> {
        span.is_contiguous().then(|| self.buffer(self.side ^ 1).wrapping_add(span.offset()))
    }

    #[inline(always)]
    fn buffer(self, lane: usize) -> *mut u8 {
        self.start.wrapping_add(PAGE + lane * CAPACITY)
    }

    #[inline]
    fn pieces(self, lane: usize, span: Span) -> impl Iterator<Item = (*mut u8, usize)> {
        let buffer = self.buffer(lane);
        span.pieces().map(move |(offset, size)| (buffer.wrapping_add(offset), size))
    }

    /// Starts taking from the peer the cache line where the next bytes go. A write would stall on that miss.
    #[inline(always)]
    pub fn claim_line(self, sender: &Sender) {
        prefetch_to_write(self.buffer(self.side) as usize + sender.producer().offset());
    }

    fn party(self, side: usize) -> &'static Party {
        &self.header().parties[side & 1]
    }

    pub fn declare(self, flags: u32) {
        // Release: pairs with `peer_declared`.
        self.party(self.side).flags.fetch_or(flags, Release);
    }

    pub fn withdraw(self, flag: u32) {
        // Relaxed: nothing is published with it.
        self.party(self.side).flags.fetch_and(!flag, Relaxed);
    }

    #[inline]
    pub fn declared(self, flag: u32) -> bool {
        // Relaxed: this end set it, under its lock.
        self.party(self.side).flags.load(Relaxed) & flag != 0
    }

    pub fn peer_declared(self, flag: u32) -> bool {
        // Acquire: pairs with `declare`.
        self.party(!self.side).flags.load(Acquire) & flag != 0
    }

    /// Tells the peer which CPU this end is on. Writing only a change keeps the line cached at both ends.
    #[inline(always)]
    pub fn note_cpu(self) {
        let (cpu, now) = (&self.party(self.side).cpu, rustix::thread::sched_getcpu() as u32);
        // Relaxed: only a hint.
        if cpu.load(Relaxed) != now {
            cpu.store(now, Relaxed);
        }
    }

    pub fn peer(self, rung: bool) -> Peer {
        if self.outgoing().requests.sleeper.is_announced() {
            Peer::Absent
        // Relaxed: only a hint.
        } else if self.party(!self.side).cpu.load(Relaxed) == rustix::thread::sched_getcpu() as u32 {
            Peer::Here
        } else if rung {
            Peer::Waking
        } else {
            Peer::Running
        }
    }

    /// Copies the header and the incoming buffer's `unread` bytes to the same places in another mapping.
    pub fn copy_to(self, other: Self, unread: Span) {
        let header = (self.start, size_of::<Header>());
        for (from, size) in self.incoming_pieces(unread).chain([header]) {
            // SAFETY: both mappings are `REGION_SIZE` long, and only atomics in them are ever borrowed.
            unsafe { arch::copy(from, other.start.offset(from.offset_from(self.start)), size) };
        }
    }
}

/// The incoming ring at one moment, so that a waiter can see it change without taking a lock.
#[derive(Clone, Copy, Debug)]
#[repr(C)]
pub struct Watch {
    view: View,
    seen: State,
    /// Where the next byte will probably land, or zero if it is to come through the kernel.
    next: usize,
}

impl Watch {
    pub(crate) fn new(view: View, next_offset: Option<usize>) -> Self {
        let next = next_offset.map_or(0, |offset| view.buffer(view.side ^ 1) as usize + offset);
        Self { view, seen: view.incoming().ring.state(), next }
    }

    /// Whether the peer has written, or changed route.
    #[inline]
    pub fn changed(&self) -> bool {
        self.view.incoming().ring.state() != self.seen
    }

    /// Like `changed`, and starts fetching the next bytes if so. Fetching them sooner would take their cache line from
    /// the writer.
    #[inline]
    pub fn poll(&self) -> bool {
        let changed = self.changed();
        if changed {
            self.fetch_bytes();
        }
        changed
    }

    /// Starts fetching the next bytes.
    #[inline]
    pub fn fetch_bytes(&self) {
        prefetch(self.next);
    }

    /// Starts fetching what `changed` looks at.
    #[inline]
    pub fn fetch_tail(&self) {
        prefetch(std::ptr::from_ref(self.view.incoming()) as usize);
    }

    /// Starts fetching all that a read and its reply will touch. After a long wait none of it is cached, and the misses
    /// cost less together than one by one.
    #[inline]
    pub fn fetch_all(&self) {
        self.fetch_bytes();
        (0..size_of::<Header>()).step_by(align_of::<Header>()).for_each(|at| prefetch(self.view.start as usize + at));
    }

    /// Starts taking the tail of the **other** ring from the peer, who is spinning on it. Under a prompt reply, that
    /// cache miss then passes while the program runs.
    #[inline]
    pub fn prepare_reply(&self) {
        prefetch_to_write(std::ptr::from_ref(self.view.outgoing()) as usize);
    }

    /// The same ring as it is now.
    #[must_use]
    pub fn renewed(self) -> Self {
        Self { seen: self.view.incoming().ring.state(), ..self }
    }

    /// Whether bytes have arrived since an earlier watch.
    pub fn has_grown_since(&self, earlier: &Self) -> bool {
        self.seen.tail() != earlier.seen.tail()
    }

    /// What a waiter can hope of the peer, given whether this thread has just rung a bell.
    pub fn peer(&self, rung: bool) -> Peer {
        if lane::is_open(self.seen.tag()) && self.next != 0 { self.view.peer(rung) } else { Peer::Absent }
    }

    /// See [`Sleeper::announce`].
    pub fn announce(&self, nap: Nap) -> bool {
        self.sleeper().announce(nap)
    }

    /// See [`Sleeper::retract`].
    pub fn retract(&self, nap: Nap) -> bool {
        self.sleeper().retract(nap)
    }

    fn sleeper(&self) -> &Sleeper {
        &self.view.incoming().requests.sleeper
    }
}
