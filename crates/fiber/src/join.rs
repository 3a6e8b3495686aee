//! Spawning a fiber, and the handle that joins or cancels it.

#![allow(unsafe_code)] // A fiber that borrows.

use std::cell::Cell;
use std::ffi::c_void;
use std::panic::{self, AssertUnwindSafe, Location};
use std::rc::Rc;
use std::{fmt, io, mem, thread};

use crate::cancel;
use crate::deadline::{deadline, interrupted};
use crate::host::{caller_id, host};
use crate::id::FiberId;
use crate::local::drop_locals;
use crate::park::{park, wake};
use crate::scheduler::{self, has_scheduler};

/// corosensei copies at most 1 KiB to a new stack. A larger closure goes by way of the heap.
const LARGEST_UNBOXED: usize = 512;

struct Shared<T> {
    /// `None` once it has ended.
    fiber: Cell<Option<FiberId>>,
    joiner: Cell<Option<FiberId>>,
    result: Cell<Option<thread::Result<T>>>,
}

/// The right to join or cancel a fiber. Dropping it lets the fiber run on.
///
/// It stays on the fiber's client:
///
/// ```compile_fail,E0277
/// # use tollfree_fiber as tollfree;
/// fn elsewhere(handle: tollfree::JoinHandle<()>) {
///     std::thread::spawn(move || handle.cancel());
/// }
/// ```
pub struct JoinHandle<T>(Rc<Shared<T>>);

/// Starts a fiber on the caller's client. It first runs when the caller waits or yields.
///
/// # Errors
///
/// If the caller is not a fiber, or there is no room for a stack.
#[track_caller]
#[inline]
pub fn spawn<T: 'static>(f: impl FnOnce() -> T + 'static) -> io::Result<JoinHandle<T>> {
    if caller_id().is_none() {
        return Err(not_a_fiber());
    }
    // SAFETY: `f` and its result borrow nothing.
    unsafe { spawn_unchecked(f) }
}

/// [`spawn`] for a fiber of the runtime's own, which stopping the group does not cancel, and which redirects nothing.
#[track_caller]
pub fn spawn_internal(f: impl FnOnce() + 'static) -> io::Result<JoinHandle<()>> {
    let fiber = spawn(f)?;
    if let Some(id) = id_of(&fiber) {
        scheduler::with(|own| {
            own.exempt(id);
            own.fiber(id).redirected.set(0);
        });
    }
    Ok(fiber)
}

/// [`spawn_internal`] for a fiber that no scheduling policy sees or can hold back.
#[track_caller]
pub fn spawn_helper(f: impl FnOnce() + 'static) -> io::Result<JoinHandle<()>> {
    let helper = spawn_internal(f)?;
    scheduler::with(|own| {
        if let Some(driver) = own.driver()
            && let Some(id) = id_of(&helper)
        {
            driver.hide(id);
        }
    });
    Ok(helper)
}

#[cold]
pub(crate) fn not_a_fiber() -> io::Error {
    io::Error::other("only a fiber can spawn: call this inside Group::run")
}

/// [`spawn`] for a closure that borrows.
///
/// # Safety
///
/// What `f` and its result borrow must outlive the fiber.
#[track_caller]
#[inline]
pub unsafe fn spawn_unchecked<T, F: FnOnce() -> T>(f: F) -> io::Result<JoinHandle<T>> {
    // SAFETY: the caller's promise.
    unsafe { spawn_at(Location::caller(), f) }
}

/// [`spawn_unchecked`], with the same contract, on behalf of another place in the source.
#[inline]
pub(crate) unsafe fn spawn_at<T, F: FnOnce() -> T>(at: &'static Location, f: F) -> io::Result<JoinHandle<T>> {
    let shared = Rc::new(Shared { fiber: Cell::new(None), joiner: Cell::new(None), result: Cell::new(None) });
    let theirs = shared.clone();
    if !has_scheduler() {
        // SAFETY: the caller's promise.
        shared.fiber.set(Some(unsafe { start_on_host(Box::new(move || run(f, theirs))) }?));
        return Ok(JoinHandle(shared));
    }
    // SAFETY: the caller's promise, and `own` is the thread's scheduler.
    let started = scheduler::with(|own| unsafe {
        if size_of::<F>() <= LARGEST_UNBOXED {
            own.start(at, move || run(f, theirs))
        } else {
            let f = Box::new(f);
            own.start(at, move || run(f, theirs))
        }
    });
    let id = started.ok_or_else(not_a_fiber)??;
    shared.fiber.set(Some(id));
    Ok(JoinHandle(shared))
}

