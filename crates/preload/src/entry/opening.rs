//! Calls that make a descriptor. If the table is full, hidden descriptors give way to them.

use std::ffi::{c_char, c_int, c_uint};

use libc::{mode_t, sigset_t};
use rustix::io::Result;
use tollfree_socket::host::sets::FILES;

use super::{checked, finish_int};
use crate::descriptors::{Kind, opened};
use crate::hidden;
use crate::redirect::on_worker;

entries! {
    #[patched]
    fn open(path: *const c_char, flags: c_int, mode: mode_t) -> c_int,
        parks on_worker(FILES, || next!()) => open_file(|| real!());
    fn open64(path: *const c_char, flags: c_int, mode: mode_t) -> c_int,
        parks on_worker(FILES, || next!()) => open_file(|| real!());
    fn __open_2(path: *const c_char, flags: c_int) -> c_int,
        parks on_worker(FILES, || next!()) => open_file(|| real!());
    fn __open64_2(path: *const c_char, flags: c_int) -> c_int,
        parks on_worker(FILES, || next!()) => open_file(|| real!());
    #[patched]
    fn openat(folder: c_int, path: *const c_char, flags: c_int, mode: mode_t) -> c_int,
        parks on_worker(FILES, || next!()) => open_file(|| real!());
    fn openat64(folder: c_int, path: *const c_char, flags: c_int, mode: mode_t) -> c_int,
        parks on_worker(FILES, || next!()) => open_file(|| real!());
    fn __openat_2(folder: c_int, path: *const c_char, flags: c_int) -> c_int,
        parks on_worker(FILES, || next!()) => open_file(|| real!());
    fn __openat64_2(folder: c_int, path: *const c_char, flags: c_int) -> c_int,
        parks on_worker(FILES, || next!()) => open_file(|| real!());
    fn creat(path: *const c_char, mode: mode_t) -> c_int,
        parks on_worker(FILES, || next!()) => open_file(|| real!());
    fn creat64(path: *const c_char, mode: mode_t) -> c_int,
        parks on_worker(FILES, || next!()) => open_file(|| real!());
    #[patched_only]
    fn eventfd(count: c_uint, flags: c_int) -> c_int => open_file(|| real!());
    #[patched_only]
    fn timerfd_create(clock: c_int, flags: c_int) -> c_int => open_file(|| real!());
    #[patched_only]
    fn signalfd(fd: c_int, signals: *const sigset_t, flags: c_int) -> c_int => open_file(|| real!());
    #[patched_only]
    fn inotify_init() -> c_int => open_file(|| real!());
    #[patched_only]
    fn inotify_init1(flags: c_int) -> c_int => open_file(|| real!());
    #[patched_only]
    fn memfd_create(name: *const c_char, flags: c_uint) -> c_int => open_file(|| real!());
    #[patched_only]
    fn epoll_create(size: c_int) -> c_int => open_one(Kind::Epoll, || real!());
    #[patched_only]
    fn epoll_create1(flags: c_int) -> c_int => open_one(Kind::Epoll, || real!());
    #[patched_only]
    fn pipe(pair: *mut [c_int; 2]) -> c_int => open_two(Kind::Other, pair, || real!());
    #[patched_only]
    fn pipe2(pair: *mut [c_int; 2], flags: c_int) -> c_int => open_two(Kind::Other, pair, || real!());
}

#[inline]
fn with_room(call: impl Fn() -> isize) -> Result<usize> {
    hidden::giving_way(|| checked(&call))
}

#[inline]
pub fn open_one(kind: Kind, call: impl Fn() -> c_int) -> c_int {
    finish_int(with_room(|| call() as isize).inspect(|&fd| opened(fd as c_int, kind)))
}

#[inline]
fn open_file(call: impl Fn() -> c_int) -> c_int {
    open_one(Kind::Other, call)
}

pub unsafe fn open_two(kind: Kind, pair: *mut [c_int; 2], call: impl Fn() -> c_int) -> c_int {
    finish_int(with_room(|| call() as isize).inspect(|_| pair.read().into_iter().for_each(|fd| opened(fd, kind))))
}
