//! Which sockets may be promoted: the kinds, the addresses, and the options that only the kernel can honour.

use std::net::SocketAddr;
use std::os::fd::BorrowedFd;

use libc::{IPPROTO_TCP, SOL_SOCKET};
use rustix::fs::{OFlags, fcntl_getfl};
use rustix::net::{SocketAddrAny, SocketAddrUnix, getpeername, getsockname};
use tollfree_observe::Reason;

use crate::end::Direction;
use crate::settings::{Listener, Settings};
use crate::sys;

pub(crate) const SO_PASSPIDFD: i32 = 76;
const SO_RCVTIMEO_NEW: i32 = 66;
const SO_SNDTIMEO_NEW: i32 = 67;

/// Options that change what a read returns or when it is ready: level, name, and the value that changes nothing.
const KERNEL_ONLY: [(i32, i32, i32); 15] = [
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
    (SOL_SOCKET, SO_PASSPIDFD, 0),
    (SOL_SOCKET, 84, 0), // SO_INQ
    (IPPROTO_TCP, libc::TCP_REPAIR, 0),
    (IPPROTO_TCP, libc::TCP_ULP, 0),
];

/// What setting a socket option means for a connection.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum OptionEffect {
    /// Nothing.
    None,
    /// Its [modes](crate::Stream::refresh_modes) may change.
    Modes,
    /// It gets a [time-out](crate::Stream::set_timeout).
    Timeout(Direction),
    /// The bytes that are sent from now on must take the kernel, which alone knows their sender. Earlier ones can stay
    /// in the ring: a relay would put its own name on all that follows.
    Leave,
    /// It must be handed back first.
    HandBack,
}

impl OptionEffect {
    /// The effect of setting this option to a value that starts with this integer.
    pub fn of(level: i32, name: i32, value: i32) -> Self {
        let kernel_only = KERNEL_ONLY.iter().any(|&option| (option.0, option.1) == (level, name) && option.2 != value);
        match (level, name) {
            (SOL_SOCKET, libc::SO_PASSCRED | libc::SO_PASSSEC | SO_PASSPIDFD) if kernel_only => Self::Leave,
            _ if kernel_only => Self::HandBack,
            (SOL_SOCKET, libc::SO_RCVTIMEO | SO_RCVTIMEO_NEW) => Self::Timeout(Direction::In),
            (SOL_SOCKET, libc::SO_SNDTIMEO | SO_SNDTIMEO_NEW) => Self::Timeout(Direction::Out),
            (SOL_SOCKET, libc::SO_RCVLOWAT | libc::SO_PASSCRED) | (IPPROTO_TCP, libc::TCP_INQ) => Self::Modes,
            _ => Self::None,
        }
    }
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
    // A socket from an MPTCP listener shows its low-water mark as 0, which acts as 1.
    let is_plain = |name, set, plain| set == plain || (name, set) == (libc::SO_RCVLOWAT, 0);
    let special = KERNEL_ONLY
        .iter()
        .any(|&(level, name, plain)| option(level, name).is_some_and(|set| !is_plain(name, set, plain)));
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
