//! The kinds of connection, and what the kernel can say of each.

use tollfree_sys::clock::{MICRO, Nanos, SECOND};
use tollfree_sys::events::{WRBAND, WRITABLE};
use tollfree_sys::{Kernel, RawFd, Result};

/// `TCP_ESTABLISHED`, which Unix sockets use too.
pub(crate) const ESTABLISHED: u8 = 1;

/// What carries a connection in the kernel.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum Kind {
    /// A Unix stream socket. It keeps no counts of bytes, but delivers at once.
    #[default]
    Unix,
    /// TCP.
    Tcp,
}

impl Kind {
    /// The inverse of `as`.
    pub(crate) fn from_code(code: u32) -> Self {
        if code == Self::Tcp as u32 { Self::Tcp } else { Self::Unix }
    }

    /// What `poll` reports of a socket that has room.
    #[inline]
    pub(crate) fn writable_events(self) -> u32 {
        match self {
            Self::Unix => WRITABLE | WRBAND,
            Self::Tcp => WRITABLE,
        }
    }

    /// For how long writes may take the ring after one took the kernel, if there is a limit. The ring opens again only once
    /// that write is read, so a firewall that drops the connection's packets stops the stream. Connection tracking stays alive too.
    pub(crate) fn ring_lease(self) -> Option<Nanos> {
        match self {
            Self::Unix => None,
            Self::Tcp => Some(SECOND),
        }
    }
}

/// What `TCP_INFO` says of a connection's bytes. It needs Linux 4.19: before that they read as zero, and nothing is promoted.
pub(crate) struct TcpCounts {
    pub established: bool,
    /// This is too high once a local firewall has refused a segment.
    pub written: i64,
    pub arrived: i64,
    pub data_segments_in: u32,
    pub data_segments_out: u32,
    pub min_rtt: Nanos,
    unsent: i64,
    acknowledged: i64,
    segments_in_flight: u32,
}

impl TcpCounts {
    pub fn of(kernel: &impl Kernel, socket: RawFd) -> Result<Self> {
        kernel.option(socket, libc::IPPROTO_TCP, libc::TCP_INFO).map(Self::from_info)
    }

    pub fn from_info(info: [u32; 54]) -> Self {
        let wide = |offset: usize| i64::from(info[offset / 4]) | i64::from(info[offset / 4 + 1]) << 32;
        let (unsent, sent, retransmitted) = (i64::from(info[144 / 4]), wide(200), wide(208));
        Self {
            established: info[0] as u8 == ESTABLISHED,
            written: sent - retransmitted + unsent,
            arrived: wide(128),
            data_segments_in: info[152 / 4],
            data_segments_out: info[156 / 4],
            min_rtt: Nanos::from(info[148 / 4]) * MICRO,
            unsent,
            acknowledged: wide(120),
            segments_in_flight: info[24 / 4],
        }
    }

    pub fn progress(&self) -> Progress {
        // The end that connected counts its SYN as acknowledged.
        Progress { written: self.written, acknowledged: self.acknowledged - 1, arrived: self.arrived }
    }

    /// The counts, and how many bytes have been read from the socket. Two calls give that, and a third shows that none
    /// arrived meanwhile.
    pub fn with_position(kernel: &impl Kernel, socket: RawFd) -> Option<(Self, i64)> {
        let before = Self::of(kernel, socket).ok()?;
        let position = before.arrived - kernel.queued(socket) as i64;
        let after = Self::of(kernel, socket).ok()?;
        (after.established && after.arrived == before.arrived).then_some((after, position))
    }

    /// The counts, and how much sequence space the socket's writes have used. `None` if acknowledgements keep coming.
    pub fn with_sequence(kernel: &impl Kernel, socket: RawFd) -> Option<(Self, i64)> {
        (0..3).find_map(|_| {
            let counts = Self::of(kernel, socket).ok()?;
            let is_idle = counts.segments_in_flight == 0;
            let used = counts.acknowledged + if is_idle { counts.unsent } else { kernel.send_queue(socket) };
            (is_idle || Self::of(kernel, socket).ok()?.acknowledged == counts.acknowledged).then_some((counts, used))
        })
    }
}

/// How many bytes have crossed one end of a TCP connection.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Progress {
    /// It has taken at most this many to send.
    pub written: i64,
    /// At least this many of those have reached the far end.
    pub acknowledged: i64,
    /// This many have come from there.
    pub arrived: i64,
}

impl Progress {
    /// Whether this can be the far end of a socket that was looked at just `before` and just `after`. NAT can give
    /// another connection the same addresses, but hardly the same counts.
    pub fn fits_between(self, before: Self, after: Self) -> bool {
        (before.acknowledged..=after.written).contains(&self.arrived)
            && before.arrived <= self.written
            && self.acknowledged <= after.arrived
    }
}
