//! `read`, `write` and their forms without control data.

use core::ffi::c_int;
use core::ptr::{self, null_mut};

use libc::{
    MSG_DONTWAIT, MSG_EOR, MSG_ERRQUEUE, MSG_MORE, MSG_NOSIGNAL, MSG_OOB, MSG_TRUNC, iovec, sockaddr, socklen_t,
};
use tollfree_observe::Reason;
use tollfree_shm::window::Window;
use tollfree_socket::buffers::{Bytes, EMPTY_BATCH, MOST_BYTES, Message, Sink, Source, Vectors, vector};
use tollfree_socket::kind::Kind;
use tollfree_socket::recv::{self, Received};
use tollfree_socket::{Connection, Guard, send};
use tollfree_sys::arch::syscall;
use tollfree_sys::{Errno, RawFd, Result, probe, unix};

use crate::frontend::{Call, Frontend};
use crate::socket::slot::Socket;
use crate::{handover, table, tap, thread};

/// The program's own call.
pub trait Direct: Fn() -> Result<usize> {}

impl<D: Fn() -> Result<usize> + ?Sized> Direct for D {}

/// The flags that mean the same to a ring as to the kernel.
const RING_FLAGS: c_int = MSG_DONTWAIT | MSG_NOSIGNAL | MSG_MORE | MSG_EOR;
/// Stands among the flags for anything else that only the kernel can do.
pub(crate) const KERNEL_ONLY: c_int = c_int::MIN;

/// `sendto`, and with no address `send` and `write`.
#[inline(always)]
pub unsafe fn sendto<F: Frontend>(
    fd: RawFd,
    start: *const u8,
    size: usize,
    flags: c_int,
    name: *const sockaddr,
    direct: impl Direct,
) -> Result<usize> {
    let flags = if name.is_null() { flags } else { flags | KERNEL_ONLY };
    F::cooperate(fd, flags)?;
    // SAFETY: the program lends the buffer.
    unsafe {
        if !probe::is_wild(start) && try_send::<F>(fd, &Bytes::new(start, size), flags) {
            return Ok(size);
        }
        out_of_line(
            #[inline(always)]
            move || send_vectors::<F>(fd, Vectors::new(&vector(start, size), 1), flags, direct),
        )
    }
}

/// `writev`, with the flags of `sendmsg`.
#[inline(always)]
pub unsafe fn writev<F: Frontend>(
    fd: RawFd,
    parts: *const iovec,
    count: usize,
    flags: c_int,
    direct: impl Direct,
) -> Result<usize> {
    F::cooperate(fd, flags)?;
    // SAFETY: the program lends the list.
    match unsafe { Vectors::new(parts, count) } {
        Some(vectors) if try_send::<F>(fd, &vectors, flags) => Ok(vectors.size()),
        vectors => out_of_line(
            #[inline(always)]
            move || send_vectors::<F>(fd, vectors, flags, direct),
        ),
    }
}

/// `pwritev2` at the file's own position.
pub unsafe fn pwritev2<F: Frontend>(
    fd: RawFd,
    parts: *const iovec,
    count: usize,
    flags: c_int,
    direct: impl Direct,
) -> Result<usize> {
    // SAFETY: the program lends the list.
    unsafe { writev::<F>(fd, parts, count, message_flags(flags).unwrap_or(KERNEL_ONLY), direct) }
}

#[inline(always)]
fn try_send<F: Frontend>(fd: RawFd, source: &impl Source, flags: c_int) -> bool {
    flags & !RING_FLAGS == 0
        && source.size() > 0
        && Call::<F>::begin(fd).is_some_and(
            #[inline(always)]
            |call| send::try_send(&call, source),
        )
}

#[inline(always)]
fn send_vectors<F: Frontend>(
    fd: RawFd,
    vectors: Option<Vectors<'_>>,
    flags: c_int,
    direct: impl Direct,
) -> Result<usize> {
    serve::<F>(
        fd,
        &direct,
        #[inline(always)]
        |call| {
            let result = match &vectors {
                Some(vectors) if flags & !RING_FLAGS == 0 && vectors.size() > 0 => {
                    send::send(call, vectors, flags, &direct, rest_of::<F>(vectors))
                }
                _ => send_past_ring(call, fd, vectors.map_or(usize::MAX, |vectors| vectors.size()), flags, &direct),
            };
            tap::written(fd, vectors, result)
        },
    )
}

/// Makes a write that only the kernel can.
#[inline(never)]
fn send_past_ring<F: Frontend>(
    call: &Call<F>,
    fd: RawFd,
    size: usize,
    flags: c_int,
    direct: &dyn Direct,
) -> Result<usize> {
    if flags & MSG_OOB != 0 {
        // An urgent byte leaves the stream, so the two ends' counts would never agree again.
        use_connection(fd, |connection| connection.demote(Reason::Feature));
    }
    send::send_through_kernel(call, size, flags, direct)
}

/// One type of closure serves every wrapper, so they share the code that calls it.
fn rest_of<F: Frontend>(vectors: &Vectors<'_>) -> impl FnOnce(&dyn Fn() -> RawFd, usize, c_int) -> Result<usize> {
    move |socket, done, flags| send_rest::<F>(socket, vectors, done, flags)
}