/// Has the contract of [`spawn_unchecked`].
#[cold]
unsafe fn start_on_host(body: Box<dyn FnOnce() + '_>) -> io::Result<FiberId> {
    unsafe extern "C" fn enter(body: *mut c_void) {
        // SAFETY: this is the box from below, and the host calls this once.
        unsafe { Box::from_raw(body.cast::<Box<dyn FnOnce()>>())() }
    }
    let (host, body) = (host().ok_or_else(not_a_fiber)?, Box::into_raw(Box::new(body)));
    // SAFETY: the caller answers for the borrows. A host that fails has not taken the box.
    unsafe {
        let started = (host.spawn)(enter, body.cast());
        u32::try_from(started).map(FiberId).map_err(|_| {
            drop(Box::from_raw(body));
            io::Error::from_raw_os_error(-started as i32)
        })
    }
}

#[inline]
fn run<T>(f: impl FnOnce() -> T, shared: Rc<Shared<T>>) {
    shared.result.set(Some(panic::catch_unwind(AssertUnwindSafe(f))));
    drop_locals();
    shared.fiber.set(None);
    if let Some(joiner) = shared.joiner.get() {
        wake(joiner);
    }
    // A result that nobody waits for is dropped here, and that may panic too, or use a fiber-local.
    if let Err(payload) = panic::catch_unwind(AssertUnwindSafe(|| drop(shared))) {
        mem::forget(payload);
    }
    drop_locals();
}

// These are not methods, because every public method of a handle is part of `tollfree`'s API.

/// The fiber behind a handle, until it ends.
pub fn id_of<T>(handle: &JoinHandle<T>) -> Option<FiberId> {
    handle.0.fiber.get()
}

/// The wait of [`JoinHandle::join`], for one caller at a time.
#[inline]
pub fn await_end<T>(handle: &JoinHandle<T>) {
    while let Some(fiber) = handle.0.fiber.get() {
        let caller = caller_id().expect("a forked child cannot join its parent's fibers");
        assert!(caller != fiber, "a fiber cannot join itself");
        handle.0.joiner.set(Some(caller));
        park(None);
    }
}

/// Like [`await_end`], but a cancellation or a deadline ends it.
pub fn watch_end<T>(handle: &mut JoinHandle<T>) -> io::Result<()> {
    while !handle.is_finished() {
        interrupted()?;
        handle.0.joiner.set(caller_id());
        park(deadline());
        handle.0.joiner.set(None);
    }
    Ok(())
}

impl<T> JoinHandle<T> {
    /// Waits for the fiber to end, and returns its result or its panic. No cancellation or deadline ends this wait.
    ///
    /// # Panics
    ///
    /// If a fiber joins itself, or a forked child joins a fiber of its parent's that had not ended.
    #[inline]
    pub fn join(self) -> thread::Result<T> {
        await_end(&self);
        self.0.result.take().expect("an ended fiber has a result")
    }

    /// Asks the fiber to stop: its present call or wait, and every later one, fails with `ECANCELED`.
    ///
    /// A result that beats the request is still delivered. The fiber is not unwound; it ends by returning. The
    /// fibers of its open scopes and parallel loops are cancelled with it.
    pub fn cancel(&self) {
        if let Some(id) = self.0.fiber.get() {
            cancel::cancel(id);
        }
    }

    /// Whether the fiber has ended.
    pub fn is_finished(&self) -> bool {
        self.0.fiber.get().is_none()
    }
}

impl<T> fmt::Debug for JoinHandle<T> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("JoinHandle").field("finished", &self.is_finished()).finish()
    }
}
