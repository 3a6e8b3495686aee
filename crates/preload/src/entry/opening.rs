//! Calls that make a descriptor. If the table is full, internal descriptors give way to them.

use std::ffi::{c_char, c_int, c_uint};

use libc::{mode_t, sigset_t};
use tollfree_blocking::abi::sets::FILES;
use tollfree_blocking::calls::on_worker;
use tollfree_process::descriptors::{self, Opened};
use tollfree_process::io::Direct;
use tollfree_sys::errno::finish_int;

#[inline]
unsafe fn open_file(direct: impl Direct) -> c_int {
    finish_int(descriptors::open(Opened::Other, direct))
}

entries! {
    #[patched]
    fn open(path: *const c_char, flags: c_int, mode: mode_t) -> c_int,
        parks on_worker(FILES, || next!()) => open_file(direct!());
    fn open64(path: *const c_char, flags: c_int, mode: mode_t) -> c_int,
        parks on_worker(FILES, || next!()) => open_file(direct!());
    fn __open_2(path: *const c_char, flags: c_int) -> c_int,
        parks on_worker(FILES, || next!()) => open_file(direct!());
    fn __open64_2(path: *const c_char, flags: c_int) -> c_int,
        parks on_worker(FILES, || next!()) => open_file(direct!());
    #[patched]
    fn openat(folder: c_int, path: *const c_char, flags: c_int, mode: mode_t) -> c_int,
        parks on_worker(FILES, || next!()) => open_file(direct!());
    fn openat64(folder: c_int, path: *const c_char, flags: c_int, mode: mode_t) -> c_int,
        parks on_worker(FILES, || next!()) => open_file(direct!());
    fn __openat_2(folder: c_int, path: *const c_char, flags: c_int) -> c_int,
        parks on_worker(FILES, || next!()) => open_file(direct!());
    fn __openat64_2(folder: c_int, path: *const c_char, flags: c_int) -> c_int,
        parks on_worker(FILES, || next!()) => open_file(direct!());
    fn creat(path: *const c_char, mode: mode_t) -> c_int,
        parks on_worker(FILES, || next!()) => open_file(direct!());
    fn creat64(path: *const c_char, mode: mode_t) -> c_int,
        parks on_worker(FILES, || next!()) => open_file(direct!());
    #[patched_only]
    fn __open_nocancel(path: *const c_char, flags: c_int, mode: mode_t) -> c_int => open_file(direct!());
    #[patched_only]
    fn eventfd(count: c_uint, flags: c_int) -> c_int => open_file(direct!());
    #[patched_only]
    fn timerfd_create(clock: c_int, flags: c_int) -> c_int => open_file(direct!());
    #[patched_only]
    fn signalfd(fd: c_int, signals: *const sigset_t, flags: c_int) -> c_int => open_file(direct!());
    #[patched_only]
    fn inotify_init() -> c_int => open_file(direct!());
    #[patched_only]
    fn inotify_init1(flags: c_int) -> c_int => open_file(direct!());
    #[patched_only]
    fn memfd_create(name: *const c_char, flags: c_uint) -> c_int => open_file(direct!());
    #[patched_only]
    fn epoll_create(size: c_int) -> c_int => finish_int(descriptors::open(Opened::Epoll, direct!()));
    #[patched_only]
    fn epoll_create1(flags: c_int) -> c_int => finish_int(descriptors::open(Opened::Epoll, direct!()));
    #[patched_only]
    fn pipe(pair: *mut [c_int; 2]) -> c_int => finish_int(descriptors::open_pair(Opened::Other, pair, direct!()));
    #[patched_only]
    fn pipe2(pair: *mut [c_int; 2], flags: c_int) -> c_int => finish_int(descriptors::open_pair(Opened::Other, pair, direct!()));
}
