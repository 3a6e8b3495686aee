//! The connections that busy clients have dropped, and that their next batch is to close.
//!
//! A drop must not switch, since it may happen under a borrow or a lock. So it only lists the descriptor. But its fiber
//! may go on to block the thread until the peer has seen the end, and then no batch would ever go. A watchdog thread
//! therefore closes whatever has been listed for a whole `TICK`. It ends when nothing has been listed for that long.
//!
//! One list serves the process, so that a `fork` can empty it: a child would keep those connections open.

use std::os::fd::RawFd;
use std::sync::Mutex;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicBool, AtomicI32};
use std::time::Duration;
use std::{mem, thread};

use rustix::process::{Resource, getrlimit};
use tollfree_fiber::lock;
use tollfree_sys::fd::Owned;

const TICK: Duration = Duration::from_millis(10);

static LIST: Mutex<List> = Mutex::new(List { fds: Vec::new(), batches: 0, has_watchdog: false });
/// Closes are no longer deferred. Relaxed, like the next: it orders nothing.
static IS_OFF: AtomicBool = AtomicBool::new(false);
/// This is a forked child, which may have found the list locked.
static IS_INHERITED: AtomicBool = AtomicBool::new(false);
static HIGHEST_NUMBER: AtomicI32 = AtomicI32::new(0);

struct List {
    fds: Vec<Owned>,
    /// How often the list has been emptied.
    batches: u64,
    has_watchdog: bool,
}

/// Notes a new connection's number. A process that comes near its limit needs each number back at once.
#[inline]
pub fn note_number(fd: RawFd) {
    if fd > HIGHEST_NUMBER.load(Relaxed) {
        HIGHEST_NUMBER.store(fd, Relaxed);
        if getrlimit(Resource::Nofile).current.is_some_and(|limit| fd as u64 >= limit / 2) {
            IS_OFF.store(true, Relaxed);
        }
    }
}

/// Lists a descriptor, or else closes it now. Returns whether it is listed.
pub fn defer(fd: Owned) -> bool {
    if IS_OFF.load(Relaxed) {
        return false;
    }
    let mut list = lock(&LIST);
    list.has_watchdog = list.has_watchdog || thread::Builder::new().name("tollfree-closes".into()).spawn(watch).is_ok();
    if list.has_watchdog {
        list.fds.push(fd);
    }
    list.has_watchdog
}

/// Empties the list.
pub fn take() -> Vec<Owned> {
    let mut list = lock(&LIST);
    list.batches += 1;
    mem::take(&mut list.fds)
}

/// Closes what is listed. Call it before a `fork`.
pub fn before_fork() {
    if !IS_INHERITED.load(Relaxed) {
        drop(take());
    }
}

/// Call this in a forked child.
pub fn in_child() {
    IS_INHERITED.store(true, Relaxed);
    IS_OFF.store(true, Relaxed);
}

fn watch() {
    let mut seen = None;
    loop {
        thread::sleep(TICK);
        let mut list = lock(&LIST);
        if seen.replace(list.batches) == Some(list.batches) {
            let overdue = mem::take(&mut list.fds);
            list.has_watchdog = false;
            drop(list);
            return drop(overdue);
        }
    }
}
