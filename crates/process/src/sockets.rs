//! The calls that change a socket, or ask about one.

use core::ffi::{c_int, c_void};

use libc::{SO_ERROR, SO_PEERCRED, SO_RCVBUF, SOL_SOCKET, sockaddr, socklen_t, timeval};
use tollfree_observe::Reason;
use tollfree_socket::options::{Effect, Modes};
use tollfree_socket::{Connection, Direction, Guard, carrier, marks, relay};
use tollfree_sys::arch::syscall;
use tollfree_sys::{Errno, Kernel, Linux, RawFd, Result, probe};

use crate::io::{Direct, use_connection, with_connection};
pub use crate::socket::names::Asked;
use crate::socket::names::Names;
use crate::socket::slot::Socket;
use crate::{counters, descriptors, handover, platform, table, thread, view};

/// `listen`.
pub fn listen(fd: RawFd, direct: impl Direct) -> Result<usize> {
    let result = direct()?;
    if with_connection(fd, |connection| connection.modes().timeouts.contains(&0)) == Some(true) {
        note_negative_timeout(fd);
    }
    descriptors::forget(fd);
    thread::try_critical(|| platform::is_active().then(counters::publish));
    Ok(result)
}

/// Whether this is a `connect` to no address, which resets a TCP socket for reuse.
#[inline]
pub unsafe fn is_disconnect(name: *const sockaddr, length: socklen_t) -> bool {
    // SAFETY: the program lends the address.
    length >= 2
        && probe::is_readable(name.cast::<libc::sa_family_t>(), 1)
        && unsafe { name.cast::<libc::sa_family_t>().read_unaligned() } == libc::AF_UNSPEC as u16
}

/// `connect`.
pub unsafe fn connect(fd: RawFd, name: *const sockaddr, length: socklen_t, direct: impl Direct) -> Result<usize> {
    thread::current().invalidate_poll_cache();
    // SAFETY: the program lends the address.
    if unsafe { is_disconnect(name, length) } {
        use_connection(fd, |connection| connection.before_disconnect());
    }
    direct()
}

/// `shutdown`.
pub fn shutdown(fd: RawFd, how: c_int, direct: impl Direct) -> Result<usize> {
    if !(0..=libc::SHUT_RDWR).contains(&how)
        || use_connection(fd, |connection| connection.before_shutdown(how)).is_none()
    {
        thread::current().invalidate_poll_cache();
    }
    direct()
}

/// Whether a `setsockopt` sets a time-out that has passed already.
pub unsafe fn is_negative_timeout(level: c_int, name: c_int, value: *const c_void, length: socklen_t) -> bool {
    let is_timeout = matches!(Effect::of(level, name, 0), Effect::ReadTimeout | Effect::WriteTimeout);
    let is_whole = || length as usize >= size_of::<timeval>() && probe::is_readable(value.cast::<timeval>(), 1);
    // SAFETY: the program lends the value.
    is_timeout && is_whole() && unsafe { value.cast::<timeval>().read_unaligned() }.tv_sec < 0
}

fn note_negative_timeout(fd: RawFd) {
    if platform::is_active() && Linux.option(fd, SOL_SOCKET, libc::SO_ACCEPTCONN) == Ok([1]) {
        descriptors::stop_tracking_accepted();
    }
}

/// `setsockopt`.
pub unsafe fn setsockopt(
    fd: RawFd,
    level: c_int,
    name: c_int,
    value: *const c_void,
    length: socklen_t,
    direct: impl Direct,
) -> Result<usize> {
    // SAFETY: the program lends the value.
    let (first, is_negative) = unsafe {
        let has_first = length >= 4 && probe::is_readable(value.cast::<c_int>(), 1);
        let first = if has_first { value.cast::<c_int>().read_unaligned() } else { 1 };
        (first, is_negative_timeout(level, name, value, length))
    };
    let effect = Effect::of(level, name, first);
    match effect {
        Effect::HandOver => handover::one(fd, Reason::Feature)?,
        Effect::Demote => _ = use_connection(fd, |connection| connection.demote(Reason::Feature)),
        // The kernel doubles what it is given.
        Effect::SendBuffer => {
            _ = use_connection(fd, |connection| connection.before_send_buffer(2 * first as u32 as usize))
        }
        _ => {}
    }
    let result = direct()?;
    match effect {
        Effect::None => None,
        Effect::ReadTimeout => use_connection(fd, |connection| connection.set_timeout(Direction::In, is_negative)),
        Effect::WriteTimeout => use_connection(fd, |connection| connection.set_timeout(Direction::Out, is_negative)),
        Effect::SendBuffer => use_connection(fd, |connection| connection.refresh_limit()),
        Effect::Cork => use_connection(fd, |connection| connection.refresh_cork()),
        _ => use_connection(fd, |connection| connection.refresh_modes()),
    };
    if is_negative {
        note_negative_timeout(fd);
    }
    Ok(result)
}

