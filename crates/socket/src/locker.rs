//! A socket's **locker**: where a promoter leaves the channel's file for the socket's other holders.
//!
//! It is a datagram socket that is connected to itself, so nobody else can send to it. It is made while the socket has
//! one holder, and goes wherever the socket goes by `fork` or `exec`. A holder peeks at the file, which so stays there,
//! whatever becomes of the promoter. A holder that closes the socket closes the locker too.

use rustix::fd::AsFd;
use rustix::net::{self, AddressFamily, SocketAddrUnix, SocketFlags, SocketType};
use tollfree_sys::fd::Owned;
use tollfree_sys::{Errno, Kernel, Linux, Result, unix};

use crate::kind::Kind;

/// Makes one.
pub fn new() -> Result<Owned> {
    let flags = SocketFlags::CLOEXEC | SocketFlags::NONBLOCK;
    let locker = Owned::from(net::socket_with(AddressFamily::UNIX, SocketType::DGRAM, flags, None)?);
    net::bind(&locker, &SocketAddrUnix::new_unnamed())?;
    net::connect(&locker, &net::getsockname(locker.as_fd())?)?;
    // A stranger may have been quicker.
    if Linux.recv(locker.raw(), &mut [0], libc::MSG_PEEK) == Err(Errno::AGAIN) { Ok(locker) } else { Err(Errno::EXIST) }
}

/// A channel's file, and what it does not say itself.
pub(crate) struct Parked {
    pub file: Owned,
    pub side: usize,
    pub kind: Kind,
    pub peer_user: u32,
    pub is_remote: bool,
}

pub(crate) fn clear(kernel: &impl Kernel, locker: &Owned) {
    while kernel.recv(locker.raw(), &mut [0], 0).is_ok() {}
}

pub(crate) fn park(kernel: &impl Kernel, locker: &Owned, parked: &Parked) -> Result<()> {
    let words =
        [parked.side as u32, parked.kind as u32, parked.peer_user, parked.is_remote.into()].map(u32::to_ne_bytes);
    unix::send_fds(kernel, locker.raw(), words.as_flattened(), &[parked.file.raw()]).map(drop)
}

pub(crate) fn peek(kernel: &impl Kernel, locker: &Owned) -> Result<Option<Parked>> {
    let mut words = [[0; 4]; 4];
    let [file, ..] = match unix::receive_fds_with(kernel, locker.raw(), words.as_flattened_mut(), libc::MSG_PEEK) {
        Err(Errno::AGAIN) => return Ok(None),
        received => received?.fds,
    };
    let [side, kind, peer_user, is_remote] = words.map(u32::from_ne_bytes);
    let (kind, is_remote) = (Kind::from_code(kind), is_remote != 0);
    Ok(Some(Parked { file: file.ok_or(Errno::MFILE)?, side: side as usize, kind, peer_user, is_remote }))
}
