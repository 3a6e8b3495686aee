//! Finding the far end of a connection, and deciding whether the two may be promoted.

pub mod diag;
mod netlink;

use core::net::SocketAddr;

use rustix::fd::{AsRawFd, BorrowedFd};
use rustix::net::{SocketAddrAny, SocketAddrUnix, getpeername, getsockname};
use tollfree_observe::Reason;
use tollfree_sys::{Kernel, Linux, RawFd};

use self::diag::{Diagnostics, Ends};
use crate::options;
use crate::settings::{Listener, Settings};
use crate::state::Role;

/// How a connection's far end is to be found in this network namespace.
#[derive(Clone, Copy)]
pub enum Discovery {
    /// By its addresses.
    Tcp { local: SocketAddr, remote: SocketAddr },
    /// By its inode.
    Unix,
}

impl Discovery {
    /// Asks the kernel, since an accepted socket inherits its kind and its options from a listener that was not watched.
    pub fn choose(socket: BorrowedFd<'_>, role: Role, settings: &Settings<'_>) -> Result<Self, Reason> {
        let option = |name| Linux.option(socket.as_raw_fd(), libc::SOL_SOCKET, name).ok().map(|[value]| value as i32);
        let (Ok(local), Ok(Some(remote))) = (getsockname(socket), getpeername(socket)) else {
            return Err(Reason::Closing);
        };
        if option(libc::SO_TYPE) != Some(libc::SOCK_STREAM) {
            return Err(Reason::Unsupported);
        }
        let (discovery, is_allowed) = match (internet(&local), internet(&remote)) {
            (Some(local), Some(remote)) if option(libc::SO_PROTOCOL) == Some(libc::IPPROTO_TCP) => {
                let listener = Listener::Tcp(if role == Role::Server { local } else { remote });
                (Self::Tcp { local, remote }, settings.allows(listener))
            }
            _ => {
                let name = SocketAddrUnix::try_from(if role == Role::Server { local } else { remote });
                let name = name.map_err(|_| Reason::Unsupported)?;
                let listener = name.abstract_name().map(Listener::Abstract).or(name.path_bytes().map(Listener::Path));
                (Self::Unix, settings.allows(listener.unwrap_or(Listener::Unnamed)))
            }
        };
        if !is_allowed {
            return Err(Reason::Excluded);
        }
        if options::needs_kernel(&Linux, socket.as_raw_fd()) { Err(Reason::Feature) } else { Ok(discovery) }
    }

    /// Finds the two sockets, and the far one's owner.
    pub fn identify(self, socket: BorrowedFd<'_>) -> Result<Ends, Reason> {
        let (socket, inode) = (socket.as_raw_fd(), Linux.inode(socket.as_raw_fd()));
        match self {
            Self::Tcp { local, remote } => Diagnostics::open()?.tcp(socket, inode, local, remote),
            Self::Unix => Diagnostics::open()?.unix(inode),
        }
    }

    /// Whether NAT may have turned a TCP connection round to another socket of this namespace. Connection tracking knows
    /// every connection that NAT has touched, but shows a client only the address that it asked for.
    pub fn may_be_redirected(self, socket: RawFd, role: Role) -> bool {
        let Self::Tcp { remote, .. } = self else { return false };
        let level = if remote.is_ipv4() { libc::SOL_IP } else { libc::SOL_IPV6 };
        Linux.option::<7>(socket, level, libc::SO_ORIGINAL_DST).is_ok()
            && (role == Role::Client || diag::device_of(remote.ip()).is_ok())
    }
}

/// A byte that is the same for all connections to one port or path.
pub fn hash_listener(socket: BorrowedFd<'_>, role: Role) -> u8 {
    let hash = |bytes: &[u8]| bytes.iter().fold(0, |hash: u8, &byte| hash.wrapping_mul(31).wrapping_add(byte));
    let address = if role == Role::Server { getsockname(socket).ok() } else { getpeername(socket).ok().flatten() };
    address.map_or(0, |address| match (internet(&address), SocketAddrUnix::try_from(address)) {
        (Some(address), _) => hash(&address.port().to_be_bytes()),
        (_, Ok(name)) => name.abstract_name().or(name.path_bytes()).map_or(0, hash),
        _ => 0,
    })
}

/// An IP address and port, with an IPv4-mapped address as plain IPv4.
pub(crate) fn internet(address: &SocketAddrAny) -> Option<SocketAddr> {
    let address = SocketAddr::try_from(address.clone()).ok()?;
    Some(SocketAddr::new(address.ip().to_canonical(), address.port()))
}