/// Whether the kernel's answer to a `getsockopt` may need amending.
#[inline]
pub fn is_amended_option(level: c_int, name: c_int) -> bool {
    matches!(
        (level, name),
        (SOL_SOCKET, SO_ERROR | SO_PEERCRED | SO_RCVBUF) | (libc::IPPROTO_TCP, libc::TCP_ZEROCOPY_RECEIVE)
    )
}

/// `getsockopt`, for such an option.
pub unsafe fn getsockopt(
    fd: RawFd,
    name: c_int,
    value: *mut c_int,
    length: *mut socklen_t,
    direct: impl Direct,
) -> Result<usize> {
    if name == libc::TCP_ZEROCOPY_RECEIVE {
        // This one is a read, of the kernel's own pages.
        return handover::one(fd, Reason::Feature).and_then(|()| direct());
    }
    let result = direct()?;
    // SAFETY: the kernel has just written both.
    unsafe {
        if name == SO_PEERCRED {
            with_names(fd, |names| Some(write_cut(value.cast(), (names.get(Asked::Credentials)?, *length))));
        } else if *length >= 4 {
            let kernel = value.read_unaligned();
            value.write_unaligned(match name {
                SO_ERROR => use_connection(fd, |connection| connection.take_error(kernel)).unwrap_or(kernel),
                _ => carrier::true_buffer_size(kernel as u32) as c_int,
            });
        }
    }
    Ok(result)
}

/// Whether the kernel's answer to `getsockname` or `getpeername` may need amending.
#[inline]
pub fn may_be_substitute(fd: RawFd) -> bool {
    Names::are_in_use() && table::contains(fd)
}

/// `getsockname` and `getpeername`.
pub unsafe fn getname(
    fd: RawFd,
    asked: Asked,
    name: *mut sockaddr,
    length: *mut socklen_t,
    direct: impl Direct,
) -> Result<usize> {
    let Some(names) = with_names(fd, |names| Some(*names)) else { return direct() };
    // SAFETY: the program lends both.
    unsafe {
        let room = probe::is_readable(length, 1).then(|| *length).filter(|&room| room as c_int >= 0);
        let Some(answer) = names.get(asked).zip(room) else { return direct() };
        let is_written = write_cut(name.cast(), answer) && probe::write(length, answer.0.len() as socklen_t);
        if is_written { Ok(0) } else { Err(Errno::FAULT) }
    }
}

/// Writes as much of an answer as there is room for.
///
/// # Safety
///
/// The program must lend that much for writing.
unsafe fn write_cut(to: *mut u8, (answer, room): (&[u8], socklen_t)) -> bool {
    // SAFETY: the caller answers for it.
    answer.iter().take(room as usize).enumerate().all(|(at, &byte)| unsafe { probe::write(to.wrapping_add(at), byte) })
}

fn with_names<T>(fd: RawFd, body: impl FnOnce(&Names) -> Option<T>) -> Option<T> {
    thread::try_critical(|| Socket::lock_number(fd)?.names().and_then(body))
}

/// Whether a `fcntl` copies its descriptor.
#[inline]
pub fn is_copy(command: c_int) -> bool {
    matches!(command, libc::F_DUPFD | libc::F_DUPFD_CLOEXEC)
}

