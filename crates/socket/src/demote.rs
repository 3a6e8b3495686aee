//! The way back: sealing the rings, shutting down, closing, and giving a broken connection up.

use std::time::Duration;

use rustix::io::Errno;
use rustix::net::sockopt::set_socket_linger;
use rustix::net::{RecvFlags, Shutdown, connect_unspec, recv, shutdown};
use tollfree_mem::clock;
use tollfree_observe::Reason;

use crate::end::Stream;
use crate::events::ERR;
use crate::header::Party;
use crate::lane::Next;
use crate::link::View;
use crate::phase::{Event, Phase};
use crate::rendezvous::Meeting;
use crate::sys;

impl Stream<'_> {
    /// Sends all further bytes through the kernel. Reads still take what the ring holds, and then the link ends.
    pub fn leave(&mut self, reason: Reason) {
        if let Some(view) = self.view() {
            self.check_outgoing(view);
            self.check_incoming(view);
        }
        if !self.end.leaving {
            self.end.leaving = true;
            // Every connection closes in the end, so an earlier reason says more.
            self.explain(self.end.reason.filter(|_| reason == Reason::Closing).or(Some(reason)));
            self.advance(Event::Stop);
        }
        if let Some(view) = self.view() {
            self.end.tx.seal(view.outgoing());
            self.end.rx.seal(view.incoming());
        }
    }

    /// Whether it has left, so that no ring will carry new bytes.
    pub fn is_leaving(&self) -> bool {
        self.end.leaving
    }

    /// Whether this process holds a link or a handshake that the end has moved on from.
    #[inline]
    pub fn has_leftovers(&self) -> bool {
        match self.end.phase {
            Phase::Counting | Phase::Linked => false,
            Phase::Kernel | Phase::Relayed => self.holder.has_link() || !matches!(self.holder.meeting, Meeting::None),
        }
    }

    /// With the incoming ring sealed: does what the peer still needs, and ends the link when nothing is owed.
    pub(crate) fn wind_down(&mut self, view: View, next: Next) {
        if self.end.tx.route(view.outgoing()).is_err() {
            return self.break_off(Reason::Garbled);
        }
        if !self.end.tx.is_sealed() {
            return;
        }
        if !self.end.leaving {
            self.leave(Reason::PeerLeft);
        }
        self.serve_recall(view);
        // Bytes of ours that the peer has not read may yet be recalled, or be the cause of a reset.
        let delivered = self.unconsumed() == 0 || self.end.bell_hung_up && view.peer_declared(Party::LEFT);
        if view.peer_declared(Party::RESET) && !self.end.kernel_reset {
            self.break_off(Reason::Garbled);
        } else if next == Next::Kernel && delivered && self.end.error.is_none() && !self.awaits_relay(view) {
            self.advance(Event::Drained);
        }
    }

    /// Whether the end of the stream would mean that the peer's relay has died. On TCP the kernel says so itself.
    pub(crate) fn awaits_relay(&self, view: View) -> bool {
        let unfinished = view.peer_declared(Party::RELAYED) && !view.peer_declared(Party::FLUSHED);
        unfinished && !self.end.tcp && !self.end.kernel_reset && !self.end.shut_for_reading
    }

    /// Call this before `shutdown`, with the directions that it names.
    pub fn shut(&mut self, reading: bool, writing: bool) {
        let Some(view) = self.view() else { return self.leave(Reason::Closing) };
        if writing {
            // Whether a peer's death reset the connection depends on which came first.
            self.check_on_peer(clock::now());
            self.check_outgoing(view);
            self.declare_count_final();
            view.declare(Party::SHUT);
            self.end.tx.seal(view.outgoing());
        }
        if reading {
            self.check_incoming(view);
            self.end.shut_for_reading = true;
            self.end.rx.seal(view.incoming());
        }
        if self.end.tx.is_sealed() && self.end.rx.is_sealed() {
            self.leave(Reason::Closing);
        }
        self.holder.news = true;
    }

    /// Call this before the last holder's last `close`.
    pub fn prepare_to_close(&mut self) {
        self.leave(Reason::Closing);
        let Some(view) = self.view() else { return };
        self.serve_recall(view);
        if self.end.tcp && self.has_unread_ring_bytes() {
            // The kernel resets a connection that is closed with bytes unread, and this makes it do so. On a Unix
            // socket the peer works it out for itself.
            let _ = set_socket_linger(self.socket(), Some(Duration::ZERO));
        }
    }

    /// Call this before the program disconnects the socket, which discards what is unread in both directions.
    pub fn discard(&mut self) {
        self.leave(Reason::Closing);
        if self.end.tcp {
            self.advance(Event::Drained);
        }
    }

    /// Whether the incoming ring holds bytes.
    pub fn has_unread_ring_bytes(&mut self) -> bool {
        let next = self.view().map(|view| self.look(view));
        matches!(next, Some(Next::Ring(span) | Next::Before(_, span)) if span.size() > 0)
    }

    /// Gives up a connection whose bytes can no longer be put in order. Both ends get a reset.
    #[cold]
    pub(crate) fn break_off(&mut self, reason: Reason) {
        let Some(view) = self.view().filter(|_| !self.end.broken) else { return };
        self.end.broken = true;
        view.declare(Party::RESET);
        self.end.rx.abandon(view.incoming());
        self.end.tx.abandon(view.outgoing());
        self.end.recalling = false;
        self.leave(reason);
        self.explain(Some(reason));
        // On TCP this sends a real RST and leaves a real error, which also reach holders that do not look at the flags.
        let disconnected = self.end.tcp && connect_unspec(self.socket()).is_ok();
        self.reset(Errno::CONNRESET);
        if disconnected && sys::poll([(self.holder.socket, 0)], 0)[0] & ERR != 0 {
            self.end.error = None;
            return;
        }
        // What the kernel holds may follow a gap. After the shutdown no more can arrive.
        while recv(self.socket(), &mut [0; 1024], RecvFlags::DONTWAIT).is_ok_and(|(count, _)| count > 0) {}
    }

    /// Leaves, and hangs the bell up, which wakes everyone who sleeps on it at either end.
    pub fn hang_up(&mut self, reason: Reason) {
        self.leave(reason);
        if let Some(link) = &self.holder.link {
            link.view.declare(Party::LEFT);
            if let Some(bell) = link.bell {
                let _ = shutdown(sys::borrow(bell), Shutdown::Both);
            }
            self.end.bell_hung_up = true;
            self.holder.news = true;
        }
    }

    /// Closes this process's hidden descriptors. Call [`hang_up`](Self::hang_up) first if the socket stays open.
    pub fn close_descriptors(&mut self) {
        self.holder.meeting.abandon(self.host);
        if let Some(link) = &mut self.holder.link {
            [link.bell.take(), link.file.take()].into_iter().flatten().for_each(|hidden| self.host.close(hidden));
        }
    }

    /// Lets go of everything but the socket. Every watch of this connection must have ended.
    pub fn release(&mut self) {
        if let Some(link) = self.holder.link.as_ref().filter(|_| self.end.phase != Phase::Linked) {
            link.view.declare(Party::LEFT);
        }
        self.close_descriptors();
        self.holder.link = None;
    }
}
