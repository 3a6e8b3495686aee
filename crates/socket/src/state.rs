//! The states of one end of a connection, and their transitions. Nothing here touches a socket.
//!
//! ```text
//!             Established            Demote               Drained
//!   Counting -------------> Promoted ------> Draining -------------> Kernel
//!      |                                     |  ^   |       Relay
//!      |                       RequestResend v  |   +--------------> Relayed
//!      |                               AwaitingResend
//!      +-- Demote --> Kernel            any phase with rings -- Abort --> Aborted, which ends as Draining does
//! ```
//!
//! While `Promoted`, each direction moves between the kernel and its ring as [`order`](crate::order) describes. No event
//! leads back, so a byte's route is never in doubt.

use tollfree_observe::Reason;
use tollfree_shm::bulk::Chooser;
use tollfree_shm::policy::Backoff;
use tollfree_sys::clock::Nanos;
use tollfree_sys::{Errno, RawFd};

use crate::kind::Kind;
use crate::options::{Ancillary, Modes};
use crate::order::{Receiver, Sender};

/// Where an end is in its life.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum Phase {
    /// In the kernel, and to be promoted once it is busy.
    #[default]
    Counting,
    /// It shares a channel with its peer, and every call on it must go through this crate.
    Promoted,
    /// Both rings are sealed. Bytes may still be in them, or an error unreported.
    Draining,
    /// Draining, and the peer has been asked to send the unread bytes again.
    AwaitingResend,
    /// Its bytes can no longer be put in order, so it has been reset.
    Aborted,
    /// In the kernel for good.
    Kernel,
    /// A relay has taken the socket over. Each holder must exchange its copy for the relay's substitute.
    Relayed,
}

/// What can change a [`Phase`].
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Event {
    /// The handshake has succeeded.
    Established,
    /// Something rules out any further use of the rings.
    Demote,
    /// The reader has asked for its unread bytes again.
    RequestResend,
    /// That request has been answered or withdrawn.
    ResendEnded,
    /// The order of the bytes is lost.
    Abort,
    /// Nothing is left to read, resend or report.
    Drained,
    /// A relay has taken the unread bytes.
    Relay,
}

impl Phase {
    /// The phase that follows an event.
    #[must_use]
    pub fn after(self, event: Event) -> Self {
        match (self, event) {
            (Self::Counting, Event::Established) => Self::Promoted,
            (Self::Counting, Event::Demote) => Self::Kernel,
            (Self::Promoted, Event::Demote) | (Self::AwaitingResend, Event::ResendEnded) => Self::Draining,
            (Self::Draining, Event::RequestResend) => Self::AwaitingResend,
            (_, Event::Abort) if self.has_rings() => Self::Aborted,
            (_, Event::Drained) if self.has_rings() => Self::Kernel,
            (_, Event::Relay) if self.has_rings() => Self::Relayed,
            _ => self,
        }
    }

    /// Whether calls must look at the rings.
    #[inline]
    pub fn has_rings(self) -> bool {
        matches!(self, Self::Promoted | Self::Draining | Self::AwaitingResend | Self::Aborted)
    }

    /// Whether no ring will ever carry new bytes.
    #[inline]
    pub fn is_demoted(self) -> bool {
        !matches!(self, Self::Counting | Self::Promoted)
    }

    /// Whether the end has nothing more to do with rings.
    #[inline]
    pub fn is_final(self) -> bool {
        matches!(self, Self::Kernel | Self::Relayed)
    }
}

/// Whether the connection has been reset, and the error that the kernel would have had for the next call.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum Health {
    /// Neither.
    #[default]
    Sound,
    /// The kernel gave this error to a call that had moved bytes already.
    Deferred(Errno),
    /// It has been reset, and the program has not been told.
    Resetting(Errno),
    /// It has been reset, and any error is the kernel's to report.
    Reset,
}

impl Health {
    /// The state once the kernel has shown a reset.
    #[must_use]
    pub fn after_reset(self) -> Self {
        self.error().map_or(Self::Reset, Self::Resetting)
    }

    /// The state with an error for the next call.
    #[must_use]
    pub fn with_error(self, error: Errno) -> Self {
        if self.is_reset() { Self::Resetting(error) } else { Self::Deferred(error) }
    }

    /// Takes the pending error, if it is `wanted`.
    pub fn take_error(&mut self, wanted: impl FnOnce(Errno) -> bool) -> Option<Errno> {
        let error = self.error().filter(|&error| wanted(error))?;
        *self = if self.is_reset() { Self::Reset } else { Self::Sound };
        Some(error)
    }

    /// The pending error.
    #[inline]
    pub fn error(self) -> Option<Errno> {
        if let Self::Deferred(error) | Self::Resetting(error) = self { Some(error) } else { None }
    }

    /// Whether it has been reset.
    pub fn is_reset(self) -> bool {
        matches!(self, Self::Resetting(_) | Self::Reset)
    }
}

/// How far the reading side has come towards its ring. It only ever climbs, until another process takes the end over.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) enum Reader {
    /// The program may wait for this socket in some way that never looks at a ring.
    #[default]
    Unobserved,
    /// It has waited in a way that a ring can serve.
    Waited,
    /// The writer may open the ring. The count of kernel bytes read has still to be checked.
    Invited,
    /// That count is known to be right.
    Verified,
}

