//! One system call, in its two forms: an io_uring entry, and a direct call.

#![allow(unsafe_code)] // Raw system calls.

use std::ffi::{CStr, c_char};
use std::os::fd::{BorrowedFd, RawFd};
use std::time::Duration;

use io_uring::types::{Fd, FsyncFlags};
use io_uring::{opcode, squeue};
use libc::{iovec, msghdr, sockaddr, socklen_t};
use rustix::event::{PollFlags, Timespec};
use rustix::fs::OFlags;
use rustix::io::{Errno, Result};
use tollfree_sys::arch::syscall;

use crate::fifo;
use crate::pool::CallSet;

/// The offset that means a file's own position.
pub const CURSOR: u64 = u64::MAX;

const RECVSEND_POLL_FIRST: u16 = 1;

/// A transfer to or from a file.
#[derive(Clone, Copy)]
pub struct Transfer {
    pub fd: RawFd,
    pub buffers: *const iovec,
    pub count: u32,
    pub offset: u64,
    /// The file is a pipe, a terminal or the like, which can keep a caller waiting for ever.
    pub stream: bool,
}

#[derive(Clone, Copy)]
pub enum Op {
    Nop,
    Poll { fd: RawFd, events: PollFlags },
    Recv { fd: RawFd, buffer: *mut u8, length: u32, flags: i32 },
    Send { fd: RawFd, buffer: *const u8, length: u32 },
    RecvMsg { fd: RawFd, message: *mut msghdr, flags: i32 },
    SendMsg { fd: RawFd, message: *const msghdr },
    Accept { fd: RawFd, address: *mut sockaddr, length: *mut socklen_t },
    Connect { fd: RawFd, address: *const sockaddr, length: socklen_t },
    Open { path: *const c_char, flags: i32, mode: u32 },
    Read(Transfer),
    Write(Transfer),
    Sync { fd: RawFd, data_only: bool },
}

// SAFETY: the pointers are to plain bytes, whose owner waits while another thread uses them.
unsafe impl Send for Op {}

/// Whether a direct call may wait for a peer. It may always wait for a disk.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Attempt {
    Blocking,
    /// It fails with `EAGAIN` instead.
    Immediate,
}

