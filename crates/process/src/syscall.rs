//! The same calls by number.

use core::ffi::{c_int, c_long};
use core::mem::transmute_copy;
use core::ptr::{self, null};

use libc::epoll_event;
use tollfree_startup::program::Target;
use tollfree_sys::clock::{self, MILLI, NEVER, Nanos};
use tollfree_sys::{Result, probe};

use crate::descriptors::{self, Opened};
use crate::frontend::Frontend;
use crate::select::{self, Sets};
use crate::{
    epoll, fork, io, io_uring, lifecycle, messages, poll, program, sandbox, signals, sockets, splice, table, thread,
    view,
};

/// The time-out in milliseconds that ends at a deadline.
pub fn millis_until(deadline: Nanos) -> c_int {
    if deadline == NEVER { -1 } else { deadline.saturating_sub(clock::now()).div_ceil(MILLI) as c_int }
}

/// Reads a register as an argument of some type, which on a little-endian machine is its first bytes.
///
/// # Safety
///
/// Those bytes must be a valid value of the type.
unsafe fn arg<T>(register: usize) -> T {
    const { assert!(size_of::<T>() <= size_of::<usize>() && cfg!(target_endian = "little")) };
    // SAFETY: the caller answers for it.
    unsafe { transmute_copy(&register) }
}

/// The signal mask of a wait, or `None` if the kernel would refuse it.
///
/// # Safety
///
/// The program must lend it.
unsafe fn mask<'a>(address: usize, size: usize) -> Option<Option<&'a u64>> {
    let mask = address as *const u64;
    let is_sound = mask.is_null() || (size == size_of::<u64>() && probe::is_readable(mask, 1));
    // SAFETY: the caller answers for it, and it has been probed.
    if is_sound { Some(unsafe { mask.as_ref() }) } else { None }
}

/// The length of a wait's time-out, or `None` if the kernel would refuse it.
///
/// # Safety
///
/// The program must lend it.
unsafe fn timeout<T>(address: usize, length: fn(Option<&T>) -> Option<Nanos>) -> Option<Nanos> {
    let timeout = address as *const T;
    // SAFETY: the caller answers for it, and it is probed first.
    if probe::is_null_or_readable(timeout) { length(unsafe { timeout.as_ref() }) } else { None }
}

/// Writes the time until a deadline to a wait's time-out. The kernel, too, passes over one that it cannot write.
///
/// # Safety
///
/// The program must lend it.
unsafe fn report_time_left(timeout: usize, deadline: Nanos) {
    // SAFETY: the caller answers for it.
    clock::remaining(deadline).map(|left| unsafe { probe::write(timeout as *mut libc::timespec, left) });
}

/// Whether [`serve`] has anything to do for some calls of this number.
#[allow(non_upper_case_globals)]
pub fn is_served(number: c_long) -> bool {
    use libc::*;
    #[rustfmt::skip]
    return matches!(
        tollfree_sys::arch::modern_form(number),
        SYS_read | SYS_readv | SYS_preadv2 | SYS_recvfrom | SYS_recvmsg | SYS_recvmmsg
        | SYS_write | SYS_writev | SYS_pwritev2 | SYS_sendto | SYS_sendmsg | SYS_sendmmsg | SYS_sendfile | SYS_splice
        | SYS_socket | SYS_socketpair | SYS_accept | SYS_accept4 | SYS_listen | SYS_connect | SYS_shutdown
        | SYS_setsockopt | SYS_getsockopt | SYS_getsockname | SYS_getpeername | SYS_fcntl | SYS_ioctl
        | SYS_openat | SYS_openat2 | SYS_pipe2 | SYS_eventfd2 | SYS_timerfd_create | SYS_signalfd4 | SYS_inotify_init1
        | SYS_memfd_create | SYS_close | SYS_close_range | SYS_dup | SYS_dup3
        | SYS_ppoll | SYS_pselect6 | SYS_epoll_create1 | SYS_epoll_ctl | SYS_epoll_pwait | SYS_epoll_pwait2
        | SYS_rt_sigaction | SYS_clone | SYS_clone3 | SYS_unshare | SYS_execve | SYS_execveat | SYS_exit_group
        | SYS_prctl | SYS_seccomp | SYS_io_uring_setup | SYS_io_uring_enter
    );
}

