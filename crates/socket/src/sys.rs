//! Small questions to the kernel. None of them allocates or touches `errno`, and only `poll` can wait.

#![allow(unsafe_code)] // It makes system calls that rustix has no form of.

use std::io::{IoSlice, IoSliceMut};
use std::mem::MaybeUninit;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd, RawFd};
use std::{fmt, mem};

use rustix::io::Result;
use rustix::net::{
    AddressFamily, RecvAncillaryBuffer, RecvAncillaryMessage, RecvFlags, SendAncillaryBuffer, SendAncillaryMessage,
    SendFlags, SocketAddrUnix, SocketFlags, SocketType,
};
use tollfree_mem::arch::syscall;
use tollfree_mem::clock::{self, Nanos};
pub use tollfree_mem::text::{format, read_text};

/// Borrows a descriptor that the program or the host owns.
pub fn borrow(fd: RawFd) -> BorrowedFd<'static> {
    // SAFETY: no caller passes -1. The number is only handed to the kernel, which judges whether it is open.
    unsafe { BorrowedFd::borrow_raw(fd) }
}

/// Reads a socket option of plain integers. What the kernel does not fill in stays zero.
pub(crate) fn option<const N: usize>(socket: BorrowedFd<'_>, level: i32, name: i32) -> Result<[u32; N]> {
    let (mut value, mut size) = ([0; N], size_of::<[u32; N]>() as u32);
    let arguments = [number(socket), level as usize, name as usize, &raw mut value as usize, &raw mut size as usize];
    // SAFETY: the kernel writes at most `size` bytes to `value`.
    unsafe { syscall(libc::SYS_getsockopt, arguments)? };
    Ok(value)
}

/// Sets an integer option that a kernel may lack.
pub(crate) fn set_option(socket: BorrowedFd<'_>, level: i32, name: i32, value: i32) {
    let arguments = [number(socket), level as usize, name as usize, &raw const value as usize, size_of::<i32>()];
    // SAFETY: the kernel reads one integer.
    let _ = unsafe { syscall(libc::SYS_setsockopt, arguments) };
}

/// Gives `to` the value that an option of at most 16 bytes has on `from`, if it has that option.
pub(crate) fn copy_option(from: BorrowedFd<'_>, to: BorrowedFd<'_>, level: i32, name: i32) {
    let (mut value, mut size, level, name) = ([0u64; 2], 16u32, level as usize, name as usize);
    let value = &raw mut value as usize;
    // SAFETY: the kernel writes at most `size` bytes to `value`, and then reads as many as it wrote.
    let _ = unsafe {
        syscall(libc::SYS_getsockopt, [number(from), level, name, value, &raw mut size as usize])
            .and_then(|_| syscall(libc::SYS_setsockopt, [number(to), level, name, value, size as usize]))
    };
}

/// Moves the choice of who gets `SIGIO` and `SIGURG`, and as which signal, from one file to another.
pub(crate) fn move_owner(from: BorrowedFd<'_>, to: BorrowedFd<'_>) {
    const F_SETSIG: usize = 10;
    const F_GETSIG: usize = 11;
    const F_SETOWN_EX: usize = 15;
    const F_GETOWN_EX: usize = 16;
    let mut owner = [0i32; 2];
    // SAFETY: the two commands that take a pointer write and read two integers.
    let control = |fd, command, argument| unsafe { syscall(libc::SYS_fcntl, [number(fd), command, argument]) };
    let _ = control(from, F_GETSIG, 0).and_then(|signal| control(to, F_SETSIG, signal));
    let owner = &raw mut owner as usize;
    let _ = control(from, F_GETOWN_EX, owner).and_then(|_| control(to, F_SETOWN_EX, owner));
    let _ = control(from, libc::F_SETOWN as usize, 0);
}

pub(crate) fn number(fd: BorrowedFd<'_>) -> usize {
    std::os::fd::AsRawFd::as_raw_fd(&fd) as usize
}

