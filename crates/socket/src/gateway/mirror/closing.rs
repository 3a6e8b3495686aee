//! A sealed channel's steps towards its end, among them a resend.

use tollfree_sys::clock::{NEVER, Nanos};

use crate::gateway::ending::Rings;
use crate::layout::flags;
use crate::order::{self, Claim};

use super::{Answering, Asking, Mirror};

impl Mirror {
    /// Whether `advance` would do something at once.
    pub(super) fn has_step(&self) -> bool {
        let Rings { outgoing, incoming } = self.rings();
        let is_answered = matches!(self.answering, Answering::Waiting { .. })
            && !matches!(Claim::of(outgoing.ring.head()), Claim::Asked | Claim::Resending);
        let is_open = !order::is_sealed(outgoing) || !order::is_sealed(incoming);
        !self.has_ended()
            && (is_open || is_answered || Claim::of(incoming.ring.head()) == Claim::Asked || self.may_finish(0))
    }

    /// Takes the steps that are due towards the channel's end.
    pub fn advance(&mut self, now: Nanos) {
        let Rings { outgoing, incoming } = self.rings();
        if outgoing.has_declared(flags::POKE) {
            outgoing.withdraw(flags::POKE);
        }
        if self.has_ended() || !(order::is_sealed(outgoing) || order::is_sealed(incoming)) {
            return;
        }
        self.rings().seal();
        if self.finalized == NEVER && order::is_final(self.channel.own()) {
            self.finalized = now;
        }
        self.take_request();
        self.await_answer(now);
        if self.may_finish(now) {
            self.channel.peer().declare(flags::DONE);
        }
        if self.channel.peer().has_declared(flags::DONE) && self.channel.own().has_declared(flags::DONE) {
            self.rings().conclude();
            self.has_news_for_program = true;
        }
    }

    /// Whether the reader has just come to have no more to report. One that has not read all gets the time-out for that.
    fn may_finish(&self, now: Nanos) -> bool {
        let Rings { outgoing, incoming } = self.rings();
        let head = incoming.ring.head();
        let has_read_all = head.position() == self.arrived() || matches!(Claim::of(head), Claim::Exported(_));
        let is_over = has_read_all
            || outgoing.has_declared(flags::CLOSED | flags::HURRY)
            || (outgoing.has_declared(flags::HUNG_UP) && !outgoing.has_declared(flags::DETACHED))
            || incoming.has_declared(flags::HURRY)
            || now > self.finalized.saturating_add(self.timeout);
        is_over
            && order::is_final(incoming)
            && incoming.has_declared(flags::ARRIVED)
            && !matches!(self.asking, Asking::From(_))
            && !outgoing.has_declared(flags::DONE)
    }

    /// Passes on the program's request for a resend, or refuses it.
    fn take_request(&mut self) {
        let Rings { outgoing, incoming } = self.rings();
        let may_ask = self.asking == Asking::NotYet && order::is_final(incoming) && !outgoing.has_declared(flags::DONE);
        let claim = if may_ask { Claim::Resending } else { Claim::None };
        let head = Claim::update(incoming, |old| (old == Claim::Asked).then_some(claim));
        if let Some(head) = head.filter(|_| may_ask) {
            self.asking = Asking::From(head.position());
        }
    }

    fn await_answer(&mut self, now: Nanos) {
        let Answering::Waiting { from, until } = self.answering else { return };
        let outgoing = self.channel.peer();
        if now >= until || self.is_abandoned() {
            Claim::update(outgoing, |claim| (claim == Claim::Asked).then_some(Claim::None));
        }
        let head = outgoing.ring.head();
        self.answering = match Claim::of(head) {
            // Nobody can say how many bytes a writer had sent when it died or stopped.
            Claim::Resending if now >= until + self.timeout => return self.break_off(),
            Claim::Asked | Claim::Resending => return,
            Claim::Repeated(count) => Answering::Resent(count),
            _ => Answering::Resent(head.position().wrapping_sub(from)),
        };
    }
}
