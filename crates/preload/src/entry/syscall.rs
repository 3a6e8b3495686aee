//! `syscall`, which reaches the same calls by number.

use std::ffi::{c_int, c_long};
use std::mem::transmute_copy;

use libc::{SECCOMP_SET_MODE_FILTER, SECCOMP_SET_MODE_STRICT};
use rustix::io::Errno;
use tollfree_observe::Reason;

use super::opening::{open_one, open_two};
use super::{descriptors, fail, known, processes, reads, sockets, splicing, waits, writes};
use crate::arch::syscall_with_caller;
use crate::cancellation::as_asked;
use crate::descriptors::Kind;
use crate::io_uring::{self, Setup};
use crate::{fork, process, sandbox, table};

entries! {
    #[patched_with_prologue]
    fn syscall(number: c_long, a: usize, b: usize, c: usize, d: usize, e: usize, f: usize) -> c_long,
        when number != libc::SYS_futex => dispatch(number, [a, b, c, d, e, f], || as_asked(|| real!()));
}

syscall_with_caller!(syscall);

/// Reads a register as an argument of some type, which on a little-endian machine is its first bytes.
unsafe fn cast<T>(register: usize) -> T {
    const { assert!(size_of::<T>() <= size_of::<usize>()) };
    transmute_copy(&register)
}

unsafe fn dispatch(number: c_long, [a, b, c, d, e, f]: [usize; 6], direct: impl Fn() -> c_long) -> c_long {
    macro_rules! call {
        ($module:ident::$name:ident: $($register:expr),*) => { $module::$name::serve($(cast($register)),*) as c_long };
    }
    let after = |prepared: rustix::io::Result<()>| prepared.map_or_else(|error| fail(error) as c_long, |()| direct());
    let (first, second, third) = (known(a as c_int), known(b as c_int), known(c as c_int));
    // With no filter given, a program is only asking what the kernel supports.
    let confines = || a as u32 == SECCOMP_SET_MODE_STRICT && b == 0 || a as u32 == SECCOMP_SET_MODE_FILTER && c != 0;
    match number {
        libc::SYS_read if first => call!(reads::read: a, b, c),
        libc::SYS_readv if first => call!(reads::readv: a, b, c),
        libc::SYS_preadv2 if first => call!(reads::preadv2: a, b, c, d, f),
        libc::SYS_recvfrom if first => call!(reads::recvfrom: a, b, c, d, e, f),
        libc::SYS_recvmsg if first => call!(reads::recvmsg: a, b, c),
        libc::SYS_recvmmsg if first => call!(reads::recvmmsg: a, b, c, d, e),
        libc::SYS_write => call!(writes::write: a, b, c),
        libc::SYS_writev => call!(writes::writev: a, b, c),
        libc::SYS_pwritev2 if first => call!(writes::pwritev2: a, b, c, d, f),
        libc::SYS_sendto => call!(writes::sendto: a, b, c, d, e, f),
        libc::SYS_sendmsg => call!(writes::sendmsg: a, b, c),
        libc::SYS_sendmmsg => call!(writes::sendmmsg: a, b, c, d),
        libc::SYS_sendfile if first || second => call!(splicing::sendfile: a, b, c, d),
        libc::SYS_splice if first || third => call!(splicing::splice: a, b, c, d, e, f),

        libc::SYS_socket => call!(sockets::socket: a, b, c),
        libc::SYS_socketpair => call!(sockets::socketpair: a, b, c, d),
        libc::SYS_accept => call!(sockets::accept: a, b, c),
        libc::SYS_accept4 => call!(sockets::accept4: a, b, c, d),
        libc::SYS_listen if first => call!(sockets::listen: a, b),
        libc::SYS_connect if first => call!(sockets::connect: a, b, c),
        libc::SYS_shutdown if first => call!(sockets::shutdown: a, b),
        libc::SYS_setsockopt if first => call!(sockets::setsockopt: a, b, c, d, e),
        libc::SYS_getsockopt if first => call!(sockets::getsockopt: a, b, c, d, e),

        libc::SYS_close if first => call!(descriptors::close: a),
        libc::SYS_close_range => call!(descriptors::close_range: a, b, c),
        libc::SYS_dup => call!(descriptors::dup: a),
        libc::SYS_dup2 => call!(descriptors::dup2: a, b),
        libc::SYS_dup3 => call!(descriptors::dup3: a, b, c),
        libc::SYS_fcntl if first => call!(descriptors::fcntl: a, b, c),
        libc::SYS_ioctl if first => call!(descriptors::ioctl: a, b, c),
        libc::SYS_open | libc::SYS_openat | libc::SYS_openat2 => open_one(Kind::Other, || direct() as c_int).into(),
        libc::SYS_pipe | libc::SYS_pipe2 => open_two(Kind::Other, cast(a), || direct() as c_int).into(),
        libc::SYS_epoll_create | libc::SYS_epoll_create1 => open_one(Kind::Epoll, || direct() as c_int).into(),

        libc::SYS_poll if waits::any_known(cast(a), cast(b)) => call!(waits::poll: a, b, c),
        libc::SYS_ppoll if waits::any_known(cast(a), cast(b)) => call!(waits::ppoll: a, b, c, d),
        libc::SYS_select if table::has_been_used() => call!(waits::select: a, b, c, d, e),
        libc::SYS_pselect6 if table::has_been_used() => {
            call!(waits::pselect: a, b, c, d, e, (f as *const usize).as_ref().copied().unwrap_or(0))
        }
        libc::SYS_epoll_ctl => call!(waits::epoll_ctl: a, b, c, d),
        libc::SYS_epoll_wait if first => call!(waits::epoll_wait: a, b, c, d),
        libc::SYS_epoll_pwait if first => call!(waits::epoll_pwait: a, b, c, d, e),
        libc::SYS_epoll_pwait2 if first => call!(waits::epoll_pwait2: a, b, c, d, e),

        libc::SYS_fork => fork::around(direct),
        libc::SYS_clone => after(processes::before_clone(a as c_int)),
        libc::SYS_clone3 if a != 0 && b >= 8 => after(processes::before_clone((a as *const c_int).read_unaligned())),
        libc::SYS_execve => call!(processes::execve: a, b, c),
        libc::SYS_execveat => processes::exec_at(cast(a), cast(b), cast(c), cast(d), cast(e)).into(),
        libc::SYS_exit_group => {
            fork::depart(true);
            direct()
        }
        libc::SYS_unshare => call!(processes::unshare: a),
        libc::SYS_prctl => call!(processes::prctl: a, b, c, d, e),
        libc::SYS_seccomp if confines() => after(sandbox::before_filter()),
        libc::SYS_io_uring_setup if b != 0 => match io_uring::judge_setup(a as u32, cast(b), c) {
            Setup::Refuse => fail(Errno::NOSYS) as c_long,
            Setup::Polled => after(process::stop(Reason::IoUring)),
            Setup::Allow => direct(),
        },
        // What is submitted to an io_uring can name any socket.
        libc::SYS_io_uring_enter if b as u32 > 0 => after(process::stop(Reason::IoUring)),
        _ => direct(),
    }
}