/// `fcntl`.
pub unsafe fn fcntl(fd: RawFd, command: c_int, argument: usize, direct: impl Direct) -> Result<usize> {
    let flags = argument as c_int;
    match command {
        _ if table::is_internal(fd) => Err(Errno::BADF),
        // SAFETY: the program has asked for the copy.
        _ if is_copy(command) => unsafe { descriptors::dup(fd, direct) },
        libc::F_SETFL if flags & libc::O_ASYNC != 0 => handover::one(fd, Reason::Feature).and_then(|()| direct()),
        libc::F_SETFL => direct().inspect(|_| set_nonblocking(fd, flags & libc::O_NONBLOCK != 0)),
        libc::F_SETFD if flags & libc::FD_CLOEXEC == 0 => direct().inspect(|_| view::note_inheritable(fd)),
        libc::F_GETLK | libc::F_SETLK | libc::F_SETLKW | libc::F_OFD_GETLK | libc::F_OFD_SETLK | libc::F_OFD_SETLKW => {
            // SAFETY: the program lends the lock.
            unsafe { lock_below_marks(fd, command, argument as *mut libc::flock, direct) }
        }
        _ => direct(),
    }
}

/// Makes a lock that reaches to the end of the file stop short of the socket's marks.
///
/// # Safety
///
/// The lock must be null, or valid for that command.
unsafe fn lock_below_marks(fd: RawFd, command: c_int, lock: *mut libc::flock, direct: impl Direct) -> Result<usize> {
    const END: i64 = marks::START as i64 - 1;
    // SAFETY: the caller answers for it, and the copy is as good.
    unsafe {
        let Some(asked) =
            probe::is_readable(lock, 1).then(|| *lock).filter(|it| it.l_len == 0 && (0..END).contains(&it.l_start))
        else {
            return direct();
        };
        let mut copy = libc::flock { l_len: END - asked.l_start, ..asked };
        let result = syscall(libc::SYS_fcntl, [fd as usize, command as usize, &raw mut copy as usize])?;
        if matches!(command, libc::F_GETLK | libc::F_OFD_GETLK) {
            *lock = libc::flock { l_len: if copy.l_start + copy.l_len == END { 0 } else { copy.l_len }, ..copy };
        }
        Ok(result)
    }
}

/// The mode is every holder's, so this counts as a use.
fn set_nonblocking(fd: RawFd, nonblocking: bool) {
    if !thread::current().is_critical() {
        thread::critical(|| view::with_socket(fd, |locked| locked.connection().set_nonblocking(nonblocking)));
    }
}

/// `ioctl`.
pub unsafe fn ioctl(fd: RawFd, request: u32, value: *mut c_int, direct: impl Direct) -> Result<usize> {
    // SAFETY: each request that comes here has just read or written an integer there.
    let (get, set) = (|| unsafe { value.read_unaligned() }, |new| unsafe { value.write_unaligned(new) });
    // The kernel is asked under the lock, so that no other thread reads between its answer and the ring's.
    let amended = |amend: fn(&mut Connection<'_, Socket>, usize) -> usize| {
        let ask = |connection: &mut Connection<'_, Socket>| {
            direct().inspect(|_| set(amend(connection, get() as usize) as c_int))
        };
        use_connection(fd, ask).unwrap_or_else(&direct)
    };
    match request.into() {
        _ if table::is_internal(fd) => Err(Errno::BADF),
        libc::FIONREAD => amended(|connection, queued| connection.unread(queued)),
        libc::TIOCOUTQ => amended(|connection, queued| connection.send_queue(queued)),
        Linux::SIOCATMARK => {
            amended(|connection, at_mark| if connection.has_unread_ring_bytes() { 0 } else { at_mark })
        }
        libc::FIONBIO => direct().inspect(|_| set_nonblocking(fd, get() != 0)),
        libc::FIONCLEX => direct().inspect(|_| view::note_inheritable(fd)),
        libc::FIOASYNC => handover::one(fd, Reason::Feature).and_then(|()| direct()),
        _ => direct(),
    }
}

/// How a socket's calls wait, or `None` if it is no socket. For one in the table this makes no system call.
pub fn modes(fd: RawFd) -> Option<Modes> {
    use_connection(fd, |connection| connection.modes()).or_else(|| Modes::of(&Linux, fd))
}

/// Hands a descriptor over to the kernel and forgets it, because a runtime that bypasses this library is taking it over.
pub unsafe fn release(fd: RawFd) {
    let is_lost = handover::one(fd, Reason::Escaped).is_err();
    if is_lost {
        // Its unread bytes are out of the new owner's reach, which must not pass in silence.
        thread::critical(|| Socket::lock_number(fd).map(|locked| locked.for_call().connection().give_up()));
    }
    descriptors::forget(fd);
    if is_lost {
        // SAFETY: its owner is the caller.
        unsafe { relay::show_reset(fd) };
    }
}
