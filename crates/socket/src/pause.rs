//! The off switch: while either end's is set, both directions use the kernel.
//!
//! It ends the ring epoch as a spill does, and keeps the link, so it can be undone. An end can close only the ring that it
//! writes, so it shows its switch to the peer. Each end looks at both switches in every read and write.

use tollfree_observe::Reason;

use crate::end::Stream;
use crate::header::Party;
use crate::link::View;

impl Stream<'_> {
    #[inline(always)]
    pub(crate) fn heed_switches(&mut self, view: View) {
        if self.host.is_off() | view.peer_declared(Party::OFF) | self.end.pause.is_some() {
            self.pause_or_resume(view);
        }
    }

    #[cold]
    fn pause_or_resume(&mut self, view: View) {
        let own = self.host.is_off();
        let pause = own.then_some(Reason::Off).or(view.peer_declared(Party::OFF).then_some(Reason::PeerOff));
        if std::mem::replace(&mut self.end.pause, pause) == pause {
            return;
        }
        if own {
            view.declare(Party::OFF);
        } else {
            view.withdraw(Party::OFF);
        }
        if pause.is_some() {
            self.close_ring(view);
        }
        if !self.end.leaving {
            // The ring's next byte clears the reason.
            self.explain(pause.or(Some(Reason::NotBusy)));
        }
    }
}
