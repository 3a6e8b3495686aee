//! This process's page of counters and switches.
//!
//! A forked child follows its parent's switches until it has a page of its own, which starts as a copy of them. So
//! turning a server off also reaches the workers that it has just forked.

#![allow(unsafe_code)] // The page is kept as an atomic pointer, since no lock survives a `fork`.

use core::cell::Cell;
use core::ptr::{self, NonNull};
use core::sync::atomic::Ordering::{Acquire, Relaxed, Release};
use core::sync::atomic::{AtomicBool, AtomicPtr};

use tollfree_sys::fd::Owned;

use crate::off;
use crate::page::Page;
use crate::sockets::{Sockets, Switches};
use crate::trace::{Kind, ThreadRing};

// Release and acquire: these pair with each other, and publish a page's mapping.
static PAGE: AtomicPtr<Sockets> = AtomicPtr::new(ptr::null_mut());
static SWITCHES: AtomicPtr<Switches> = AtomicPtr::new((&raw const AT_START).cast_mut());
static AT_START: Switches = Switches::new();
// Relaxed: these order nothing.
static INHERITED: AtomicPtr<Sockets> = AtomicPtr::new(ptr::null_mut());
static TRIED: AtomicBool = AtomicBool::new(false);

/// The page, once it has been [made](create).
#[inline(always)]
pub fn page() -> Option<&'static Sockets> {
    // SAFETY: only `after_fork` unmaps a page, and its caller answers for references to it.
    unsafe { PAGE.load(Acquire).as_ref() }
}

/// The switches that hold for this process.
#[inline(always)]
pub fn switches() -> &'static Switches {
    // SAFETY: as in `page`.
    unsafe { &*SWITCHES.load(Acquire) }
}

/// Sets whether threads may spin, for as long as there is no page through which an operator could say otherwise.
pub fn set_initial_spin(spin: bool) {
    AT_START.set_spin(spin);
}

/// Makes the page, unless this process has tried already. It can be found for as long as the result stays open.
pub fn create() -> Option<Owned> {
    if TRIED.swap(true, Relaxed) {
        return None;
    }
    let (page, file) = Page::<Sockets>::create().ok()?;
    let inode = rustix::fs::fstat(&file).map_or(0, |status| status.st_ino);
    page.set_lineage(inode, inherited());
    page.switches.set_off(switches().is_off());
    page.switches.set_tapped(switches().is_tapped());
    page.tap.until.store(inherited().map_or(0, |parent| parent.tap.until.load(Relaxed)), Relaxed);
    page.switches.set_spin(switches().may_spin());
    SWITCHES.store((&raw const page.switches).cast_mut(), Release);
    PAGE.store(page.into_raw().as_ptr(), Release);
    Some(file)
}

/// Switches the process off if an operator has asked that of new programs. Call it once the page can be found: `ctl` sets
/// its lasting switch before it looks for pages, so one of the two sees the other.
#[inline(never)] // Its buffer is not to be on the stack during every call.
pub fn heed_lasting_switches(rendezvous: Option<&[u8]>) {
    if off::holds(rendezvous) {
        if let Some(parent) = inherited() {
            // It must not switch its parent off, nor undo another thread's `create`. Release: pairs with `switches`.
            let [parents, own] = [&parent.switches, &AT_START].map(|switches| ptr::from_ref(switches).cast_mut());
            let _ = SWITCHES.compare_exchange(parents, own, Release, Relaxed);
        }
        switches().set_off(true);
    }
}

/// Whether [`create`] has been called in this process.
#[inline]
pub fn has_tried() -> bool {
    TRIED.load(Relaxed)
}

/// The page of the nearest ancestor that had one.
pub fn inherited() -> Option<&'static Sockets> {
    // SAFETY: as in `page`.
    unsafe { INHERITED.load(Relaxed).as_ref() }
}

/// Leaves this process's counts with that ancestor, before an `exec` or, if it `is_ending`, before its exit.
#[inline(never)]
pub fn report_to_parent(is_ending: bool) {
    if let Some((page, parent)) = page().zip(inherited()) {
        page.report_to(parent, is_ending);
    }
}

/// Stops counting in the parent's page. Doing so again changes nothing.
///
/// # Safety
///
/// This must be the only thread of a forked child. It must not use any reference into a page that it got earlier.
pub unsafe fn after_fork() {
    TRIED.store(false, Relaxed);
    let parents = PAGE.swap(ptr::null_mut(), Relaxed);
    if !parents.is_null()
        && let Some(grandparents) = NonNull::new(INHERITED.swap(parents, Relaxed))
    {
        // SAFETY: it came from `into_raw`, and the switches are in the parent's page.
        drop(unsafe { Page::from_raw(grandparents) });
    }
}

/// Whether a tracer may be listening.
#[inline]
pub fn is_traced() -> bool {
    page().is_some_and(|page| page.trace.is_on())
}

/// Records an event of the thread that owns `ring`, if a tracer is listening.
#[inline]
pub fn trace(ring: &Cell<ThreadRing>, kind: Kind, subject: u32, detail: u32) {
    if let Some(page) = page().filter(|page| page.trace.is_on()) {
        let mut own = ring.get();
        page.trace.record(&mut own, kind, subject, detail);
        ring.set(own);
    }
}