impl Op {
    /// The call's name in a trace.
    pub fn name(&self) -> &'static str {
        match self {
            Self::Nop => "nop",
            Self::Poll { .. } => "poll",
            Self::Recv { .. } | Self::RecvMsg { .. } => "receive",
            Self::Send { .. } | Self::SendMsg { .. } => "send",
            Self::Accept { .. } => "accept",
            Self::Connect { .. } => "connect",
            Self::Open { .. } => "open",
            Self::Read(_) => "read",
            Self::Write(_) => "write",
            Self::Sync { .. } => "sync",
        }
    }

    /// Every opcode that [`Self::entry`] uses.
    pub const CODES: [u8; 12] = [
        opcode::Nop::CODE,
        opcode::PollAdd::CODE,
        opcode::Recv::CODE,
        opcode::Send::CODE,
        opcode::RecvMsg::CODE,
        opcode::SendMsg::CODE,
        opcode::Accept::CODE,
        opcode::Connect::CODE,
        opcode::OpenAt::CODE,
        opcode::Readv::CODE,
        opcode::Writev::CODE,
        opcode::Fsync::CODE,
    ];

    /// The set that the call is routed by. A wait for readiness has none: it always stays with the client.
    #[inline(always)]
    pub fn set(&self) -> Option<CallSet> {
        match self {
            Self::Poll { .. } => None,
            Self::Nop | Self::Recv { .. } | Self::RecvMsg { .. } => Some(CallSet::Receive),
            Self::Send { .. } | Self::SendMsg { .. } => Some(CallSet::Send),
            Self::Accept { .. } => Some(CallSet::Accept),
            Self::Connect { .. } => Some(CallSet::Connect),
            Self::Open { .. } => Some(CallSet::Open),
            Self::Read(_) => Some(CallSet::Read),
            Self::Write(_) => Some(CallSet::Write),
            Self::Sync { .. } => Some(CallSet::Sync),
        }
    }

    /// What to wait for after `EAGAIN`.
    pub fn readiness(&self) -> Option<(RawFd, PollFlags)> {
        match *self {
            Self::Poll { fd, events } => Some((fd, events)),
            Self::Recv { fd, .. } | Self::RecvMsg { fd, .. } | Self::Accept { fd, .. } => Some((fd, PollFlags::IN)),
            Self::Send { fd, .. } | Self::SendMsg { fd, .. } | Self::Connect { fd, .. } => Some((fd, PollFlags::OUT)),
            Self::Read(Transfer { fd, stream: true, .. }) => Some((fd, PollFlags::IN)),
            Self::Write(Transfer { fd, stream: true, .. }) => Some((fd, PollFlags::OUT)),
            _ => None,
        }
    }

    /// The same call with a flag that makes an io_uring fail it with `EAGAIN`, if there is such a flag.
    pub fn without_waiting(mut self) -> Option<Self> {
        let (Self::Recv { flags, .. } | Self::RecvMsg { flags, .. }) = &mut self else { return None };
        *flags |= libc::MSG_DONTWAIT;
        Some(self)
    }

    /// With `polls_first`, a plain receive waits for readiness without trying first.
    #[inline(always)]
    pub fn entry(&self, polls_first: bool) -> squeue::Entry {
        match *self {
            Self::Nop => opcode::Nop::new().build(),
            Self::Poll { fd, events } => opcode::PollAdd::new(Fd(fd), events.bits().into()).build(),
            Self::Recv { fd, buffer, length, flags } => {
                let order = if polls_first && flags == 0 && length > 0 { RECVSEND_POLL_FIRST } else { 0 };
                opcode::Recv::new(Fd(fd), buffer, length).flags(flags).ioprio(order).build()
            }
            Self::Send { fd, buffer, length } => {
                opcode::Send::new(Fd(fd), buffer, length).flags(libc::MSG_NOSIGNAL).build()
            }
            Self::RecvMsg { fd, message, flags } => opcode::RecvMsg::new(Fd(fd), message).flags(flags as u32).build(),
            Self::SendMsg { fd, message } => {
                opcode::SendMsg::new(Fd(fd), message).flags(libc::MSG_NOSIGNAL as u32).build()
            }
            Self::Accept { fd, address, length } => {
                opcode::Accept::new(Fd(fd), address, length).flags(libc::SOCK_CLOEXEC).build()
            }
            Self::Connect { fd, address, length } => opcode::Connect::new(Fd(fd), address, length).build(),
            // Without `ASYNC` the io_uring first tries `O_NONBLOCK`, with which a FIFO does not wait for its other end.
            Self::Open { path, flags, mode } => {
                let open = opcode::OpenAt::new(Fd(libc::AT_FDCWD), path).flags(flags).mode(mode);
                open.build().flags(squeue::Flags::ASYNC)
            }
            Self::Read(file) => opcode::Readv::new(Fd(file.fd), file.buffers, file.count).offset(file.offset).build(),
            Self::Write(file) => opcode::Writev::new(Fd(file.fd), file.buffers, file.count).offset(file.offset).build(),
            Self::Sync { fd, data_only } => {
                let flags = if data_only { FsyncFlags::DATASYNC } else { FsyncFlags::empty() };
                opcode::Fsync::new(Fd(fd)).flags(flags).build()
            }
        }
    }

    /// Makes the call on this thread.
    ///
    /// # Safety
    ///
    /// Its descriptor and pointers must be valid.
    pub unsafe fn attempt(&self, attempt: Attempt) -> Result<usize> {
        let immediate = attempt == Attempt::Immediate;
        let dont_wait = if immediate { libc::MSG_DONTWAIT } else { 0 };
        let send_flags = (dont_wait | libc::MSG_NOSIGNAL) as usize;
        // SAFETY: the caller's promise.
        unsafe {
            match *self {
                Self::Nop => syscall(libc::SYS_getppid, []).map(|_| 0),
                Self::Poll { fd, events } => poll(fd, events, immediate.then_some(Duration::ZERO)),
                Self::Recv { fd, buffer, length, flags } => {
                    syscall(libc::SYS_recvfrom, [fd as _, buffer as _, length as _, (flags | dont_wait) as _])
                }
                Self::Send { fd, buffer, length } => {
                    syscall(libc::SYS_sendto, [fd as _, buffer as _, length as _, send_flags])
                }
                Self::RecvMsg { fd, message, flags } => {
                    syscall(libc::SYS_recvmsg, [fd as _, message as _, (flags | dont_wait) as _])
                }
                Self::SendMsg { fd, message } => syscall(libc::SYS_sendmsg, [fd as _, message as _, send_flags]),
                // `accept` has no flag for not waiting, so listeners are always non-blocking.
                Self::Accept { fd, address, length } => {
                    syscall(libc::SYS_accept4, [fd as _, address as _, length as _, libc::SOCK_CLOEXEC as _])
                }
                Self::Connect { fd, address, length } => connect(fd, address, length),
                Self::Open { path, flags, mode } => {
                    if immediate && fifo::would_wait(CStr::from_ptr(path), OFlags::from_bits_retain(flags as u32)) {
                        return Err(Errno::AGAIN);
                    }
                    syscall(libc::SYS_openat, [libc::AT_FDCWD as _, path as _, flags as _, mode as _])
                }
                // Not every kind of file has `RWF_NOWAIT`. Polling first comes close, unless another reader gets in
                // between.
                Self::Read(file) if file.stream && immediate => match file.call(libc::SYS_preadv2, libc::RWF_NOWAIT) {
                    Err(Errno::OPNOTSUPP) => {
                        poll(file.fd, PollFlags::IN, Some(Duration::ZERO))?;
                        file.call(libc::SYS_preadv2, 0)
                    }
                    outcome => outcome,
                },
                Self::Write(file) if file.stream && immediate => {
                    match file.call(libc::SYS_pwritev2, libc::RWF_NOWAIT) {
                        Err(Errno::OPNOTSUPP) => file.write_what_fits(),
                        outcome => outcome,
                    }
                }
                Self::Read(file) => file.call(libc::SYS_preadv2, 0),
                Self::Write(file) => file.call(libc::SYS_pwritev2, 0),
                Self::Sync { fd, data_only: true } => syscall(libc::SYS_fdatasync, [fd as _]),
                Self::Sync { fd, data_only: false } => syscall(libc::SYS_fsync, [fd as _]),
            }
        }
    }

    /// What a blocking call would give, if this one keeps failing with `EAGAIN` because its socket has been shut down.
    /// Unix listeners and datagram sockets then poll as ready for ever.
    ///
    /// # Safety
    ///
    /// As for [`Self::attempt`].
    pub unsafe fn after_shutdown(&self) -> Option<Result<usize>> {
        let (fd, outcome) = match *self {
            Self::Accept { fd, .. } => (fd, Err(Errno::INVAL)),
            Self::Recv { fd, .. } | Self::RecvMsg { fd, .. } => (fd, Ok(0)),
            _ => return None,
        };
        // SAFETY: the caller's promise.
        let events = unsafe { poll(fd, PollFlags::RDHUP, Some(Duration::ZERO)) }.ok()?;
        (events & usize::from(PollFlags::RDHUP.bits()) != 0).then(|| {
            // SAFETY: the same. Data may have come just before the shutdown.
            match unsafe { self.attempt(Attempt::Immediate) } {
                Err(Errno::AGAIN) => outcome,
                late => late,
            }
        })
    }

    /// Makes a read of a file on this thread, if the page cache has all of it. At the file's own position a part will
    /// do.
    ///
    /// # Safety
    ///
    /// As for [`Self::attempt`].
    pub unsafe fn read_cached(&self) -> Option<usize> {
        let Self::Read(file @ Transfer { stream: false, .. }) = self else { return None };
        // SAFETY: the caller's promise.
        unsafe {
            // A direct read waits for the disk even with `RWF_NOWAIT`.
            let flags = rustix::fs::fcntl_getfl(BorrowedFd::borrow_raw(file.fd)).ok()?;
            if flags.contains(OFlags::DIRECT) {
                return None;
            }
            let read = file.call(libc::SYS_preadv2, libc::RWF_NOWAIT).ok()?;
            let is_whole = read == file.buffers().iter().map(|buffer| buffer.iov_len).sum();
            // Linux 5.9 and 5.10 can give zero before the end of the file.
            (is_whole || (file.offset == CURSOR && read > 0)).then_some(read)
        }
    }
}

