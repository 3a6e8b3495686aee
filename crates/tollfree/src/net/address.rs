//! Turning what the caller wrote into socket addresses. Host names are looked up on a worker.

use std::io;
use std::net::{self, IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr, SocketAddrV4, SocketAddrV6};

use rustix::net::SocketAddrAny;

/// The same types as [`std::net::ToSocketAddrs`] accepts. Looking up a name does not hold up other fibers.
///
/// A look-up that has begun runs to its end. A cancellation or a deadline takes effect after it.
///
/// The trait is sealed: no other type can implement it.
pub trait ToSocketAddrs: sealed::Resolve {}

impl<T: sealed::Resolve + ?Sized> ToSocketAddrs for T {}

mod sealed {
    /// A bound gives a program the methods of a supertrait, but it cannot make this argument.
    pub struct Inside;

    pub trait Resolve {
        fn resolve(&self, _: Inside) -> std::io::Result<Vec<std::net::SocketAddr>>;
    }
}
use sealed::{Inside, Resolve};

fn by_std(address: impl net::ToSocketAddrs) -> io::Result<Vec<SocketAddr>> {
    Ok(address.to_socket_addrs()?.collect())
}

fn look_up(name: impl net::ToSocketAddrs + Send) -> io::Result<Vec<SocketAddr>> {
    tollfree_fiber::interrupted()?;
    crate::blocking(|| by_std(name))
}

macro_rules! numeric {
    ($($type:ty),*) => {$(
        impl Resolve for $type {
            fn resolve(&self, _: Inside) -> io::Result<Vec<SocketAddr>> {
                by_std(self)
            }
        }
    )*};
}
numeric!(SocketAddr, SocketAddrV4, SocketAddrV6, (IpAddr, u16), (Ipv4Addr, u16), (Ipv6Addr, u16));

impl Resolve for [SocketAddr] {
    fn resolve(&self, _: Inside) -> io::Result<Vec<SocketAddr>> {
        Ok(self.to_vec())
    }
}

impl Resolve for str {
    fn resolve(&self, _: Inside) -> io::Result<Vec<SocketAddr>> {
        self.parse().map_or_else(|_| look_up(self), |address| Ok(vec![address]))
    }
}

impl Resolve for (&str, u16) {
    fn resolve(&self, _: Inside) -> io::Result<Vec<SocketAddr>> {
        self.0.parse().map_or_else(|_| look_up(self), |ip| Ok(vec![SocketAddr::new(ip, self.1)]))
    }
}

impl Resolve for String {
    fn resolve(&self, _: Inside) -> io::Result<Vec<SocketAddr>> {
        self.as_str().resolve(Inside)
    }
}

impl Resolve for (String, u16) {
    fn resolve(&self, _: Inside) -> io::Result<Vec<SocketAddr>> {
        (self.0.as_str(), self.1).resolve(Inside)
    }
}

impl<T: Resolve + ?Sized> Resolve for &T {
    fn resolve(&self, _: Inside) -> io::Result<Vec<SocketAddr>> {
        T::resolve(self, Inside)
    }
}

fn no_address() -> io::Error {
    io::Error::new(io::ErrorKind::InvalidInput, "the name has no address")
}

/// Tries each address until one works, and otherwise returns the last error.
pub(super) fn try_each<T>(addresses: impl ToSocketAddrs, f: impl Fn(SocketAddr) -> io::Result<T>) -> io::Result<T> {
    let mut last = None;
    for address in addresses.resolve(Inside)? {
        match f(address) {
            Ok(success) => return Ok(success),
            Err(error) => last = Some(error),
        }
    }
    Err(last.unwrap_or_else(no_address))
}

pub(super) fn first(addresses: impl ToSocketAddrs) -> io::Result<SocketAddr> {
    addresses.resolve(Inside)?.first().copied().ok_or_else(no_address)
}

/// The address that the kernel reported.
pub(super) fn internet(address: Option<SocketAddrAny>) -> io::Result<SocketAddr> {
    let address = address.and_then(|address| address.try_into().ok());
    address.ok_or_else(|| io::Error::new(io::ErrorKind::InvalidInput, "the peer has no Internet address"))
}
