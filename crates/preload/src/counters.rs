//! This process's page of counters and switches, made when it first listens or uses a connection.
//!
//! A forked child follows its parent's switches until it has a page of its own, which starts as a copy of them. So
//! turning a server off also reaches the workers that it has just forked.

use std::os::fd::RawFd;
use std::ptr;
use std::sync::atomic::AtomicPtr;
use std::sync::atomic::Ordering::{Acquire, Release};

use tollfree_observe::trace::Kind;
use tollfree_observe::{Page, Record, Sockets, Switches};

use crate::lock::Lock;
use crate::{hidden, thread};

pub static COUNTERS: Lock<Counters> = Lock::new(Counters { tried: false, page: None, file: None, inherited: None });

// Release and acquire: these pair with each other, and publish a page's mapping.
static OWN: AtomicPtr<Sockets> = AtomicPtr::new(ptr::null_mut());
static SWITCHES: AtomicPtr<Switches> = AtomicPtr::new((&raw const AT_START).cast_mut());
static AT_START: Switches = Switches::new();

pub struct Counters {
    tried: bool,
    page: Option<Page<Sockets>>,
    file: Option<RawFd>,
    inherited: Option<Page<Sockets>>,
}

impl Counters {
    /// Stops counting in the parent's page, in a forked child that holds no record of it.
    pub fn forget(&mut self) {
        self.unpublish();
        OWN.store(ptr::null_mut(), Release);
        self.inherited = self.page.take().or(self.inherited.take());
        self.tried = false;
    }

    fn unpublish(&mut self) {
        if let Some(file) = self.file.take() {
            hidden::close(file);
        }
    }

    /// Gives a server that became a daemon by forking a page again, so that its workers have switches to follow.
    pub fn before_fork(&mut self) {
        if self.inherited.is_some() {
            self.page();
        }
    }

    /// A process that cannot make the page goes without.
    fn page(&mut self) -> Option<&'static Sockets> {
        if !std::mem::replace(&mut self.tried, true)
            && let Ok((page, file)) = Page::<Sockets>::create()
        {
            page.switches.set_off(switches().is_off());
            page.switches.set_spin(switches().may_spin());
            SWITCHES.store((&raw const page.switches).cast_mut(), Release);
            OWN.store((&raw const *page).cast_mut(), Release);
            (self.page, self.file) = (Some(page), hidden::copy(file, None));
        }
        own()
    }
}

#[inline(always)]
fn own() -> Option<&'static Sockets> {
    // SAFETY: a page is unmapped only by `forget`, when there is no other thread and nothing points at it any more.
    unsafe { OWN.load(Acquire).as_ref() }
}

#[inline(always)]
pub fn switches() -> &'static Switches {
    // SAFETY: as in `own`.
    unsafe { &*SWITCHES.load(Acquire) }
}

/// Makes the page, so that a server can be found and switched before its first connection.
pub fn publish() {
    COUNTERS.lock().page();
}

/// The row for the connection in this slot.
pub fn record(index: usize) -> Option<&'static Record> {
    COUNTERS.lock().page()?.record(index)
}

pub fn retire(record: &Record) {
    if let Some(page) = &COUNTERS.lock().page {
        page.retire(record);
    }
}

/// Gives the descriptor up. Counting goes on, but nobody can find it.
pub fn unpublish() {
    COUNTERS.lock().unpublish();
}

/// Records an event if a tracer is listening. Call it in a section.
#[inline]
pub fn trace(kind: Kind, subject: u32, detail: u32) {
    if let Some(page) = own().filter(|page| page.trace.is_on()) {
        let mut seat = thread::current().seat.get();
        page.trace.record(&mut seat, kind, subject, detail);
        thread::current().seat.set(seat);
    }
}

/// Runs a sleep in the kernel between the events that show it. Call it outside a section.
#[inline]
pub fn trace_sleep<T>(sleep: impl FnOnce() -> T) -> T {
    let note = |kind| {
        if own().is_some_and(|page| page.trace.is_on()) {
            thread::section(|_| trace(kind, 0, 0));
        }
    };
    note(Kind::Sleep);
    let outcome = sleep();
    note(Kind::Wake);
    outcome
}
