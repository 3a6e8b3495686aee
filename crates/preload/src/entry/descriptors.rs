//! Closing, copying and controlling descriptors.

use std::ffi::{c_int, c_uint, c_ulong};

use tollfree_blocking::calls::is_possible;
use tollfree_process::table::contains;
use tollfree_process::{Frontend, descriptors, lifecycle, sockets, thread, view};
use tollfree_sys::errno::{checked, finish_int};

use crate::glibc::Glibc;

entries! {
    #[patched]
    fn close(fd: c_int) -> c_int, when thread::current().is_critical() || contains(fd) || is_possible(),
        else thread::current().invalidate_poll_cache() => {
        // In a critical section, this is the standard library dropping a descriptor for us, where nothing may unwind.
        if !thread::current().is_critical() {
            Glibc::cancellation_point();
        }
        finish_int(descriptors::close(fd))
    };
    fn __close(fd: c_int) -> c_int => close(fd);
    #[patched_only]
    fn __close_nocancel(fd: c_int) -> c_int, when contains(fd), else thread::current().invalidate_poll_cache() =>
        finish_int(descriptors::close(fd));
    #[patched]
    fn close_range(first: c_uint, last: c_uint, flags: c_int) -> c_int,
        when first <= last && flags as c_uint & !libc::CLOSE_RANGE_UNSHARE == 0 => {
        let prepared = if flags == 0 { Ok(()) } else { lifecycle::before_unsharing_files() };
        let kernel = |first, last| checked(|| real(first, last, flags) as isize);
        finish_int(prepared.and_then(|()| descriptors::close_range(first, last, kernel)))
    };
    fn closefrom(first: c_int) -> (), else descriptors::before_close(first.max(0) as c_uint, c_uint::MAX);

    #[patched_only]
    fn dup(fd: c_int) -> c_int => finish_int(descriptors::dup(fd, direct!()));
    #[patched]
    fn dup2(old: c_int, new: c_int) -> c_int, when view::contains(old) || contains(new) || is_possible() =>
        finish_int(descriptors::dup3(old, new, direct!()));
    #[patched]
    fn dup3(old: c_int, new: c_int, flags: c_int) -> c_int,
        when (view::contains(old) || contains(new) || is_possible()) && flags & !libc::O_CLOEXEC == 0 =>
        finish_int(descriptors::dup3(old, new, direct!()));

    #[patched_only]
    fn fcntl(fd: c_int, command: c_int, argument: usize) -> c_int, when contains(fd) || sockets::is_copy(command) =>
        finish_int(sockets::fcntl(fd, command, argument, direct!()));
    #[patched_only]
    fn ioctl(fd: c_int, request: c_ulong, argument: *mut c_int) -> c_int, when contains(fd) =>
        finish_int(sockets::ioctl(fd, request as c_uint, argument, direct!()));
}
