//! Calls on blocking sockets. One that does not block never waits, and is left to libc.

use std::ffi::c_int;
use std::os::fd::RawFd;
use std::ptr;

use crate::abi::{Transfer, sets};
use libc::{MSG_DONTWAIT, MSG_NOSIGNAL, MSG_PEEK, MSG_WAITALL, iovec, msghdr, sockaddr, socklen_t};
use rustix::fs::{OFlags, fcntl_getfl, fcntl_setfl};
use rustix::io::{Errno, FdFlags, Result, fcntl_setfd};
use tollfree_socket::buffers::{EMPTY_BATCH, Source, Vectors};
use tollfree_socket::options::Modes;
use tollfree_sys::arch::syscall;
use tollfree_sys::clock::{self, MILLI, NEVER, Nanos};
use tollfree_sys::events::{ALWAYS, IN, OUT, RDHUP, entry};
use tollfree_sys::fd::borrow;
use tollfree_sys::{Kernel, Linux, unix};

use super::context::{context, counted, hooks_for, is_possible, on_worker, on_worker_with_sigpipe, ready};
use super::files;
use super::retry::Retry;
use tollfree_sys::errno::{finish, finish_int};

/// How many calls a fiber may make without waiting. It is odd, so that a loop of two calls offers a turn at both.
const TURN: u8 = 63;

/// A socket, and how its calls wait.
#[derive(Clone, Copy)]
struct Mode {
    fd: RawFd,
    modes: Modes,
}

impl Mode {
    /// `None` if it is no socket. A connection in the table remembers its modes, so that this makes no system call.
    fn of(fd: RawFd) -> Option<Self> {
        Some(Self { fd, modes: tollfree_process::sockets::modes(fd)? })
    }

    /// The mode of a socket whose call is to be redirected.
    fn redirected(fd: RawFd) -> Option<Self> {
        hooks_for(sets::SOCKETS).filter(|_| fd > 2).and_then(|_| Self::of(fd))
    }

    /// When a call that starts now gives up, unless it does not wait at all.
    fn deadline(self, writes: bool, flags: c_int) -> Option<Nanos> {
        let timeout = Some(self.modes.timeouts[usize::from(writes)])
            .filter(|_| !self.modes.nonblocking && flags & MSG_DONTWAIT == 0)?;
        Some(if timeout == NEVER { NEVER } else { clock::now().saturating_add(timeout) })
    }

    unsafe fn transfer(self, writes: bool, parts: *const iovec, count: usize, flags: c_int) -> Option<isize> {
        let mut message = unix::message(parts, count);
        self.message(writes, &mut message, flags, true)
    }

