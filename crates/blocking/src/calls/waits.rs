//! Waits and sleeps. A wait is the program's own call with no time-out, again after each sign of readiness.

use std::ffi::c_int;
use std::{ptr, slice};

use crate::abi::{Hooks, sets};
use libc::{clockid_t, fd_set, nfds_t, pollfd, timespec};
use rustix::io::{Errno, Result};
use tollfree_sys::arch::syscall;
use tollfree_sys::clock::{self, MILLI, NEVER, Nanos, SECOND};
use tollfree_sys::events::{IN, OUT, PRI, entry};

use super::context::{AT_ONCE, counted, hooks_for, ready};
use tollfree_sys::errno::finish_int;

/// The first word of a signal set.
type Mask<'a> = Option<&'a u64>;

/// How often a wait that has a signal mask looks. Only a look lets in the signals that the mask opens.
const SLICE: Nanos = 10 * MILLI;

/// When a wait ends. `None` if the kernel would refuse the time-out, or would not wait.
fn deadline(timeout: Option<Nanos>) -> Option<Nanos> {
    timeout
        .filter(|&timeout| timeout > 0)
        .map(|timeout| if timeout == NEVER { NEVER } else { clock::now().saturating_add(timeout) })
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
    let look = || match counted(&look)? {
        // With no time to wait, epoll lets no signal in.
        // SAFETY: there are no entries, and the mask is the program's.
        0 if mask.is_some() => unsafe {
            syscall(
                libc::SYS_ppoll,
                [
                    0,
                    0,
                    ptr::from_mut(&mut { AT_ONCE }) as usize,
                    mask.map_or(0, |mask| ptr::from_ref(mask) as usize),
                    8,
                ],
            )
        },
        found => Ok(found),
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
    let (hooks, deadline) = (hooks_for(sets::WAITS)?, deadline(timeout)?);
    let count = tollfree_process::select::Sets::new(count, sets).count();
    let (count, words) = usize::try_from(count).map(|count| (count, count.div_ceil(64))).ok()?;
    let saved = sets
        .map(|set| if set.is_null() { Vec::new() } else { slice::from_raw_parts(set.cast::<u64>(), words).to_vec() });
    let interest = |fd: usize| {
        let asked = saved
            .iter()
            .zip([IN, OUT, PRI])
            .filter(|(set, _)| set.get(fd / 64).is_some_and(|word| word >> (fd % 64) & 1 != 0));
        Some(entry(fd as c_int, asked.map(|(_, events)| events).sum())).filter(|entry| entry.events != 0)
    };
    let entries: Vec<_> = (0..count).filter_map(interest).collect();
    if is_only_standard(entries.iter().map(|entry| entry.fd)) {
        return None;
    }
    let restore = || {
        let given = sets.iter().zip(&saved).filter(|(set, _)| !set.is_null());
        given.for_each(|(set, saved)| ptr::copy_nonoverlapping(saved.as_ptr(), set.cast(), words));
    };
    let look = || {
        restore();
        counted(&look)
    };
    Some((finish_int(wait(hooks, deadline, mask, look, || entries).inspect_err(|_| restore())), deadline))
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
