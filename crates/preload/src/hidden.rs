//! Our own descriptors, kept where the program will not meet them.
//!
//! They take the highest numbers that are free, from the top down, so the program's numbers are what they would have been.
//! To `close`, `fcntl` and the rest they do not exist.
//!
//! A process with one thread raises its soft limit for a moment, and places them above it. With more threads, another one
//! could see that limit or pass it to a child, so they stay below it. There they use up the program's allowance. So a
//! **reserve** of free numbers is kept beneath them, for the calls that open files unseen or receive many at once, and
//! they are given up as the program's numbers come near.

use std::os::fd::{AsFd, AsRawFd, FromRawFd, IntoRawFd, OwnedFd, RawFd};
use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicBool, AtomicI32};

use rustix::fs::{CWD, Mode, OFlags};
use rustix::io::{Errno, Result, fcntl_dupfd_cloexec};
use rustix::process::{Resource, Rlimit, getrlimit, prlimit};
use tollfree_mem::clock::{self, MICRO, MILLI};
use tollfree_observe::Reason;
use tollfree_socket::events::NVAL;
use tollfree_socket::sys;

use crate::conn::Conn;
use crate::lock::Lock;
use crate::registry::REGISTRY;
use crate::table::{self, Entry};
use crate::thread::{self, section};
use crate::{counters, process};

/// The kernel's table is as long as the highest number, and `fork` copies it.
const CEILING: u64 = 1 << 15;

/// The most numbers that are kept free. One message can bring 253 descriptors.
const RESERVE: RawFd = 256;

/// No hidden descriptor has ever had a lower number. It orders nothing, so every access is relaxed.
static LOWEST: AtomicI32 = AtomicI32::new(RawFd::MAX);

/// No number between this one and the limit that was last used is free.
static CURSOR: Lock<Cursor> = Lock::new(Cursor::AT_TOP);

struct Cursor {
    number: RawFd,
    limit: u64,
}

impl Cursor {
    const AT_TOP: Self = Self { number: RawFd::MAX, limit: 0 };
}

/// Call this first in a forked child.
pub fn forked() {
    // SAFETY: this is the child's only thread, so whoever held the lock is gone.
    *unsafe { CURSOR.resume() } = Cursor::AT_TOP;
}

/// Makes a hidden copy of a descriptor.
pub fn copy(fd: impl AsFd, owner: Option<&'static Conn>) -> Option<RawFd> {
    let mut cursor = CURSOR.lock();
    let limit = getrlimit(Resource::Nofile);
    let soft = limit.current.unwrap_or(u64::MAX);
    let top = if process::is_single_threaded() { limit.maximum.unwrap_or(u64::MAX) } else { soft }.min(CEILING);
    let highest = if cursor.limit == top { cursor.number.min(top as RawFd - 1) } else { top as RawFd - 1 };
    let floor = soft.min(top / 2).max(3) as RawFd;
    let candidates = (floor..=highest).rev().filter(|&number| table::is_vacant(number));
    let mut candidates = candidates.take(8).take_while(|&number| leaves_reserve(number, soft));
    let placed =
        with_limit(limit, top, || candidates.find_map(|number| Some((number, fcntl_dupfd_cloexec(&fd, number).ok()?))));
    *cursor = placed.as_ref().map_or(Cursor::AT_TOP, |&(number, _)| Cursor { number, limit: top });
    let copy = placed.filter(|(_, copy)| (copy.as_raw_fd() as usize) < table::SIZE)?.1.into_raw_fd();
    LOWEST.fetch_min(copy, Relaxed);
    table::replace(copy, Entry::Hidden(owner));
    Some(copy)
}

/// How many numbers to keep free under this soft limit.
fn reserve(soft: u64) -> RawFd {
    (soft / 4).min(RESERVE as u64) as RawFd
}

/// Whether the program would still have its reserve if this number were taken.
fn leaves_reserve(number: RawFd, soft: u64) -> bool {
    // Numbers are given out from the bottom, so the reserve is whole if its lowest few are free.
    const SAMPLE: usize = 8;
    let is_free = |first: RawFd| {
        let numbers: [RawFd; SAMPLE] = std::array::from_fn(|index| first + index as RawFd);
        let events = sys::poll(numbers.map(|fd| (fd, 0)), 0);
        numbers.into_iter().zip(events).all(|(fd, events)| events & NVAL != 0 || table::is_hidden(fd))
    };
    number as u64 >= soft || is_free(number - reserve(soft))
}

/// Notes that the program has just got this number, and gives up the hidden descriptors that are too near it.
#[inline]
pub fn keep_reserve(opened: RawFd) {
    #[cold]
    fn give_up_above(opened: RawFd) {
        if process::is_active() && thread::current().may_use_table() {
            let soft = getrlimit(Resource::Nofile).current.unwrap_or(u64::MAX);
            let near = (opened..=opened.saturating_add(reserve(soft))).take_while(|&fd| (fd as u64) < soft);
            near.filter(|&fd| table::is_hidden(fd)).for_each(|fd| _ = give_up(fd));
        }
    }
    if opened >= LOWEST.load(Relaxed) - RESERVE {
        give_up_above(opened);
    }
}

/// Runs `body`, which needs a descriptor for a moment or else loses bytes. A full table gets room above its soft limit.
pub fn with_room<T>(body: impl FnOnce() -> T) -> T {
    let (_cursor, limit) = (CURSOR.lock(), getrlimit(Resource::Nofile));
    let is_full = open_any().is_err_and(|error| error == Errno::MFILE);
    with_limit(limit, if is_full { limit.maximum.unwrap_or(0) } else { 0 }, body)
}

fn open_any() -> Result<OwnedFd> {
    rustix::fs::openat(CWD, c"/", OFlags::PATH | OFlags::CLOEXEC, Mode::empty())
}

/// Runs `body` with a soft limit of at least `wanted`. Descriptors above the limit stay usable after it comes down.
fn with_limit<T>(limit: Rlimit, wanted: u64, body: impl FnOnce() -> T) -> T {
    if limit.current.is_none_or(|soft| soft >= wanted) {
        return body();
    }
    let raised = Rlimit { current: Some(wanted), ..limit };
    let before = prlimit(None, Resource::Nofile, raised);
    let result = body();
    // If someone else has set the limit meanwhile, its value stands.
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
        cursor.number = fd.max(cursor.number);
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
            open_any().ok().and_then(|any| copy(any, None)).map(close)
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
