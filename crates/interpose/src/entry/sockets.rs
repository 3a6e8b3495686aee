//! Making sockets, and the calls that change or ask about one.

use std::ffi::{c_int, c_void};

use libc::{SOL_SOCKET, sockaddr, socklen_t};
use tollfree_observe::Reason;
use tollfree_stream::is_kernel_only;

use super::opening::{open_one, open_two};
use super::{after, checked, disturb, finish_int, known, known_or_disturb, use_stream, with_stream};
use crate::descriptors::{self, Kind};
use crate::hand_back;
use crate::redirect::sockets;

/// `SO_RCVLOWAT`, then `SO_RCVTIMEO` and `SO_SNDTIMEO` in their old and new forms.
const MODES: [c_int; 5] = [18, 20, 21, 66, 67];

entries! {
    #[patched_only]
    fn socket(family: c_int, kind: c_int, protocol: c_int) -> c_int => open_one(classify(family, kind), || real!());
    #[patched_only]
    fn socketpair(family: c_int, kind: c_int, protocol: c_int, pair: *mut [c_int; 2]) -> c_int =>
        open_two(classify(family, kind), pair, || real!());
    #[patched]
    fn accept(fd: c_int, name: *mut sockaddr, length: *mut socklen_t) -> c_int,
        parks sockets::accept(fd, name, length, 0) =>
        open_one(Kind::Socket { accepted: true }, || real!());
    #[patched]
    fn accept4(fd: c_int, name: *mut sockaddr, length: *mut socklen_t, flags: c_int) -> c_int,
        parks sockets::accept(fd, name, length, flags) =>
        open_one(Kind::Socket { accepted: true }, || real!());
    #[patched_only]
    fn listen(fd: c_int, backlog: c_int) -> c_int, when known(fd) =>
        finish_int(checked(|| real!() as isize).inspect(|_| descriptors::listening(fd)));
    // Connecting to no address resets a TCP socket for reuse.
    #[patched]
    fn connect(fd: c_int, name: *const sockaddr, length: socklen_t) -> c_int,
        when disturb() && known(fd) && length >= 2
            && name.as_ref().is_some_and(|name| name.sa_family == libc::AF_UNSPEC as u16),
        parks sockets::connect(fd, || next!()) => {
            use_stream(fd, |stream| stream.discard());
            real!()
        };
    #[patched_only]
    fn shutdown(fd: c_int, how: c_int) -> c_int, when known_or_disturb(fd) && (0..=libc::SHUT_RDWR).contains(&how) => {
        use_stream(fd, |stream| stream.shut(how != libc::SHUT_WR, how != libc::SHUT_RD));
        real!()
    };
    #[patched_only]
    fn setsockopt(fd: c_int, level: c_int, name: c_int, value: *const c_void, length: socklen_t) -> c_int,
        when known(fd) => {
            let first = if value.is_null() || length < 4 { 1 } else { value.cast::<c_int>().read_unaligned() };
            let prepared = if is_kernel_only(level, name, first) { hand_back::one(fd, Reason::Feature) } else { Ok(()) };
            let result = after(prepared, || real!());
            if level == SOL_SOCKET && MODES.contains(&name) {
                with_stream(fd, |stream| stream.refresh_modes());
            }
            result
        };
    #[patched_only]
    fn getsockopt(fd: c_int, level: c_int, name: c_int, value: *mut c_void, length: *mut socklen_t) -> c_int,
        when known(fd) && (level, name) == (SOL_SOCKET, libc::SO_ERROR) => {
            let (result, value) = (real!(), value.cast::<c_int>());
            if result == 0 && *length >= 4 {
                use_stream(fd, |stream| value.write_unaligned(stream.take_error(value.read_unaligned())));
            }
            result
        };
}

fn classify(family: c_int, kind: c_int) -> Kind {
    let stream = kind & !(libc::SOCK_CLOEXEC | libc::SOCK_NONBLOCK) == libc::SOCK_STREAM;
    match family {
        libc::AF_INET | libc::AF_INET6 | libc::AF_UNIX if stream => Kind::Socket { accepted: false },
        _ => Kind::Other,
    }
}