/// The inode of an open file, or zero.
pub fn inode(fd: RawFd) -> u64 {
    rustix::fs::fstat(borrow(fd)).map_or(0, |status| status.st_ino)
}

/// The bytes in the kernel's receive queue.
pub fn queued(socket: BorrowedFd<'_>) -> usize {
    rustix::io::ioctl_fionread(socket).unwrap_or(0) as usize
}

/// What the send queue holds: on TCP the bytes that are not acknowledged, and on a Unix socket the memory of those that
/// are not read.
pub(crate) fn send_queue(socket: BorrowedFd<'_>) -> i64 {
    ask_integer(socket, libc::TIOCOUTQ).into()
}

/// Whether the next kernel byte is an urgent one.
pub(crate) fn at_mark(socket: BorrowedFd<'_>) -> bool {
    ask_integer(socket, SIOCATMARK) != 0
}

/// The answer to an `ioctl` that writes one integer, or zero.
fn ask_integer(socket: BorrowedFd<'_>, request: u64) -> i32 {
    let mut answer = 0i32;
    // SAFETY: both requests that come here write one integer.
    let _ = unsafe { syscall(libc::SYS_ioctl, [number(socket), request as usize, &raw mut answer as usize]) };
    answer
}

/// The `ioctl` behind `sockatmark`.
pub const SIOCATMARK: u64 = 0x8905;

/// The events of each descriptor, after waiting up to `timeout` for one. Negative descriptors have none.
pub fn poll<const N: usize>(wanted: [(RawFd, u32); N], timeout: Nanos) -> [u32; N] {
    let mut entries = wanted.map(|(fd, events)| libc::pollfd { fd, events: events as i16, revents: 0 });
    let mut timeout = clock::timespec(timeout);
    // SAFETY: the array has `N` entries. A failure leaves no events, which every caller takes as "not yet".
    let _ = unsafe { syscall(libc::SYS_ppoll, [&raw mut entries as usize, N, &raw mut timeout as usize]) };
    entries.map(|entry| u32::from(entry.revents as u16))
}

/// What `TCP_INFO` says of a connection's byte counts.
pub(crate) struct TcpCounts {
    pub established: bool,
    /// It is too high once a local firewall has refused a segment.
    pub written: i64,
    pub arrived: i64,
    pub unsent: i64,
    acknowledged: i64,
    segments_in_flight: u32,
}

/// The counts need Linux 4.19. On older kernels they read as zero, and no connection is promoted.
pub(crate) fn tcp_counts(socket: BorrowedFd<'_>) -> Result<TcpCounts> {
    let info = option::<54>(socket, libc::IPPROTO_TCP, libc::TCP_INFO)?;
    let wide = |offset: usize| i64::from(info[offset / 4]) | i64::from(info[offset / 4 + 1]) << 32;
    let (received, not_sent, sent, retransmitted) = (wide(128), i64::from(info[144 / 4]), wide(200), wide(208));
    let established = info[0] as u8 == ESTABLISHED;
    Ok(TcpCounts {
        established,
        written: sent - retransmitted + not_sent,
        arrived: received,
        unsent: not_sent,
        acknowledged: wide(120),
        segments_in_flight: info[24 / 4],
    })
}

/// The counts, and how much sequence space the socket's writes have used. `None` if acknowledgements keep coming.
pub(crate) fn tcp_written(socket: BorrowedFd<'_>) -> Option<(TcpCounts, i64)> {
    (0..3).find_map(|_| {
        let counts = tcp_counts(socket).ok()?;
        let pending = if counts.segments_in_flight == 0 { counts.unsent } else { send_queue(socket) };
        let steady = counts.segments_in_flight == 0 || tcp_counts(socket).ok()?.acknowledged == counts.acknowledged;
        let written = counts.acknowledged + pending;
        steady.then_some((counts, written))
    })
}

pub(crate) const ESTABLISHED: u8 = 1;

