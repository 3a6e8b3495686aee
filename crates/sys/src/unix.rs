//! What every handshake is made of: Unix sockets with abstract names, the caller's credentials, and passed descriptors.

#![allow(unsafe_code)] // It lays out and reads control messages.

use core::{fmt, iter, mem};

use libc::{cmsghdr, iovec, msghdr};
use rustix::net::{self, AddressFamily, SocketAddrUnix, SocketFlags, SocketType};

use crate::fd::Owned;
use crate::text::{self, read_text};
use crate::{Errno, Kernel, Linux, RawFd, Result};

/// The most descriptors in one message of ours.
pub const MOST_FDS: usize = 4;

/// Room for them, and for the credentials that a socket's owner may have asked for with each message.
type Control = [usize; rustix::cmsg_space!(ScmCredentials(1), ScmRights(MOST_FDS)).div_ceil(size_of::<usize>())];

/// A stream socket that does not block, and is closed by `exec`.
pub fn socket() -> Result<Owned> {
    let flags = SocketFlags::CLOEXEC | SocketFlags::NONBLOCK;
    net::socket_with(AddressFamily::UNIX, SocketType::STREAM, flags, None).map(Owned::from)
}

/// Two connected stream sockets that block, and are closed by `exec`.
pub fn pair() -> Result<(Owned, Owned)> {
    let (near, far) = net::socketpair(AddressFamily::UNIX, SocketType::STREAM, SocketFlags::CLOEXEC, None)?;
    Ok((near.into(), far.into()))
}

/// Accepts a connection that is like a new [`socket`].
pub fn accept(listener: &Owned) -> Result<Owned> {
    net::accept_with(listener, SocketFlags::CLOEXEC | SocketFlags::NONBLOCK).map(Owned::from)
}

/// An abstract name of at most 107 bytes. It needs no file and dies with its socket, but anyone can take it.
pub fn abstract_name(name: fmt::Arguments<'_>) -> Result<SocketAddrUnix> {
    SocketAddrUnix::new_abstract_name(text::format(&mut [0; 107], name))
}

/// The process at the other end of a Unix socket, as this process's namespaces name it.
#[derive(Clone, Copy, Debug, Default)]
pub struct Credentials {
    /// Zero if it is outside this pid namespace.
    pub pid: u32,
    /// See [`is_unmapped`].
    pub uid: u32,
    /// Its group.
    pub gid: u32,
}

/// `SO_PEERCRED`.
pub fn credentials(socket: RawFd) -> Result<Credentials> {
    Linux.option(socket, libc::SOL_SOCKET, libc::SO_PEERCRED).map(|[pid, uid, gid]| Credentials { pid, uid, gid })
}

/// Every user that this namespace cannot name shows as the overflow id, so that id proves nothing unless all are named.
pub fn is_unmapped(uid: u32) -> bool {
    let mut text = [0; 128];
    let overflow = read_text(c"/proc/sys/kernel/overflowuid", &mut text).and_then(|id| id.trim().parse().ok());
    uid == overflow.unwrap_or(65534)
        && read_text(c"/proc/self/uid_map", &mut text)
            .is_none_or(|map| map.split_ascii_whitespace().nth(2) != Some("4294967295"))
}

/// A message with these buffers, and no address or control data.
#[inline]
pub fn message(parts: *const iovec, count: usize) -> msghdr {
    // SAFETY: all zeros is a valid `msghdr`.
    let mut message: msghdr = unsafe { mem::zeroed() };
    (message.msg_iov, message.msg_iovlen) = (parts.cast_mut(), count as _);
    message
}

