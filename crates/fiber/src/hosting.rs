//! This copy's side of a [`Host`]: what its fibers do for the code of another copy.

#![allow(unsafe_code)] // The table's functions take raw pointers.

use std::cell::Cell;
use std::ffi::c_void;
use std::rc::Rc;
use std::{ptr, slice};

use tollfree_sys::clock::Nanos;

use crate::budget::cooperate;
use crate::cancel::cancel;
use crate::cancel_scope::CancelScope;
use crate::clock::{to_instant, to_nanos};
use crate::deadline::{deadline, set_deadline};
use crate::host::{Host, Job, ScopeStep};
use crate::id::FiberId;
use crate::join::{id_of, spawn};
use crate::local::{LocalKey, set_name};
use crate::park::{park, wake, yield_now};
use crate::running::{current_id, with_running};
use crate::waker::Waker;

/// The other copy's pointer, and what frees it.
struct Slot(Cell<*mut c_void>, Cell<Option<Job>>);

impl Drop for Slot {
    fn drop(&mut self) {
        if let Some(free) = self.1.get() {
            // SAFETY: the other copy asked for this call.
            unsafe { free(self.0.get()) };
        }
    }
}

static SLOT: LocalKey<Slot> = LocalKey::new(|| Slot(Cell::new(ptr::null_mut()), Cell::new(None)));

/// This copy's table. The arguments are the entries that need I/O.
pub const fn own_host(
    ready: unsafe extern "C" fn(i32, u16, Nanos) -> isize,
    work: unsafe extern "C" fn(Job, *mut c_void),
    redirect: extern "C" fn(u32) -> isize,
) -> Host {
    Host {
        current,
        is_cancelled,
        deadline: own_deadline,
        set_deadline: set_own_deadline,
        park: park_until,
        yield_now: give_way,
        cooperate: give_way_if_due,
        waker,
        wake: use_waker,
        wake_sibling,
        cancel: cancel_sibling,
        spawn: spawn_job,
        open_scope,
        scope,
        slot,
        set_name: name_caller,
        ready,
        work,
        redirect,
    }
}

extern "C" fn current() -> i64 {
    current_id().map_or(-1, |id| id.0.into())
}

extern "C" fn is_cancelled() -> bool {
    with_running(|fiber| fiber.cancelled.get()) == Some(true)
}

extern "C" fn own_deadline() -> Nanos {
    to_nanos(deadline())
}

extern "C" fn set_own_deadline(time: Nanos) {
    set_deadline(to_instant(time));
}

extern "C" fn park_until(time: Nanos) {
    park(to_instant(time));
}

extern "C" fn give_way() {
    yield_now();
}

extern "C" fn give_way_if_due() {
    cooperate();
}

extern "C" fn waker() -> *mut c_void {
    Box::into_raw(Box::new(Waker::current())).cast()
}

unsafe extern "C" fn use_waker(waker: *mut c_void, wakes: bool) {
    // SAFETY: it came from `waker`, and is given up once.
    let waker = unsafe { Box::from_raw(waker.cast::<Waker>()) };
    if wakes {
        waker.wake();
    }
}

extern "C" fn wake_sibling(id: u32) {
    wake(FiberId(id));
}

extern "C" fn cancel_sibling(id: u32) {
    cancel(FiberId(id));
}

unsafe extern "C" fn spawn_job(job: Job, argument: *mut c_void) -> i64 {
    // SAFETY: the caller answers for the job.
    let fiber = spawn(move || unsafe { job(argument) });
    fiber.ok().as_ref().and_then(id_of).map_or(-i64::from(libc::ENOMEM), |id| id.0.into())
}

extern "C" fn open_scope(is_shield: bool) -> *const c_void {
    let scope = if is_shield { CancelScope::open_shield() } else { CancelScope::open() };
    Rc::into_raw(scope.expect("the caller is a fiber")).cast()
}

unsafe extern "C" fn scope(scope: *const c_void, step: ScopeStep, fiber: u32) {
    let scope = scope.cast::<CancelScope>();
    // SAFETY: it came from `open_scope`, and is closed once. The caller answers for what follows `Leave`.
    unsafe {
        match step {
            ScopeStep::Add => (*scope).add(FiberId(fiber)),
            ScopeStep::Leave => (*scope).leave(),
            ScopeStep::CancelFibers => (*scope).cancel_fibers(),
            ScopeStep::CancelWithOwner => (*scope).cancel_with_owner(),
            ScopeStep::Close => Rc::from_raw(scope).close(),
        }
    }
}

unsafe extern "C" fn slot(free: Job) -> *const Cell<*mut c_void> {
    SLOT.with(|slot| {
        slot.1.set(Some(free));
        &raw const slot.0
    })
}

unsafe extern "C" fn name_caller(start: *const u8, length: usize) {
    // SAFETY: the caller lends these bytes.
    set_name(&String::from_utf8_lossy(unsafe { slice::from_raw_parts(start, length) }));
}
