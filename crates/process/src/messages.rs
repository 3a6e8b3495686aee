//! `sendmsg`, `recvmsg` and their plural forms.

use core::ffi::{c_int, c_uint};
use core::slice;

use libc::{MSG_CMSG_CLOEXEC, MSG_CTRUNC, MSG_DONTWAIT, MSG_WAITFORONE, mmsghdr, msghdr, timespec};
use tollfree_socket::buffers::{Message, Source, Vectors};
use tollfree_socket::recv::{self, Received};
use tollfree_sys::{Errno, RawFd, Result, clock, probe};

use crate::frontend::{Call, Frontend};
use crate::io::{self, Direct, KERNEL_ONLY, use_connection};
use crate::{passing, table, tap, thread};

/// Whether a `sendmsg` or `recvmsg` is on a socket in the table, or may pass descriptors.
#[inline(always)]
pub unsafe fn matters(fd: RawFd, message: *const msghdr) -> bool {
    // SAFETY: the program lends the message.
    table::has_been_used()
        && probe::is_readable(message, 1)
        && (table::contains(fd) || unsafe { (*message).msg_controllen } > 0)
}

/// `sendmsg`.
pub unsafe fn sendmsg<F: Frontend>(fd: RawFd, message: &msghdr, flags: c_int) -> Result<usize> {
    let is_plain = message.msg_controllen == 0 && (message.msg_name.is_null() || message.msg_namelen == 0);
    let kernel_only = if is_plain { 0 } else { KERNEL_ONLY };
    // SAFETY: the program lends the message.
    unsafe {
        passing::send::<F>(fd, message, |message| {
            let direct = || F::sendmsg(fd, message, flags);
            io::writev::<F>(fd, message.msg_iov, message.msg_iovlen, flags | kernel_only, direct)
        })
    }
}

/// `sendmmsg`. As in the kernel, a short message is the last, and an error after the first is dropped.
pub unsafe fn sendmmsg<F: Frontend>(
    fd: RawFd,
    messages: *mut mmsghdr,
    count: c_uint,
    flags: c_int,
    direct: impl Direct,
) -> Result<usize> {
    // SAFETY: the program lends the messages.
    unsafe {
        let messages = slice::from_raw_parts_mut(messages, count.min(1024) as usize);
        if !table::contains(fd) {
            thread::current().invalidate_poll_cache();
            return messages
                .iter()
                .try_for_each(|message| passing::hand_over_all(&message.msg_hdr))
                .and_then(|()| direct());
        }
        for (done, mmsghdr { msg_hdr: message, msg_len }) in messages.iter_mut().enumerate() {
            let sent =
                if probe::is_readable(message, 1) { sendmsg::<F>(fd, message, flags) } else { Err(Errno::FAULT) };
            match sent.and_then(|length| store(msg_len, length as c_uint)) {
                Ok(()) => {}
                Err(error) => return if done == 0 { Err(error) } else { Ok(done) },
            }
            if Vectors::new(message.msg_iov, message.msg_iovlen)
                .is_some_and(|vectors| (*msg_len as usize) < vectors.size())
            {
                return Ok(done + 1);
            }
        }
        Ok(messages.len())
    }
}

/// # Safety
///
/// The program must lend the place for writing.
unsafe fn store<T>(place: *mut T, value: T) -> Result<()> {
    // SAFETY: the caller answers for it.
    if unsafe { probe::write(place, value) } { Ok(()) } else { Err(Errno::FAULT) }
}

/// `recvmsg`.
pub unsafe fn recvmsg<F: Frontend>(
    fd: RawFd,
    message: *mut msghdr,
    flags: c_int,
    direct: impl Direct,
) -> Result<usize> {
    F::cooperate(fd, flags)?;
    // SAFETY: the program lends the message, and has just got the descriptors in it.
    unsafe {
        let count = io::serve::<F>(fd, &direct, |call| receive(call, fd, message, flags, &direct))?;
        passing::received(fd, &*message, flags);
        Ok(count)
    }
}

/// `recvmmsg`. `one` is `recvmsg`. As in the kernel, the time-out is looked at only between messages.
pub unsafe fn recvmmsg<F: Frontend>(
    fd: RawFd,
    (messages, count): (*mut mmsghdr, c_uint),
    flags: c_int,
    timeout: *mut timespec,
    direct: impl Direct,
    one: impl Fn(*mut msghdr, c_int) -> Result<usize>,
) -> Result<usize> {
    F::cooperate(fd, flags)?;
    // SAFETY: the program lends the messages and the time-out, and has just got the descriptors in them.
    unsafe {
        let received = io::serve::<F>(fd, &direct, |call| {
            if !probe::is_null_or_readable(timeout) {
                return direct();
            }
            let deadline = clock::now().saturating_add(clock::from_timespec(timeout.as_ref()).ok_or(Errno::INVAL)?);
            for done in 0..count as usize {
                let dont_wait = if done > 0 && flags & MSG_WAITFORONE != 0 { MSG_DONTWAIT } else { 0 };
                let (message, flags) = (&raw mut (*messages.add(done)).msg_hdr, flags & !MSG_WAITFORONE | dont_wait);
                let received = receive(call, fd, message, flags, &|| one(message, flags));
                match received.and_then(|length| store(&raw mut (*messages.add(done)).msg_len, length as c_uint)) {
                    Ok(()) => {}
                    Err(error) if done == 0 => return Err(error),
                    Err(error) => {
                        use_connection(fd, |connection| connection.defer(error));
                        return Ok(done);
                    }
                }
                if let Some(left) = clock::remaining(deadline) {
                    store(timeout, left)?;
                    if (left.tv_sec, left.tv_nsec) == (0, 0) {
                        return Ok(done + 1);
                    }
                }
            }
            Ok(count as usize)
        })?;
        (0..received).for_each(|index| passing::received(fd, &(*messages.add(index)).msg_hdr, flags));
        Ok(received)
    }
}

/// # Safety
///
/// The message must be valid for `recvmsg`.
unsafe fn receive<F: Frontend>(
    call: &Call<F>,
    fd: RawFd,
    message: *mut msghdr,
    flags: c_int,
    direct: &dyn Direct,
) -> Result<usize> {
    // SAFETY: the caller answers for it.
    let Some(flags) = io::stream_flags(fd, flags).filter(|_| !unsafe { io::is_refused(message, flags) }) else {
        return direct();
    };
    // SAFETY: the caller answers for it.
    unsafe {
        let msghdr { msg_iov, msg_iovlen, msg_control, msg_controllen, .. } = *message;
        let Some(mut sink) = Message::new(msg_iov, msg_iovlen, flags, (msg_control.cast(), msg_controllen)) else {
            return direct();
        };
        if msg_controllen > 0 {
            io::with_connection(fd, |connection| connection.show_launched());
        }
        let received = recv::recv(call, &mut sink, flags, direct);
        if let Received::Emulated(Ok(count)) = received {
            io::name_sender(fd, count, (*message).msg_name.cast(), &raw mut (*message).msg_namelen)?;
            if sink.drops_kernel_control {
                use_connection(fd, |connection| connection.report_remaining(&mut sink));
            }
            store(&raw mut (*message).msg_controllen, sink.control_length)?;
            let truncated = if sink.control_truncated { MSG_CTRUNC } else { 0 };
            store(&raw mut (*message).msg_flags, flags & MSG_CMSG_CLOEXEC | truncated)?;
        }
        tap::read(fd, msg_iov, msg_iovlen, flags, received.result())
    }
}