/// Each of these needs the descriptor and the buffers to be valid.
impl Transfer {
    unsafe fn buffers(&self) -> &[iovec] {
        // SAFETY: the caller's promise.
        unsafe { std::slice::from_raw_parts(self.buffers, self.count as usize) }
    }

    unsafe fn call(&self, number: i64, flags: i32) -> Result<usize> {
        // SAFETY: the caller's promise.
        unsafe { syscall(number, [self.fd as _, self.buffers as _, self.count as _, self.offset as _, 0, flags as _]) }
    }

    /// A pipe that polls as writable has room for `PIPE_BUF` bytes, and perhaps no more.
    unsafe fn write_what_fits(&self) -> Result<usize> {
        // SAFETY: the caller's promise, and `part` is the start of one of its buffers.
        unsafe {
            poll(self.fd, PollFlags::OUT, Some(Duration::ZERO))?;
            let buffers = self.buffers();
            match buffers.iter().find(|buffer| buffer.iov_len > 0) {
                Some(first) if buffers.iter().map(|buffer| buffer.iov_len).sum::<usize>() > libc::PIPE_BUF => {
                    let part = iovec { iov_base: first.iov_base, iov_len: first.iov_len.min(libc::PIPE_BUF) };
                    Self { buffers: &part, count: 1, ..*self }.call(libc::SYS_pwritev2, 0)
                }
                _ => self.call(libc::SYS_pwritev2, 0),
            }
        }
    }
}

