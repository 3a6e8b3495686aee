//! Internal descriptors: the library's own, kept where the program will not meet them.
//!
//! They take the highest numbers that are free, from the top down, so the program's numbers are what they would have been.
//! To `close`, `fcntl` and the rest they do not exist.
//!
//! A process with one thread raises its soft limit for a moment, and places them above it. With more threads, another one
//! could see that limit or pass it to a child, so they stay below it. There they use up the program's allowance. So a
//! **reserve** of free numbers is kept beneath them, for the calls that open files unseen or receive many at once, and
//! they are given up as the program's numbers come near.

use core::sync::atomic::AtomicI32;
use core::sync::atomic::Ordering::Relaxed;

use rustix::fs::{CWD, Mode, OFlags};
use rustix::process::{Resource, Rlimit, getrlimit, prlimit};
use tollfree_sys::arch::syscall;
use tollfree_sys::events::NVAL;
use tollfree_sys::fd::Owned;
use tollfree_sys::{Errno, Kernel, Linux, RawFd, Result};

use crate::lock::Lock;
use crate::platform;
use crate::table::{self, Entry};

/// The kernel's table is as long as the highest number, and `fork` copies it. So internal descriptors stay below this
/// until the program's own numbers are halfway there.
const FIRST_CEILING: u64 = 1 << 15;

/// The most numbers that are kept free. One message can bring 253 descriptors.
const RESERVE: RawFd = 256;

/// No internal descriptor has ever had a lower number. It orders nothing, so every access is relaxed.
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

/// # Safety
///
/// This must be the only thread of a child that has just been forked.
pub unsafe fn after_fork() {
    // SAFETY: whoever held the lock is gone.
    *unsafe { CURSOR.make_guard_unchecked() } = Cursor::AT_TOP;
}

/// Makes an internal copy of a descriptor, which belongs to the target of `owner`.
pub fn copy(fd: RawFd, owner: Entry) -> Option<Owned> {
    let mut cursor = CURSOR.lock();
    let limit = getrlimit(Resource::Nofile);
    let soft = limit.current.unwrap_or(u64::MAX);
    let allowed = if platform::is_single_threaded() { limit.maximum.unwrap_or(u64::MAX) } else { soft };
    let top = allowed.min(ceiling(table::highest().max(fd as usize)));
    let highest = if cursor.limit == top { cursor.number.min(top as RawFd - 1) } else { top as RawFd - 1 };
    let floor = soft.min(top / 2).max(3) as RawFd;
    let candidates = (floor..=highest).rev().filter(|&number| !table::contains(number));
    let mut candidates = candidates.take(8).take_while(|&number| leaves_reserve(number, soft));
    // SAFETY: the command takes no pointer, and gives a new descriptor.
    let copy_to = |number: RawFd| unsafe {
        let copy = syscall(libc::SYS_fcntl, [fd as usize, libc::F_DUPFD_CLOEXEC as usize, number as usize]).ok()?;
        Some((number, Owned::from_raw(copy as RawFd)))
    };
    let placed = with_limit(limit, top, || candidates.find_map(copy_to));
    *cursor = placed.as_ref().map_or(Cursor::AT_TOP, |&(number, _)| Cursor { number, limit: top });
    let (_, copy) = placed.filter(|(_, copy)| table::reserve(copy.raw()))?;
    LOWEST.fetch_min(copy.raw(), Relaxed);
    table::replace(copy.raw(), owner.internal());
    Some(copy)
}

/// Closes what `copy` made, unless the number has been closed unseen and now names another file.
pub fn close(fd: Owned) {
    let mut cursor = CURSOR.lock();
    if table::is_internal(fd.raw()) {
        table::replace(fd.raw(), Entry::VACANT);
        cursor.number = fd.raw().max(cursor.number);
        drop(fd);
    } else {
        fd.into_raw();
    }
}

/// The number that internal descriptors stay below, once the program has had this one.
fn ceiling(highest: usize) -> u64 {
    (2 * highest as u64 + 1).next_power_of_two().clamp(FIRST_CEILING, RawFd::MAX as u64)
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
        let numbers: [RawFd; SAMPLE] = core::array::from_fn(|index| first + index as RawFd);
        let events = Linux.poll(numbers.map(|fd| (fd, 0)), 0);
        numbers.into_iter().zip(events).all(|(fd, events)| events & NVAL != 0 || table::is_internal(fd))
    };
    number as u64 >= soft || is_free(number - reserve(soft))
}

/// Whether an internal descriptor may be within the reserve above a number that the program has just got.
#[inline]
pub fn may_be_near(opened: RawFd) -> bool {
    opened >= LOWEST.load(Relaxed) - RESERVE
}

/// The internal descriptors that are.
pub fn near(opened: RawFd) -> impl Iterator<Item = RawFd> {
    let soft = getrlimit(Resource::Nofile).current.unwrap_or(u64::MAX);
    (opened..=opened.saturating_add(reserve(soft))).filter(move |&fd| (fd as u64) < soft && table::is_internal(fd))
}

/// Those that use the program's allowance.
pub fn below_limit() -> impl Iterator<Item = RawFd> {
    let soft = getrlimit(Resource::Nofile).current.unwrap_or(u64::MAX);
    let below = table::scan(0).take_while(move |&(fd, _)| (fd as u64) < soft);
    below.filter(|(_, entry)| entry.is_internal()).map(|(fd, _)| fd)
}

/// Runs `body`, which needs a descriptor for a moment or else loses bytes. A full table gets room above its soft limit.
pub fn with_room<T>(body: impl FnOnce() -> T) -> T {
    let (_cursor, limit) = (CURSOR.lock(), getrlimit(Resource::Nofile));
    let is_full = open_any().is_err_and(|error| error == Errno::MFILE);
    with_limit(limit, if is_full { limit.maximum.unwrap_or(0) } else { 0 }, body)
}

/// Copies a descriptor to this free number, which may be above the soft limit. Call it [with room](with_room).
pub fn with_place(number: RawFd, fd: &Owned) -> Result<Owned> {
    let copy = || rustix::io::fcntl_dupfd_cloexec(fd, number).map(Owned::from);
    with_limit(getrlimit(Resource::Nofile), number as u64 + 1, copy)
        .and_then(|copy| if copy.raw() == number { Ok(copy) } else { Err(Errno::MFILE) })
}

pub fn open_any() -> Result<Owned> {
    rustix::fs::openat(CWD, c"/", OFlags::PATH | OFlags::CLOEXEC, Mode::empty()).map(Owned::from)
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

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_ceiling_leaves_as_many_numbers_above_the_programs_as_it_has() {
        let highest = [0, 16_383, 16_384, 65_535, 65_536, RawFd::MAX as usize];
        assert_eq!(highest.map(ceiling), [1 << 15, 1 << 15, 1 << 16, 1 << 17, 1 << 18, RawFd::MAX as u64]);
    }
}
