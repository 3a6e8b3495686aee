//! Making sockets, and the calls that change or ask about one.

use std::ffi::{c_int, c_void};

use libc::{sockaddr, socklen_t};
use tollfree_blocking::calls::sockets as redirected;
use tollfree_process::descriptors::{Opened, open, open_pair};
use tollfree_process::sockets::Asked;
use tollfree_process::table::contains;
use tollfree_process::{sockets, thread};
use tollfree_sys::errno::finish_int;

entries! {
    #[patched_only]
    fn socket(family: c_int, kind: c_int, protocol: c_int) -> c_int => finish_int(open(Opened::socket(family, kind), direct!()));
    #[patched_only]
    fn socketpair(family: c_int, kind: c_int, protocol: c_int, pair: *mut [c_int; 2]) -> c_int =>
        finish_int(open_pair(Opened::socket(family, kind), pair, direct!()));
    #[patched]
    fn accept(fd: c_int, name: *mut sockaddr, length: *mut socklen_t) -> c_int,
        parks redirected::accept(fd, name, length, 0) => finish_int(open(Opened::ACCEPTED, direct!()));
    #[patched]
    fn accept4(fd: c_int, name: *mut sockaddr, length: *mut socklen_t, flags: c_int) -> c_int,
        parks redirected::accept(fd, name, length, flags) => finish_int(open(Opened::ACCEPTED, direct!()));
    #[patched_only]
    fn listen(fd: c_int, backlog: c_int) -> c_int, when contains(fd) => finish_int(sockets::listen(fd, direct!()));
    #[patched]
    fn connect(fd: c_int, name: *const sockaddr, length: socklen_t) -> c_int,
        when contains(fd) && sockets::is_disconnect(name, length), else thread::current().invalidate_poll_cache(),
        parks redirected::connect(fd, || next!()) => finish_int(sockets::connect(fd, name, length, direct!()));
    #[patched_only]
    fn shutdown(fd: c_int, how: c_int) -> c_int, when contains(fd), else thread::current().invalidate_poll_cache() =>
        finish_int(sockets::shutdown(fd, how, direct!()));
    #[patched_only]
    fn setsockopt(fd: c_int, level: c_int, name: c_int, value: *const c_void, length: socklen_t) -> c_int,
        when contains(fd) || sockets::is_negative_timeout(level, name, value, length) =>
        finish_int(sockets::setsockopt(fd, level, name, value, length, direct!()));
    #[patched_only]
    fn getsockname(fd: c_int, name: *mut sockaddr, length: *mut socklen_t) -> c_int, when sockets::may_be_substitute(fd) =>
        finish_int(sockets::getname(fd, Asked::Own, name, length, direct!()));
    #[patched_only]
    fn getpeername(fd: c_int, name: *mut sockaddr, length: *mut socklen_t) -> c_int, when sockets::may_be_substitute(fd) =>
        finish_int(sockets::getname(fd, Asked::Peer, name, length, direct!()));
    #[patched_only]
    fn getsockopt(fd: c_int, level: c_int, name: c_int, value: *mut c_int, length: *mut socklen_t) -> c_int,
        when contains(fd) && sockets::is_amended_option(level, name) =>
        finish_int(sockets::getsockopt(fd, name, value, length, direct!()));
}