/// Serves a system call. `kernel` makes one for real. `None` means that the program's own call is all that is left to do.
#[inline(always)]
pub unsafe fn serve<F: Frontend>(
    number: c_long,
    arguments: [usize; 6],
    kernel: impl Fn(c_long, [usize; 6]) -> Result<usize>,
) -> Option<Result<usize>> {
    let ([a, b, c, d, e, f], direct) = (arguments, || kernel(number, arguments));
    let (fd, is_tracked) = (a as c_int, table::contains(a as c_int));
    // The kernel ignores the upper half of the count of entries to poll.
    let count = libc::nfds_t::from(b as u32);
    let is_either = |other: usize| is_tracked || table::contains(other as c_int);
    // SAFETY: each argument has the type that the call's manual page gives it.
    Some(unsafe {
        let wait = |timeout, mask, sleep: &dyn Fn(Nanos) -> Result<usize>| {
            epoll::epoll_wait::<F>(fd, (arg::<*mut epoll_event>(b), arg(c)), timeout, mask, sleep)
        };
        let in_millis = |until| kernel(number, [a, b, c, millis_until(until) as usize, e, f]);
        let (sets, with_count) =
            (|| Sets::new(fd, [b, c, d].map(|set| arg(set))), |count| kernel(number, [count as usize, b, c, d, e, f]));
        match tollfree_sys::arch::modern_form(number) {
            libc::SYS_read if is_tracked => io::read::<F>(fd, arg(b), c, direct),
            libc::SYS_readv if is_tracked => io::readv::<F>(fd, arg(b), c, 0, direct),
            libc::SYS_preadv2 if is_tracked && d == usize::MAX => io::preadv2::<F>(fd, arg(b), c, arg(f), direct),
            libc::SYS_recvfrom if is_tracked => io::recvfrom::<F>(fd, arg(b), c, arg(d), (arg(e), arg(f)), direct),
            libc::SYS_recvmsg if messages::matters(fd, arg(b)) => messages::recvmsg::<F>(fd, arg(b), arg(c), direct),
            libc::SYS_recvmmsg if b != 0 && table::has_been_used() => {
                let one = |message, flags| kernel(libc::SYS_recvmsg, [a, message as usize, flags as usize, 0, 0, 0]);
                messages::recvmmsg::<F>(fd, (arg(b), arg(c)), arg(d), arg(e), direct, one)
            }
            libc::SYS_write if is_tracked => io::sendto::<F>(fd, arg(b), c, 0, null(), direct),
            libc::SYS_writev if is_tracked => io::writev::<F>(fd, arg(b), c, 0, direct),
            libc::SYS_pwritev2 if is_tracked && d == usize::MAX => io::pwritev2::<F>(fd, arg(b), c, arg(f), direct),
            libc::SYS_sendto if is_tracked => io::sendto::<F>(fd, arg(b), c, arg(d), arg(e), direct),
            libc::SYS_sendmsg if messages::matters(fd, arg(b)) => messages::sendmsg::<F>(fd, arg(b), arg(c)),
            libc::SYS_sendmmsg if b != 0 => messages::sendmmsg::<F>(fd, arg(b), arg(c), arg(d), direct),
            libc::SYS_sendfile if is_either(b) => {
                let part = |to, at, size| kernel(number, [to as usize, b, at as usize, size, 0, 0]);
                splice::sendfile::<F>(fd, arg(b), arg(c), d, part)
            }
            libc::SYS_splice if is_either(c) => splice::splice::<F>(fd, arg(c), b != 0 || d != 0, e, arg(f), direct),

            libc::SYS_socket => descriptors::open(Opened::socket(fd, arg(b)), direct),
            libc::SYS_socketpair => descriptors::open_pair(Opened::socket(fd, arg(b)), arg(d), direct),
            libc::SYS_accept | libc::SYS_accept4 => descriptors::open(Opened::ACCEPTED, direct),
            libc::SYS_listen if is_tracked => sockets::listen(fd, direct),
            libc::SYS_connect if is_tracked && sockets::is_disconnect(arg(b), arg(c)) => {
                sockets::connect(fd, arg(b), arg(c), direct)
            }
            libc::SYS_shutdown if is_tracked => sockets::shutdown(fd, arg(b), direct),
            libc::SYS_setsockopt if is_tracked || sockets::is_negative_timeout(arg(b), arg(c), arg(d), arg(e)) => {
                sockets::setsockopt(fd, arg(b), arg(c), arg(d), arg(e), direct)
            }
            libc::SYS_getsockopt if is_tracked && sockets::is_amended_option(arg(b), arg(c)) => {
                sockets::getsockopt(fd, arg(c), arg(d), arg(e), direct)
            }
            libc::SYS_getsockname if is_tracked => sockets::getname(fd, sockets::Asked::Own, arg(b), arg(c), direct),
            libc::SYS_getpeername if is_tracked => sockets::getname(fd, sockets::Asked::Peer, arg(b), arg(c), direct),
            libc::SYS_fcntl if is_tracked || sockets::is_copy(arg(b)) => sockets::fcntl(fd, arg(b), c, direct),
            libc::SYS_ioctl if is_tracked => sockets::ioctl(fd, arg(b), arg(c), direct),

            libc::SYS_openat
            | libc::SYS_openat2
            | libc::SYS_eventfd2
            | libc::SYS_timerfd_create
            | libc::SYS_signalfd4
            | libc::SYS_inotify_init1
            | libc::SYS_memfd_create
                if table::has_been_used() =>
            {
                descriptors::open(Opened::Other, direct)
            }
            libc::SYS_pipe2 => descriptors::open_pair(Opened::Other, arg(a), direct),
            libc::SYS_close if is_tracked => descriptors::close(fd),
            libc::SYS_close_range if a as u32 <= b as u32 && c as u32 & !libc::CLOSE_RANGE_UNSHARE == 0 => {
                let prepared = if c as u32 == 0 { Ok(()) } else { lifecycle::before_unsharing_files() };
                let part = |first: u32, last: u32| kernel(number, [first as usize, last as usize, c, 0, 0, 0]);
                prepared.and_then(|()| descriptors::close_range(arg(a), arg(b), part))
            }
            libc::SYS_dup => descriptors::dup(fd, direct),
            libc::SYS_dup3 if number == libc::SYS_dup3 && c as c_int & !libc::O_CLOEXEC != 0 => return None,
            libc::SYS_dup3 if view::contains(fd) || view::contains(arg(b)) || thread::current().has_fibers.get() => {
                descriptors::dup3(fd, arg(b), direct)
            }

            libc::SYS_ppoll if poll::any_tracked(arg(a), count) && number == libc::SYS_ppoll => {
                let (length, mask) = timeout(c, clock::from_timespec).zip(mask(d, e))?;
                let deadline = clock::now().saturating_add(length);
                let result = poll::ppoll::<F>(arg(a), count, Some(length), mask, direct);
                report_time_left(c, deadline);
                result
            }
            libc::SYS_ppoll if poll::any_tracked(arg(a), count) => {
                poll::ppoll::<F>(arg(a), count, Some(clock::from_millis(arg(c))), None, direct)
            }
            libc::SYS_pselect6 if table::has_been_used() && number == libc::SYS_pselect6 => {
                let pair = f as *const [usize; 2];
                let pair = probe::is_null_or_readable(pair).then(|| pair.as_ref().copied().unwrap_or_default());
                let mask = pair.and_then(|[address, size]| mask(address, size))?;
                let report = |deadline| report_time_left(e, deadline);
                select::select::<F>(sets(), timeout(e, clock::from_timespec), mask, with_count, report)
            }
            libc::SYS_pselect6 if table::has_been_used() => {
                let report = |deadline| select::report_time_left(arg(e), deadline);
                select::select::<F>(sets(), timeout(e, clock::from_timeval), None, with_count, report)
            }
            libc::SYS_epoll_create1 => descriptors::open(Opened::Epoll, direct),
            libc::SYS_epoll_ctl if is_either(c) => epoll::epoll_ctl(fd, arg(b), arg(c), arg(d), direct),
            libc::SYS_epoll_pwait if epoll::is_tracked_wait(fd, arg(c)) => {
                let mask = mask(if number == libc::SYS_epoll_pwait { e } else { 0 }, f)?;
                wait(clock::from_millis(arg(d)), mask, &in_millis)
            }
            libc::SYS_epoll_pwait2 if epoll::is_tracked_wait(fd, arg(c)) => {
                let (length, mask) = timeout(d, clock::from_timespec).zip(mask(e, f))?;
                wait(length, mask, &|until| {
                    let left = clock::remaining(until);
                    kernel(number, [a, b, c, left.as_ref().map_or(null(), ptr::from_ref) as usize, e, f])
                })
            }

            libc::SYS_rt_sigaction if d == size_of::<u64>() => {
                signals::rt_sigaction(fd, arg(b), arg(c), |new| kernel(number, [a, new as usize, c, d, 0, 0]))
            }

            libc::SYS_clone if number != libc::SYS_clone => fork::fork(direct),
            libc::SYS_clone => Err(lifecycle::before_clone(fd).err()?),
            libc::SYS_clone3 if b >= 8 && probe::is_readable(a as *const u64, 1) => {
                Err(lifecycle::before_clone(arg::<*const c_int>(a).read_unaligned()).err()?)
            }
            libc::SYS_unshare if fd & libc::CLONE_FILES != 0 => Err(lifecycle::before_unsharing_files().err()?),
            libc::SYS_execve => {
                let start = |list| kernel(number, [a, b, list as usize, 0, 0, 0]);
                program::execute(Target::at(libc::AT_FDCWD, arg(a), 0), (arg(b), arg(c)), start, &kernel)
            }
            libc::SYS_execveat => {
                let start = |list| kernel(number, [a, b, c, list as usize, e, 0]);
                program::execute(Target::at(fd, arg(b), arg(e)), (arg(c), arg(d)), start, &kernel)
            }
            libc::SYS_exit_group => {
                lifecycle::depart(true);
                return None;
            }
            libc::SYS_prctl | libc::SYS_seccomp if sandbox::confines(number, arguments) => {
                Err(lifecycle::before_filter().err()?)
            }
            libc::SYS_io_uring_setup if probe::is_readable(b as *const [u32; 3], 1) => {
                let parameters = arg::<*const [u32; 3]>(b).read_unaligned();
                Err(io_uring::before_setup(arg(a), parameters, || F::holds_libuv(c)).err()?)
            }
            libc::SYS_io_uring_enter if b as u32 > 0 => Err(io_uring::before_submission().err()?),

            // Each of these may make something else ready in the kernel.
            libc::SYS_write
            | libc::SYS_writev
            | libc::SYS_pwritev2
            | libc::SYS_sendto
            | libc::SYS_sendmsg
            | libc::SYS_sendfile
            | libc::SYS_splice
            | libc::SYS_connect
            | libc::SYS_shutdown
            | libc::SYS_close => {
                thread::current().invalidate_poll_cache();
                return None;
            }
            _ => return None,
        }
    })
}
