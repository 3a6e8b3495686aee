//! `syscall`, which reaches the same calls by number.

use std::ffi::{c_int, c_long};

use libc::{SECCOMP_SET_MODE_FILTER, SECCOMP_SET_MODE_STRICT};
use tollfree_blocking::calls;
use tollfree_observe::Reason;
use tollfree_process::lifecycle;
use tollfree_startup::program::Target;
use tollfree_sys::errno::finish;
use tollfree_sys::{Errno, Result};

use super::{io, processes, sockets, waits};
use crate::glibc::{Glibc, cancellable_as_asked};
use crate::io_uring::{self, Setup};
use crate::sandbox;
use crate::traces::clear_traces;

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

/// Serves the calls that start a program or confine this one, and leaves the rest to the core.
unsafe fn dispatch(number: c_long, arguments: [usize; 6]) -> Result<usize> {
    let kernel = |number, arguments| cancellable_as_asked(|| real(number, arguments));
    let [a, b, c, d, e, _] = arguments;
    // With no filter given, a program is only asking what the kernel supports.
    let confines = (a as u32 == SECCOMP_SET_MODE_STRICT && b == 0) || (a as u32 == SECCOMP_SET_MODE_FILTER && c != 0);
    match number {
        libc::SYS_execve => {
            return processes::exec_path(a as _, c as _, |list| kernel(number, [a, b, list as usize, 0, 0, 0]));
        }
        libc::SYS_execveat => {
            let start = |list| kernel(number, [a, b, c, list as usize, e, 0]);
            return processes::exec(Target::at(a as c_int, b as _, e as c_int), d as _, start);
        }
        libc::SYS_clone | libc::SYS_clone3 => clear_traces(),
        libc::SYS_prctl if sandbox::is_filter(a as c_int, b as _, c as _) => sandbox::before_filter()?,
        libc::SYS_seccomp if confines => sandbox::before_filter()?,
        libc::SYS_io_uring_setup if b != 0 => match io_uring::judge_setup(a as u32, &*(b as *const _), c) {
            Setup::Refuse => return Err(Errno::NOSYS),
            Setup::Polled => lifecycle::stop(Reason::IoUring)?,
            Setup::Allow => {}
        },
        // What is submitted to an io_uring can name any socket.
        libc::SYS_io_uring_enter if b as u32 > 0 => lifecycle::stop(Reason::IoUring)?,
        _ => {}
    }
    tollfree_process::syscall::syscall::<Glibc>(number, arguments, kernel)
}