/// The process at the other end of a Unix socket, as this process's namespaces name it.
#[derive(Clone, Copy, Debug, Default)]
pub(crate) struct Credentials {
    /// Zero if it is outside this pid namespace.
    pub pid: u32,
    pub uid: u32,
    pub gid: u32,
}

pub(crate) fn credentials(socket: BorrowedFd<'_>) -> Result<Credentials> {
    option(socket, libc::SOL_SOCKET, libc::SO_PEERCRED).map(|[pid, uid, gid]| Credentials { pid, uid, gid })
}

pub(crate) fn unix_socket() -> Result<OwnedFd> {
    let flags = SocketFlags::CLOEXEC | SocketFlags::NONBLOCK;
    rustix::net::socket_with(AddressFamily::UNIX, SocketType::STREAM, flags, None)
}

pub(crate) fn unix_pair() -> Result<(OwnedFd, OwnedFd)> {
    rustix::net::socketpair(AddressFamily::UNIX, SocketType::STREAM, SocketFlags::CLOEXEC, None)
}

/// Sends bytes with one or two descriptors.
pub(crate) fn send_descriptors(socket: BorrowedFd<'_>, bytes: &[u8], descriptors: &[BorrowedFd<'_>]) -> Result<usize> {
    let mut space = [MaybeUninit::uninit(); rustix::cmsg_space!(ScmRights(2))];
    let mut control = SendAncillaryBuffer::new(&mut space);
    control.push(SendAncillaryMessage::ScmRights(descriptors));
    rustix::net::sendmsg(socket, &[IoSlice::new(bytes)], &mut control, SendFlags::NOSIGNAL | SendFlags::DONTWAIT)
}

/// Receives bytes, and the first descriptor that came with them.
pub(crate) fn receive_descriptor(socket: BorrowedFd<'_>, bytes: &mut [u8]) -> Result<(usize, Option<OwnedFd>)> {
    let mut space = [MaybeUninit::uninit(); rustix::cmsg_space!(ScmRights(1))];
    let mut control = RecvAncillaryBuffer::new(&mut space);
    let flags = RecvFlags::CMSG_CLOEXEC | RecvFlags::DONTWAIT;
    let count = rustix::net::recvmsg(socket, &mut [IoSliceMut::new(bytes)], &mut control, flags)?.bytes;
    let first = control.drain().find_map(|message| match message {
        RecvAncillaryMessage::ScmRights(mut descriptors) => descriptors.next(),
        _ => None,
    });
    Ok((count, first))
}

pub(crate) fn abstract_name(name: fmt::Arguments<'_>) -> Result<SocketAddrUnix> {
    SocketAddrUnix::new_abstract_name(format(&mut [0; 64], name))
}

/// A message header with no address, no buffers and no control data.
pub fn empty_message() -> libc::msghdr {
    // SAFETY: all zeros is a valid `msghdr`.
    unsafe { mem::zeroed() }
}

/// A socket whose next read fails with `ECONNRESET`.
pub(crate) fn reset_socket() -> Result<OwnedFd> {
    let (near, _far) = unix_pair()?;
    rustix::net::send(&near, &[0], rustix::net::SendFlags::NOSIGNAL)?;
    Ok(near)
}

/// Puts a socket in the place of `fd`, which keeps its close-on-exec flag.
pub fn exchange(fd: RawFd, socket: BorrowedFd<'_>) -> Result<()> {
    let inherited = rustix::io::fcntl_getfd(borrow(fd))?.is_empty();
    let flags = if inherited { 0 } else { libc::O_CLOEXEC as usize };
    // SAFETY: the number is open before and after, and its owner asked for this.
    unsafe { syscall(libc::SYS_dup3, [number(socket), fd as usize, flags]) }.map(drop)
}

/// Makes the kernel itself give a reset on `fd`, for a holder that has lost bytes and will not come through this crate.
/// With no descriptor to spare, that works only for TCP.
pub fn show_reset(fd: RawFd) {
    if reset_socket().and_then(|reset| exchange(fd, reset.as_fd())).is_err() {
        let _ = rustix::net::connect_unspec(borrow(fd));
    }
}
