//! Unix stream sockets.

use std::io;
use std::net::Shutdown;
use std::os::fd::AsFd;
use std::os::linux::net::SocketAddrExt;
use std::os::unix::net::{self, SocketAddr};
use std::path::Path;

use rustix::io::Errno;
use rustix::net::{AddressFamily, SocketAddrUnix, SocketFlags, SocketType};
use tollfree_runtime::io as calls;
use tollfree_socket::Role;

use super::mapped::Mapped;
use super::socket::{Timeouts, listener, socket, stream};
use crate::descriptor::forward;

/// A Unix socket that accepts connections.
pub struct UnixListener {
    std: net::UnixListener,
}

/// A Unix stream connection.
pub struct UnixStream {
    std: Mapped<net::UnixStream>,
    timeouts: Timeouts,
}

listener!(UnixListener, net::UnixListener, UnixStream);
socket!(UnixStream, net::UnixStream);
stream!(UnixStream);

impl UnixListener {
    /// Listens on a new socket file.
    pub fn bind(path: impl AsRef<Path>) -> io::Result<Self> {
        net::UnixListener::bind(path).map(Self::from)
    }

    /// Listens on an address, which may be abstract.
    pub fn bind_addr(address: &SocketAddr) -> io::Result<Self> {
        net::UnixListener::bind_addr(address).map(Self::from)
    }

    /// Waits for a connection.
    pub fn accept(&self) -> io::Result<(UnixStream, SocketAddr)> {
        let stream = UnixStream::new(Mapped::fresh(calls::accept(self.std.as_fd())?.0.into(), Role::Server));
        let peer = stream.peer_addr()?;
        Ok((stream, peer))
    }

    forward! { std:
        /// The address that it listens on.
        fn local_addr() -> SocketAddr;
    }
}

impl UnixStream {
    /// Connects to a socket file.
    pub fn connect(path: impl AsRef<Path>) -> io::Result<Self> {
        Self::connect_addr(&SocketAddr::from_pathname(path)?)
    }

    /// Connects to an address, which may be abstract.
    pub fn connect_addr(address: &SocketAddr) -> io::Result<Self> {
        let address = match (address.as_pathname(), address.as_abstract_name()) {
            (Some(path), _) => SocketAddrUnix::new(path)?,
            (_, Some(name)) => SocketAddrUnix::new_abstract_name(name)?,
            _ => return Err(Errno::INVAL.into()),
        };
        tollfree_fiber::interrupted()?;
        let flags = SocketFlags::CLOEXEC | SocketFlags::NONBLOCK;
        let socket = rustix::net::socket_with(AddressFamily::UNIX, SocketType::STREAM, flags, None)?;
        // It connects at once or not at all, and no event says that a full backlog has room again.
        calls::retry(|| rustix::net::connect(&socket, &address))?;
        rustix::io::ioctl_fionbio(&socket, false)?;
        Ok(Self::new(Mapped::fresh(socket.into(), Role::Client)))
    }

    /// Two sockets that are connected to each other.
    pub fn pair() -> io::Result<(Self, Self)> {
        let pair = rustix::net::socketpair(AddressFamily::UNIX, SocketType::STREAM, SocketFlags::CLOEXEC, None)?;
        Ok(<[_; 2]>::from(pair).map(|socket| Self::new(Mapped::fresh(socket.into(), Role::Client))).into())
    }

    forward! { std:
        /// The address of this end.
        fn local_addr() -> SocketAddr;
        /// The address of the other end.
        fn peer_addr() -> SocketAddr;
        /// Ends reading, writing or both, and wakes those who wait to do so.
        fn shutdown(how: Shutdown) -> ();
    }
}
