//! `poll`, `select` and epoll.

use std::ffi::c_int;
use std::mem::MaybeUninit;
use std::ptr::null;
use std::slice;

use libc::{epoll_event, fd_set, nfds_t, pollfd, sigset_t, timespec, timeval};
use rustix::io::Errno;
use tollfree_mem::clock::{self, MICRO, MILLI, NEVER, Nanos, SECOND};
use tollfree_observe::Reason;

use super::{after, checked, finish_int, known};
use crate::redirect::waits::{self, AT_ONCE};
use crate::select::Sets;
use crate::table::{self, Entry};
use crate::{epoll, hand_back, sleep, thread};

type Mask = *const sigset_t;
type Bits = *mut fd_set;

entries! {
    #[patched]
    fn poll(entries: *mut pollfd, count: nfds_t, timeout: c_int) -> c_int, when any_known(entries, count),
        parks waits::poll(entries, count, Some(sleep::millis(timeout)), null(), || next(entries, count, 0)) =>
        poll_for(entries, count, Some(sleep::millis(timeout)), null(), || real!());
    fn __poll(entries: *mut pollfd, count: nfds_t, timeout: c_int) -> c_int => poll(entries, count, timeout);
    fn __poll_chk(entries: *mut pollfd, count: nfds_t, timeout: c_int, room: usize) -> c_int, when fits(count, room) =>
        poll(entries, count, timeout);
    #[patched]
    fn ppoll(entries: *mut pollfd, count: nfds_t, timeout: *const timespec, mask: Mask) -> c_int,
        when any_known(entries, count),
        parks {
            let look = || next(entries, count, &AT_ONCE, mask);
            waits::poll(entries, count, sleep::length(timeout.as_ref()), mask, look)
        } => poll_for(entries, count, sleep::length(timeout.as_ref()), mask, || real!());
    fn __ppoll_chk(entries: *mut pollfd, count: nfds_t, timeout: *const timespec, mask: Mask, room: usize) -> c_int,
        when fits(count, room) => ppoll(entries, count, timeout, mask);

    #[patched]
    fn select(count: c_int, reads: Bits, writes: Bits, errors: Bits, timeout: *mut timeval) -> c_int,
        when table::has_been_used(),
        parks {
            let look = || next(count, reads, writes, errors, &mut timeval { tv_sec: 0, tv_usec: 0 });
            let length = timeout.as_ref().map_or(Some(NEVER), timeval_length);
            let waited = waits::select(count, [reads, writes, errors], length, null(), look);
            waited.inspect(|&(_, deadline)| report_time_left(timeout, deadline)).map(|(result, _)| result)
        } => {
            let sets = Sets::new(count, [reads, writes, errors]);
            let finish = |deadline| report_time_left(timeout, deadline);
            let direct = || select::real(sets.count(), reads, writes, errors, timeout);
            select_for(sets, timeout.as_ref().map_or(Some(NEVER), timeval_length), null(), direct, finish)
        };
    fn __select(count: c_int, reads: Bits, writes: Bits, errors: Bits, timeout: *mut timeval) -> c_int =>
        select(count, reads, writes, errors, timeout);
    #[patched]
    fn pselect(count: c_int, reads: Bits, writes: Bits, errors: Bits, timeout: *const timespec, mask: Mask) -> c_int,
        when table::has_been_used(),
        parks {
            let look = || next(count, reads, writes, errors, &AT_ONCE, mask);
            let length = sleep::length(timeout.as_ref());
            waits::select(count, [reads, writes, errors], length, mask, look).map(|(result, _)| result)
        } => {
            let sets = Sets::new(count, [reads, writes, errors]);
            let direct = || pselect::real(sets.count(), reads, writes, errors, timeout, mask);
            select_for(sets, sleep::length(timeout.as_ref()), mask, direct, |_| ())
        };

    #[patched_only]
    fn epoll_ctl(set: c_int, operation: c_int, fd: c_int, event: *mut epoll_event) -> c_int,
        when (known(fd) || known(set)) && thread::current().may_use_table() => {
            let event_given = event.as_ref().filter(|_| operation != libc::EPOLL_CTL_DEL).copied();
            finish_int(epoll::control(set, operation, fd, event_given, || checked(|| real!() as isize)))
        };
    #[patched]
    fn epoll_wait(set: c_int, events: *mut epoll_event, room: c_int, timeout: c_int) -> c_int,
        when is_set(set, room),
        parks waits::epoll(set, Some(sleep::millis(timeout)), null(), || next(set, events, room, 0)) =>
        wait_for(set, events, room, sleep::millis(timeout), null(), |events, until| {
            epoll_wait::real(set, events, room, millis_until(until))
        });
    #[patched]
    fn epoll_pwait(set: c_int, events: *mut epoll_event, room: c_int, timeout: c_int, mask: Mask) -> c_int,
        when is_set(set, room),
        parks waits::epoll(set, Some(sleep::millis(timeout)), mask, || next(set, events, room, 0, mask)) =>
        wait_for(set, events, room, sleep::millis(timeout), mask, |events, until| {
            epoll_pwait::real(set, events, room, millis_until(until), mask)
        });
    #[patched]
    fn epoll_pwait2(set: c_int, events: *mut epoll_event, room: c_int, timeout: *const timespec, mask: Mask) -> c_int,
        when is_set(set, room),
        parks waits::epoll(set, sleep::length(timeout.as_ref()), mask, || next(set, events, room, &AT_ONCE, mask)) =>
        match sleep::length(timeout.as_ref()) {
            Some(timeout) => wait_for(set, events, room, timeout, mask, |events, until| {
                let left = sleep::remaining(until);
                epoll_pwait2::real(set, events, room, left.as_ref().map_or(null(), |left| left), mask)
            }),
            None => real!(),
        };
}

