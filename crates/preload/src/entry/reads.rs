//! The read family.

use std::ffi::{c_int, c_uint, c_void};
use std::ptr::null_mut;

use libc::{
    MSG_CMSG_CLOEXEC, MSG_CTRUNC, MSG_DONTWAIT, MSG_ERRQUEUE, MSG_OOB, MSG_TRUNC, MSG_WAITFORONE, iovec, mmsghdr,
    msghdr, off_t, sockaddr, socklen_t, timespec,
};
use rustix::io::{Errno, Result};
use tollfree_mem::clock;
use tollfree_observe::Reason;
use tollfree_socket::buffers::{Message, Sink, Vectors};

use super::rights::descriptors_in;
use super::writes::{message_flags, vector};
use super::{after_hand_back, checked, finish, known, on_connection, out_of_line, use_stream, with_stream};
use crate::descriptors::{Kind, opened};
use crate::receive::{Received, receive};
use crate::redirect::{self, sockets};
use crate::{quick, sleep};

entries! {
    #[patched]
    fn read(fd: c_int, buffer: *mut c_void, size: usize) -> isize, when known(fd),
        parks redirect::transfer(false, fd, &vector(buffer, size), 1, || next!()) =>
        quickly(fd, buffer, size, 0, move || read_vectors(fd, &vector(buffer, size), 1, 0, || real!()));
    fn __read(fd: c_int, buffer: *mut c_void, size: usize) -> isize => read(fd, buffer, size);
    fn __read_chk(fd: c_int, buffer: *mut c_void, size: usize, room: usize) -> isize, when size <= room =>
        read(fd, buffer, size);
    #[patched]
    fn readv(fd: c_int, parts: *const iovec, count: c_int) -> isize, when known(fd),
        parks redirect::transfer(false, fd, parts, count, || next!()) =>
        read_vectors(fd, parts, count as usize, 0, || real!());
    #[patched_only]
    fn preadv2(fd: c_int, parts: *const iovec, count: c_int, offset: off_t, flags: c_int) -> isize,
        when known(fd) && offset == -1 => match message_flags(flags) {
            Some(flags) => read_vectors(fd, parts, count as usize, flags, || real!()),
            None => after_hand_back(fd, Reason::Feature, || real!()),
        };
    #[patched]
    fn recv(fd: c_int, buffer: *mut c_void, size: usize, flags: c_int) -> isize, when known(fd),
        parks sockets::receive(fd, vector(buffer, size), flags, null_mut(), null_mut()) => {
            let nameless = (null_mut(), null_mut());
            quickly(fd, buffer, size, flags, move || receive_from(fd, vector(buffer, size), flags, nameless, || real!()))
        };
    fn __recv_chk(fd: c_int, buffer: *mut c_void, size: usize, room: usize, flags: c_int) -> isize,
        when size <= room => recv(fd, buffer, size, flags);
    #[patched]
    fn recvfrom(
        fd: c_int, buffer: *mut c_void, size: usize, flags: c_int, name: *mut sockaddr, length: *mut socklen_t
    ) -> isize, when known(fd),
        parks sockets::receive(fd, vector(buffer, size), flags, name, length) => receive_from(fd, vector(buffer, size), flags, (name, length), || real!());
    fn __recvfrom_chk(
        fd: c_int, buffer: *mut c_void, size: usize, room: usize, flags: c_int, name: *mut sockaddr,
        length: *mut socklen_t
    ) -> isize, when size <= room => recvfrom(fd, buffer, size, flags, name, length);
    #[patched]
    fn recvmsg(fd: c_int, message: *mut msghdr, flags: c_int) -> isize,
        when !message.is_null() && (known(fd) || (*message).msg_controllen > 0),
        parks sockets::receive_message(fd, message, flags) => {
            let result = on_connection(fd, || real!(), || receive_message(fd, message, flags));
            if result >= 0 {
                enter_rights(&*message);
            }
            result
        };
    #[patched]
    fn recvmmsg(fd: c_int, messages: *mut mmsghdr, count: c_uint, flags: c_int, timeout: *mut timespec) -> c_int,
        when !messages.is_null(),
        parks sockets::elsewhere(fd, flags, || next!()) => {
            let result = on_connection(fd, || real!() as isize, || receive_messages(fd, messages, count, flags, timeout));
            (0..result).for_each(|index| enter_rights(&(*messages.offset(index)).msg_hdr));
            result as c_int
        };
}

/// Notes the descriptors that have just come with a message.
#[inline]
unsafe fn enter_rights(message: &msghdr) {
    descriptors_in(message).for_each(|fd| opened(fd, Kind::Other));
}

#[inline(always)]
unsafe fn quickly(fd: c_int, buffer: *mut c_void, size: usize, flags: c_int, fully: impl FnOnce() -> isize) -> isize {
    if let Err(error) = sockets::take_turns(fd, flags) {
        return finish(Err(error));
    }
    quick::read(fd, buffer.cast(), size, flags).map_or_else(|| out_of_line(fully), finish)
}

