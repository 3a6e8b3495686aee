//! The write family.

use std::ffi::{c_int, c_uint, c_void};

use libc::{
    MSG_DONTWAIT, MSG_EOR, MSG_MORE, MSG_NOSIGNAL, MSG_OOB, iovec, mmsghdr, msghdr, off_t, sockaddr, socklen_t,
};
use rustix::io::Result;
use tollfree_observe::Reason;
use tollfree_socket::buffers::{Bytes, EMPTY_WINDOW, Source, Vectors};
use tollfree_socket::sys;

use super::rights::descriptors_in;
use super::{after, checked, fail, finish_int, known_or_disturb, on_connection, use_stream};
use crate::redirect::{self, sockets};
use crate::send::{send as send_from, send_through_kernel};
use crate::{hand_back, quick};

/// The flags that mean the same to a ring as to the kernel.
const RING_FLAGS: c_int = MSG_DONTWAIT | MSG_NOSIGNAL | MSG_MORE | MSG_EOR;
/// Stands among the flags for anything else that only the kernel can do.
const KERNEL_ONLY: c_int = c_int::MIN;

entries! {
    #[patched]
    fn write(fd: c_int, buffer: *const c_void, size: usize) -> isize, when known_or_disturb(fd),
        parks redirect::transfer(true, fd, &vector(buffer, size), 1, || next!()) =>
        write_bytes(fd, buffer, size, 0, move || real!());
    fn __write(fd: c_int, buffer: *const c_void, size: usize) -> isize => write(fd, buffer, size);
    #[patched]
    fn writev(fd: c_int, parts: *const iovec, count: c_int) -> isize, when known_or_disturb(fd),
        parks redirect::transfer(true, fd, parts, count, || next!()) =>
        write_vectors(fd, parts, count as usize, 0, || real!());
    #[patched_only]
    fn pwritev2(fd: c_int, parts: *const iovec, count: c_int, offset: off_t, flags: c_int) -> isize,
        when known_or_disturb(fd) && offset == -1 =>
        write_vectors(fd, parts, count as usize, message_flags(flags).unwrap_or(KERNEL_ONLY), || real!());
    #[patched]
    fn send(fd: c_int, buffer: *const c_void, size: usize, flags: c_int) -> isize, when known_or_disturb(fd),
        parks sockets::send(fd, vector(buffer, size), flags, std::ptr::null(), 0) =>
        write_bytes(fd, buffer, size, flags, move || real!());
    fn __send(fd: c_int, buffer: *const c_void, size: usize, flags: c_int) -> isize =>
        send(fd, buffer, size, flags);
    #[patched]
    fn sendto(
        fd: c_int, buffer: *const c_void, size: usize, flags: c_int, name: *const sockaddr, length: socklen_t
    ) -> isize, when known_or_disturb(fd),
        parks sockets::send(fd, vector(buffer, size), flags, name, length) =>
        write_bytes(fd, buffer, size, flags | if name.is_null() { 0 } else { KERNEL_ONLY }, || real!());
    #[patched]
    fn sendmsg(fd: c_int, message: *const msghdr, flags: c_int) -> isize,
        when !message.is_null() && (known_or_disturb(fd) || (*message).msg_controllen > 0),
        parks sockets::send_message(fd, message, flags) =>
        send_message(fd, message, flags);
    #[patched]
    fn sendmmsg(fd: c_int, messages: *mut mmsghdr, count: c_uint, flags: c_int) -> c_int, when !messages.is_null(),
        parks sockets::elsewhere(fd, flags, || next!()) => {
        let list = std::slice::from_raw_parts_mut(messages, count.min(1024) as usize);
        match known_or_disturb(fd) {
            true => finish_int(send_messages(fd, list, flags)),
            false => after(list.iter().try_for_each(|message| hand_back_rights(&message.msg_hdr)), || real!()),
        }
    };
}

/// The `MSG_` flags that `RWF_` flags amount to on a socket, if they amount to any.
pub fn message_flags(flags: c_int) -> Option<c_int> {
    const IGNORED: c_int = libc::RWF_HIPRI | libc::RWF_DSYNC | libc::RWF_SYNC | libc::RWF_APPEND;
    (flags & !(IGNORED | libc::RWF_NOWAIT) == 0).then_some(if flags & libc::RWF_NOWAIT != 0 { MSG_DONTWAIT } else { 0 })
}

#[inline(always)]
pub fn vector(buffer: *const c_void, size: usize) -> iovec {
    iovec { iov_base: buffer.cast_mut(), iov_len: size }
}

