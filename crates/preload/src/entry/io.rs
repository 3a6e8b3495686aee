//! Reading and writing.

use std::ffi::{c_int, c_uint};
use std::ptr::{null, null_mut};

use libc::{iovec, mmsghdr, msghdr, off_t, sockaddr, socklen_t, timespec};
use tollfree_blocking::calls::sockets;
use tollfree_process::table::contains;
use tollfree_process::{io, messages, splice as splicing, thread};
use tollfree_socket::buffers::vector;
use tollfree_sys::errno::{checked, finish, finish_int};

use crate::glibc::{Glibc, cancellable_as_asked, without_cancellation};

/// A write that goes straight to the kernel may make something else ready there.
#[inline(always)]
fn invalidate() {
    thread::current().invalidate_poll_cache();
}

entries! {
    #[patched]
    fn write(fd: c_int, buffer: *const u8, size: usize) -> isize, when contains(fd), else invalidate(),
        parks sockets::transfer(true, fd, &vector(buffer, size), 1, || next!()) =>
        finish(io::sendto::<Glibc>(fd, buffer, size, 0, null(), direct!()));
    #[patched]
    fn writev(fd: c_int, parts: *const iovec, count: c_int) -> isize, when contains(fd), else invalidate(),
        parks sockets::transfer(true, fd, parts, count, || next!()) =>
        finish(io::writev::<Glibc>(fd, parts, count as usize, 0, direct!()));
    #[patched_only]
    fn pwritev2(fd: c_int, parts: *const iovec, count: c_int, offset: off_t, flags: c_int) -> isize,
        when contains(fd) && offset == -1, else invalidate() =>
        finish(io::pwritev2::<Glibc>(fd, parts, count as usize, flags, direct!()));
    #[patched]
    fn send(fd: c_int, buffer: *const u8, size: usize, flags: c_int) -> isize, when contains(fd), else invalidate(),
        parks sockets::send(fd, vector(buffer, size), flags, null(), 0) =>
        finish(io::sendto::<Glibc>(fd, buffer, size, flags, null(), direct!()));
    #[patched]
    fn sendto(fd: c_int, buffer: *const u8, size: usize, flags: c_int, name: *const sockaddr, length: socklen_t) -> isize,
        when contains(fd), else invalidate(), parks sockets::send(fd, vector(buffer, size), flags, name, length) =>
        finish(io::sendto::<Glibc>(fd, buffer, size, flags, name, direct!()));
    #[patched]
    fn sendmsg(fd: c_int, message: *const msghdr, flags: c_int) -> isize, behind SENDMSG,
        when messages::matters(fd, message), else invalidate(),
        parks sockets::send_message(fd, message, flags) => finish(messages::sendmsg::<Glibc>(fd, &*message, flags));
    #[patched]
    fn sendmmsg(fd: c_int, list: *mut mmsghdr, count: c_uint, flags: c_int) -> c_int, when !list.is_null(),
        parks sockets::elsewhere(fd, flags, || next!()) =>
        finish_int(messages::sendmmsg::<Glibc>(fd, list, count, flags, direct!()));

    #[patched]
    fn read(fd: c_int, buffer: *mut u8, size: usize) -> isize, when contains(fd),
        parks sockets::transfer(false, fd, &vector(buffer, size), 1, || next!()) =>
        finish(io::read::<Glibc>(fd, buffer, size, direct!()));
    #[patched]
    fn readv(fd: c_int, parts: *const iovec, count: c_int) -> isize, when contains(fd),
        parks sockets::transfer(false, fd, parts, count, || next!()) =>
        finish(io::readv::<Glibc>(fd, parts, count as usize, 0, direct!()));
    #[patched_only]
    fn preadv2(fd: c_int, parts: *const iovec, count: c_int, offset: off_t, flags: c_int) -> isize,
        when contains(fd) && offset == -1 => finish(io::preadv2::<Glibc>(fd, parts, count as usize, flags, direct!()));
    #[patched]
    fn recv(fd: c_int, buffer: *mut u8, size: usize, flags: c_int) -> isize, when contains(fd),
        parks sockets::receive(fd, vector(buffer, size), flags, null_mut(), null_mut()) =>
        finish(io::recvfrom::<Glibc>(fd, buffer, size, flags, (null_mut(), null_mut()), direct!()));
    #[patched]
    fn recvfrom(fd: c_int, buffer: *mut u8, size: usize, flags: c_int, name: *mut sockaddr, length: *mut socklen_t) -> isize,
        when contains(fd), parks sockets::receive(fd, vector(buffer, size), flags, name, length) =>
        finish(io::recvfrom::<Glibc>(fd, buffer, size, flags, (name, length), direct!()));
    #[patched]
    fn recvmsg(fd: c_int, message: *mut msghdr, flags: c_int) -> isize,
        when messages::matters(fd, message),
        parks sockets::receive_message(fd, message, flags) =>
        finish(messages::recvmsg::<Glibc>(fd, message, flags, direct!()));
    #[patched]
    fn recvmmsg(fd: c_int, list: *mut mmsghdr, count: c_uint, flags: c_int, timeout: *mut timespec) -> c_int,
        when !list.is_null(), parks sockets::elsewhere(fd, flags, || next!()) => {
        let one = |message, flags| checked(|| recvmsg::real(fd, message, flags));
        finish_int(messages::recvmmsg::<Glibc>(fd, (list, count), flags, timeout, direct!(), one))
    };

    #[patched]
    fn sendfile(to: c_int, from: c_int, offset: *mut off_t, size: usize) -> isize,
        when contains(to) || contains(from), else invalidate(), parks sockets::elsewhere(to, 0, || next!()) => {
        let kernel = |to, offset, size| cancellable_as_asked(|| real(to, from, offset, size));
        finish(splicing::sendfile::<Glibc>(to, from, offset, size, kernel))
    };
    #[patched]
    fn splice(from: c_int, from_at: *mut off_t, to: c_int, to_at: *mut off_t, size: usize, flags: c_uint) -> isize,
        when contains(to) || contains(from), else invalidate(),
        parks sockets::elsewhere(to, 0, || next!()).or_else(|| sockets::elsewhere(from, 0, || next!())) =>
        finish(splicing::splice::<Glibc>(from, to, !from_at.is_null() || !to_at.is_null(), size, flags, direct!()));

    // Other names, and the fortified forms.
    fn __write(fd: c_int, buffer: *const u8, size: usize) -> isize => write(fd, buffer, size);
    fn __send(fd: c_int, buffer: *const u8, size: usize, flags: c_int) -> isize => send(fd, buffer, size, flags);
    fn sendfile64(to: c_int, from: c_int, offset: *mut off_t, size: usize) -> isize =>
        finish(cancellable_as_asked(|| sendfile(to, from, offset, size)));
    fn __read(fd: c_int, buffer: *mut u8, size: usize) -> isize => read(fd, buffer, size);
    fn __read_chk(fd: c_int, buffer: *mut u8, size: usize, room: usize) -> isize, when size <= room => read(fd, buffer, size);
    fn __recv_chk(fd: c_int, buffer: *mut u8, size: usize, room: usize, flags: c_int) -> isize,
        when size <= room => recv(fd, buffer, size, flags);
    fn __recvfrom_chk(
        fd: c_int, buffer: *mut u8, size: usize, room: usize, flags: c_int, name: *mut sockaddr, length: *mut socklen_t
    ) -> isize, when size <= room => recvfrom(fd, buffer, size, flags, name, length);

    // libc uses these where it must not be cancelled, as in `fclose`.
    #[patched_only]
    fn __read_nocancel(fd: c_int, buffer: *mut u8, size: usize) -> isize, when contains(fd) =>
        without_cancellation(|| read::hook(fd, buffer, size));
    #[patched_only]
    fn __write_nocancel(fd: c_int, buffer: *const u8, size: usize) -> isize, when contains(fd), else invalidate() =>
        without_cancellation(|| write::hook(fd, buffer, size));
}
