//! TCP.

use std::io;
use std::net::{self, Shutdown, SocketAddr};
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::time::Duration;

use rustix::net::{AddressFamily, SocketAddrAny, SocketFlags, SocketType, sockopt};
use tollfree_runtime::io as calls;
use tollfree_socket::Role;

use super::address::{self, ToSocketAddrs};
use super::mapped::Mapped;
use super::socket::{Timeouts, listener, socket, stream};
use crate::descriptor::forward;

const KEEPALIVE_PROBES: u32 = 3;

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

/// A TCP socket that has yet to listen or connect, for the options that must come first.
///
/// ```
/// let socket = tollfree::net::TcpSocket::new_v4()?;
/// socket.set_reuseport(true)?;
/// socket.bind("127.0.0.1:0".parse().unwrap())?;
/// let listener = socket.listen(1024)?;
/// # std::io::Result::Ok(())
/// ```
///
/// Any other option can be set through its descriptor, which does not keep its connections from being promoted.
#[derive(Debug)]
pub struct TcpSocket(OwnedFd);

/// Defines methods that each set or get one option of the socket that `$fd` gives.
macro_rules! options {
    ($fd:expr; $($(#[$doc:meta])* fn $name:ident($($value:ident: $kind:ty)?) -> $result:ty = $call:ident;)*) => {$(
        $(#[$doc])*
        pub fn $name(&self $(, $value: $kind)?) -> io::Result<$result> {
            Ok(sockopt::$call($fd(self) $(, $value)?)?)
        }
    )*};
}

impl TcpSocket {
    /// A socket for IPv4.
    pub fn new_v4() -> io::Result<Self> {
        Self::new(AddressFamily::INET)
    }

    /// A socket for IPv6.
    pub fn new_v6() -> io::Result<Self> {
        Self::new(AddressFamily::INET6)
    }

    fn for_address(address: &SocketAddr) -> io::Result<Self> {
        if address.is_ipv4() { Self::new_v4() } else { Self::new_v6() }
    }

    fn new(family: AddressFamily) -> io::Result<Self> {
        Ok(Self(rustix::net::socket_with(family, SocketType::STREAM, SocketFlags::CLOEXEC, None)?))
    }

    options! { AsFd::as_fd;
        /// Sets `SO_REUSEADDR`.
        fn set_reuseaddr(reuse: bool) -> () = set_socket_reuseaddr;
        /// Sets `SO_REUSEPORT`.
        fn set_reuseport(reuse: bool) -> () = set_socket_reuseport;
        /// Sets `IPV6_V6ONLY`.
        fn set_only_v6(only: bool) -> () = set_ipv6_v6only;
        /// Sets `SO_SNDBUF`, which the kernel doubles.
        fn set_send_buffer_size(size: usize) -> () = set_socket_send_buffer_size;
        /// Sets `SO_RCVBUF`, which the kernel doubles.
        fn set_recv_buffer_size(size: usize) -> () = set_socket_recv_buffer_size;
    }

    /// Gives it its own address.
    pub fn bind(&self, address: SocketAddr) -> io::Result<()> {
        Ok(rustix::net::bind(self, &address)?)
    }

    /// Listens, with room for this many connections that have yet to be accepted, or as many as the system allows.
    pub fn listen(self, backlog: u32) -> io::Result<TcpListener> {
        rustix::net::listen(&self, backlog.try_into().unwrap_or(i32::MAX))?;
        Ok(self.0.into())
    }

    /// Connects.
    pub fn connect(self, address: SocketAddr) -> io::Result<TcpStream> {
        calls::connect(self.as_fd(), &address.into())?;
        Ok(TcpStream::new(Mapped::fresh(self.0.into(), Role::Client)))
    }
}

impl AsFd for TcpSocket {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.0.as_fd()
    }
}

impl TcpListener {
    /// Listens on the first of the addresses that works, with the longest backlog that the system allows.
    pub fn bind(addresses: impl ToSocketAddrs) -> io::Result<Self> {
        address::try_each(addresses, |address| {
            let socket = TcpSocket::for_address(&address)?;
            socket.set_reuseaddr(true)?;
            socket.bind(address)?;
            socket.listen(u32::MAX)
        })
    }

    fn welcome((socket, peer): (OwnedFd, Option<SocketAddrAny>)) -> io::Result<(TcpStream, SocketAddr)> {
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
        address::try_each(addresses, |address| TcpSocket::for_address(&address)?.connect(address))
    }

    /// Connects, or fails with `TimedOut` after `timeout`, which cannot be zero.
    pub fn connect_timeout(address: &SocketAddr, timeout: Duration) -> io::Result<Self> {
        if timeout.is_zero() {
            return Err(io::Error::new(io::ErrorKind::InvalidInput, "a time-out cannot be zero"));
        }
        tollfree_fiber::with_timeout(timeout, || Self::connect(address))
    }

    /// Has the kernel probe the peer after this much silence, or not at all. Three probes follow within as long again,
    /// and if none is answered the connection fails. The time is rounded up to whole seconds, of which it may have 32,767.
    pub fn set_keepalive(&self, idle: Option<Duration>) -> io::Result<()> {
        if let Some(idle) = idle {
            sockopt::set_tcp_keepidle(self.fd(), idle)?;
            sockopt::set_tcp_keepintvl(self.fd(), idle / KEEPALIVE_PROBES)?;
            sockopt::set_tcp_keepcnt(self.fd(), KEEPALIVE_PROBES)?;
        }
        Ok(sockopt::set_socket_keepalive(self.fd(), idle.is_some())?)
    }

    /// After how much silence the kernel probes the peer.
    pub fn keepalive(&self) -> io::Result<Option<Duration>> {
        Ok(sockopt::socket_keepalive(self.fd())?.then(|| sockopt::tcp_keepidle(self.fd())).transpose()?)
    }

    options! { Self::fd;
        /// Sets `SO_LINGER`. With zero, closing resets the connection. With more, closing may hold the client that long.
        fn set_linger(linger: Option<Duration>) -> () = set_socket_linger;
        /// `SO_LINGER`.
        fn linger() -> Option<Duration> = socket_linger;
    }

    fn fd(&self) -> BorrowedFd<'_> {
        self.std.fd()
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
