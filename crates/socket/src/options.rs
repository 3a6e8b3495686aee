//! Socket options and modes: those that decide how calls wait, and those that only the kernel can honour.

use libc::{IPPROTO_TCP, SOL_SOCKET};
use tollfree_sys::clock::{self, NEVER, Nanos};
use tollfree_sys::{Kernel, RawFd};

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

/// Whether a socket uses a feature that only the kernel has. An accepted one may have inherited it from its listener.
pub(crate) fn needs_kernel(kernel: &impl Kernel, socket: RawFd) -> bool {
    let is_set = |&(level, name, plain): &(i32, i32, i32)| {
        // A socket from an MPTCP listener shows its low-water mark as 0, which acts as 1.
        let is_plain = |value: u32| value as i32 == plain || (name, value) == (libc::SO_RCVLOWAT, 0);
        kernel.option(socket, level, name).is_ok_and(|[value]| !is_plain(value))
    };
    KERNEL_ONLY.iter().any(is_set)
        || kernel.has_filter(socket)
        || kernel.status_flags(socket).is_ok_and(|flags| flags & libc::O_ASYNC != 0)
}

/// What setting a socket option means for a connection.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Effect {
    /// Nothing.
    None,
    /// Its [`Modes`] may change.
    Modes,
    /// Its reads get a time-out.
    ReadTimeout,
    /// Its writes get a time-out.
    WriteTimeout,
    /// The bytes that are sent from now on must take the kernel, which alone knows their sender. Earlier ones can stay
    /// in the ring: a relay would put its own name on all that follows.
    Demote,
    /// It must be handed over to the kernel first.
    HandOver,
    /// Its send buffer changes size.
    SendBuffer,
    /// Its writes are held back for more, or no longer are.
    Cork,
}

impl Effect {
    /// The effect of setting this option to a value that starts with this integer.
    pub fn of(level: i32, name: i32, value: i32) -> Self {
        let kernel_only = KERNEL_ONLY.iter().any(|&option| (option.0, option.1) == (level, name) && option.2 != value);
        match (level, name) {
            (SOL_SOCKET, libc::SO_PASSCRED | libc::SO_PASSSEC | SO_PASSPIDFD) if kernel_only => Self::Demote,
            _ if kernel_only => Self::HandOver,
            // The ring's bytes have passed already.
            (SOL_SOCKET, libc::SO_ATTACH_FILTER | libc::SO_ATTACH_BPF) => Self::Demote,
            (SOL_SOCKET, libc::SO_SNDBUF | libc::SO_SNDBUFFORCE) => Self::SendBuffer,
            (IPPROTO_TCP, libc::TCP_CORK) => Self::Cork,
            (SOL_SOCKET, libc::SO_RCVTIMEO | SO_RCVTIMEO_NEW) => Self::ReadTimeout,
            (SOL_SOCKET, libc::SO_SNDTIMEO | SO_SNDTIMEO_NEW) => Self::WriteTimeout,
            (SOL_SOCKET, libc::SO_RCVLOWAT | libc::SO_PASSCRED) | (IPPROTO_TCP, libc::TCP_INQ) => Self::Modes,
            _ => Self::None,
        }
    }
}

/// What the kernel says of how a socket's calls wait.
#[derive(Clone, Copy, Debug)]
pub struct Modes {
    /// `O_NONBLOCK` is set.
    pub nonblocking: bool,
    /// How long a read and a write may wait.
    pub timeouts: [Nanos; 2],
    /// A read waits for more than one byte.
    pub low_water: bool,
    /// It is a stream, so a blocking write goes on until all is sent.
    pub stream: bool,
    /// It is a Unix socket, whose readiness does not always show that a write would end.
    pub unix: bool,
}

impl Modes {
    pub(crate) const DEFAULT: Self =
        Self { nonblocking: false, timeouts: [NEVER; 2], low_water: false, stream: true, unix: false };

    /// Asks the kernel. `None` means that it is no socket.
    #[cold]
    pub fn of(kernel: &impl Kernel, socket: RawFd) -> Option<Self> {
        let integer = |name| kernel.option(socket, SOL_SOCKET, name).ok().map(|[value]| value as i32);
        let timeout = |name| {
            let [low, high, micros, _] = kernel.option(socket, SOL_SOCKET, name).ok()?;
            let time = libc::timeval { tv_sec: i64::from(low) | i64::from(high) << 32, tv_usec: micros.into() };
            clock::from_timeval(Some(&time)).filter(|&length| length > 0)
        };
        Some(Self {
            stream: integer(libc::SO_TYPE)? == libc::SOCK_STREAM,
            unix: integer(libc::SO_DOMAIN) == Some(libc::AF_UNIX),
            nonblocking: kernel.status_flags(socket).is_ok_and(|flags| flags & libc::O_NONBLOCK != 0),
            timeouts: [libc::SO_RCVTIMEO, libc::SO_SNDTIMEO].map(|name| timeout(name).unwrap_or(NEVER)),
            low_water: integer(libc::SO_RCVLOWAT).is_some_and(|bytes| bytes > 1),
        })
    }
}

/// The control data that the program has asked to get with each read.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub(crate) enum Ancillary {
    #[default]
    None,
    /// `TCP_INQ`: how many bytes remain.
    Remaining,
    /// `SO_PASSCRED`. Setting it seals the rings, so each byte in them was sent before.
    Credentials,
}
