//! Our own descriptors, kept where the program will not meet them.
//!
//! They take the highest numbers that the hard limit allows, from the top down, so the program's numbers are what they
//! would have been. Where that is below the soft limit they use up the program's allowance, and are given up as soon as
//! it needs them. To `close`, `fcntl` and the rest they do not exist.

use std::os::fd::{AsFd, AsRawFd, FromRawFd, IntoRawFd, OwnedFd, RawFd};
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;

use rustix::fs::{Mode, OFlags};
use rustix::io::{Errno, Result, fcntl_dupfd_cloexec};
use rustix::process::{Resource, Rlimit, getrlimit, prlimit};
use tollfree_mem::clock::{self, MICRO, MILLI};
use tollfree_observe::Reason;

use crate::conn::Conn;
use crate::lock::Lock;
use crate::registry::REGISTRY;
use crate::table::{self, Entry};
use crate::thread::{self, section};
use crate::{counters, process};

/// The kernel's table is as long as the highest number, and `fork` copies it.
const CEILING: u64 = 1 << 15;

/// No number above this one is free.
static CURSOR: Lock<RawFd> = Lock::new(RawFd::MAX);

/// Call this first in a forked child.
pub fn forked() {
    // SAFETY: this is the child's only thread, so whoever held the lock is gone.
    *unsafe { CURSOR.resume() } = RawFd::MAX;
}

/// Makes a hidden copy of a descriptor.
pub fn copy(fd: impl AsFd, owner: Option<&'static Conn>) -> Option<RawFd> {
    let mut cursor = CURSOR.lock();
    let limit = getrlimit(Resource::Nofile);
    let (soft, top) = (limit.current.unwrap_or(u64::MAX), limit.maximum.unwrap_or(u64::MAX).min(CEILING));
    let floor = soft.min(top / 2).max(3) as RawFd;
    let candidates = (floor..=(top as RawFd - 1).min(*cursor)).rev().filter(|&number| table::is_vacant(number));
    let placed = with_limit(limit, top, || {
        candidates.take(8).find_map(|number| Some((number, fcntl_dupfd_cloexec(&fd, number).ok()?)))
    });
    *cursor = placed.as_ref().map_or(RawFd::MAX, |&(number, _)| number);
    let copy = placed.filter(|(_, copy)| (copy.as_raw_fd() as usize) < table::SIZE)?.1.into_raw_fd();
    table::replace(copy, Entry::Hidden(owner));
    Some(copy)
}

/// Runs `body`, which needs a descriptor for a moment, with all that the hard limit allows.
pub fn with_room<T>(body: impl FnOnce() -> T) -> T {
    let (_cursor, limit) = (CURSOR.lock(), getrlimit(Resource::Nofile));
    with_limit(limit, limit.maximum.unwrap_or(0), body)
}

/// Runs `body` with a soft limit of at least `wanted`. Descriptors above the limit stay usable after it comes down.
fn with_limit<T>(limit: Rlimit, wanted: u64, body: impl FnOnce() -> T) -> T {
    if limit.current.is_none_or(|soft| soft >= wanted) {
        return body();
    }
    let raised = Rlimit { current: Some(wanted), ..limit };
    let before = prlimit(None, Resource::Nofile, raised);
    let result = body();
    // If another thread has set the limit meanwhile, its value stands.
    if let Ok(meanwhile) = before.and_then(|before| prlimit(None, Resource::Nofile, before))
        && meanwhile != raised
    {
        let _ = prlimit(None, Resource::Nofile, meanwhile);
    }
    result
}

pub fn close(fd: RawFd) {
    let mut cursor = CURSOR.lock();
    if matches!(table::get(fd), Entry::Hidden(_)) {
        table::replace(fd, Entry::Vacant);
        // SAFETY: the table showed it as ours.
        drop(unsafe { OwnedFd::from_raw_fd(fd) });
        *cursor = fd.max(*cursor);
    }
}

/// Grows the kernel's table before the first thread starts. Once it is shared, growing it stalls the process for tens
/// of milliseconds.
pub fn grow_table_once() {
    static GROWN: AtomicBool = AtomicBool::new(false);
    // Relaxed: it orders nothing.
    if thread::current().may_use_table() && process::may_track() && !GROWN.swap(true, Relaxed) {
        section(|_| {
            let _registry = REGISTRY.lock();
            let any = rustix::fs::open(c"/", OFlags::PATH | OFlags::CLOEXEC, Mode::empty());
            any.ok().and_then(|any| copy(any, None)).map(close)
        });
    }
}

/// Runs a call that makes a descriptor, and again if it fails only because hidden ones are in its way.
#[inline]
pub fn giving_way(mut call: impl FnMut() -> Result<usize>) -> Result<usize> {
    loop {
        match call() {
            Err(Errno::MFILE) if make_room() => {}
            outcome => return outcome,
        }
    }
}

/// Frees one number below the soft limit. Returns whether there was one to free.
#[cold]
fn make_room() -> bool {
    process::is_active() && thread::current().may_use_table() && {
        let soft = getrlimit(Resource::Nofile).current.unwrap_or(u64::MAX);
        table::scan(0).take_while(|&(fd, _)| (fd as u64) < soft).any(|(fd, _)| table::is_hidden(fd) && give_up(fd))
    }
}

/// Closes a hidden descriptor, which sends its connection back to the kernel. Returns whether the number is free.
#[cold]
pub fn give_up(fd: RawFd) -> bool {
    section(|_| match table::get(fd) {
        Entry::Hidden(Some(conn)) => {
            // A sibling fiber that sleeps on it cannot run meanwhile, and need only be told.
            let hooks = thread::current().hooks.get();
            let patience = clock::now() + if hooks.is_some() { 2 * MILLI } else { 100 * MILLI };
            loop {
                let mut held = conn.lock();
                if table::get(fd) != Entry::Hidden(Some(conn)) {
                    return;
                }
                held.stream().hang_up(Reason::Descriptors);
                hooks.inspect(|hooks| (hooks.before_close)(fd as _, fd as _));
                // A sleeper polls the bell by number, so it must have woken before the number can mean another file.
                if !held.stream().has_sleepers() || clock::now() > patience {
                    return held.close_descriptors();
                }
                drop(held);
                let _ = rustix::thread::nanosleep(&clock::timespec(50 * MICRO));
            }
        }
        Entry::Hidden(None) => counters::unpublish(),
        _ => {}
    });
    !table::is_hidden(fd)
}