/// Sends what follows the first `start` bytes through the kernel.
#[cold]
fn send_rest<F: Frontend>(
    socket: &dyn Fn() -> RawFd,
    vectors: &Vectors<'_>,
    start: usize,
    mut flags: c_int,
) -> Result<usize> {
    let (mut batch, mut sent) = (EMPTY_BATCH, 0);
    loop {
        let (used, size) = vectors.describe(start + sent, vectors.size() - start - sent, &mut batch);
        // SAFETY: the message has only pieces of the program's buffers.
        match unsafe { F::sendmsg(socket(), &unix::message(batch.as_ptr(), used), flags) } {
            Ok(count) if count == size && start + sent + count < vectors.size() => sent += count,
            Ok(count) => return Ok(sent + count),
            Err(error) => return if sent > 0 { Ok(sent) } else { Err(error) },
        }
        flags |= MSG_NOSIGNAL;
    }
}

/// `read`.
#[inline(always)]
pub unsafe fn read<F: Frontend>(fd: RawFd, start: *mut u8, size: usize, direct: impl Direct) -> Result<usize> {
    // SAFETY: the program lends the buffer.
    unsafe {
        try_recv::<F>(fd, start, size, 0).unwrap_or_else(|| {
            out_of_line(
                #[inline(always)]
                move || readv::<F>(fd, &vector(start, size), 1, 0, direct),
            )
        })
    }
}

/// `readv`, with the flags of `recvmsg`.
#[inline(always)]
pub unsafe fn readv<F: Frontend>(
    fd: RawFd,
    parts: *const iovec,
    count: usize,
    flags: c_int,
    direct: impl Direct,
) -> Result<usize> {
    F::cooperate(fd, flags)?;
    serve::<F>(
        fd,
        &direct,
        #[inline(always)]
        // SAFETY: the program lends the list.
        |call| unsafe {
            match Message::new(parts, count, 0, (null_mut(), 0)) {
                // Unlike `recv`, an empty `read` never looks at the socket.
                Some(mut sink) if sink.size() > 0 => {
                    tap::read(fd, parts, count, flags, recv::recv(call, &mut sink, flags, &direct).result())
                }
                _ => direct(),
            }
        },
    )
}

/// `preadv2` at the file's own position.
pub unsafe fn preadv2<F: Frontend>(
    fd: RawFd,
    parts: *const iovec,
    count: usize,
    flags: c_int,
    direct: impl Direct,
) -> Result<usize> {
    match message_flags(flags) {
        // SAFETY: the program lends the list.
        Some(flags) => unsafe { readv::<F>(fd, parts, count, flags, direct) },
        None => handover::one(fd, Reason::Feature).and_then(|()| direct()),
    }
}

/// `recvfrom`, and with no room for an address `recv`.
#[inline(always)]
pub unsafe fn recvfrom<F: Frontend>(
    fd: RawFd,
    start: *mut u8,
    size: usize,
    flags: c_int,
    (name, length): (*mut sockaddr, *mut socklen_t),
    direct: impl Direct,
) -> Result<usize> {
    // SAFETY: the program lends the buffer and the address.
    unsafe {
        if name.is_null()
            && let Some(result) = try_recv::<F>(fd, start, size, flags)
        {
            return result;
        }
        out_of_line(
            #[inline(always)]
            move || {
                F::cooperate(fd, flags)?;
                serve::<F>(
                    fd,
                    &direct,
                    #[inline(always)]
                    |call| {
                        let Some(flags) = stream_flags(fd, flags) else { return direct() };
                        // Bytes that are to be discarded need no buffer.
                        let part =
                            vector(if flags & MSG_TRUNC != 0 { ptr::dangling() } else { start }, size.min(MOST_BYTES));
                        let Some(mut sink) = Message::new(&part, 1, flags, (null_mut(), 0)) else { return direct() };
                        let received = recv::recv(call, &mut sink, flags, &direct);
                        if let Received::Emulated(Ok(count)) = received {
                            name_sender(fd, count, name, length)?;
                        }
                        tap::read(fd, &part, 1, flags, received.result())
                    },
                )
            },
        )
    }
}

/// # Safety
///
/// The program must lend `size` bytes at `start` for writing.
#[inline(always)]
unsafe fn try_recv<F: Frontend>(fd: RawFd, start: *mut u8, size: usize, flags: c_int) -> Option<Result<usize>> {
    if let Err(error) = F::cooperate(fd, flags) {
        return Some(Err(error));
    }
    if flags & !MSG_DONTWAIT != 0 || size as isize <= 0 || !probe::is_plain(start) {
        return None;
    }
    // SAFETY: the caller answers for the buffer.
    recv::try_recv(&Call::<F>::begin(fd)?, unsafe { Window::new(start, size) }, flags != 0)
}