    /// `bare` says that the caller wants only the bytes.
    unsafe fn message(self, writes: bool, message: &mut msghdr, flags: c_int, bare: bool) -> Option<isize> {
        let (hooks, deadline, fd) = (hooks_for(sets::SOCKETS)?, self.deadline(writes, flags)?, self.fd);
        let vectors = Vectors::new(message.msg_iov, message.msg_iovlen)?;
        let call = |message: &mut msghdr, flags: c_int| {
            let number = if writes { libc::SYS_sendmsg } else { libc::SYS_recvmsg };
            syscall(number, [fd as usize, ptr::from_mut(message) as usize, flags as usize])
        };
        if !writes && flags & (libc::MSG_OOB | libc::MSG_ERRQUEUE) != 0 {
            return None;
        }
        if !writes && (self.modes.low_water || flags & (MSG_WAITALL | MSG_PEEK) == MSG_WAITALL | MSG_PEEK) {
            return on_worker(sets::SOCKETS, || call(message, flags)).map(finish);
        }
        let quiet = flags & !MSG_WAITALL | if writes { MSG_NOSIGNAL } else { 0 };
        let mut retry = Retry::new(hooks, entry(fd, if writes { OUT } else { IN }), deadline);
        // A full Unix socket shows no event when it is shut down.
        retry.polls = writes && self.modes.unix;
        let batched = bare && flags & !(MSG_NOSIGNAL | MSG_WAITALL) == 0 && vectors.size() > 0;
        let first = loop {
            let outcome = if batched {
                let kind = match (self.modes.stream, writes) {
                    (true, false) => Transfer::Receive,
                    (true, true) => Transfer::Send,
                    (false, false) => Transfer::ReceiveDatagram,
                    (false, true) => Transfer::SendDatagram,
                };
                tollfree_sys::decode((hooks.transfer)(kind, fd, message.msg_iov, message.msg_iovlen, retry.next_look()))
            } else {
                call(message, quiet | MSG_DONTWAIT)
            };
            if outcome != Err(Errno::AGAIN) {
                break outcome;
            }
            // A datagram socket that has been shut down says so only to a read that blocks.
            if !writes && !self.modes.stream && Linux.poll([(fd, RDHUP)], 0)[0] & RDHUP != 0 {
                (message.msg_namelen, message.msg_controllen, message.msg_flags) = (0, 0, 0);
                break Ok(0);
            }
            if let Err(error) = retry.wait() {
                break Err(error);
            }
        };
        if first == Err(Errno::PIPE) && writes && flags & MSG_NOSIGNAL == 0 && self.modes.stream {
            libc::raise(libc::SIGPIPE);
        }
        let whole = self.modes.stream && (writes || (flags & MSG_WAITALL != 0 && message.msg_controllen == 0));
        let Some(mut done) = first.ok().filter(|&done| whole && done > 0) else { return Some(finish(first)) };
        // A blocking call goes on to the end. An error that cuts it short is left in the socket for the next one.
        let (mut batch, mut rest) = (EMPTY_BATCH, unix::message(ptr::null(), 0));
        while done < vectors.size() && retry.wait_for_more(done).is_ok() {
            let failed = Linux.poll([(fd, 0)], 0)[0] & ALWAYS != 0;
            if failed && (writes || Linux.queued(fd) == 0) {
                break;
            }
            (rest.msg_iovlen, _) = vectors.describe(done, vectors.size() - done, &mut batch);
            rest.msg_iov = batch.as_mut_ptr();
            match call(&mut rest, quiet & !libc::MSG_FASTOPEN | MSG_DONTWAIT) {
                Err(Errno::AGAIN) => {}
                Ok(0) | Err(_) => break,
                Ok(count) => done += count,
            }
        }
        Some(done as isize)
    }
}

/// Call this before a read or a write that a ring may satisfy at once. A fiber that never has to wait would keep its
/// client to itself and outrun its deadline. So now and then a call that could have waited gives the siblings a turn, and
/// fails if the fiber is cancelled or late.
#[inline(always)]
pub fn cooperate(fd: RawFd, flags: c_int) -> Result<()> {
    #[cold]
    fn give_way(fd: RawFd, flags: c_int) -> Result<()> {
        let may_wait = Mode::redirected(fd).and_then(|mode| mode.deadline(false, flags));
        match may_wait.and(hooks_for(sets::SOCKETS)).map(|hooks| ready(hooks, &[], 0)) {
            Some(Err(error)) if error != Errno::AGAIN => Err(error),
            _ => Ok(()),
        }
    }
    if is_possible() {
        let streak = &context().streak;
        streak.set((streak.get() + 1) % TURN);
        if streak.get() == 0 {
            return give_way(fd, flags);
        }
    }
    Ok(())
}

/// `read` or `write` and their vector forms, on any kind of descriptor.
pub unsafe fn transfer(
    writes: bool,
    fd: c_int,
    parts: *const iovec,
    count: c_int,
    libc: impl FnOnce() -> isize,
) -> Option<isize> {
    hooks_for(sets::SOCKETS | sets::FILES).filter(|_| fd > 2)?;
    let vectors = Vectors::new(parts, count as usize)?;
    if vectors.size() == 0 && !writes {
        return None;
    }
    match Mode::of(fd) {
        Some(mode) => mode.transfer(writes, parts, count as usize, 0),
        None => files::transfer(writes, fd, parts, count, None, libc),
    }
}

