//! The calls. Each parks a fiber or blocks a thread, and obeys cancellation and deadlines.
//!
//! `until` is the call's own time limit. Reaching it gives `EAGAIN`, as a socket's time-out does. No call raises
//! `SIGPIPE` on a socket, or fails with `EINTR`.

#![allow(unsafe_code)] // Lending buffers to the kernel.

use std::ffi::CStr;
use std::io::{self, IoSlice, IoSliceMut};
use std::os::fd::{AsRawFd, BorrowedFd, FromRawFd, OwnedFd};
use std::time::{Duration, Instant};
use std::{mem, ptr};

use libc::{iovec, msghdr};
use rustix::event::PollFlags;
use rustix::fs::{Mode, OFlags, SeekFrom, fcntl_getfl, fcntl_setfl, fstat, seek, sendfile, tell};
use rustix::io::{Errno, ReadWriteFlags, preadv2};
use rustix::net::addr::SocketAddrStorage;
use rustix::net::{RecvFlags, SocketAddrAny, SocketFlags, acceptfrom_with};
use tollfree_fiber as fiber;

use crate::accept;
use crate::accept_queue::AcceptEntry;
use crate::call::{Waiting, call, call_lockable, call_waiting_in_epoll, on_worker, to_error};
use crate::client::Client;
use crate::fifo;
use crate::file_refs;
use crate::op::{self, CURSOR, Op, Transfer};
use crate::pool::CallSet;

pub use crate::control::{Control, MAX_FDS};
pub use crate::fifo::retry;

/// The most buffers that the kernel takes in one call.
const MAX_BUFFERS: usize = libc::UIO_MAXIOV as usize;
const ADDRESS_ROOM: u32 = size_of::<SocketAddrStorage>() as u32;

/// Where in a file a transfer happens.
#[derive(Clone, Copy)]
pub enum Position {
    /// At an offset, leaving the file's own position alone.
    At(u64),
    /// At the file's own position.
    Cursor,
    /// The file is a pipe, a terminal or the like.
    Stream,
}

/// Whether a file may have a lock, which must not outlive the process.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Locks {
    /// The program has never had its descriptor.
    None,
    /// The kernel has to be asked.
    Unknown,
}

fn length(bytes: usize) -> u32 {
    bytes.min(i32::MAX as usize) as u32
}

fn message(buffers: *const iovec, count: usize, address: *const SocketAddrStorage, address_length: u32) -> msghdr {
    // SAFETY: zeroes are an empty message.
    let mut message: msghdr = unsafe { mem::zeroed() };
    message.msg_iov = buffers.cast_mut();
    message.msg_iovlen = count.min(MAX_BUFFERS);
    message.msg_name = address.cast_mut().cast();
    message.msg_namelen = address_length;
    message
}

/// Runs `receive` with room for an address, whose length it returns beside its result.
fn with_address<T>(
    receive: impl FnOnce(*mut SocketAddrStorage) -> io::Result<(T, u32)>,
) -> io::Result<(T, Option<SocketAddrAny>)> {
    let mut storage = mem::MaybeUninit::zeroed();
    let (result, length) = receive(storage.as_mut_ptr())?;
    let has_family = length as usize >= size_of::<libc::sa_family_t>();
    // SAFETY: the storage is initialised, and the length is within it and covers the family.
    Ok((result, has_family.then(|| unsafe { SocketAddrAny::new(storage, length.min(ADDRESS_ROOM)) })))
}

/// A call that does nothing, by the route of the network's calls.
#[inline(always)]
pub fn nop() -> io::Result<()> {
    // SAFETY: it refers to nothing.
    unsafe { call(|| Op::Nop, None) }.map(drop)
}

/// Waits until `fd` is readable or hung up. Returns `false` if `until` comes first.
pub fn wait_readable(fd: BorrowedFd<'_>, until: Option<Instant>) -> io::Result<bool> {
    wait_for(fd, PollFlags::IN, until)
}

/// Waits until `fd` is writable or hung up. Returns `false` if `until` comes first.
pub fn wait_writable(fd: BorrowedFd<'_>, until: Option<Instant>) -> io::Result<bool> {
    wait_for(fd, PollFlags::OUT, until)
}

fn wait_for(fd: BorrowedFd<'_>, events: PollFlags, until: Option<Instant>) -> io::Result<bool> {
    // SAFETY: the descriptor is borrowed for the call.
    is_in_time(unsafe { call(|| Op::Poll { fd: fd.as_raw_fd(), events }, until) })
}