/// The flags as this socket takes them, or `None` for a read that is not of the stream.
#[inline(always)]
pub(crate) fn stream_flags(fd: RawFd, flags: c_int) -> Option<c_int> {
    const TCP_ONLY: c_int = MSG_TRUNC | MSG_ERRQUEUE;
    let is_unix =
        || use_connection(fd, |connection| connection.has_rings() && connection.kind() == Kind::Unix) == Some(true);
    let flags = if flags & TCP_ONLY != 0 && is_unix() { flags & !TCP_ONLY } else { flags };
    (flags & (MSG_OOB | MSG_ERRQUEUE) == 0).then_some(flags)
}

/// Whether the kernel refuses a `recvmsg` before it looks at the socket.
///
/// # Safety
///
/// The program must lend the message.
#[inline(always)]
pub(crate) unsafe fn is_refused(message: *const libc::msghdr, flags: c_int) -> bool {
    /// The kernel's own mark for a call from a 32-bit program.
    const MSG_CMSG_COMPAT: c_int = c_int::MIN;
    // SAFETY: the caller answers for it, and it is probed first.
    let has_negative_length = || unsafe { !(*message).msg_name.is_null() && ((*message).msg_namelen as c_int) < 0 };
    flags & MSG_CMSG_COMPAT != 0 || !probe::is_readable(message, 1) || has_negative_length()
}

/// TCP gives no address with its bytes. A Unix socket gives the sender's, if it has one. As in the kernel, a bad pointer or
/// length fails the read after it has taken its bytes.
///
/// # Safety
///
/// The program must lend both for writing.
#[inline(always)]
pub(crate) unsafe fn name_sender(fd: RawFd, count: usize, name: *mut sockaddr, length: *mut socklen_t) -> Result<()> {
    #[inline(never)]
    unsafe fn write_name(fd: RawFd, count: usize, name: *mut sockaddr, length: *mut socklen_t) -> Result<()> {
        let is_unix = count > 0 && with_connection(fd, |connection| connection.kind()) == Some(Kind::Unix);
        let (mut sender, mut size) = ([0u8; size_of::<libc::sockaddr_storage>()], size_of::<libc::sockaddr_storage>());
        // SAFETY: the kernel writes at most `size` bytes, and the first half of `size`. The caller answers for the rest,
        // each of which is probed before it is used.
        unsafe {
            let arguments = [fd as usize, sender.as_mut_ptr() as usize, &raw mut size as usize];
            if !is_unix || syscall(libc::SYS_getpeername, arguments).is_err() || size <= size_of::<libc::sa_family_t>()
            {
                size = 0;
            }
            if !probe::is_writable(length, 1) {
                return Err(Errno::FAULT);
            }
            let room = usize::try_from(length.read_unaligned() as c_int).map_err(|_| Errno::INVAL)?.min(size);
            if !probe::is_writable(name.cast::<u8>(), room) {
                return Err(Errno::FAULT);
            }
            name.cast::<u8>().copy_from_nonoverlapping(sender.as_ptr(), room);
            length.write_unaligned(size as socklen_t);
        }
        Ok(())
    }
    // SAFETY: the caller answers for them.
    if name.is_null() { Ok(()) } else { unsafe { write_name(fd, count, name, length) } }
}

/// The `MSG_` flags that `RWF_` flags amount to on a socket, if they amount to any.
fn message_flags(flags: c_int) -> Option<c_int> {
    const IGNORED: c_int = libc::RWF_HIPRI | libc::RWF_DSYNC | libc::RWF_SYNC | libc::RWF_APPEND;
    (flags & !(IGNORED | libc::RWF_NOWAIT) == 0).then_some(if flags & libc::RWF_NOWAIT != 0 { MSG_DONTWAIT } else { 0 })
}

/// Runs `emulate` if the number names a socket that this thread may use, and otherwise the program's own call.
#[inline(always)]
pub(crate) fn serve<F: Frontend>(
    fd: RawFd,
    direct: &(impl Direct + ?Sized),
    emulate: impl FnOnce(&Call<F>) -> Result<usize>,
) -> Result<usize> {
    let entry = table::get(fd);
    if entry.get::<Socket>().is_some() {
        match Call::begin(fd) {
            Some(call) => return emulate(&call),
            None => handover::one(fd, Reason::Escaped)?,
        }
    } else if entry.is_internal() && !thread::current().is_vfork_child() {
        return Err(Errno::BADF);
    }
    thread::current().invalidate_poll_cache();
    direct()
}

/// Runs `body` on the connection that a number names, if this thread may. It counts as using the connection.
pub(crate) fn use_connection<T>(fd: RawFd, body: impl FnOnce(&mut Connection<'_, Socket>) -> T) -> Option<T> {
    thread::try_critical(|| Some(body(&mut Socket::lock_number(fd)?.for_call().connection())))
}

/// Like [`use_connection`], for bookkeeping that does not count as use.
pub(crate) fn with_connection<T>(fd: RawFd, body: impl FnOnce(&mut Connection<'_, Socket>) -> T) -> Option<T> {
    thread::try_critical(|| Some(body(&mut Socket::lock_number(fd)?.connection())))
}

/// Keeps a slow path's frame and registers out of the fast one's.
#[inline(never)]
fn out_of_line<T>(body: impl FnOnce() -> T) -> T {
    body()
}
