//! Events, in a ring for each thread.
//!
//! A tracer turns recording on by taking a **lease**, which it must keep renewing, so recording stops soon after a tracer
//! is killed. A thread never waits for the tracer: it overwrites its oldest events, and the tracer counts what it missed.

use core::sync::atomic::Ordering::{Relaxed, Release};
use core::sync::atomic::{AtomicU32, AtomicU64, fence};
#[cfg(feature = "std")]
use std::{sync::atomic::Ordering::Acquire, vec::Vec};

pub use tollfree_sys::clock::now;

/// How many threads of one page can record.
pub const THREADS: usize = 64;
/// How many events a thread's ring holds.
pub const EVENTS: usize = 1 << 14;

/// What happened. The codes are part of the layout: add, never renumber.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[repr(u8)]
pub enum Kind {
    /// A ring began to carry the descriptor `subject`.
    Promoted = 1,
    /// The descriptor `subject` was demoted, for the reason whose code is `detail`.
    Demoted = 2,
    /// The thread woke the peer of the descriptor `subject`.
    Doorbell = 3,
    /// The thread went to sleep in the kernel.
    Sleep = 4,
    /// The thread woke up.
    Wake = 5,
    /// The fiber `subject` began a turn. `detail` is the [site](crate::group::Group::site) where it was spawned.
    Run = 6,
    /// The fiber's turn ended, and it waits for something.
    Park = 7,
    /// The fiber's turn ended, and it is still ready.
    Yield = 8,
    /// The fiber ended.
    End = 9,
    /// The fiber `subject` was spawned or woken.
    Ready = 10,
    /// The running fiber made a call. `detail` is the [site](crate::group::Group::site) that names the call.
    Call = 11,
    /// The client sent a batch of `subject` calls.
    Batch = 12,
}

#[cfg(feature = "std")]
impl Kind {
    const ALL: [Self; 12] = {
        use Kind::*;
        [Promoted, Demoted, Doorbell, Sleep, Wake, Run, Park, Yield, End, Ready, Call, Batch]
    };
}

/// One event.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Event {
    /// When, in nanoseconds on the monotonic clock.
    pub time: u64,
    /// The thread, as its own process numbers it.
    pub thread: u32,
    /// What happened.
    pub kind: Kind,
    /// The descriptor, fiber or count that the kind names.
    pub subject: u32,
    /// A further value that the kind names, in 24 bits.
    pub detail: u32,
}

/// The events of one page.
#[derive(Debug)]
#[repr(C)]
pub struct Trace {
    /// When the lease ends, or zero.
    until: AtomicU64,
    /// The events of threads that found no ring.
    dropped: AtomicU64,
    heads: [Head; THREADS],
    rings: [[[AtomicU64; 2]; EVENTS]; THREADS],
}

#[derive(Debug)]
#[repr(C, align(64))]
struct Head {
    /// The thread that has the ring, or zero.
    owner: AtomicU32,
    /// How many events were ever put in the ring.
    count: AtomicU64,
}

/// The ring that a thread had last. All zeros is none.
#[derive(Clone, Copy, Debug, Default)]
pub struct ThreadRing {
    ring: u32,
    thread: u32,
}

impl Trace {
    /// Whether a tracer may be listening. If not, there is no need to call [`record`](Self::record).
    #[inline(always)]
    pub fn is_on(&self) -> bool {
        self.until.load(Relaxed) != 0
    }

    /// Records an event of the thread that owns `own`.
    #[cold]
    pub fn record(&self, own: &mut ThreadRing, kind: Kind, subject: u32, detail: u32) {
        self.record_at(now(), own, kind, subject, detail);
    }

