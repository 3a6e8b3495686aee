//! Which sockets may be promoted: the kinds, the addresses, and the options that only the kernel can honour.

use std::net::SocketAddr;
use std::os::fd::BorrowedFd;

use libc::{IPPROTO_TCP, SOL_SOCKET};
use rustix::fs::{OFlags, fcntl_getfl};
use rustix::net::{SocketAddrAny, SocketAddrUnix, getpeername, getsockname};
use tollfree_observe::Reason;

use crate::settings::{Listener, Settings};
use crate::sys;

/// Options that change what a read returns or when it is ready: level, name, and the value that changes nothing.
const KERNEL_ONLY: [(i32, i32, i32); 16] = [
    (SOL_SOCKET, libc::SO_RCVLOWAT, 1),
    (SOL_SOCKET, libc::SO_PEEK_OFF, -1),
    (SOL_SOCKET, libc::SO_PASSCRED, 0),
    (SOL_SOCKET, libc::SO_PASSSEC, 0),
    (SOL_SOCKET, libc::SO_TIMESTAMP, 0),
    (SOL_SOCKET, libc::SO_TIMESTAMPNS, 0),
    (SOL_SOCKET, libc::SO_TIMESTAMPING, 0),
    (SOL_SOCKET, 60, 0), // SO_ZEROCOPY
    (SOL_SOCKET, 63, 0), // SO_TIMESTAMP_NEW
    (SOL_SOCKET, 64, 0), // SO_TIMESTAMPNS_NEW
    (SOL_SOCKET, 65, 0), // SO_TIMESTAMPING_NEW
    (SOL_SOCKET, 76, 0), // SO_PASSPIDFD
    (SOL_SOCKET, 84, 0), // SO_INQ
    (IPPROTO_TCP, libc::TCP_INQ, 0),
    (IPPROTO_TCP, libc::TCP_REPAIR, 0),
    (IPPROTO_TCP, libc::TCP_ULP, 0),
];

/// Whether setting this option, to a value that starts with this integer, keeps a socket in the kernel.
pub fn is_kernel_only(level: i32, name: i32, value: i32) -> bool {
    KERNEL_ONLY.iter().any(|&option| (option.0, option.1) == (level, name) && option.2 != value)
}

/// A connection that may be promoted.
pub(crate) enum Eligible {
    Tcp { local: SocketAddr, remote: SocketAddr },
    Unix,
}

/// Asks the kernel, since an accepted socket inherits its kind and its options from a listener that was not watched.
pub(crate) fn examine(socket: BorrowedFd<'_>, accepted: bool, settings: &Settings<'_>) -> Result<Eligible, Reason> {
    let option = |level, name| sys::option(socket, level, name).ok().map(|[value]| value as i32);
    let (Ok(local), Ok(Some(remote))) = (getsockname(socket), getpeername(socket)) else {
        return Err(Reason::Closing);
    };
    if option(SOL_SOCKET, libc::SO_TYPE) != Some(libc::SOCK_STREAM) {
        return Err(Reason::Unsupported);
    }
    let (eligible, allowed) = match (internet(&local), internet(&remote)) {
        (Some(local), Some(remote)) if option(SOL_SOCKET, libc::SO_PROTOCOL) == Some(IPPROTO_TCP) => {
            if !remote.ip().is_loopback() && remote.ip() != local.ip() {
                return Err(Reason::NotLocal);
            }
            (Eligible::Tcp { local, remote }, settings.allows(Listener::Tcp(if accepted { local } else { remote })))
        }
        _ => {
            let name = SocketAddrUnix::try_from(if accepted { local } else { remote });
            let name = name.map_err(|_| Reason::Unsupported)?;
            let listener = name.abstract_name().map(Listener::Abstract).or(name.path_bytes().map(Listener::Path));
            (Eligible::Unix, settings.allows(listener.unwrap_or(Listener::Unnamed)))
        }
    };
    if !allowed {
        return Err(Reason::Excluded);
    }
    let special = KERNEL_ONLY.iter().any(|&(level, name, plain)| option(level, name).is_some_and(|set| set != plain));
    if special || fcntl_getfl(socket).is_ok_and(|flags| flags.contains(OFlags::ASYNC)) {
        return Err(Reason::Feature);
    }
    Ok(eligible)
}

/// An IP address and port, with an IPv4-mapped address as plain IPv4.
pub(crate) fn internet(address: &SocketAddrAny) -> Option<SocketAddr> {
    let address = SocketAddr::try_from(address.clone()).ok()?;
    Some(SocketAddr::new(address.ip().to_canonical(), address.port()))
}
