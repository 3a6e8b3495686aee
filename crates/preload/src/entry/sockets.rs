//! Making sockets, and the calls that change or ask about one.

use std::ffi::{c_int, c_void};

use libc::{SOL_SOCKET, sockaddr, socklen_t, timeval};
use tollfree_observe::Reason;
use tollfree_socket::OptionEffect;

use super::opening::{open_one, open_two};
use super::{after, checked, disturb, finish_int, known, known_or_disturb, use_stream, with_stream};
use crate::descriptors::{self, Kind};
use crate::hand_back;
use crate::redirect::sockets;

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
        when known(fd) || is_negative_timeout(level, name, value, length) =>
        set_option(fd, level, name, value, length, || real!());
    #[patched_only]
    fn getsockopt(fd: c_int, level: c_int, name: c_int, value: *mut c_void, length: *mut socklen_t) -> c_int,
        when known(fd) && level == SOL_SOCKET && matches!(name, libc::SO_ERROR | libc::SO_PEERCRED) => {
            let (result, value) = (real!(), value.cast::<c_int>());
            if result == 0 && *length >= 4 {
                // Both answers start with an integer: the error, or the peer's pid.
                let kernel = value.read_unaligned();
                let amended = match name {
                    libc::SO_ERROR => use_stream(fd, |stream| stream.take_error(kernel)),
                    _ => with_stream(fd, |stream| stream.relayed_peer()).flatten(),
                };
                value.write_unaligned(amended.unwrap_or(kernel));
            }
            result
        };
}

/// Whether this sets a time-out that has passed already.
unsafe fn is_negative_timeout(level: c_int, name: c_int, value: *const c_void, length: socklen_t) -> bool {
    let whole = !value.is_null() && length as usize >= size_of::<timeval>();
    matches!(OptionEffect::of(level, name, 0), OptionEffect::Timeout(_))
        && whole
        && value.cast::<timeval>().read_unaligned().tv_sec < 0
}

unsafe fn set_option(
    fd: c_int,
    level: c_int,
    name: c_int,
    value: *const c_void,
    length: socklen_t,
    direct: impl FnOnce() -> c_int,
) -> c_int {
    let first = if value.is_null() || length < 4 { 1 } else { value.cast::<c_int>().read_unaligned() };
    let effect = OptionEffect::of(level, name, first);
    let prepared = match effect {
        OptionEffect::HandBack => hand_back::one(fd, Reason::Feature),
        OptionEffect::Leave => {
            use_stream(fd, |stream| stream.leave(Reason::Feature));
            Ok(())
        }
        _ => Ok(()),
    };
    let result = after(prepared, direct);
    match effect {
        _ if result != 0 => {}
        OptionEffect::None => {}
        OptionEffect::Timeout(direction) => {
            let negative = is_negative_timeout(level, name, value, length);
            with_stream(fd, |stream| stream.set_timeout(direction, negative));
            if negative {
                descriptors::note_negative_timeout(fd);
            }
        }
        _ => _ = with_stream(fd, |stream| stream.refresh_modes()),
    }
    result
}

fn classify(family: c_int, kind: c_int) -> Kind {
    let stream = kind & !(libc::SOCK_CLOEXEC | libc::SOCK_NONBLOCK) == libc::SOCK_STREAM;
    match family {
        libc::AF_INET | libc::AF_INET6 | libc::AF_UNIX if stream => Kind::Socket { accepted: false },
        _ => Kind::Other,
    }
}
