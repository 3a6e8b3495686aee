//! Running on a fiber of another copy of this crate.
//!
//! A Rust program has its own copy, and `libtollfree.so` has a second. To the second, C code on one of the program's
//! fibers would seem to be a plain thread, and would block the whole client. So each client of the program's gives the
//! library a [`Host`], and whatever this crate would do to a plain thread it then asks of that.
//!
//! The copies may have been built apart, so these types are fixed by the name under which the library takes them.

#![allow(unsafe_code)] // The table's functions take raw pointers.

use std::cell::Cell;
use std::ffi::c_void;

use tollfree_sys::clock::Nanos;

use crate::id::FiberId;
use crate::running::{current_id, on_fiber};

/// A function to be called once, with the pointer that comes with it.
pub type Job = unsafe extern "C" fn(*mut c_void);

/// What is to happen to an open scope.
#[derive(Clone, Copy, PartialEq, Eq)]
#[repr(C)]
pub enum ScopeStep {
    /// The fiber joins it.
    Add,
    /// The caller leaves it, and then ends.
    Leave,
    /// Its fibers are cancelled.
    CancelFibers,
    /// So is its owner.
    CancelWithOwner,
    /// The caller waits for its fibers, and gives the pointer up.
    Close,
}

/// What one copy does for another. All but `current` and `wake` are for a caller that is one of its fibers.
///
/// A result is a count, or an error number negated.
#[repr(C)]
pub struct Host {
    /// The calling fiber's number, or -1.
    pub current: extern "C" fn() -> i64,
    /// Whether the caller is cancelled.
    pub is_cancelled: extern "C" fn() -> bool,
    /// The caller's deadline.
    pub deadline: extern "C" fn() -> Nanos,
    /// Replaces it.
    pub set_deadline: extern "C" fn(Nanos),
    /// [`park`](crate::park()).
    pub park: extern "C" fn(Nanos),
    /// [`yield_now`](crate::yield_now).
    pub yield_now: extern "C" fn(),
    /// [`cooperate`](crate::cooperate).
    pub cooperate: extern "C" fn(),
    /// A new waker for the caller.
    pub waker: extern "C" fn() -> *mut c_void,
    /// Frees a waker, on any thread. If told to, it wakes the fiber first.
    pub wake: unsafe extern "C" fn(*mut c_void, bool),
    /// Wakes a sibling.
    pub wake_sibling: extern "C" fn(u32),
    /// Cancels a sibling.
    pub cancel: extern "C" fn(u32),
    /// Starts a sibling, and returns its number. If that fails, the job is never called.
    pub spawn: unsafe extern "C" fn(Job, *mut c_void) -> i64,
    /// Opens a scope, or a shield.
    pub open_scope: extern "C" fn(bool) -> *const c_void,
    /// Acts on such a scope. The number is a fiber's.
    pub scope: unsafe extern "C" fn(*const c_void, ScopeStep, u32),
    /// A place for one pointer of the caller's, which is null at first. The job gets that pointer as the fiber ends.
    pub slot: unsafe extern "C" fn(Job) -> *const Cell<*mut c_void>,
    /// Names the caller, with this many bytes of UTF-8.
    pub set_name: unsafe extern "C" fn(*const u8, usize),
    /// Waits until a descriptor has one of these `poll` events, or until that time.
    pub ready: unsafe extern "C" fn(i32, u16, Nanos) -> isize,
    /// Runs a job on a worker thread, to its end.
    pub work: unsafe extern "C" fn(Job, *mut c_void),
    /// Redirects these sets of libc's calls, and returns those that were.
    pub redirect: extern "C" fn(u32) -> isize,
}

thread_local! {
    static HOST: Cell<Option<&'static Host>> = const { Cell::new(None) };
}

/// Says whose fibers this thread runs.
pub fn set_host(host: &'static Host) {
    HOST.set(Some(host));
}

/// The host, if the caller is one of its fibers.
#[inline]
pub fn host() -> Option<&'static Host> {
    HOST.get().filter(|host| !on_fiber() && (host.current)() >= 0)
}

/// The calling fiber, whichever copy runs it.
#[inline]
pub fn caller_id() -> Option<FiberId> {
    current_id().or_else(|| u32::try_from((HOST.get()?.current)()).ok().map(FiberId))
}

/// Gives a closure the form of a job, for as long as `carry` runs.
pub fn as_job(mut closure: &mut dyn FnMut(), carry: impl FnOnce(Job, *mut c_void)) {
    unsafe extern "C" fn run(argument: *mut c_void) {
        // SAFETY: this is `closure` below, whose owner is waiting.
        unsafe { (*argument.cast::<&mut dyn FnMut()>())() }
    }
    carry(run, (&raw mut closure).cast());
}