    /// Like [`record`](Self::record), for a thread that has just read the clock.
    pub fn record_at(&self, time: u64, own: &mut ThreadRing, kind: Kind, subject: u32, detail: u32) {
        let until = self.until.load(Relaxed);
        if time > until {
            let _ = self.until.compare_exchange(until, 0, Relaxed, Relaxed);
            return;
        }
        let Some(ring) = self.ring_of(own) else {
            self.dropped.fetch_add(1, Relaxed);
            return;
        };
        let count = self.heads[ring].count.load(Relaxed);
        let [when, what] = &self.rings[ring][count as usize % EVENTS];
        // Release: pairs with the fence in `Reader::drain`, so whoever sees these words sees the count before them.
        fence(Release);
        when.store(time, Relaxed);
        what.store(u64::from(subject) << 32 | u64::from(detail.min(0xff_ffff) << 8) | kind as u64, Relaxed);
        // Release: pairs with the first load in `Reader::drain`.
        self.heads[ring].count.store(count.wrapping_add(1), Release);
    }

    fn ring_of(&self, own: &mut ThreadRing) -> Option<usize> {
        if own.thread == 0 || self.heads[own.ring as usize].owner.load(Relaxed) != own.thread {
            let thread = rustix::thread::gettid().as_raw_pid() as u32;
            let claim = |head: &Head| head.owner.compare_exchange(0, thread, Relaxed, Relaxed).is_ok();
            *own = ThreadRing { ring: self.heads.iter().position(claim)? as u32, thread };
        }
        Some(own.ring as usize)
    }
}

/// The tracer's place in each ring of a page. A page must have one tracer at a time.
#[cfg(feature = "std")]
#[derive(Debug)]
pub struct Reader<'a> {
    trace: &'a Trace,
    taken: [u64; THREADS],
    dropped: u64,
    overwritten: u64,
}

#[cfg(feature = "std")]
impl<'a> Reader<'a> {
    /// Frees the rings that earlier traces gave out. Recording starts with the first [`lease`](Self::lease).
    pub fn new(trace: &'a Trace) -> Self {
        trace.heads.iter().for_each(|head| head.owner.store(0, Relaxed));
        let taken = trace.heads.each_ref().map(|head| head.count.load(Relaxed));
        Self { trace, taken, dropped: trace.dropped.load(Relaxed), overwritten: 0 }
    }

    /// Has events recorded until this time. Zero stops it.
    pub fn lease(&self, until: u64) {
        self.trace.until.store(until, Relaxed);
    }

    /// Appends the new events, each thread's in order.
    pub fn drain(&mut self, events: &mut Vec<Event>) {
        let mut words = Vec::new();
        for ((head, ring), taken) in self.trace.heads.iter().zip(&self.trace.rings).zip(&mut self.taken) {
            // Acquire: pairs with the last store in `Trace::record_at`.
            let end = head.count.load(Acquire).max(*taken);
            let start = end.saturating_sub(EVENTS as u64).max(*taken);
            words.clear();
            words.extend((start..end).map(|at| ring[at as usize % EVENTS].each_ref().map(|word| word.load(Relaxed))));
            // Acquire: pairs with the fence in `Trace::record_at`. The event after the count may be half written.
            fence(Acquire);
            let whole = head.count.load(Relaxed).saturating_sub(EVENTS as u64 - 1).clamp(start, end);
            self.overwritten = self.overwritten.saturating_add(whole - *taken);
            *taken = end;
            let thread = head.owner.load(Relaxed);
            events.extend(words[(whole - start) as usize..].iter().filter_map(|&[time, what]| {
                let kind = *Kind::ALL.get(usize::from(what as u8).checked_sub(1)?)?;
                Some(Event { time, thread, kind, subject: (what >> 32) as u32, detail: what as u32 >> 8 })
            }));
        }
    }

    /// How many events were overwritten before they were drained, or found no ring.
    pub fn lost(&self) -> u64 {
        self.overwritten.saturating_add(self.trace.dropped.load(Relaxed).wrapping_sub(self.dropped))
    }
}

#[cfg(feature = "std")]
impl Drop for Reader<'_> {
    fn drop(&mut self) {
        self.lease(0);
    }
}