/// Starts a connection, or learns how the one that it started has ended. The socket is left as it was.
///
/// # Safety
///
/// As for [`Op::attempt`].
unsafe fn connect(fd: RawFd, address: *const sockaddr, length: socklen_t) -> Result<usize> {
    // SAFETY: the caller's promise.
    let socket = unsafe { BorrowedFd::borrow_raw(fd) };
    let flags = rustix::fs::fcntl_getfl(socket)?;
    rustix::fs::fcntl_setfl(socket, flags | OFlags::NONBLOCK)?;
    // SAFETY: the caller's promise.
    let outcome = unsafe { syscall(libc::SYS_connect, [fd as _, address as _, length as _]) };
    rustix::fs::fcntl_setfl(socket, flags)?;
    match outcome {
        Err(Errno::INPROGRESS | Errno::ALREADY) => Err(Errno::AGAIN),
        Err(Errno::ISCONN) => Ok(0),
        outcome => outcome,
    }
}

/// Blocks the thread until `fd` is ready. Fails with `EAGAIN` if `timeout` passes first.
///
/// # Safety
///
/// `fd` must be open.
pub unsafe fn poll(fd: RawFd, events: PollFlags, timeout: Option<Duration>) -> Result<usize> {
    let mut entry = tollfree_sys::events::entry(fd, events.bits().into());
    let mut timeout = timeout.and_then(|timeout| Timespec::try_from(timeout).ok());
    let left = timeout.as_mut().map_or(0, |left| &raw mut *left as usize);
    // SAFETY: the kernel writes only the entry and the time-out. The preloaded library must not see its own wait.
    match unsafe { syscall(libc::SYS_ppoll, [&raw mut entry as usize, 1, left]) }
        .inspect_err(|&it| note_if_signal(it))?
    {
        0 => Err(Errno::AGAIN),
        _ => Ok(tollfree_sys::events::returned(&entry) as usize),
    }
}

/// Call this when a sleep of the thread's fails, since [a signal may end its wait](tollfree_fiber::ending_on_signal).
pub fn note_if_signal(error: Errno) {
    if error == Errno::INTR {
        tollfree_fiber::note_signal();
    }
}
