//! The same calls by number.

use core::ffi::{c_int, c_long};
use core::mem::transmute_copy;
use core::ptr::{self, null};

use libc::epoll_event;
use tollfree_sys::clock::{self, MILLI, NEVER, Nanos};
use tollfree_sys::{Result, probe};

use crate::descriptors::{self, Opened};
use crate::frontend::Frontend;
use crate::select::{self, Sets};
use crate::{epoll, fork, io, lifecycle, messages, poll, signals, sockets, splice, table, thread};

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

/// Serves any system call but those that start a program or confine this one. `kernel` makes a call for real.
pub unsafe fn syscall<F: Frontend>(
    number: c_long,
    arguments: [usize; 6],
    kernel: impl Fn(c_long, [usize; 6]) -> Result<usize>,
) -> Result<usize> {
    let ([a, b, c, d, e, f], direct) = (arguments, || kernel(number, arguments));
    let (fd, is_tracked) = (a as c_int, table::contains(a as c_int));
    // The kernel ignores the upper half of the count of entries to poll.
    let count = libc::nfds_t::from(b as u32);
    let is_either = |other: usize| is_tracked || table::contains(other as c_int);
    // SAFETY: each argument has the type that the call's manual page gives it.
    unsafe {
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
            libc::SYS_recvmmsg if b != 0 => {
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
            libc::SYS_write | libc::SYS_writev | libc::SYS_sendto | libc::SYS_sendmsg => {
                thread::current().invalidate_poll_cache();
                direct()
            }

            libc::SYS_socket => descriptors::open(Opened::socket(fd, arg(b)), direct),
            libc::SYS_socketpair => descriptors::open_pair(Opened::socket(fd, arg(b)), arg(d), direct),
            libc::SYS_accept | libc::SYS_accept4 => descriptors::open(Opened::ACCEPTED, direct),
            libc::SYS_listen if is_tracked => sockets::listen(fd, direct),
            libc::SYS_connect if is_tracked => sockets::connect(fd, arg(b), arg(c), direct),
            libc::SYS_shutdown if is_tracked => sockets::shutdown(fd, arg(b), direct),
            libc::SYS_setsockopt if is_tracked => sockets::setsockopt(fd, arg(b), arg(c), arg(d), arg(e), direct),
            libc::SYS_getsockopt if sockets::is_amended_option(arg(b), arg(c)) => {
                sockets::getsockopt(fd, arg(c), arg(d), arg(e), direct)
            }
            libc::SYS_getsockname if is_tracked => sockets::getname(fd, sockets::Asked::Own, arg(b), arg(c), direct),
            libc::SYS_getpeername if is_tracked => sockets::getname(fd, sockets::Asked::Peer, arg(b), arg(c), direct),
            libc::SYS_fcntl if is_tracked => sockets::fcntl(fd, arg(b), c, direct),
            libc::SYS_ioctl if is_tracked => sockets::ioctl(fd, arg(b), arg(c), direct),

            libc::SYS_openat | libc::SYS_openat2 => descriptors::open(Opened::Other, direct),
            libc::SYS_pipe2 => descriptors::open_pair(Opened::Other, arg(a), direct),
            libc::SYS_close if is_tracked => descriptors::close(fd),
            libc::SYS_close_range if a as u32 <= b as u32 && c as u32 & !libc::CLOSE_RANGE_UNSHARE == 0 => {
                if c as u32 != 0 {
                    lifecycle::before_unsharing_files()?;
                }
                descriptors::close_range(arg(a), arg(b), |first, last| {
                    kernel(number, [first as usize, last as usize, c, 0, 0, 0])
                })
            }
            libc::SYS_dup => descriptors::dup(fd, direct),
            libc::SYS_dup3 if number == libc::SYS_dup3 && c as c_int & !libc::O_CLOEXEC != 0 => direct(),
            libc::SYS_dup3 if is_either(b) || thread::current().has_fibers.get() => {
                descriptors::dup3(fd, arg(b), direct)
            }

            libc::SYS_ppoll if poll::any_tracked(arg(a), count) && number == libc::SYS_ppoll => {
                let Some((length, mask)) = timeout(c, clock::from_timespec).zip(mask(d, e)) else { return direct() };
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
                let Some(mask) = pair.and_then(|[address, size]| mask(address, size)) else { return direct() };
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
                let Some(mask) = mask(if number == libc::SYS_epoll_pwait { e } else { 0 }, f) else { return direct() };
                wait(clock::from_millis(arg(d)), mask, &in_millis)
            }
            libc::SYS_epoll_pwait2 if epoll::is_tracked_wait(fd, arg(c)) => {
                let Some((length, mask)) = timeout(d, clock::from_timespec).zip(mask(e, f)) else { return direct() };
                wait(length, mask, &|until| {
                    let left = clock::remaining(until);
                    kernel(number, [a, b, c, left.as_ref().map_or(null(), ptr::from_ref) as usize, e, f])
                })
            }

            libc::SYS_rt_sigaction if d == size_of::<u64>() => {
                signals::rt_sigaction(fd, arg(b), arg(c), |new| kernel(number, [a, new as usize, c, d, 0, 0]))
            }

            libc::SYS_clone if number != libc::SYS_clone => fork::fork(direct),
            libc::SYS_clone => lifecycle::before_clone(fd).and_then(|()| direct()),
            libc::SYS_clone3 if a != 0 && b >= 8 => {
                lifecycle::before_clone(arg::<*const c_int>(a).read_unaligned()).and_then(|()| direct())
            }
            libc::SYS_unshare if fd & libc::CLONE_FILES != 0 => {
                lifecycle::before_unsharing_files().and_then(|()| direct())
            }
            libc::SYS_exit_group => {
                lifecycle::depart(true);
                direct()
            }
            _ => direct(),
        }
    }
}