pub fn through_kernel(fd: c_int, more: bool, direct: impl Fn() -> isize) -> isize {
    on_connection(fd, &direct, || send_through_kernel(fd, more, || checked(&direct)))
}

#[inline(always)]
unsafe fn write_bytes(
    fd: c_int,
    buffer: *const c_void,
    size: usize,
    flags: c_int,
    direct: impl Fn() -> isize,
) -> isize {
    if let Err(error) = sockets::take_turns(fd, flags) {
        return super::finish(Err(error));
    }
    let plain = flags & !RING_FLAGS == 0 && !buffer.is_null();
    match plain.then(|| quick::write(fd, &Bytes::new(buffer.cast(), size))).flatten() {
        Some(count) => count as isize,
        None => write_fully(fd, Vectors::new(&vector(buffer, size), 1), flags, &direct),
    }
}

#[inline(always)]
unsafe fn write_vectors(
    fd: c_int,
    parts: *const iovec,
    count: usize,
    flags: c_int,
    direct: impl Fn() -> isize,
) -> isize {
    if let Err(error) = sockets::take_turns(fd, flags) {
        return super::finish(Err(error));
    }
    let vectors = Vectors::new(parts, count);
    match vectors.filter(|_| flags & !RING_FLAGS == 0).and_then(|vectors| quick::write(fd, &vectors)) {
        Some(count) => count as isize,
        None => write_fully(fd, vectors, flags, &direct),
    }
}

#[inline(never)]
unsafe fn write_fully(fd: c_int, vectors: Option<Vectors<'_>>, flags: c_int, direct: &dyn Fn() -> isize) -> isize {
    match vectors {
        Some(vectors) if flags & !RING_FLAGS == 0 && vectors.size() > 0 => on_connection(fd, direct, || {
            let rest = |socket: &dyn Fn() -> c_int, done, flags| send_rest(socket, &vectors, done, flags);
            send_from(fd, &vectors, flags, || checked(direct), rest)
        }),
        _ => {
            if flags & MSG_OOB != 0 {
                // An urgent byte leaves the stream, so the two ends' counts would never agree again.
                use_stream(fd, |stream| stream.leave(Reason::Feature));
            }
            through_kernel(fd, flags & MSG_MORE != 0, direct)
        }
    }
}

/// Sends what follows the first `start` bytes through the kernel.
#[cold]
unsafe fn send_rest(
    socket: &dyn Fn() -> c_int,
    vectors: &Vectors<'_>,
    start: usize,
    mut flags: c_int,
) -> Result<usize> {
    let (mut window, mut message, mut sent) = (EMPTY_WINDOW, sys::empty_message(), 0);
    loop {
        let (used, size) = vectors.describe(start + sent, vectors.size() - start - sent, &mut window);
        (message.msg_iov, message.msg_iovlen) = (window.as_mut_ptr(), used);
        match checked(|| sendmsg::real(socket(), &message, flags)) {
            Ok(count) if count == size && start + sent + count < vectors.size() => sent += count,
            Ok(count) => return Ok(sent + count),
            Err(error) => return if sent > 0 { Ok(sent) } else { Err(error) },
        }
        flags |= MSG_NOSIGNAL;
    }
}

/// Hands back each descriptor that a message passes to another process.
unsafe fn hand_back_rights(message: &msghdr) -> Result<()> {
    descriptors_in(message).try_for_each(|fd| hand_back::one(fd, Reason::Escaped))
}

unsafe fn send_message(fd: c_int, message: *const msghdr, flags: c_int) -> isize {
    let (direct, message) = (|| sendmsg::real(fd, message, flags), &*message);
    if let Err(error) = hand_back_rights(message) {
        return fail(error);
    }
    let plain = message.msg_controllen == 0 && (message.msg_name.is_null() || message.msg_namelen == 0);
    write_vectors(fd, message.msg_iov, message.msg_iovlen, flags | if plain { 0 } else { KERNEL_ONLY }, direct)
}

/// As in the kernel, a short message is the last, and an error after the first is dropped.
unsafe fn send_messages(fd: c_int, messages: &mut [mmsghdr], flags: c_int) -> Result<usize> {
    for (done, message) in messages.iter_mut().enumerate() {
        let header = &message.msg_hdr;
        let length = match checked(|| send_message(fd, header, flags)) {
            Err(error) if done == 0 => return Err(error),
            Err(_) => return Ok(done),
            Ok(length) => length,
        };
        message.msg_len = length as c_uint;
        if Vectors::new(header.msg_iov, header.msg_iovlen).is_some_and(|vectors| length < vectors.size()) {
            return Ok(done + 1);
        }
    }
    Ok(messages.len())
}