#[inline(always)]
unsafe fn read_vectors(
    fd: c_int,
    parts: *const iovec,
    count: usize,
    flags: c_int,
    direct: impl Fn() -> isize,
) -> isize {
    on_connection(fd, &direct, || {
        // Unlike `recv`, an empty `read` never looks at the socket.
        let sink = Vectors::for_message(parts, count).map(|vectors| Message::new(vectors, 0, (null_mut(), 0)));
        match sink.filter(|sink| sink.size() > 0) {
            Some(mut sink) => receive(fd, &mut sink, flags, || checked(&direct)).result(),
            None => checked(&direct),
        }
    })
}

/// The flags as this socket takes them, or `None` for a read that is not of the stream.
#[inline(always)]
fn stream_flags(fd: c_int, flags: c_int) -> Option<c_int> {
    const TCP_ONLY: c_int = MSG_TRUNC | MSG_ERRQUEUE;
    let unix = || use_stream(fd, |stream| stream.is_linked() && !stream.is_tcp()) == Some(true);
    Some(if flags & TCP_ONLY != 0 && unix() { flags & !TCP_ONLY } else { flags })
        .filter(|flags| flags & (MSG_OOB | MSG_ERRQUEUE) == 0)
}

#[inline(always)]
unsafe fn receive_from(
    fd: c_int,
    buffer: iovec,
    flags: c_int,
    (name, length): (*mut sockaddr, *mut socklen_t),
    direct: impl Fn() -> isize,
) -> isize {
    on_connection(fd, &direct, || {
        let Some(flags) = stream_flags(fd, flags) else { return checked(&direct) };
        // Bytes that are to be discarded need no buffer.
        let buffer = if flags & MSG_TRUNC != 0 { vector(std::ptr::dangling(), buffer.iov_len) } else { buffer };
        let Some(vectors) = Vectors::for_message(&buffer, 1) else { return checked(&direct) };
        let received = receive(fd, &mut Message::new(vectors, flags, (null_mut(), 0)), flags, || checked(&direct));
        if let Received::Emulated(Ok(count)) = received {
            name_the_sender(fd, count, name, length);
        }
        received.result()
    })
}

/// TCP gives no address with its bytes. A Unix socket gives the sender's, if it has one.
#[inline(always)]
unsafe fn name_the_sender(fd: c_int, count: usize, name: *mut sockaddr, length: *mut socklen_t) {
    if name.is_null() || length.is_null() {
        return;
    }
    let unix = count > 0 && with_stream(fd, |stream| stream.is_tcp()) == Some(false);
    let named = unix && checked(|| libc::getpeername(fd, name, length) as isize).is_ok();
    if !named || *length as usize <= size_of::<libc::sa_family_t>() {
        *length = 0;
    }
}

unsafe fn receive_message(fd: c_int, message: *mut msghdr, flags: c_int) -> Result<usize> {
    let direct = || checked(|| recvmsg::real(fd, message, flags));
    let Some((vectors, flags)) =
        Vectors::for_message((*message).msg_iov, (*message).msg_iovlen).zip(stream_flags(fd, flags))
    else {
        return direct();
    };
    let mut sink = Message::new(vectors, flags, ((*message).msg_control.cast(), (*message).msg_controllen));
    let received = receive(fd, &mut sink, flags, direct);
    if let Received::Emulated(Ok(count)) = received {
        name_the_sender(fd, count, (*message).msg_name.cast(), &raw mut (*message).msg_namelen);
        if sink.drops_kernel_control {
            use_stream(fd, |stream| stream.report_remaining(&mut sink));
        }
        (*message).msg_controllen = sink.control_length;
        (*message).msg_flags = flags & MSG_CMSG_CLOEXEC | if sink.control_truncated { MSG_CTRUNC } else { 0 };
    }
    received.result()
}

/// As in the kernel, the time-out is looked at only between messages.
unsafe fn receive_messages(
    fd: c_int,
    messages: *mut mmsghdr,
    count: c_uint,
    flags: c_int,
    timeout: *mut timespec,
) -> Result<usize> {
    let deadline = clock::now().saturating_add(sleep::length(timeout.as_ref()).ok_or(Errno::INVAL)?);
    for done in 0..count as usize {
        let message = messages.add(done);
        let hurry = if done > 0 && flags & MSG_WAITFORONE != 0 { MSG_DONTWAIT } else { 0 };
        match receive_message(fd, &raw mut (*message).msg_hdr, flags & !MSG_WAITFORONE | hurry) {
            Ok(length) => (*message).msg_len = length as c_uint,
            Err(error) if done == 0 => return Err(error),
            Err(error) => {
                use_stream(fd, |stream| stream.defer(error));
                return Ok(done);
            }
        }
        if let Some((timeout, left)) = timeout.as_mut().zip(sleep::remaining(deadline)) {
            *timeout = left;
            if (left.tv_sec, left.tv_nsec) == (0, 0) {
                return Ok(done + 1);
            }
        }
    }
    Ok(count as usize)
}
