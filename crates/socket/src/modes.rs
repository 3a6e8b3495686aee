//! The settings of a socket that decide how long its calls wait.

use std::os::fd::BorrowedFd;

use rustix::fs::{OFlags, fcntl_getfl};
use rustix::net::sockopt::{Timeout, socket_domain, socket_timeout, socket_type};
use rustix::net::{AddressFamily, SocketType};
use tollfree_mem::clock::{NEVER, Nanos};

use crate::sys;

/// How a socket's calls wait.
#[derive(Clone, Copy, Debug)]
pub struct Modes {
    /// They do not.
    pub nonblocking: bool,
    /// How long a read and a write may.
    pub timeouts: [Nanos; 2],
    /// A read waits for more than one byte.
    pub low_water: bool,
    /// It is a stream, so a blocking write goes on until all is sent.
    pub stream: bool,
    /// It is a Unix socket, whose readiness does not always show that a write would end.
    pub unix: bool,
}

impl Default for Modes {
    fn default() -> Self {
        Self { nonblocking: false, timeouts: [NEVER; 2], low_water: false, stream: true, unix: false }
    }
}

impl Modes {
    /// Asks the kernel. `None` means that it is no socket.
    #[cold]
    pub fn of(socket: BorrowedFd<'_>) -> Option<Self> {
        let timeout = |kind| socket_timeout(socket, kind).ok().flatten()?.as_nanos().try_into().ok();
        Some(Self {
            stream: socket_type(socket).ok()? == SocketType::STREAM,
            unix: socket_domain(socket) == Ok(AddressFamily::UNIX),
            nonblocking: fcntl_getfl(socket).is_ok_and(|flags| flags.contains(OFlags::NONBLOCK)),
            timeouts: [Timeout::Recv, Timeout::Send].map(|kind| timeout(kind).unwrap_or(NEVER)),
            low_water: sys::option(socket, libc::SOL_SOCKET, libc::SO_RCVLOWAT).is_ok_and(|[bytes]| bytes > 1),
        })
    }
}