/// Whether the incoming stream has ended. It only ever climbs.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) enum Input {
    #[default]
    Open,
    /// The kernel has reported its end.
    Ended,
    /// The program has shut it down, so an end says nothing of the peer.
    ShutDown,
}

/// Whether the kernel holds this end's last write back for more, as after `MSG_MORE`. Only another kernel write frees it.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub(crate) enum Output {
    #[default]
    Flushed,
    Corked,
}

/// Whether the doorbell can still bring news.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub(crate) enum Doorbell {
    #[default]
    Connected,
    HungUp,
}

/// The threads of one process that sleep on a doorbell.
///
/// They poll it by level, so it must be drained after a wake-up. Draining it under a thread that has not woken yet would
/// swallow that thread's wake-up. So the last sleeper to wake drains it, and until then newcomers poll on a timer.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Sleepers {
    /// Another process has the right to sleep on it. Two could swallow each other's wake-ups.
    Barred,
    /// This many sleep on it.
    Asleep(u32),
    /// It is readable, and this many have still to wake.
    Waking(u32),
}

impl Sleepers {
    /// The state after one more thread has gone to sleep, if one may.
    pub fn join(self) -> Option<Self> {
        if let Self::Asleep(count) = self { Some(Self::Asleep(count + 1)) } else { None }
    }

    /// The state after one has woken. `is_readable` is told how many remain, if its answer matters.
    #[must_use]
    pub fn leave(self, is_readable: impl FnOnce(u32) -> bool) -> Self {
        let rest = self.count().saturating_sub(1);
        match self {
            Self::Barred => self,
            Self::Asleep(_) if !is_readable(rest) => Self::Asleep(rest),
            _ => Self::Waking(rest),
        }
    }

    /// How many there are.
    pub fn count(self) -> u32 {
        if let Self::Asleep(count) | Self::Waking(count) = self { count } else { 0 }
    }
}

/// Where holders that were forked before the handshake can find the channel.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub(crate) enum Origin {
    /// There were no such holders.
    #[default]
    Unshared,
    /// Behind a descriptor of the process that promoted it.
    Promoter { pid: u32, fd: RawFd, inode: u64 },
    /// That process has gone, and has saved the unread bytes in memory that all the holders share.
    Saved,
}

/// What a holder needs to fetch a relay's substitute.
#[derive(Clone, Copy, Debug)]
pub(crate) struct RelayKey {
    pub name: u64,
    pub secret: [u8; 16],
    pub user: u32,
    /// What `SO_PEERCRED` gave as the pid on the real socket.
    pub peer: u32,
}

/// One of a connection's two directions, as this end sees it.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Direction {
    /// From the peer.
    In,
    /// To the peer.
    Out,
}

/// How a socket came to be connected, which says whose address is the listener's.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum Role {
    /// By `connect` or `socketpair`.
    #[default]
    Client,
    /// By `accept`.
    Server,
}

/// What all the processes that hold one end must agree on. It has no pointers, so it can move to shared memory.
#[derive(Clone, Copy, Debug, Default)]
pub struct Shared {
    pub(crate) phase: Phase,
    /// Why it is in the kernel. `None` once a ring has carried bytes, until it is paused or demoted.
    pub(crate) reason: Option<Reason>,
    /// Whose off switch this end last saw set.
    pub(crate) pause: Option<Reason>,
    pub(crate) health: Health,
    pub(crate) reader: Reader,
    pub(crate) input: Input,
    pub(crate) output: Output,
    pub(crate) doorbell: Doorbell,
    pub(crate) rx: Receiver,
    pub(crate) tx: Sender,

    /// When the kernel was last asked whether the peer is there, and for how long a write may rely on that.
    pub(crate) checked: Nanos,
    pub(crate) liveness_ttl: Nanos,
    /// The size of a write after which the peer's liveness is being checked.
    pub(crate) unconfirmed: usize,
    /// After this time, a write must take the kernel.
    pub(crate) ring_until: Nanos,
    /// The kernel's figure for this end's writes when the ring last opened: see `bypass`.
    pub(crate) baseline: i64,
    pub(crate) room_backoff: Backoff,
    pub(crate) stores: Chooser,
    /// The calls in progress on the real socket, by direction.
    pub(crate) in_kernel: [u32; 2],
    /// The epoll registrations that only the kernel serves.
    pub(crate) kernel_watchers: u32,

    /// `None` until the kernel has been asked, and after the program may have changed them.
    pub(crate) modes: Option<Modes>,
    /// A bit for each direction whose time-out is negative, so that a call does not wait. The kernel shows that as none.
    pub(crate) negative_timeouts: u8,
    pub(crate) ancillary: Ancillary,

    pub(crate) role: Role,
    /// The calls so far, how many more come before the handshake's next step, and how many steps have failed.
    pub(crate) calls: u32,
    pub(crate) next_step: u32,
    pub(crate) failed_steps: u32,

    // The handshake sets the rest.
    pub(crate) kind: Kind,
    pub(crate) side: usize,
    pub(crate) peer_pid: u32,
    pub(crate) inode: u64,
    pub(crate) doorbell_inode: u64,
    pub(crate) origin: Origin,
    pub(crate) relay: Option<RelayKey>,
}

impl Shared {
    /// A socket that has carried nothing yet.
    pub fn new(role: Role) -> Self {
        Self { role, reason: Some(Reason::NotBusy), ..Self::default() }
    }

    /// Where it is in its life.
    #[inline]
    pub fn phase(&self) -> Phase {
        self.phase
    }
}
