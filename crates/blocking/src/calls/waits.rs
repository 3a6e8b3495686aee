//! Waits and sleeps. A wait is the program's own call with no time-out, again after each sign of readiness.

use std::ffi::c_int;
use std::{ptr, slice};

use libc::{clockid_t, fd_set, nfds_t, pollfd, timespec};
use tollfree_process::select::Sets;
use tollfree_sys::arch::syscall;
use tollfree_sys::clock::{self, MILLI, Nanos, SECOND};
use tollfree_sys::errno::finish_int;
use tollfree_sys::events::{IN, entry};
use tollfree_sys::{Errno, Result};

use super::context::{AT_ONCE, counted, hooks_for, ready};
use crate::abi::{Hooks, sets};

/// The first word of a signal set.
type Mask<'a> = Option<&'a u64>;

/// How often a wait that has a signal mask looks. Only a look lets in the signals that the mask opens.
const SLICE: Nanos = 10 * MILLI;

/// When a wait ends. `None` if the kernel would refuse the time-out, or would not wait.
fn deadline(timeout: Option<Nanos>) -> Option<Nanos> {
    timeout.filter(|&timeout| timeout > 0).map(|timeout| clock::now().saturating_add(timeout))
}

/// Repeats `look`, which does not wait, until it finds something. Between looks it parks on the `entries`.
pub fn wait(
    hooks: &Hooks,
    deadline: Nanos,
    mask: Mask<'_>,
    mut look: impl FnMut() -> Result<usize>,
    entries: impl FnOnce() -> Vec<pollfd>,
) -> Result<usize> {
    let found = look()?;
    if found > 0 {
        return Ok(found);
    }
    let (entries, mut fruitless) = (entries(), 0);
    loop {
        // `select` ignores a hang-up among its writers, which would otherwise make this spin.
        let (entries, until) = match fruitless % 4 {
            3 => (&[][..], deadline.min(clock::now() + MILLI)),
            _ if mask.is_some() => (&entries[..], deadline.min(clock::now() + SLICE)),
            _ => (&entries[..], deadline),
        };
        match ready(hooks, entries, until) {
            Ok(_) | Err(Errno::BADF) => fruitless += 1,
            Err(Errno::AGAIN) => fruitless = 0,
            failure => return failure,
        }
        let (over, found) = (clock::now() >= deadline, look()?);
        if found > 0 || over {
            return Ok(found);
        }
    }
}

/// Whether a wait is for descriptors 0 to 2 alone, which are never touched.
fn is_only_standard(mut numbers: impl Iterator<Item = c_int> + Clone) -> bool {
    numbers.clone().any(|fd| fd >= 0) && numbers.all(|fd| fd <= 2)
}

/// `poll` and `ppoll`.
pub unsafe fn poll(
    entries: *mut pollfd,
    count: nfds_t,
    timeout: Option<Nanos>,
    mask: Mask<'_>,
    look: impl Fn() -> c_int,
) -> Option<c_int> {
    let (hooks, deadline) = (hooks_for(sets::WAITS).filter(|_| count == 0 || !entries.is_null())?, deadline(timeout)?);
    let list = || if count == 0 { &[] } else { slice::from_raw_parts(entries, count as usize) };
    if count <= 3 && is_only_standard(list().iter().map(|entry| entry.fd)) {
        return None;
    }
    Some(finish_int(wait(hooks, deadline, mask, || counted(&look), || list().to_vec())))
}

/// `epoll_wait` and its forms.
pub fn epoll(set: c_int, timeout: Option<Nanos>, mask: Mask<'_>, look: impl Fn() -> c_int) -> Option<c_int> {
    let (hooks, deadline) = (hooks_for(sets::WAITS).filter(|_| set > 2)?, deadline(timeout)?);
    let look = || match (counted(&look)?, mask.map(ptr::from_ref)) {
        // With no time to wait, epoll lets no signal in.
        // SAFETY: there are no entries, and the mask is the program's.
        (0, Some(mask)) => unsafe {
            syscall(libc::SYS_ppoll, [0, 0, ptr::from_mut(&mut { AT_ONCE }) as usize, mask as usize, 8])
        },
        (found, _) => Ok(found),
    };
    Some(finish_int(wait(hooks, deadline, mask, look, || vec![entry(set, IN)])))
}

/// `select` and `pselect`. Returns the result, and the deadline.
pub unsafe fn select(
    count: c_int,
    sets: [*mut fd_set; 3],
    timeout: Option<Nanos>,
    mask: Mask<'_>,
    look: impl Fn() -> c_int,
) -> Option<(c_int, Nanos)> {
    let (hooks, deadline) = (hooks_for(sets::WAITS).filter(|_| count >= 0)?, deadline(timeout)?);
    let sets = Sets::new(count, sets);
    let entries: Vec<_> = sets.entries().collect();
    if is_only_standard(entries.iter().map(|entry| entry.fd)) {
        return None;
    }
    let look = || {
        sets.restore(&entries);
        counted(&look)
    };
    let result = wait(hooks, deadline, mask, look, || entries.clone()).inspect_err(|_| sets.restore(&entries));
    Some((finish_int(result), deadline))
}

/// Sleeps for a length of time. If it fails, it says how much was left.
pub fn sleep_for(length: Option<Nanos>) -> Option<std::result::Result<(), (Errno, Nanos)>> {
    let (hooks, length) = (hooks_for(sets::SLEEPS)?, length?);
    let end = clock::now().saturating_add(length);
    loop {
        match ready(hooks, &[], end) {
            Ok(_) | Err(Errno::AGAIN) if clock::now() < end => {}
            Ok(_) | Err(Errno::AGAIN) => return Some(Ok(())),
            Err(error) => return Some(Err((error, end.saturating_sub(clock::now())))),
        }
    }
}

/// `clock_nanosleep`, on the clocks that keep pace with the monotonic one.
pub unsafe fn sleep_on(
    clock: clockid_t,
    flags: c_int,
    time: *const timespec,
    left: *mut timespec,
) -> Option<Result<()>> {
    let usual = [libc::CLOCK_MONOTONIC, libc::CLOCK_REALTIME, libc::CLOCK_BOOTTIME, libc::CLOCK_TAI].contains(&clock);
    let length = clock::from_timespec(Some(time.as_ref().filter(|_| usual)?))?;
    if flags & libc::TIMER_ABSTIME == 0 {
        return Some(sleep_for(Some(length))?.map_err(|(error, rest)| {
            if let Some(left) = left.as_mut() {
                *left = timespec { tv_sec: (rest / SECOND) as _, tv_nsec: (rest % SECOND) as _ };
            }
            error
        }));
    }
    // The clock may be set meanwhile, so it is read again each second.
    loop {
        let mut now = AT_ONCE;
        libc::clock_gettime(clock, &mut now);
        let rest = length.saturating_sub(clock::from_timespec(Some(&now))?);
        match sleep_for(Some(rest.min(SECOND)))? {
            Ok(()) if rest > 0 => {}
            outcome => return Some(outcome.map_err(|(error, _)| error)),
        }
    }
}
