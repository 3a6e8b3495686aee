//! `poll`, `select` and epoll.

use std::ffi::c_int;
use std::ptr::{self, null};

use libc::{epoll_event, fd_set, nfds_t, pollfd, timespec, timeval};
use tollfree_blocking::calls::{AT_ONCE, waits};
use tollfree_process::epoll::{self, is_tracked_wait};
use tollfree_process::poll::{self as polling, any_tracked};
use tollfree_process::select::{self as selecting, Sets, report_time_left};
use tollfree_process::syscall::millis_until;
use tollfree_process::table;
use tollfree_sys::clock::{self, from_millis, from_timespec, from_timeval};
use tollfree_sys::errno::{checked, finish_int};
use tollfree_sys::probe::is_null_or_readable;

use crate::glibc::Glibc;

/// The kernel reads only the first word of a signal set.
type Mask = *const u64;
type Bits = *mut fd_set;

fn fits(count: nfds_t, room: usize) -> bool {
    count as usize <= room / size_of::<pollfd>()
}

entries! {
    #[patched]
    fn poll(entries: *mut pollfd, count: nfds_t, timeout: c_int) -> c_int, when any_tracked(entries, count),
        parks waits::poll(entries, count, Some(from_millis(timeout)), None, || next(entries, count, 0)) =>
        finish_int(polling::ppoll::<Glibc>(entries, count, Some(from_millis(timeout)), None, direct!()));
    #[patched]
    fn ppoll(entries: *mut pollfd, count: nfds_t, timeout: *const timespec, mask: Mask) -> c_int, behind PPOLL,
        when any_tracked(entries, count) && is_null_or_readable(mask), parks {
            let look = || next(entries, count, &AT_ONCE, mask);
            waits::poll(entries, count, from_timespec(timeout.as_ref()), mask.as_ref(), look)
        } => finish_int(polling::ppoll::<Glibc>(entries, count, from_timespec(timeout.as_ref()), mask.as_ref(), direct!()));
    fn __poll(entries: *mut pollfd, count: nfds_t, timeout: c_int) -> c_int => poll(entries, count, timeout);
    fn __poll_chk(entries: *mut pollfd, count: nfds_t, timeout: c_int, room: usize) -> c_int, when fits(count, room) =>
        poll(entries, count, timeout);
    fn __ppoll_chk(entries: *mut pollfd, count: nfds_t, timeout: *const timespec, mask: Mask, room: usize) -> c_int,
        when fits(count, room) => ppoll(entries, count, timeout, mask);

    #[patched]
    fn select(count: c_int, reads: Bits, writes: Bits, errors: Bits, timeout: *mut timeval) -> c_int,
        when table::has_been_used(), parks {
            let look = || next(count, reads, writes, errors, &mut timeval { tv_sec: 0, tv_usec: 0 });
            let waited = waits::select(count, [reads, writes, errors], from_timeval(timeout.as_ref()), None, look);
            waited.inspect(|&(_, deadline)| report_time_left(timeout, deadline)).map(|(result, _)| result)
        } => {
        let (sets, length) = (Sets::new(count, [reads, writes, errors]), from_timeval(timeout.as_ref()));
        let kernel = |count| checked(|| real(count, reads, writes, errors, timeout) as isize);
        finish_int(selecting::select::<Glibc>(sets, length, None, kernel, |deadline| report_time_left(timeout, deadline)))
    };
    #[patched]
    fn pselect(count: c_int, reads: Bits, writes: Bits, errors: Bits, timeout: *const timespec, mask: Mask) -> c_int,
        when table::has_been_used() && is_null_or_readable(mask), parks {
            let (look, length) = (|| next(count, reads, writes, errors, &AT_ONCE, mask), from_timespec(timeout.as_ref()));
            waits::select(count, [reads, writes, errors], length, mask.as_ref(), look).map(|(result, _)| result)
        } => {
        let (sets, length) = (Sets::new(count, [reads, writes, errors]), from_timespec(timeout.as_ref()));
        let kernel = |count| checked(|| real(count, reads, writes, errors, timeout, mask) as isize);
        finish_int(selecting::select::<Glibc>(sets, length, mask.as_ref(), kernel, |_| ()))
    };
    fn __select(count: c_int, reads: Bits, writes: Bits, errors: Bits, timeout: *mut timeval) -> c_int =>
        select(count, reads, writes, errors, timeout);

    #[patched_only]
    fn epoll_ctl(set: c_int, operation: c_int, fd: c_int, event: *mut epoll_event) -> c_int,
        when table::contains(fd) || table::contains(set) => finish_int(epoll::epoll_ctl(set, operation, fd, event, direct!()));
    #[patched]
    fn epoll_wait(set: c_int, events: *mut epoll_event, room: c_int, timeout: c_int) -> c_int, when is_tracked_wait(set, room),
        parks waits::epoll(set, Some(from_millis(timeout)), None, || next(set, events, room, 0)) => {
        let kernel = move |until| checked(|| real(set, events, room, millis_until(until)) as isize);
        finish_int(epoll::epoll_wait::<Glibc>(set, (events, room), from_millis(timeout), None, kernel))
    };
    #[patched]
    fn epoll_pwait(set: c_int, events: *mut epoll_event, room: c_int, timeout: c_int, mask: Mask) -> c_int,
        when is_tracked_wait(set, room) && is_null_or_readable(mask),
        parks waits::epoll(set, Some(from_millis(timeout)), mask.as_ref(), || next(set, events, room, 0, mask)) => {
        let kernel = move |until| checked(|| real(set, events, room, millis_until(until), mask) as isize);
        finish_int(epoll::epoll_wait::<Glibc>(set, (events, room), from_millis(timeout), mask.as_ref(), kernel))
    };
    #[patched]
    fn epoll_pwait2(set: c_int, events: *mut epoll_event, room: c_int, timeout: *const timespec, mask: Mask) -> c_int,
        when is_tracked_wait(set, room) && is_null_or_readable(timeout) && is_null_or_readable(mask),
        parks waits::epoll(set, from_timespec(timeout.as_ref()), mask.as_ref(), || next(set, events, room, &AT_ONCE, mask)) => {
        let Some(length) = from_timespec(timeout.as_ref()) else { return real!() };
        let sleep = |left: Option<timespec>| real(set, events, room, left.as_ref().map_or(null(), ptr::from_ref), mask);
        let kernel = |until| checked(|| sleep(clock::remaining(until)) as isize);
        finish_int(epoll::epoll_wait::<Glibc>(set, (events, room), length, mask.as_ref(), kernel))
    };
}
