//! UDP.

use std::io;
use std::net::{self, Ipv4Addr, Ipv6Addr, SocketAddr};
use std::os::fd::AsFd;

use rustix::net::RecvFlags;
use tollfree_runtime::io as calls;

use super::address::{self, ToSocketAddrs};
use super::mapped::Mapped;
use super::socket::{Timeouts, socket};
use crate::descriptor::forward;

/// A UDP socket.
pub struct UdpSocket {
    std: Mapped<net::UdpSocket>,
    timeouts: Timeouts,
}

socket!(UdpSocket, net::UdpSocket);

impl UdpSocket {
    /// Binds to the first of the addresses that works.
    pub fn bind(addresses: impl ToSocketAddrs) -> io::Result<Self> {
        address::try_each(addresses, net::UdpSocket::bind).map(Mapped::plain).map(Self::new)
    }

    /// Sets the peer for [`send`](Self::send), and receives from no other.
    pub fn connect(&self, addresses: impl ToSocketAddrs) -> io::Result<()> {
        address::try_each(addresses, |address| self.std.connect(address))
    }

    /// Sends a datagram to the connected peer.
    pub fn send(&self, datagram: &[u8]) -> io::Result<usize> {
        calls::send_to(self.std.as_fd(), datagram, None, self.timeouts.write())
    }

    /// Sends a datagram to the first of the addresses.
    pub fn send_to(&self, datagram: &[u8], addresses: impl ToSocketAddrs) -> io::Result<usize> {
        let to = address::first(addresses)?.into();
        calls::send_to(self.std.as_fd(), datagram, Some(&to), self.timeouts.write())
    }

    /// Receives a datagram. What does not fit is dropped.
    pub fn recv(&self, buffer: &mut [u8]) -> io::Result<usize> {
        Ok(calls::recv_from(self.std.as_fd(), buffer, RecvFlags::empty(), self.timeouts.read())?.0)
    }

    /// Receives without removing the data from the socket.
    pub fn peek(&self, buffer: &mut [u8]) -> io::Result<usize> {
        Ok(calls::recv_from(self.std.as_fd(), buffer, RecvFlags::PEEK, self.timeouts.read())?.0)
    }

    /// Receives a datagram and its sender's address.
    pub fn recv_from(&self, buffer: &mut [u8]) -> io::Result<(usize, SocketAddr)> {
        self.receive(buffer, RecvFlags::empty())
    }

    /// Like [`recv_from`](Self::recv_from), but leaves the datagram in the socket.
    pub fn peek_from(&self, buffer: &mut [u8]) -> io::Result<(usize, SocketAddr)> {
        self.receive(buffer, RecvFlags::PEEK)
    }

    fn receive(&self, buffer: &mut [u8], flags: RecvFlags) -> io::Result<(usize, SocketAddr)> {
        let (count, sender) = calls::recv_from(self.std.as_fd(), buffer, flags, self.timeouts.read())?;
        Ok((count, address::internet(sender)?))
    }

    forward! { std:
        /// The address that it is bound to.
        fn local_addr() -> SocketAddr;
        /// The address that it is connected to.
        fn peer_addr() -> SocketAddr;
        /// Sets `SO_BROADCAST`.
        fn set_broadcast(broadcast: bool) -> ();
        /// `SO_BROADCAST`.
        fn broadcast() -> bool;
        /// Sets `IP_TTL`.
        fn set_ttl(ttl: u32) -> ();
        /// `IP_TTL`.
        fn ttl() -> u32;
        /// Joins an IPv4 multicast group.
        fn join_multicast_v4(group: &Ipv4Addr, interface: &Ipv4Addr) -> ();
        /// Leaves an IPv4 multicast group.
        fn leave_multicast_v4(group: &Ipv4Addr, interface: &Ipv4Addr) -> ();
        /// Joins an IPv6 multicast group.
        fn join_multicast_v6(group: &Ipv6Addr, interface: u32) -> ();
        /// Leaves an IPv6 multicast group.
        fn leave_multicast_v6(group: &Ipv6Addr, interface: u32) -> ();
    }
}
