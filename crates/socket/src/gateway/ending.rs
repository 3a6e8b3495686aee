//! How a channel to a gateway ends. Whichever of the two is left can do it alone.

use tollfree_shm::ring::Head;

use crate::layout::{Half, flags};
use crate::order::{self, Claim};

/// A channel to a gateway, whoever looks at it.
#[derive(Clone, Copy)]
pub(crate) struct Rings<'a> {
    /// What the program writes, and its flags.
    pub outgoing: &'a Half,
    /// What it reads, and the far program's flags.
    pub incoming: &'a Half,
}

impl Rings<'_> {
    pub fn seal(self) {
        [self.outgoing, self.incoming].into_iter().for_each(order::seal);
    }

    /// Seals both, so that the connection may be promoted afresh, unless someone has done so for another reason.
    pub fn give_back(self) {
        if !order::is_sealed(self.outgoing) && !order::is_sealed(self.incoming) {
            self.outgoing.declare(flags::AGAIN);
        }
        self.seal();
    }

    /// Whether the gateway has no more to do with the channel.
    pub fn has_ended(self) -> bool {
        self.incoming.has_declared(flags::OVER | flags::BROKEN)
    }

    /// Ends the gateway's part, now that each program has all the other's bytes. The rings must be sealed.
    pub fn conclude(self) {
        let has = |flag| self.incoming.has_declared(flag);
        let is_gone = has(flags::CLOSED)
            || (has(flags::HUNG_UP) && !has(flags::DETACHED))
            || (has(flags::ENDED) && !has(flags::SHUT));
        // The head will move no more. Bytes behind it would pass for the cause of a reset, as they are if the reader is gone.
        let (head, tail) = (self.outgoing.ring.head(), self.outgoing.ring.state().tail());
        if !is_gone {
            let _ = self.outgoing.ring.move_head(head, Head::new(tail, 0));
        }
        self.incoming.declare(flags::OVER);
        order::finalize(self.incoming);
        order::announce_news(self.incoming);
    }

    /// Has the program reset the connection at its next look.
    pub fn break_off(self) {
        self.incoming.declare(flags::BROKEN);
        self.seal();
        order::announce_news(self.incoming);
    }
}

/// Ends a channel without the far gateway. That is a reset, unless this end neither lacks a byte nor owes one. The far end
/// judges likewise.
pub(crate) fn give_up(rings: Rings<'_>) {
    rings.give_back();
    let Rings { outgoing, incoming } = rings;
    let has_sent_all =
        incoming.has_declared(flags::ARRIVED) || outgoing.ring.head().position() == outgoing.ring.state().tail();
    let is_resending = Claim::of(incoming.ring.head()) == Claim::Resending;
    if has_sent_all && !order::is_bound(incoming) && !is_resending { rings.conclude() } else { rings.break_off() }
}