/// Waits for any of these events, or a hang-up, on a descriptor of any kind. Returns `false` if `until` comes first.
pub fn wait_for_any_kind(fd: BorrowedFd<'_>, events: PollFlags, until: Option<Instant>) -> io::Result<bool> {
    wait_by_kind(fd, events, Waiting::InEpoll, until)
}

/// The same, for a descriptor that belongs to redirected code.
pub fn wait_for_redirected(fd: BorrowedFd<'_>, events: PollFlags, until: Option<Instant>) -> io::Result<bool> {
    wait_by_kind(fd, events, Waiting::Redirected, until)
}

fn wait_by_kind(fd: BorrowedFd<'_>, events: PollFlags, exclusive: Waiting, until: Option<Instant>) -> io::Result<bool> {
    let has_uring = Client::with_current(|client| client.is_some_and(|client| client.backend.uring().is_some()));
    if has_uring && file_refs::is_exclusive(fd) {
        // SAFETY: the descriptor is borrowed for the call.
        return is_in_time(unsafe { call_waiting_in_epoll(Op::Poll { fd: fd.as_raw_fd(), events }, exclusive, until) });
    }
    wait_for(fd, events, until)
}

/// Whether `fd` has any of these events, or a hang-up, now.
pub fn is_ready(fd: BorrowedFd<'_>, events: PollFlags) -> bool {
    // SAFETY: the descriptor is borrowed for the call.
    unsafe { op::poll(fd.as_raw_fd(), events, Some(Duration::ZERO)) }.is_ok()
}

fn is_in_time(outcome: io::Result<usize>) -> io::Result<bool> {
    match outcome {
        Err(error) if error.kind() == io::ErrorKind::WouldBlock => Ok(false),
        outcome => outcome.map(|_| true),
    }
}

/// `recv(2)`, on a connected stream.
#[inline]
pub fn recv(fd: BorrowedFd<'_>, buffer: &mut [u8], flags: RecvFlags, until: Option<Instant>) -> io::Result<usize> {
    let length = length(buffer.len());
    let buffer = buffer.as_mut_ptr();
    let flags = flags.bits() as i32;
    // SAFETY: the descriptor and the buffer are borrowed for the call.
    unsafe { call(|| Op::Recv { fd: fd.as_raw_fd(), buffer, length, flags }, until) }
}

/// `send(2)`, on a connected stream. It may send only a part.
#[inline]
pub fn send(fd: BorrowedFd<'_>, buffer: &[u8], until: Option<Instant>) -> io::Result<usize> {
    // SAFETY: the descriptor and the buffer are borrowed for the call.
    unsafe { call(|| Op::Send { fd: fd.as_raw_fd(), buffer: buffer.as_ptr(), length: length(buffer.len()) }, until) }
}

/// `recvmsg(2)`, on a connected stream.
pub fn recv_vectored(fd: BorrowedFd<'_>, buffers: &mut [IoSliceMut<'_>], until: Option<Instant>) -> io::Result<usize> {
    let message = &mut message(buffers.as_mut_ptr().cast(), buffers.len(), ptr::null(), 0) as *mut _;
    // SAFETY: everything is borrowed for the call, and an `IoSliceMut` is laid out as an `iovec`.
    unsafe { call(|| Op::RecvMsg { fd: fd.as_raw_fd(), message, flags: 0 }, until) }
}

/// `sendmsg(2)` with control data, which travels with the first byte.
pub fn send_with_control(
    fd: BorrowedFd<'_>,
    bytes: &[u8],
    control: &mut Control,
    until: Option<Instant>,
) -> io::Result<usize> {
    let part = IoSlice::new(bytes);
    let mut message = message(ptr::from_ref(&part).cast(), 1, ptr::null(), 0);
    (message.msg_control, message.msg_controllen) = (control.room().0.cast(), control.length);
    // SAFETY: everything is borrowed for the call, and an `IoSlice` is laid out as an `iovec`.
    unsafe { call(|| Op::SendMsg { fd: fd.as_raw_fd(), message: &message }, until) }
}

/// `recvmsg(2)` with room for control data. Descriptors that come are close-on-exec.
pub fn recv_with_control(
    fd: BorrowedFd<'_>,
    buffer: &mut [u8],
    control: &mut Control,
    until: Option<Instant>,
) -> io::Result<usize> {
    let mut part = IoSliceMut::new(buffer);
    let mut message = message((&raw mut part).cast(), 1, ptr::null(), 0);
    let (room, size) = control.room();
    (message.msg_control, message.msg_controllen) = (room.cast(), size);
    let lent = &raw mut message;
    // SAFETY: everything is borrowed for the call, and an `IoSliceMut` is laid out as an `iovec`.
    let count =
        unsafe { call(|| Op::RecvMsg { fd: fd.as_raw_fd(), message: lent, flags: libc::MSG_CMSG_CLOEXEC }, until) }?;
    (control.length, control.is_truncated) = (message.msg_controllen, message.msg_flags & libc::MSG_CTRUNC != 0);
    Ok(count)
}

