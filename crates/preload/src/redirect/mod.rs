//! Redirection: on a fiber that has asked for it, the layer that stands in for libc.
//!
//! It lies **beneath** the wrappers. Where a wrapper, or the jump past one, would call libc's function, it comes here
//! instead, so promotion and bookkeeping are the same on a fiber as on a thread. Each function returns `None` to let libc
//! have the call after all. A call that would wait does one of three things, through the runtime's [`Hooks`]:
//!
//! - a plain transfer joins the client's batch;
//! - any other that has a form that does not wait is tried in that form, and parks for readiness between tries;
//! - the rest run on a worker thread.
//!
//! A parked fiber is like a thread that blocks every signal: handlers run, and its call goes on. These functions are never
//! in a handler, so they may allocate. Their pointers are the program's, as in [`entry`](crate::entry).

#![allow(unsafe_op_in_unsafe_fn)]

pub mod files;
pub mod mutexes;
mod patience;
pub mod sockets;
pub mod waits;

use std::ffi::{c_int, c_uint, c_void};
use std::os::fd::RawFd;
use std::{mem, ptr};

use libc::{iovec, pollfd};
use rustix::io::Result;
use tollfree_mem::clock::Nanos;
use tollfree_observe::Reason;
use tollfree_socket::host::{self, Hooks, Job, Services, sets};

use crate::conn::Conn;
use crate::entry::{self, checked};
use crate::thread::{self, section};
use crate::{descriptors, hand_back, signals};

/// What a program's runtime finds by name.
#[unsafe(no_mangle)]
pub extern "C" fn tollfree_host_v2() -> &'static Services {
    &Services { attach, release, unwrapped }
}

extern "C" fn attach(hooks: &'static Hooks) -> bool {
    let attached = thread::current().hooks.get().is_some() || entry::stands_in_front();
    if attached {
        signals::insist();
    }
    thread::current().hooks.set(attached.then_some(hooks));
    attached
}

extern "C" fn release(fd: RawFd) {
    if hand_back::one(fd, Reason::Escaped).is_err() {
        // Its unread bytes are out of the new owner's reach, which must not pass in silence.
        section(|_| Conn::hold_number(fd).map(|mut held| held.stream().distrust()));
        descriptors::forget(fd);
        return tollfree_socket::sys::show_reset(fd);
    }
    descriptors::forget(fd);
}

unsafe extern "C" fn unwrapped(job: Job, argument: *mut c_void) {
    if thread::current().is_inside() { job(argument) } else { section(|_| job(argument)) }
}

/// Whether this thread has ever redirected a call. Everything else here is out of line behind this.
#[inline(always)]
pub fn is_possible() -> bool {
    thread::current().hooks.get().is_some()
}

/// The hooks, if the caller is a fiber that has redirected any of these sets.
#[inline(always)]
pub fn hooks(wanted: u32) -> Option<&'static Hooks> {
    thread::current().hooks.get().filter(|hooks| !thread::current().in_libc.get() && (hooks.sets)() & wanted != 0)
}

/// Whether a wait in this library parks the caller, so that other fibers run on its thread in the middle of the call.
#[inline(always)]
pub fn parks() -> bool {
    hooks(u32::MAX).is_some()
}

/// Like [`hooks`], where the caller is free to park.
fn hooks_for(set: u32) -> Option<&'static Hooks> {
    hooks(set).filter(|_| thread::current().may_use_table())
}

/// The hooks, whatever the caller has redirected, where it is free to park.
#[inline(always)]
fn attached() -> Option<&'static Hooks> {
    thread::current().hooks.get().filter(|_| thread::current().may_use_table())
}

/// Call this before closing the descriptors from `first` to `last`, so that no sibling's queued call can reach a successor,
/// and none stays parked on them.
#[inline(always)]
pub fn before_close(first: c_uint, last: c_uint) {
    if let Some(hooks) = attached() {
        (hooks.before_close)(first, last);
    }
}

/// Runs a libc call on a worker, if this set is redirected, and brings its `errno` back.
pub fn on_worker<T>(set: u32, call: impl FnOnce() -> T) -> Option<T> {
    let (hooks, mut call, mut outcome) = (hooks_for(set)?, Some(call), None);
    // SAFETY: each thread uses its own `errno`. The job holds only the program's arguments, which any thread may use.
    unsafe {
        let mut errno = *libc::__errno_location();
        let mut job = || {
            *libc::__errno_location() = errno;
            outcome = call.take().map(|call| call());
            errno = *libc::__errno_location();
        };
        host::as_job(&mut job, |job, argument| (hooks.work)(job, argument));
        *libc::__errno_location() = errno;
    }
    outcome
}

/// Like [`on_worker`], for a call that may raise `SIGPIPE`. The signal goes to the caller's thread, under its mask.
fn on_worker_relaying<T>(set: u32, call: impl FnOnce() -> T) -> Option<T> {
    // SAFETY: these calls only read and write the sets that they are given.
    let (outcome, raised) = on_worker(set, || unsafe {
        let (mut pipe, mut before) = (mem::zeroed(), mem::zeroed());
        libc::sigaddset(&mut pipe, libc::SIGPIPE);
        libc::pthread_sigmask(libc::SIG_BLOCK, &pipe, &mut before);
        let outcome = call();
        let raised = counted(|| libc::sigtimedwait(&pipe, ptr::null_mut(), &waits::AT_ONCE)).is_ok();
        libc::pthread_sigmask(libc::SIG_SETMASK, &before, ptr::null_mut());
        (outcome, raised)
    })?;
    if raised {
        // SAFETY: it takes no pointer.
        let _ = counted(|| unsafe { libc::raise(libc::SIGPIPE) });
    }
    Some(outcome)
}

/// Parks until one of the entries may be ready. The deadline gives `AGAIN`.
fn ready(hooks: &Hooks, entries: &[pollfd], deadline: Nanos) -> Result<usize> {
    // SAFETY: the entries are ours.
    host::decode(unsafe { (hooks.ready)(entries.as_ptr(), entries.len(), deadline) })
}

/// `read` or `write` and their vector forms, on any kind of descriptor.
pub unsafe fn transfer(
    writes: bool,
    fd: c_int,
    parts: *const iovec,
    count: c_int,
    libc: impl FnOnce() -> isize,
) -> Option<isize> {
    hooks_for(sets::SOCKETS | sets::FILES).filter(|_| fd > 2)?;
    let vectors = tollfree_socket::buffers::Vectors::new(parts, count as usize)?;
    if tollfree_socket::buffers::Source::size(&vectors) == 0 && !writes {
        return None;
    }
    match sockets::Mode::of(fd) {
        Some(mode) => mode.transfer(writes, parts, count as usize, 0),
        None => files::transfer(writes, fd, parts, count, None, libc),
    }
}

/// A call whose result is a count or -1.
fn counted(call: impl FnOnce() -> c_int) -> Result<usize> {
    checked(|| call() as isize)
}
