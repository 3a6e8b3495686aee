//! What is compared with what.

use super::Contender::{self, *};

pub const SIZES: [usize; 8] = [8, 64, 512, 4 << 10, 32 << 10, 256 << 10, 1 << 20, 4 << 20];
const LARGE: usize = 256 << 10;

/// A bound on the median of the rounds' ratios.
#[derive(Clone, Copy)]
pub enum Goal {
    TimeAtMost(f64),
    SpeedAtLeast(f64),
    None,
}

pub struct Comparison {
    pub name: &'static str,
    pub size: usize,
    pub ours: Contender,
    pub against: Contender,
    pub goal: Goal,
}

const fn compare(name: &'static str, size: usize, ours: Contender, against: Contender, goal: Goal) -> Comparison {
    Comparison { name, size, ours, against, goal }
}

pub const COMPARISONS: [Comparison; 13] = [
    compare("send-bare", 8, Send, BarePingPong, Goal::TimeAtMost(1.15)),
    compare("send-ucx", 8, Send, Ucx, Goal::TimeAtMost(1.15)),
    compare("bulk-send", LARGE, BulkSend, Memcpy, Goal::SpeedAtLeast(0.9)),
    compare("bulk-fetch", LARGE, BulkFetch, Memcpy, Goal::SpeedAtLeast(0.9)),
    compare("redirect", LARGE, Redirected { read: false }, Buffered { read: false }, Goal::SpeedAtLeast(1.4)),
    compare("redirect-read", LARGE, Redirected { read: true }, Buffered { read: true }, Goal::None),
    compare("rpc-iceoryx2", 64, Rpc { sleeps: false }, Iceoryx, Goal::SpeedAtLeast(1.0)),
    compare("rpc-unix", 64, Rpc { sleeps: false }, UnixSocket, Goal::SpeedAtLeast(25.0)),
    compare("rpc-asleep", 64, Rpc { sleeps: true }, UnixSocket, Goal::None),
    compare("rpc-long", 32 << 10, Rpc { sleeps: false }, Iceoryx, Goal::None),
    compare("rpc-1-fiber", 64, Fibers(1), Rpc { sleeps: false }, Goal::None),
    compare("rpc-64-fibers", 64, Fibers(64), Rpc { sleeps: false }, Goal::None),
    compare("wake", 8, Notify { sleeps: true }, BareWakeUp, Goal::TimeAtMost(1.2)),
];

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Unit {
    Nanoseconds,
    GigabytesPerSecond,
}

impl Unit {
    pub fn name(self) -> &'static str {
        if self == Self::Nanoseconds { "ns" } else { "GB/s" }
    }
}

pub struct Curves {
    pub name: &'static str,
    pub title: &'static str,
    pub unit: Unit,
    pub contenders: &'static [Contender],
}

pub const CURVES: [Curves; 4] = [
    Curves {
        name: "sweep-latency",
        title: "One way between two cores",
        unit: Unit::Nanoseconds,
        contenders: &[Send, Notify { sleeps: false }, Notify { sleeps: true }, BarePingPong, Ucx, BareWakeUp],
    },
    Curves {
        name: "sweep-bandwidth",
        title: "Repeated transfers that nobody reads",
        unit: Unit::GigabytesPerSecond,
        contenders: &[BulkSend, BulkFetch, Memcpy],
    },
    Curves {
        name: "sweep-delivery",
        title: "From asking for a message to having it in place",
        unit: Unit::GigabytesPerSecond,
        contenders: &[
            Redirected { read: false },
            Buffered { read: false },
            Redirected { read: true },
            Buffered { read: true },
        ],
    },
    Curves {
        name: "sweep-calls",
        title: "An echo's round trip",
        unit: Unit::Nanoseconds,
        contenders: &[Rpc { sleeps: false }, Rpc { sleeps: true }, Iceoryx, UnixSocket],
    },
];