/// `sendfile(2)` on a worker, since the file may have to wait for its disk. Fails with `EAGAIN` if the socket is full.
///
/// The call has no flag for not waiting, so the socket is non-blocking meanwhile. Callers that share it must take turns.
pub fn try_send_file(socket: BorrowedFd<'_>, file: BorrowedFd<'_>, offset: u64, size: usize) -> io::Result<usize> {
    fiber::interrupted()?;
    Ok(on_worker(CallSet::Send, || {
        let flags = fcntl_getfl(socket)?;
        fcntl_setfl(socket, flags | OFlags::NONBLOCK)?;
        let (sent, _) = without_sigpipe(|| sendfile(socket, file, Some(&mut { offset }), length(size) as usize));
        fcntl_setfl(socket, flags).and(sent)
    })?)
}

/// Makes a call with `SIGPIPE` blocked, and takes that signal back. Also says whether there was one.
pub fn without_sigpipe<T>(call: impl FnOnce() -> T) -> (T, bool) {
    // SAFETY: these calls only read and write the sets that they are given, and this thread's `errno`.
    unsafe {
        let (mut pipe, mut before) = (mem::zeroed(), mem::zeroed());
        libc::sigaddset(&mut pipe, libc::SIGPIPE);
        libc::pthread_sigmask(libc::SIG_BLOCK, &pipe, &mut before);
        let (outcome, errno) = (call(), *libc::__errno_location());
        let was_raised = libc::sigtimedwait(&pipe, ptr::null_mut(), &mem::zeroed()) > 0;
        libc::pthread_sigmask(libc::SIG_SETMASK, &before, ptr::null_mut());
        *libc::__errno_location() = errno;
        (outcome, was_raised)
    }
}

/// `recvfrom(2)`, on a datagram socket.
pub fn recv_from(
    fd: BorrowedFd<'_>,
    buffer: &mut [u8],
    flags: RecvFlags,
    until: Option<Instant>,
) -> io::Result<(usize, Option<SocketAddrAny>)> {
    let buffer = iovec { iov_base: buffer.as_mut_ptr().cast(), iov_len: buffer.len() };
    with_address(|address| {
        let mut message = message(&buffer, 1, address, ADDRESS_ROOM);
        let lent = &raw mut message;
        let op = Op::RecvMsg { fd: fd.as_raw_fd(), message: lent, flags: flags.bits() as i32 };
        // SAFETY: everything is borrowed for the call.
        Ok((unsafe { call_waiting_in_epoll(op, Waiting::InEpoll, until) }?, message.msg_namelen))
    })
}

/// `sendmsg(2)`, on a connected stream.
pub fn send_vectored(fd: BorrowedFd<'_>, buffers: &[IoSlice<'_>], until: Option<Instant>) -> io::Result<usize> {
    let message = message(buffers.as_ptr().cast(), buffers.len(), ptr::null(), 0);
    // SAFETY: everything is borrowed for the call, and an `IoSlice` is laid out as an `iovec`.
    unsafe { call(|| Op::SendMsg { fd: fd.as_raw_fd(), message: &message }, until) }
}

/// `sendto(2)`, on a datagram socket.
pub fn send_to(
    fd: BorrowedFd<'_>,
    datagram: &[u8],
    to: Option<&SocketAddrAny>,
    until: Option<Instant>,
) -> io::Result<usize> {
    let (address, length) = to.map_or((ptr::null(), 0), |to| (to.as_ptr(), to.addr_len()));
    let buffer = iovec { iov_base: datagram.as_ptr().cast_mut().cast(), iov_len: datagram.len() };
    let message = message(&buffer, 1, address, length);
    // SAFETY: everything is borrowed for the call.
    unsafe { call_waiting_in_epoll(Op::SendMsg { fd: fd.as_raw_fd(), message: &message }, Waiting::InEpoll, until) }
}

