//! The order of one direction's bytes, which travel by two routes.
//!
//! At any moment the unread stream is two stretches, either of which may be empty:
//!
//! ```text
//!   | the ring's bytes | the kernel's bytes |
//! ```
//!
//! Three flags in the ring's tag keep it so. They share a word with the tail, so bytes are published only under the
//! flags that their writer saw.
//!
//! | flag | who changes it | rule |
//! |---|---|---|
//! | open | the writer | It closes the ring before it gives the kernel a byte, and opens it only once all of those are read. The reader may close an empty one. |
//! | invited | the reader | It withdraws this before it reads from the kernel or sleeps there, and then looks at the ring again. |
//! | sealed | any holder of either end | The ring takes no more bytes, ever. |
//!
//! A sealed ring needs no lock and no private state. Its bytes belong to whoever moves the head past them, so any
//! number of processes can drain it, and one that is stopped or killed on the way holds nobody up.
//!
//! Between hosts a [gateway](crate::gateway) writes the ring, and has two more marks in the tag. Nothing here touches a socket.

mod receiver;
mod sender;

use core::sync::atomic::Ordering::Relaxed;

use tollfree_shm::ring::{CONSUMERS_FLAG, Corrupt, Head, Producer, REWIND_INTERVAL, State};
use tollfree_sys::clock::{MILLI, Nanos};

pub use self::receiver::{Next, Receiver};
pub use self::sender::{Route, Sender};
use crate::layout::Half;

const OPEN: u32 = 1;
const INVITED: u32 = CONSUMERS_FLAG;
const SEALED: u32 = 1 << 31;
/// A gateway has put the last byte into a sealed ring.
const FINAL: u32 = 1 << 29;
/// A gateway counts its other news in these bits, so that whoever watches the ring sees a change.
const NEWS: u32 = 0xffff << 8;

/// The part of a ring that small messages use.
pub(crate) const KEPT: usize = 2 * REWIND_INTERVAL;

/// Ends the use of a ring for good. What is in it stays to be read.
pub(crate) fn seal(half: &Half) {
    half.ring.raise(SEALED);
}

/// Whether anyone has done so.
#[inline]
pub(crate) fn is_sealed(half: &Half) -> bool {
    has_seal(half.ring.state())
}

#[inline]
pub(crate) fn has_seal(state: State) -> bool {
    state.tag() & SEALED != 0
}

#[inline]
pub(crate) fn has_invitation(state: State) -> bool {
    state.tag() & INVITED != 0
}

/// Whether the reader of a ring from a gateway depends on that gateway for what comes next.
pub(crate) fn is_bound(half: &Half) -> bool {
    half.ring.state().tag() & (INVITED | FINAL) == INVITED
}

pub(crate) fn is_final(half: &Half) -> bool {
    half.ring.state().tag() & FINAL != 0
}

/// Says that a gateway will put no more bytes into a ring.
pub(crate) fn finalize(half: &Half) {
    half.ring.raise(SEALED | FINAL);
}

/// Passes the far reader's invitation on to the writer.
pub(crate) fn invite_for_gateway(half: &Half) {
    half.ring.raise(INVITED);
}

/// Has the reader look at its grant whenever the ring is empty.
pub(crate) fn close_for_gateway(half: &Half) {
    half.ring.lower(OPEN);
}

/// Ends a wait for the ring, although no bytes have come.
pub(crate) fn announce_news(half: &Half) {
    half.ring.change_tag(|tag| tag & !NEWS | tag.wrapping_add(1 << NEWS.trailing_zeros()) & NEWS);
}

/// Publishes bytes to a bound reader, even if that has sealed the ring.
#[inline]
pub(crate) fn publish_for_gateway(half: &Half, producer: &mut Producer, count: usize) -> Result<(), Corrupt> {
    // An honest reader changes the tag only once, to seal it.
    for _ in 0..4 {
        let tag = producer.tag(&half.ring)?;
        if tag & (INVITED | FINAL) == INVITED && producer.publish(&half.ring, count, tag, tag | OPEN) {
            return Ok(());
        }
    }
    Err(Corrupt)
}

/// How long the gateway that writes this ring may be out of reach.
pub(crate) fn gateway_timeout(half: &Half) -> Nanos {
    // Relaxed: any value will do.
    Nanos::from(half.extension.timeout.load(Relaxed)) * MILLI
}

/// Call this when the reading program learns of the ring's bytes without taking them.
#[inline]
pub(crate) fn note_seen(half: &Half) {
    // Relaxed: the writer reads it only once this process has gone.
    half.extension.seen.store(half.ring.state().tail(), Relaxed);
}

/// Whether a reader that has gone was still there for the last bytes: it saw them, or sealed the ring after them.
pub(crate) fn has_reached_reader(half: &Half) -> bool {
    let state = half.ring.state();
    // Relaxed: the kernel has ordered the reader's end before this.
    state.tag() & SEALED != 0 || half.extension.seen.load(Relaxed) == state.tail()
}

/// What is being done with the unread bytes of a sealed ring. It shares a word with the head: see `resend` and `export`.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Claim {
    /// Nothing.
    None,
    /// A reader asks for them through the kernel.
    Asked,
    /// The writer is sending them so. Nobody knows yet how many of the kernel's bytes repeat the ring's.
    Resending,
    /// The kernel's next bytes, this many, repeat the ring's.
    Repeated(u32),
    /// One of several holders is discarding some of them. There were this many, which tells one discarding from the next.
    Discarding(u32),
    /// They have been copied for other programs. The head stays, and the socket's marks count what is read, from here.
    Exported(u32),
}

impl Claim {
    /// The largest number that a claim can hold.
    pub const MOST: u32 = (1 << 29) - 1;

    /// The claim beside a head.
    pub fn of(head: Head) -> Self {
        match (head.claim() >> 29, head.claim() & Self::MOST) {
            (1, _) => Self::Asked,
            (2, _) => Self::Resending,
            (3, count @ 1..) => Self::Repeated(count),
            (4, start) => Self::Exported(start),
            (5, count) => Self::Discarding(count),
            _ => Self::None,
        }
    }

    /// A head with this claim.
    pub fn at(self, position: u32) -> Head {
        let (kind, number) = match self {
            Self::None | Self::Repeated(0) => (0, 0),
            Self::Asked => (1, 0),
            Self::Resending => (2, 0),
            Self::Repeated(count) => (3, count),
            Self::Exported(start) => (4, start),
            Self::Discarding(count) => (5, count),
        };
        Head::new(position, kind << 29 | number & Self::MOST)
    }

    /// Changes a ring's claim to what `change` makes of it, if anything. Returns the new head.
    pub fn update(half: &Half, change: impl Fn(Self) -> Option<Self>) -> Option<Head> {
        // An honest reader moves the head at most once for each byte, and seldom just then.
        (0..1 << 10).find_map(|_| {
            let old = half.ring.head();
            let Some(new) = change(Self::of(old)).map(|claim| claim.at(old.position())) else { return Some(None) };
            half.ring.move_head(old, new).then_some(Some(new))
        })?
    }

    /// Whether the kernel may hold bytes that are in the ring too.
    pub fn may_repeat(self) -> bool {
        matches!(self, Self::Resending | Self::Repeated(_) | Self::Discarding(_))
    }
}