unsafe fn report_time_left(timeout: *mut timeval, deadline: Nanos) {
    if let Some((timeout, left)) = timeout.as_mut().zip(sleep::remaining(deadline)) {
        *timeout = timeval { tv_sec: left.tv_sec, tv_usec: left.tv_nsec / 1000 };
    }
}

fn fits(count: nfds_t, room: usize) -> bool {
    count as usize <= room / size_of::<pollfd>()
}

fn timeval_length(timeout: &timeval) -> Option<Nanos> {
    let (seconds, micros) = (Nanos::try_from(timeout.tv_sec).ok()?, Nanos::try_from(timeout.tv_usec).ok()?);
    Some(seconds.saturating_mul(SECOND).saturating_add(micros.saturating_mul(MICRO)))
}

#[inline]
pub unsafe fn any_known(entries: *const pollfd, count: nfds_t) -> bool {
    // A count above any descriptor limit is the kernel's to refuse, and may be longer than the array.
    let plausible = table::has_been_used() && !entries.is_null() && count <= 1 << 20;
    plausible && slice::from_raw_parts(entries, count as usize).iter().any(|entry| known(entry.fd))
}

/// A time-out of `None` is one that the kernel will refuse.
unsafe fn poll_for(
    entries: *mut pollfd,
    count: nfds_t,
    timeout: Option<Nanos>,
    mask: Mask,
    direct: impl Fn() -> c_int,
) -> c_int {
    let Some(timeout) = timeout.filter(|_| thread::current().may_use_table()) else { return direct() };
    let entries = || slice::from_raw_parts_mut(entries, count as usize);
    let direct = || checked(|| direct() as isize);
    let result = crate::poll::with_scratch(|lists, _| match lists.enlist(entries())? {
        true => crate::poll::wait(lists, entries(), clock::now().saturating_add(timeout), mask),
        false => direct(),
    });
    finish_int(match result {
        Err(Errno::NOMEM) => crate::poll::without_scratch(entries().iter().copied(), direct),
        result => result,
    })
}

fn select_for(
    sets: Sets,
    timeout: Option<Nanos>,
    mask: Mask,
    direct: impl Fn() -> c_int,
    finish: impl FnOnce(Nanos),
) -> c_int {
    match timeout.filter(|_| sets.has_tracked() && thread::current().may_use_table()) {
        Some(timeout) => {
            finish_int(crate::select::select(sets, timeout, mask, || checked(|| direct() as isize), finish))
        }
        None => direct(),
    }
}

/// Whether this is a well-formed wait on a set in the table.
#[inline]
fn is_set(set: c_int, room: c_int) -> bool {
    let sound = (1..=c_int::MAX / size_of::<epoll_event>() as c_int).contains(&room);
    sound && matches!(table::get(set), Entry::Set(_)) && thread::current().may_use_table()
}

fn millis_until(deadline: Nanos) -> c_int {
    if deadline == NEVER { -1 } else { deadline.saturating_sub(clock::now()).div_ceil(MILLI) as c_int }
}

#[inline]
unsafe fn wait_for(
    set: c_int,
    events: *mut epoll_event,
    room: c_int,
    timeout: Nanos,
    mask: Mask,
    sleep: impl Fn(*mut epoll_event, Nanos) -> c_int,
) -> c_int {
    if events.is_null() {
        // The kernel fails only once it has an event to report, so it must know of them all.
        return after(hand_back::one(set, Reason::Nested), || sleep(events, clock::now().saturating_add(timeout)));
    }
    let sleep = |out: &mut [epoll_event], deadline| checked(|| sleep(out.as_mut_ptr(), deadline) as isize);
    // Our own events pass through the list. A program may wait with the one structure that it also registers with.
    let first = events.cast::<MaybeUninit<epoll_event>>();
    let before = first.read();
    let result = epoll::wait(set, slice::from_raw_parts_mut(events, room as usize), timeout, mask, sleep);
    if !matches!(result, Ok(1..)) {
        first.write(before);
    }
    finish_int(result)
}
