//! `syscall`, which reaches the same calls by number.

use std::ffi::{c_int, c_long};

use libc::{SECCOMP_SET_MODE_FILTER, SECCOMP_SET_MODE_STRICT};
use tollfree_observe::Reason;
use tollfree_process::lifecycle;
use tollfree_sys::errno::finish;
use tollfree_sys::{Errno, Result};

use super::processes;
use crate::glibc::{Glibc, cancellable_as_asked};
use crate::io_uring::{self, Setup};
use crate::traces::clear_traces;
use crate::{child, sandbox};

entries! {
    #[patched_with_prologue]
    fn syscall(number: c_long, a: usize, b: usize, c: usize, d: usize, e: usize, f: usize) -> c_long,
        when number != libc::SYS_futex => finish(dispatch(number, [a, b, c, d, e, f])) as c_long;
}

tollfree_sys::syscall_with_caller!(syscall);

/// Serves the calls that start a program or confine this one, and leaves the rest to the core.
unsafe fn dispatch(number: c_long, arguments: [usize; 6]) -> Result<usize> {
    let kernel = |number, [a, b, c, d, e, f]: [usize; 6]| {
        cancellable_as_asked(|| syscall::real(number, a, b, c, d, e, f) as isize)
    };
    let [a, b, c, d, e, _] = arguments;
    // With no filter given, a program is only asking what the kernel supports.
    let confines = (a as u32 == SECCOMP_SET_MODE_STRICT && b == 0) || (a as u32 == SECCOMP_SET_MODE_FILTER && c != 0);
    match number {
        libc::SYS_execve => {
            return processes::exec_path(a as _, c as _, |list| kernel(number, [a, b, list as usize, 0, 0, 0]));
        }
        libc::SYS_execveat => {
            let start = |list| kernel(number, [a, b, c, list as usize, e, 0]);
            return processes::exec(d as _, || child::at(a as c_int, b as _, e as c_int), start);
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