/// Sends bytes and up to [`MOST_FDS`] descriptors without waiting. There is a control message even if there are none.
pub fn send_fds(kernel: &impl Kernel, socket: RawFd, bytes: &[u8], fds: &[RawFd]) -> Result<usize> {
    if fds.len() > MOST_FDS {
        return Err(Errno::INVAL);
    }
    let part = iovec { iov_base: bytes.as_ptr().cast_mut().cast(), iov_len: bytes.len() };
    let (mut message, mut control, size) = (message(&part, 1), Control::default(), size_of_val(fds) as u32);
    // SAFETY: `control` is aligned and has room for the descriptors. The message points only at what outlives the call.
    unsafe {
        (message.msg_control, message.msg_controllen) = (control.as_mut_ptr().cast(), libc::CMSG_SPACE(size) as _);
        let header = libc::CMSG_FIRSTHDR(&message);
        ((*header).cmsg_level, (*header).cmsg_type) = (libc::SOL_SOCKET, libc::SCM_RIGHTS);
        (*header).cmsg_len = libc::CMSG_LEN(size) as _;
        libc::CMSG_DATA(header).copy_from_nonoverlapping(fds.as_ptr().cast(), size as usize);
        let flags = (libc::MSG_DONTWAIT | libc::MSG_NOSIGNAL) as usize;
        kernel.syscall(libc::SYS_sendmsg, [socket as usize, &raw const message as usize, flags])
    }
}

/// What [`receive_fds`] got.
#[derive(Debug)]
pub struct Received {
    /// How many bytes.
    pub length: usize,
    /// The first descriptors, in order. Any others have been closed.
    pub fds: [Option<Owned>; MOST_FDS],
    /// Whether the kernel dropped some, as it does when the process has no number for them.
    pub truncated: bool,
}

/// Receives bytes and descriptors without waiting.
pub fn receive_fds(kernel: &impl Kernel, socket: RawFd, buffer: &mut [u8]) -> Result<Received> {
    receive_fds_with(kernel, socket, buffer, 0)
}

/// The same, with more flags.
pub fn receive_fds_with(kernel: &impl Kernel, socket: RawFd, buffer: &mut [u8], flags: i32) -> Result<Received> {
    let part = iovec { iov_base: buffer.as_mut_ptr().cast(), iov_len: buffer.len() };
    let (mut message, mut control) = (message(&part, 1), Control::default());
    (message.msg_control, message.msg_controllen) = (control.as_mut_ptr().cast(), size_of_val(&control) as _);
    let flags = (flags | libc::MSG_DONTWAIT | libc::MSG_CMSG_CLOEXEC) as usize;
    // SAFETY: the message points only at what outlives the call. Nothing else has seen the descriptors that it brings.
    unsafe {
        let length = kernel.syscall(libc::SYS_recvmsg, [socket as usize, &raw mut message as usize, flags])?;
        let mut passed = rights(&message).map(|fd| Owned::from_raw(fd));
        let fds = core::array::from_fn(|_| passed.next());
        passed.for_each(drop);
        Ok(Received { length, fds, truncated: message.msg_flags & libc::MSG_CTRUNC != 0 })
    }
}

/// Each descriptor that a message passes with `SCM_RIGHTS`.
///
/// # Safety
///
/// The message's control data must be readable for as long as the result is used.
pub unsafe fn rights(message: &msghdr) -> impl Iterator<Item = RawFd> {
    // SAFETY: the caller answers for it, and each place lies within the control data.
    unsafe { rights_in_place(message).map(|place| place.read_unaligned()) }
}

/// Where each of them lies.
///
/// # Safety
///
/// As for [`rights`].
pub unsafe fn rights_in_place(message: &msghdr) -> impl Iterator<Item = *mut RawFd> {
    let end = (message.msg_control as usize).saturating_add(message.msg_controllen);
    let present = |header: *mut cmsghdr| (!header.is_null()).then_some(header);
    // SAFETY: libc's macros give only headers that lie within the control data, and each length is cut to its end.
    unsafe {
        let next = move |&header: &*mut cmsghdr| present(libc::CMSG_NXTHDR(message, header));
        iter::successors(present(libc::CMSG_FIRSTHDR(message)), next).flat_map(move |header| {
            let (first, part) = (libc::CMSG_DATA(header).cast::<RawFd>(), header.read_unaligned());
            let has_rights = (part.cmsg_level, part.cmsg_type) == (libc::SOL_SOCKET, libc::SCM_RIGHTS);
            let bytes = (header as usize).saturating_add(part.cmsg_len).min(end).saturating_sub(first as usize);
            let count = if has_rights { bytes / size_of::<RawFd>() } else { 0 };
            (0..count).map(move |index| first.add(index))
        })
    }
}
