//! `syscall`, which reaches the same calls by number.

use std::ffi::c_long;

use tollfree_blocking::calls;
use tollfree_process::syscall::serve as serve_in_core;
use tollfree_sys::Result;
use tollfree_sys::errno::finish;

use super::{io, sockets, waits};
use crate::glibc::{Glibc, cancellable_as_asked};

entries! {
    #[patched_with_prologue]
    fn syscall(number: c_long, a: usize, b: usize, c: usize, d: usize, e: usize, f: usize) -> c_long,
        when number != libc::SYS_futex => finish(dispatch(number, [a, b, c, d, e, f])) as c_long;
}

tollfree_sys::syscall_with_caller!(syscall);

/// Makes a call for real. A fiber parks in it as it does in libc's function of that name.
unsafe fn real(number: c_long, [a, b, c, d, e, f]: [usize; 6]) -> isize {
    macro_rules! parking {
        ($($call:pat => $function:path: $($register:expr),*;)*) => {
            match number {
                $($call if calls::is_possible() => $function($($register as _),*) as isize,)*
                _ => syscall::real(number, a, b, c, d, e, f) as isize,
            }
        };
    }
    let mask = || (f as *const usize).as_ref().copied().unwrap_or(0);
    parking! {
        libc::SYS_read => io::read::real: a, b, c;
        libc::SYS_readv => io::readv::real: a, b, c;
        libc::SYS_recvfrom => io::recvfrom::real: a, b, c, d, e, f;
        libc::SYS_recvmsg => io::recvmsg::real: a, b, c;
        libc::SYS_recvmmsg => io::recvmmsg::real: a, b, c, d, e;
        libc::SYS_write => io::write::real: a, b, c;
        libc::SYS_writev => io::writev::real: a, b, c;
        libc::SYS_sendto => io::sendto::real: a, b, c, d, e, f;
        libc::SYS_sendmsg => io::sendmsg::real: a, b, c;
        libc::SYS_sendmmsg => io::sendmmsg::real: a, b, c, d;
        libc::SYS_sendfile => io::sendfile::real: a, b, c, d;
        libc::SYS_splice => io::splice::real: a, b, c, d, e, f;
        libc::SYS_accept => sockets::accept::real: a, b, c;
        libc::SYS_accept4 => sockets::accept4::real: a, b, c, d;
        libc::SYS_connect => sockets::connect::real: a, b, c;
        libc::SYS_poll => waits::poll::real: a, b, c;
        libc::SYS_ppoll => waits::ppoll::real: a, b, c, d;
        libc::SYS_select => waits::select::real: a, b, c, d, e;
        libc::SYS_pselect6 => waits::pselect::real: a, b, c, d, e, mask();
        libc::SYS_epoll_wait => waits::epoll_wait::real: a, b, c, d;
        libc::SYS_epoll_pwait => waits::epoll_pwait::real: a, b, c, d, e;
        libc::SYS_epoll_pwait2 => waits::epoll_pwait2::real: a, b, c, d, e;
    }
}

unsafe fn dispatch(number: c_long, arguments: [usize; 6]) -> Result<usize> {
    let kernel = |number, arguments| cancellable_as_asked(|| real(number, arguments));
    serve_in_core::<Glibc>(number, arguments, kernel).unwrap_or_else(|| kernel(number, arguments))
}
