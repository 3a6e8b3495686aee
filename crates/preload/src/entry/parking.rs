//! Calls that are wrapped only so that a fiber can redirect them. On a thread, each is one test and a jump.

use std::ffi::{c_char, c_int, c_uint, c_void};

use libc::{
    addrinfo, clockid_t, hostent, id_t, idtype_t, iovec, off_t, pid_t, rusage, siginfo_t, sockaddr, socklen_t, timespec,
};
use tollfree_blocking::abi::sets::{CHILDREN, NAMES};
use tollfree_blocking::calls::waits::{sleep_for, sleep_on};
use tollfree_blocking::calls::{children, files, on_worker};
use tollfree_socket::buffers::vector;
use tollfree_sys::clock::{MICRO, Nanos, SECOND};
use tollfree_sys::errno::finish_int;

type Text = *const c_char;
type Found = *mut *mut hostent;

/// What `thrd_sleep` returns for any failure but a signal.
const THRD_FAILED: c_int = -2;

entries! {
    fn sleep(seconds: c_uint) -> c_uint,
        parks sleep_for(Some(Nanos::from(seconds) * SECOND)).map(|slept| slept.err().map_or(0, |(_, left)| left.div_ceil(SECOND) as c_uint));
    fn usleep(micros: c_uint) -> c_int,
        parks sleep_for(Some(Nanos::from(micros) * MICRO)).map(|slept| finish_int(slept.map(|()| 0).map_err(|(error, _)| error)));
    fn nanosleep(time: *const timespec, left: *mut timespec) -> c_int,
        parks sleep_on(libc::CLOCK_MONOTONIC, 0, time, left).map(|slept| finish_int(slept.map(|()| 0)));
    fn clock_nanosleep(clock: clockid_t, flags: c_int, time: *const timespec, left: *mut timespec) -> c_int,
        parks sleep_on(clock, flags, time, left).map(|slept| slept.err().map_or(0, |error| error.raw_os_error()));
    fn thrd_sleep(time: *const timespec, left: *mut timespec) -> c_int,
        parks sleep_on(libc::CLOCK_REALTIME, 0, time, left).map(|slept| slept.map_or(THRD_FAILED, |()| 0));

    fn pread(fd: c_int, buffer: *mut u8, size: usize, at: off_t) -> isize,
        parks files::transfer(false, fd, &vector(buffer, size), 1, Some(at), || next!());
    fn pread64(fd: c_int, buffer: *mut u8, size: usize, at: off_t) -> isize,
        parks files::transfer(false, fd, &vector(buffer, size), 1, Some(at), || next!());
    fn pwrite(fd: c_int, buffer: *const u8, size: usize, at: off_t) -> isize,
        parks files::transfer(true, fd, &vector(buffer, size), 1, Some(at), || next!());
    fn pwrite64(fd: c_int, buffer: *const u8, size: usize, at: off_t) -> isize,
        parks files::transfer(true, fd, &vector(buffer, size), 1, Some(at), || next!());
    fn preadv(fd: c_int, parts: *const iovec, count: c_int, at: off_t) -> isize,
        parks files::transfer(false, fd, parts, count, Some(at), || next!());
    fn preadv64(fd: c_int, parts: *const iovec, count: c_int, at: off_t) -> isize,
        parks files::transfer(false, fd, parts, count, Some(at), || next!());
    fn pwritev(fd: c_int, parts: *const iovec, count: c_int, at: off_t) -> isize,
        parks files::transfer(true, fd, parts, count, Some(at), || next!());
    fn pwritev64(fd: c_int, parts: *const iovec, count: c_int, at: off_t) -> isize,
        parks files::transfer(true, fd, parts, count, Some(at), || next!());
    fn fsync(fd: c_int) -> c_int, parks files::elsewhere(fd, || next!());
    fn fdatasync(fd: c_int) -> c_int, parks files::elsewhere(fd, || next!());

    fn wait(status: *mut c_int) -> pid_t, parks children::wait(-1, 0, |options| waitpid::next(-1, status, options));
    fn waitpid(process: pid_t, status: *mut c_int, options: c_int) -> pid_t,
        parks children::wait(process, options, |options| next(process, status, options));
    fn wait3(status: *mut c_int, options: c_int, usage: *mut rusage) -> pid_t,
        parks children::wait(-1, options, |options| next(status, options, usage));
    fn wait4(process: pid_t, status: *mut c_int, options: c_int, usage: *mut rusage) -> pid_t,
        parks children::wait(process, options, |options| next(process, status, options, usage));
    fn waitid(kind: idtype_t, id: id_t, record: *mut siginfo_t, options: c_int) -> c_int,
        parks children::wait_id((kind, id), record, options, |record, options| next(kind, id, record, options));
    fn system(command: Text) -> c_int, parks on_worker(CHILDREN, || next!());
    fn pclose(stream: *mut c_void) -> c_int, parks on_worker(CHILDREN, || next!());

    fn getaddrinfo(node: Text, service: Text, hints: *const addrinfo, found: *mut *mut addrinfo) -> c_int,
        parks on_worker(NAMES, || next!());
    fn getnameinfo(
        name: *const sockaddr, length: socklen_t, host: *mut c_char, host_room: socklen_t, service: *mut c_char,
        service_room: socklen_t, flags: c_int
    ) -> c_int, parks on_worker(NAMES, || next!());
    fn gethostbyname_r(name: Text, entry: *mut hostent, room: *mut c_char, size: usize, found: Found, error: *mut c_int)
        -> c_int, parks on_worker(NAMES, || next!());
    fn gethostbyname2_r(
        name: Text, family: c_int, entry: *mut hostent, room: *mut c_char, size: usize, found: Found, error: *mut c_int
    ) -> c_int, parks on_worker(NAMES, || next!());
    fn gethostbyaddr_r(
        address: *const c_void, length: socklen_t, family: c_int, entry: *mut hostent, room: *mut c_char, size: usize,
        found: Found, error: *mut c_int
    ) -> c_int, parks on_worker(NAMES, || next!());
}
