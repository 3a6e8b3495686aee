//! Waiting: the spin that comes first, and the sleep in the kernel.

use std::ffi::c_int;
use std::ptr;

use libc::{pollfd, sigset_t, timespec};
use rustix::io::Result;
use tollfree_mem::clock::{self, MILLI, NEVER, Nanos, SECOND};
use tollfree_mem::quota;
use tollfree_mem::wait::{Peer, Plan, Policy};

use crate::entry::checked;
use crate::entry::waits::ppoll;
use crate::{counters, redirect, thread};

#[inline]
pub fn may_spin() -> bool {
    counters::switches().may_spin() && !quota::is_small() && !redirect::parks()
}

/// Chooses what to do before sleeping.
#[inline]
pub fn plan(policy: &mut Policy, peer: Peer) -> Plan {
    match peer {
        Peer::Absent => Plan::Sleep,
        // A fiber's client does the spinning, when none of its siblings has work.
        _ if redirect::parks() => Plan::Sleep,
        Peer::Here if counters::switches().may_spin() => policy.plan(peer),
        _ if may_spin() => policy.plan(peer),
        _ => Plan::Sleep,
    }
}

/// Carries a plan out, in a section, until `look` finds something or a signal arrives. Returns the time of its last
/// few looks.
#[inline]
pub fn bide(policy: &mut Policy, plan: Plan, now: Nanos, deadline: Nanos, mut look: impl FnMut() -> bool) -> Nanos {
    let thread = thread::current();
    policy.bide_until(plan, now, deadline, || look() || thread.has_deferred()).1
}

/// Sleeps in libc's `ppoll`, which is a cancellation point. Call it outside a section.
///
/// A fiber parks instead, if it has redirected `set`, which is that of the program's call.
pub fn poll(set: u32, entries: &mut [pollfd], deadline: Nanos, mask: *const sigset_t) -> Result<usize> {
    if let Some(hooks) = redirect::hooks(set).filter(|_| deadline != 0) {
        let list = entries.to_vec();
        return redirect::waits::wait(hooks, deadline, mask, || poll(set, entries, 0, mask), || list);
    }
    let timeout = remaining(deadline);
    let timeout = timeout.as_ref().map_or(ptr::null(), ptr::from_ref);
    // SAFETY: the entries and the time-out are ours, and the mask is null or the program's.
    let mut ask =
        || checked(|| unsafe { ppoll::next(entries.as_mut_ptr(), entries.len() as _, timeout, mask) } as isize);
    if deadline == 0 { ask() } else { counters::trace_sleep(ask) }
}

/// The time until a deadline, or `None` if it never comes.
pub fn remaining(deadline: Nanos) -> Option<timespec> {
    let left = if deadline == 0 || deadline == NEVER { 0 } else { deadline.saturating_sub(clock::now()) };
    (deadline != NEVER).then_some(timespec { tv_sec: (left / SECOND) as _, tv_nsec: (left % SECOND) as _ })
}

/// The length of a time-out in milliseconds, where a negative one never ends.
pub fn millis(timeout: c_int) -> Nanos {
    Nanos::try_from(timeout).map_or(NEVER, |timeout| timeout * MILLI)
}

/// The length of a time-out, or `None` if the kernel would refuse it.
pub fn length(timeout: Option<&timespec>) -> Option<Nanos> {
    let Some(timeout) = timeout else { return Some(NEVER) };
    let nanos = Nanos::try_from(timeout.tv_nsec).ok().filter(|&nanos| nanos < SECOND)?;
    Some(Nanos::try_from(timeout.tv_sec).ok()?.saturating_mul(SECOND).saturating_add(nanos))
}

pub fn entry(fd: c_int, events: u32) -> pollfd {
    pollfd { fd, events: events as i16, revents: 0 }
}

pub fn answer(entry: &pollfd) -> u32 {
    u32::from(entry.revents as u16)
}