/// `recvfrom`, and `recv` with no name.
pub unsafe fn receive(
    fd: c_int,
    part: iovec,
    flags: c_int,
    name: *mut sockaddr,
    length: *mut socklen_t,
) -> Option<isize> {
    let (mode, mut message) = (Mode::redirected(fd)?, unix::message(&part, 1));
    if !name.is_null() {
        (message.msg_name, message.msg_namelen) = (name.cast(), *length.as_ref()?);
    }
    let count = mode.message(false, &mut message, flags, name.is_null())?;
    if count >= 0 && !name.is_null() {
        *length = message.msg_namelen;
    }
    Some(count)
}

/// `sendto`, and `send` with no name.
pub unsafe fn send(fd: c_int, part: iovec, flags: c_int, name: *const sockaddr, length: socklen_t) -> Option<isize> {
    let mut message = unix::message(&part, 1);
    (message.msg_name, message.msg_namelen) = (name.cast_mut().cast(), length);
    send_message(fd, &message, flags)
}

/// `recvmsg`.
pub unsafe fn receive_message(fd: c_int, message: *mut msghdr, flags: c_int) -> Option<isize> {
    Mode::redirected(fd)?.message(false, message.as_mut()?, flags, false)
}

/// `sendmsg`.
pub unsafe fn send_message(fd: c_int, message: *const msghdr, flags: c_int) -> Option<isize> {
    let mut message = *message.as_ref()?;
    let bare = message.msg_name.is_null() && message.msg_controllen == 0;
    Mode::redirected(fd)?.message(true, &mut message, flags, bare)
}

/// Any other call that may wait on a socket.
pub unsafe fn elsewhere<T>(fd: c_int, flags: c_int, libc: impl FnOnce() -> T) -> Option<T> {
    Mode::redirected(fd)?.deadline(false, flags).and_then(|_| on_worker_with_sigpipe(sets::SOCKETS, libc))
}

/// `accept4`.
pub unsafe fn accept(fd: c_int, name: *mut sockaddr, length: *mut socklen_t, flags: c_int) -> Option<c_int> {
    let sound = flags & !(libc::SOCK_CLOEXEC | libc::SOCK_NONBLOCK) == 0 && (name.is_null() || !length.is_null());
    let deadline = Mode::redirected(fd).filter(|_| sound)?.deadline(false, 0)?;
    let accepted = tollfree_sys::decode((hooks_for(sets::SOCKETS)?.accept)(fd, name, length, deadline));
    Some(finish_int(accepted.inspect(|&new| {
        // Neither can fail on a socket that is open.
        if flags & libc::SOCK_CLOEXEC == 0 {
            let _ = fcntl_setfd(borrow(new as RawFd), FdFlags::empty());
        }
        if flags & libc::SOCK_NONBLOCK != 0 {
            let _ = fcntl_setfl(borrow(new as RawFd), OFlags::NONBLOCK);
        }
    })))
}

/// Connects without blocking, and asks again once the socket is writable, which gives the blocking call's answer.
pub unsafe fn connect(fd: c_int, libc: impl Fn() -> c_int) -> Option<c_int> {
    let (deadline, hooks) = (Mode::redirected(fd)?.deadline(true, 0)?, hooks_for(sets::SOCKETS)?);
    let attempt = || -> Result<usize> {
        let flags = fcntl_getfl(borrow(fd))?;
        fcntl_setfl(borrow(fd), flags | OFlags::NONBLOCK)?;
        let outcome = counted(&libc);
        fcntl_setfl(borrow(fd), flags).and(outcome)
    };
    let (mut outcome, mut first) = (attempt(), None);
    while let Err(pending @ (Errno::INPROGRESS | Errno::ALREADY | Errno::AGAIN)) = outcome {
        let pending = *first.get_or_insert(pending);
        let waited = match pending {
            // A Unix listener's backlog is full, and no event says when it has room.
            Errno::AGAIN => ready(hooks, &[], deadline.min(clock::now() + MILLI)),
            _ => ready(hooks, &[entry(fd, OUT)], deadline),
        };
        match waited {
            Err(Errno::AGAIN) if clock::now() >= deadline => return Some(finish_int(Err(pending))),
            Ok(_) | Err(Errno::AGAIN) => outcome = attempt(),
            failure => return Some(finish_int(failure)),
        }
    }
    Some(finish_int(outcome))
}
