//! TCP.

use std::io;
use std::net::{self, Shutdown, SocketAddr};
use std::os::fd::{AsFd, OwnedFd};
use std::time::{Duration, Instant};

use rustix::net::{AddressFamily, SocketFlags, SocketType, sockopt};
use tollfree_runtime::io as calls;
use tollfree_socket::Role;

use super::address::{self, ToSocketAddrs};
use super::mapped::Mapped;
use super::socket::{Timeouts, listener, socket, stream};
use crate::descriptor::forward;

/// A TCP socket that accepts connections. Several clients can accept from one.
pub struct TcpListener {
    std: net::TcpListener,
}

/// A TCP connection.
pub struct TcpStream {
    std: Mapped<net::TcpStream>,
    timeouts: Timeouts,
}

listener!(TcpListener, net::TcpListener, TcpStream);
socket!(TcpStream, net::TcpStream);
stream!(TcpStream);

fn socket_for(address: &SocketAddr) -> io::Result<OwnedFd> {
    let family = if address.is_ipv4() { AddressFamily::INET } else { AddressFamily::INET6 };
    Ok(rustix::net::socket_with(family, SocketType::STREAM, SocketFlags::CLOEXEC, None)?)
}

impl TcpListener {
    /// Listens on the first of the addresses that works, with the longest backlog that the system allows.
    pub fn bind(addresses: impl ToSocketAddrs) -> io::Result<Self> {
        address::try_each(addresses, |address| {
            let socket = socket_for(&address)?;
            sockopt::set_socket_reuseaddr(&socket, true)?;
            rustix::net::bind(&socket, &address)?;
            rustix::net::listen(&socket, i32::MAX)?;
            Ok(socket.into())
        })
    }

    /// Waits for a connection.
    pub fn accept(&self) -> io::Result<(TcpStream, SocketAddr)> {
        let (socket, peer) = calls::accept(self.std.as_fd())?;
        Ok((TcpStream::new(Mapped::fresh(socket.into(), Role::Server)), address::internet(peer)?))
    }

    forward! { std:
        /// The address that it listens on.
        fn local_addr() -> SocketAddr;
        /// Sets `IP_TTL`.
        fn set_ttl(ttl: u32) -> ();
        /// `IP_TTL`.
        fn ttl() -> u32;
    }
}

impl TcpStream {
    /// Connects to the first of the addresses that answers.
    pub fn connect(addresses: impl ToSocketAddrs) -> io::Result<Self> {
        address::try_each(addresses, |address| {
            let socket = socket_for(&address)?;
            calls::connect(socket.as_fd(), &address.into())?;
            Ok(Self::new(Mapped::fresh(socket.into(), Role::Client)))
        })
    }

    /// Connects, or fails with `TimedOut` after `timeout`, which cannot be zero.
    pub fn connect_timeout(address: &SocketAddr, timeout: Duration) -> io::Result<Self> {
        if timeout.is_zero() {
            return Err(io::Error::new(io::ErrorKind::InvalidInput, "a time-out cannot be zero"));
        }
        match Instant::now().checked_add(timeout) {
            Some(deadline) => crate::with_deadline(deadline, || Self::connect(address)),
            None => Self::connect(address),
        }
    }

    forward! { std:
        /// The address of this end.
        fn local_addr() -> SocketAddr;
        /// The address of the other end.
        fn peer_addr() -> SocketAddr;
        /// Ends reading, writing or both, and wakes those who wait to do so.
        fn shutdown(how: Shutdown) -> ();
        /// Sets `TCP_NODELAY`.
        fn set_nodelay(nodelay: bool) -> ();
        /// `TCP_NODELAY`.
        fn nodelay() -> bool;
        /// Sets `IP_TTL`.
        fn set_ttl(ttl: u32) -> ();
        /// `IP_TTL`.
        fn ttl() -> u32;
    }
}