/// `readv(2)`, on a datagram socket that belongs to redirected code.
pub fn recv_redirected_datagram(
    fd: BorrowedFd<'_>,
    buffers: &mut [IoSliceMut<'_>],
    until: Option<Instant>,
) -> io::Result<usize> {
    let message = &mut message(buffers.as_mut_ptr().cast(), buffers.len(), ptr::null(), 0);
    // SAFETY: everything is borrowed for the call, and an `IoSliceMut` is laid out as an `iovec`.
    unsafe { call_waiting_in_epoll(Op::RecvMsg { fd: fd.as_raw_fd(), message, flags: 0 }, Waiting::Redirected, until) }
}

/// `writev(2)`, on a datagram socket that belongs to redirected code.
pub fn send_redirected_datagram(
    fd: BorrowedFd<'_>,
    buffers: &[IoSlice<'_>],
    until: Option<Instant>,
) -> io::Result<usize> {
    let message = &message(buffers.as_ptr().cast(), buffers.len(), ptr::null(), 0);
    // SAFETY: everything is borrowed for the call, and an `IoSlice` is laid out as an `iovec`.
    unsafe { call_waiting_in_epoll(Op::SendMsg { fd: fd.as_raw_fd(), message }, Waiting::Redirected, until) }
}

/// `accept(2)`. The listener must be non-blocking.
pub fn accept(listener: BorrowedFd<'_>) -> io::Result<(OwnedFd, Option<SocketAddrAny>)> {
    accept_with(listener, Waiting::InEpoll, None)
}

/// Like [`accept`], but `None` takes the place of a wait.
pub fn try_accept(listener: BorrowedFd<'_>) -> Option<io::Result<(OwnedFd, Option<SocketAddrAny>)>> {
    match acceptfrom_with(listener, SocketFlags::CLOEXEC) {
        // A Unix listener that has been shut down polls as ready for ever.
        Err(Errno::AGAIN) => is_ready(listener, PollFlags::RDHUP).then(|| Err(Errno::INVAL.into())),
        outcome => Some(outcome.map_err(Into::into)),
    }
}

/// Waits until [`try_accept`] is worth another try. A group's clients get their turns at that as in [`accept`].
pub fn await_connection(listener: BorrowedFd<'_>) -> io::Result<()> {
    Client::with_current(|client| {
        let entry = client
            .and_then(|client| AcceptEntry::join(client.accept_queues.as_ref()?, client.scheduler.inbox(), listener));
        wait_for_any_kind(listener, PollFlags::IN, None)?;
        entry.inspect(AcceptEntry::defer);
        Ok(())
    })
}

/// `accept(2)` on a listener that blocks, and that belongs to redirected code.
pub fn accept_blocking(
    listener: BorrowedFd<'_>,
    until: Option<Instant>,
) -> io::Result<(OwnedFd, Option<SocketAddrAny>)> {
    accept_with(listener, Waiting::Redirected, until)
}

fn accept_with(
    listener: BorrowedFd<'_>,
    waiting: Waiting,
    until: Option<Instant>,
) -> io::Result<(OwnedFd, Option<SocketAddrAny>)> {
    with_address(|address| {
        let mut length = ADDRESS_ROOM;
        let op = Op::Accept { fd: listener.as_raw_fd(), address: address.cast(), length: &mut length };
        // SAFETY: everything is borrowed for the call, and its result is a new descriptor.
        unsafe {
            let fd = Client::with_current(|client| match client {
                Some(client) => accept::accept(client, listener, op, waiting, until).map_err(to_error),
                None => call_waiting_in_epoll(op, waiting, until),
            });
            Ok((OwnedFd::from_raw_fd(fd? as i32), length))
        }
    })
}

/// `connect(2)`, for TCP.
pub fn connect(fd: BorrowedFd<'_>, to: &SocketAddrAny) -> io::Result<()> {
    let op = || Op::Connect { fd: fd.as_raw_fd(), address: to.as_ptr().cast(), length: to.addr_len() };
    // SAFETY: the descriptor and the address are borrowed for the call.
    unsafe { call(op, None) }.map(drop)
}

/// `open(2)`, with close-on-exec.
pub fn open(path: &CStr, flags: OFlags, mode: Mode) -> io::Result<OwnedFd> {
    let flags = flags | OFlags::CLOEXEC;
    let op = || Op::Open { path: path.as_ptr(), flags: flags.bits() as i32, mode: mode.bits() };
    // SAFETY: the path is borrowed for the call, and its result is a new descriptor.
    match unsafe { call(op, None).map(|fd| OwnedFd::from_raw_fd(fd as i32)) } {
        Err(error) if error.kind() == io::ErrorKind::WouldBlock && fifo::would_wait(path, flags) => {
            fifo::open(path, flags, mode)
        }
        outcome => outcome,
    }
}

fn transfer(fd: BorrowedFd<'_>, buffers: *const iovec, count: usize, position: Position) -> io::Result<Transfer> {
    let offset = match position {
        // To the kernel it would be negative, and -1 would mean the cursor.
        Position::At(offset) if i64::try_from(offset).is_err() => return Err(Errno::INVAL.into()),
        Position::At(offset) => offset,
        Position::Cursor | Position::Stream => CURSOR,
    };
    let stream = matches!(position, Position::Stream);
    Ok(Transfer { fd: fd.as_raw_fd(), buffers, count: count.min(MAX_BUFFERS) as u32, offset, stream })
}

/// Has the contract of [`call`].
#[inline(always)]
unsafe fn call_on_file(op: Op, file: BorrowedFd<'_>, locks: Locks) -> io::Result<usize> {
    // SAFETY: the caller's promise.
    unsafe { if locks == Locks::None { call(|| op, None) } else { call_lockable(op, file) } }
}

/// `preadv2(2)`.
pub fn read(fd: BorrowedFd<'_>, buffers: &mut [IoSliceMut<'_>], position: Position, locks: Locks) -> io::Result<usize> {
    let transfer = transfer(fd, buffers.as_mut_ptr().cast(), buffers.len(), position)?;
    // SAFETY: everything is borrowed for the call, and an `IoSliceMut` is laid out as an `iovec`.
    unsafe { call_on_file(Op::Read(transfer), fd, locks) }
}

/// Reads what the page cache has at an offset, with a direct system call. For a long read that costs less than
/// batching.
///
/// `None` means that nothing was read, and [`read`] must be asked. That is always so off a fiber, and where the program
/// has given its file calls to another pool. The file must not have `O_DIRECT`.
pub fn read_cached(fd: BorrowedFd<'_>, buffer: &mut [u8], offset: u64) -> Option<usize> {
    Client::with_current(|client| {
        let client = client?;
        if !client.keeps(CallSet::Read) || fiber::interrupted().is_err() {
            return None;
        }
        client.counts.count_call();
        client.counts.count_syscall();
        let count = preadv2(fd, &mut [IoSliceMut::new(buffer)], offset, ReadWriteFlags::NOWAIT).ok()?;
        // Otherwise the reader would keep the client to itself.
        fiber::yield_now();
        // Linux 5.9 and 5.10 can give zero before the end of the file.
        (count > 0).then_some(count)
    })
}

/// Tells files apart, which their descriptors do not: a number is used again.
fn identity(fd: BorrowedFd<'_>) -> Result<u64, Errno> {
    fstat(fd).map(|status| (status.st_dev << 40) ^ status.st_ino)
}

/// `pwritev2(2)`. A cancelled or late caller can [still write](fiber::admit_late_write) to a file that is no stream.
pub fn write(fd: BorrowedFd<'_>, buffers: &[IoSlice<'_>], position: Position, locks: Locks) -> io::Result<usize> {
    let transfer = transfer(fd, buffers.as_ptr().cast(), buffers.len(), position)?;
    // SAFETY: everything is borrowed for the call, and an `IoSlice` is laid out as an `iovec`.
    let write = || unsafe { call_on_file(Op::Write(transfer), fd, locks) };
    let is_on_uring =
        |client: Option<&Client>| client.is_some_and(|client| client.uring_for(Some(CallSet::Write)).is_some());
    let start =
        if matches!(position, Position::Cursor) && Client::with_current(is_on_uring) { tell(fd).ok() } else { None };
    let count = match write() {
        // A write that was interrupted has written nothing.
        Err(error) if !transfer.stream && is_interrupt(&error) && identity(fd).is_ok_and(fiber::admit_late_write) => {
            fiber::shielded(write)
        }
        outcome => outcome,
    }?;
    // Since Linux 6.0 io_uring goes on after a partial write. If the rest fails, as on a full disk, it reports the part
    // but leaves the position, and the next write would overwrite that part.
    if count < buffers.iter().map(|buffer| buffer.len()).sum() && start.is_some_and(|start| tell(fd) == Ok(start)) {
        seek(fd, SeekFrom::Current(count as i64))?;
    }
    Ok(count)
}

/// Whether this is the caller's own cancellation or deadline.
pub fn is_interrupt(error: &io::Error) -> bool {
    matches!(Errno::from_io_error(error), Some(Errno::CANCELED | Errno::TIMEDOUT)) && fiber::interrupted().is_err()
}

/// `fsync(2)`, or `fdatasync(2)`.
pub fn sync(fd: BorrowedFd<'_>, data_only: bool, locks: Locks) -> io::Result<()> {
    // SAFETY: the descriptor is borrowed for the call.
    unsafe { call_on_file(Op::Sync { fd: fd.as_raw_fd(), data_only }, fd, locks) }.map(drop)
}
