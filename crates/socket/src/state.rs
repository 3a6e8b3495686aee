//! The states of one end of a connection, and their transitions. Nothing here touches a socket.
//!
//! ```text
//!             Established            Demote               Drained
//!   Counting -------------> Promoted ------> Draining -------------> Kernel
//!    |   ^                     | Yield         ^    |       Relay
//!    |   |       Drained       v               |    +--------------> Relayed
//!    |   +----------------- Yielded --Demote---+
//!    +-- Demote --> Kernel            any phase with rings -- Abort --> Aborted, which ends as Draining does
//! ```
//!
//! While `Promoted`, each direction moves between the kernel and its ring as [`order`](crate::order) describes. A sealed
//! ring is never used again: the next promotion makes another, once this one is empty.

use tollfree_observe::Reason;
use tollfree_shm::bulk::Chooser;
use tollfree_shm::policy::Backoff;
use tollfree_shm::ring;
use tollfree_sys::Errno;
use tollfree_sys::clock::Nanos;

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
    /// Both rings are sealed, because another holder of either end has taken its turn. Bytes may still be in them.
    Yielded,
    /// The same, for good. An error may be unreported too.
    Draining,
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
    /// Something rules out any further use of rings.
    Demote,
    /// Something rules out any further use of these rings.
    Yield,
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
            (Self::Promoted, Event::Yield) => Self::Yielded,
            (Self::Promoted | Self::Yielded, Event::Demote) => Self::Draining,
            (Self::Yielded, Event::Drained) => Self::Counting,
            (_, Event::Abort) if self.has_rings() => Self::Aborted,
            (_, Event::Drained) if self.has_rings() => Self::Kernel,
            (_, Event::Relay) if self.has_rings() => Self::Relayed,
            _ => self,
        }
    }

    /// Whether calls must look at the rings.
    #[inline]
    pub fn has_rings(self) -> bool {
        matches!(self, Self::Promoted | Self::Yielded | Self::Draining | Self::Aborted)
    }

    /// Whether no ring will ever carry new bytes.
    #[inline]
    pub fn is_demoted(self) -> bool {
        !matches!(self, Self::Counting | Self::Promoted | Self::Yielded)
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

/// How far the reading side has come towards its ring. It only ever climbs, until the next promotion.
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

/// Whether the kernel holds this end's writes back for more, which a ring cannot do.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub(crate) enum Output {
    #[default]
    Flushed,
    /// It holds the last one, as after `MSG_MORE`. Only another kernel write frees that.
    More,
    /// `TCP_CORK` is set.
    Corked,
}

/// What `TCP_CORK` means. A server that corks a header and a file together only saves packets, as a ring does anyway.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub(crate) enum Corks {
    #[default]
    Honoured,
    /// A file has been sent under the cork that is set now.
    AroundFile,
    Ignored,
}

/// What the counts of kernel bytes are worth.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub(crate) enum Count {
    /// They have seen every byte since the socket was made, unless the program has made calls unseen.
    #[default]
    Whole,
    /// Other processes may have moved bytes.
    Partial,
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

/// One connection's [guess](crate::forecast) at its length.
#[derive(Clone, Copy, Debug, Default)]
pub(crate) struct Forecast {
    /// `None` until the connection has made enough calls for that to matter.
    pub busy_after: Option<u16>,
    /// The place of its listener's score, until it has been counted there.
    pub place: Option<u8>,
}

/// What an end knows of its host's [gateway](crate::gateway).
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub(crate) enum GatewayContact {
    #[default]
    None,
    Met,
    /// It will not carry this connection.
    Refused,
}

/// What an end keeps while its channel leads to a gateway.
#[derive(Clone, Copy, Debug, Default)]
pub(crate) struct Remote {
    /// How many kernel bytes it has granted, and for how many writes since the ring last opened.
    pub granted: i64,
    pub kernel_writes: u16,
    /// It is leaving the gateway for a reason that is likely to last.
    pub is_futile: bool,
    /// Since when it has been stalled, or its gateway lost, and the incoming ring when that was last judged.
    pub waiting_since: Option<Nanos>,
    pub ring: ring::State,
    /// The events of the stream's end that it hides meanwhile.
    pub hidden_end: u32,
    /// A hand-over waits for the gateway.
    pub is_awaited: bool,
    /// When it may next look for a new gateway, and whether it has called one during this wait.
    pub next_attempt: Nanos,
    pub has_resumed: bool,
}

/// What one process knows of its end.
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
    pub(crate) corks: Corks,
    pub(crate) rx: Receiver,
    pub(crate) tx: Sender,
    pub(crate) count: Count,

    /// When the kernel was last asked whether the peer is there, and for how long a write may rely on that.
    pub(crate) checked: Nanos,
    pub(crate) liveness_ttl: Nanos,
    /// The size of a write after which the peer's liveness is being checked.
    pub(crate) unconfirmed: usize,
    /// After this time, a write must take the kernel.
    pub(crate) ring_until: Nanos,
    /// The kernel's figure for this end's writes when the ring last opened: see `bypass`.
    pub(crate) baseline: i64,
    /// The kernel writes since this end last read or opened its ring.
    pub(crate) spills_in_a_row: u8,
    /// The reader's count when a Unix socket was last found to hold bytes for it.
    pub(crate) behind_at: Option<i64>,
    /// How many writes it has [stamped](crate::stamps).
    pub(crate) writes: u8,
    /// How many bytes of an exported ring were read, at the last look.
    pub(crate) exported: u32,
    /// What each ring said of its spread when that last changed, and when this was.
    pub(crate) spread: ([u32; 2], Nanos),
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
    /// How often it has gone back to counting.
    pub(crate) rounds: u32,
    pub(crate) forecast: Forecast,
    /// How many splices from it there have been in a row, and the calls before the last one.
    pub(crate) splices: (u8, u32),

    pub(crate) gateway_contact: GatewayContact,
    /// What to say of the gateway, if the search for a peer on this host finds none either.
    pub(crate) gateway_reason: Option<Reason>,
    /// It has left a gateway for want of the doorbell.
    pub(crate) wants_own_doorbell: bool,
    /// How many times it has left one for a reason that was likely to last.
    pub(crate) futile_rounds: u8,

    // The handshake sets the rest.
    pub(crate) remote: Option<Remote>,
    pub(crate) kind: Kind,
    pub(crate) side: usize,
    /// Outside this pid namespace, its doorbell's alias.
    pub(crate) peer_pid: u32,
    pub(crate) peer_user: u32,
    pub(crate) inode: u64,
    /// The inode of the channel's file.
    pub(crate) channel_inode: u64,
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

    /// How the socket came to be connected.
    pub fn role(&self) -> Role {
        self.role
    }
}

/// Whether a socket may say that its holders are launched.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) enum Notice {
    #[default]
    Untried,
    /// An earlier holder may have made it say so.
    Unknown,
    Tried,
}
