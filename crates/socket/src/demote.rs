//! Back to the kernel: sealing the rings, shutting down, closing, and aborting a connection that is broken.

use tollfree_observe::Reason;
use tollfree_sys::Errno;
use tollfree_sys::events::{ERR, RDHUP};

use crate::connection::Connection;
use crate::env::Env;
use crate::kind::Kind;
use crate::layout::{Channel, flags};
use crate::order::Next;
use crate::state::{Doorbell, Event, Health, Input, Phase};

impl<E: Env> Connection<'_, E> {
    /// Sends all further bytes through the kernel. Reads still take what the ring holds, and then the channel is let go.
    pub fn demote(&mut self, reason: Reason) {
        if let Some(channel) = self.channel() {
            self.check_outgoing(channel);
            self.check_incoming(channel);
        }
        if !self.phase().is_demoted() {
            // Every connection closes in the end, so an earlier reason says more.
            self.set_reason(self.shared.reason.filter(|_| reason == Reason::Closing).or(Some(reason)));
            self.advance(Event::Demote);
        }
        if let Some(channel) = self.channel() {
            self.shared.tx.seal(channel.own());
            self.shared.rx.seal(channel.peer());
        }
    }

    /// With the incoming ring sealed: does what the peer still needs, and ends the use of the channel when nothing is owed.
    pub(crate) fn finish_draining(&mut self, channel: &Channel, next: Next) {
        if self.shared.tx.route(channel.own()).is_err() {
            return self.abort(Reason::Garbled);
        }
        if !self.shared.tx.is_sealed() {
            return;
        }
        if !self.phase().is_demoted() {
            self.demote(Reason::PeerLeft);
        }
        self.serve_resend(channel);
        // Bytes of ours that the peer has not read may yet be asked for again, or be the cause of a reset.
        let delivered = self.unconsumed() == 0
            || (self.shared.doorbell == Doorbell::HungUp && channel.peer().has_declared(flags::LEFT));
        if channel.peer().has_declared(flags::RESET) && !self.shared.health.is_reset() {
            self.abort(Reason::Garbled);
        } else if next == Next::Kernel
            && delivered
            && self.shared.health.error().is_none()
            && !self.awaits_relay(channel)
        {
            self.advance(Event::Drained);
        }
    }

    /// Whether the end of the stream would mean that the peer's relay has died. On TCP the kernel says so itself.
    pub(crate) fn awaits_relay(&self, channel: &Channel) -> bool {
        let unfinished = channel.peer().has_declared(flags::RELAYED) && !channel.peer().has_declared(flags::FLUSHED);
        unfinished && self.kind() != Kind::Tcp && !self.shared.health.is_reset() && self.shared.input != Input::ShutDown
    }

    /// Call this before `shutdown`, with that call's argument.
    pub fn before_shutdown(&mut self, how: i32) {
        let Some(channel) = self.channel() else { return self.demote(Reason::Closing) };
        if how != libc::SHUT_RD {
            // Whether a peer's death reset the connection depends on which came first.
            self.check_liveness(self.env.now());
            self.check_outgoing(channel);
            self.declare_count_final();
            channel.own().declare(flags::SHUT);
            self.shared.tx.seal(channel.own());
        }
        if how != libc::SHUT_WR {
            self.check_incoming(channel);
            self.shared.input = Input::ShutDown;
            self.shared.rx.seal(channel.peer());
        }
        if self.shared.tx.is_sealed() && self.shared.rx.is_sealed() {
            self.demote(Reason::Closing);
        }
        self.local.dirty = true;
    }

    /// Call this before the last holder's last `close`.
    pub fn before_close(&mut self) {
        self.demote(Reason::Closing);
        let Some(channel) = self.channel() else { return };
        self.serve_resend(channel);
        if self.kind() == Kind::Tcp && self.has_unread_ring_bytes() {
            // The kernel resets a connection that is closed with bytes unread, and this makes it do so. On a Unix
            // socket the peer works it out for itself.
            let _ = self.env.set_reset_on_close(self.local.socket, true);
        }
    }

    /// Call this before the program disconnects the socket, which discards what is unread in both directions.
    pub fn before_disconnect(&mut self) {
        self.demote(Reason::Closing);
        if self.kind() == Kind::Tcp {
            self.advance(Event::Drained);
        }
    }

    /// Whether the incoming ring holds bytes.
    pub fn has_unread_ring_bytes(&mut self) -> bool {
        let next = self.channel().map(|channel| self.look(channel));
        matches!(next, Some(Next::Ring(span) | Next::Before(_, span)) if span.size() > 0)
    }

    /// Resets a connection whose bytes can no longer be put in order, at both ends.
    #[cold]
    pub(crate) fn abort(&mut self, reason: Reason) {
        let Some(channel) = self.channel().filter(|_| self.phase() != Phase::Aborted) else { return };
        channel.own().declare(flags::RESET);
        self.shared.rx.abandon(channel.peer());
        self.shared.tx.abandon(channel.own());
        self.advance(Event::Abort);
        self.set_reason(Some(reason));
        let has_ended =
            self.env.poll([(self.local.socket, RDHUP)], 0) != [0] && !channel.peer().has_declared(flags::RESET);
        // On TCP this sends a real RST and leaves a real error, which also reach holders that do not look at the flags.
        let disconnected = self.kind() == Kind::Tcp && self.env.disconnect(self.local.socket).is_ok();
        self.reset(Errno::CONNRESET);
        if disconnected && (has_ended || channel.peer().has_declared(flags::SHUT)) {
            // After a FIN the error may be an earlier `EPIPE`, which a write would take without telling any reader.
            let _ = self.env.option::<1>(self.local.socket, libc::SOL_SOCKET, libc::SO_ERROR);
        }
        if disconnected && self.env.poll([(self.local.socket, 0)], 0)[0] & ERR != 0 {
            self.shared.health = Health::Reset;
            return;
        }
        // What the kernel holds may follow a gap. After the shutdown no more can arrive.
        while self.env.recv(self.local.socket, &mut [0; 1024], 0).is_ok_and(|count| count > 0) {}
    }

    /// Aborts it if it has rings, and otherwise keeps it in the kernel. This is for a holder that has lost track of it.
    pub fn give_up(&mut self) {
        self.abort(Reason::Shared);
        self.demote(Reason::Shared);
    }

    /// Demotes it, and hangs the doorbell up, which wakes everyone who sleeps on it at either end.
    pub fn hang_up(&mut self, reason: Reason) {
        self.demote(reason);
        if let Some(mapped) = self.mapped.get() {
            mapped.channel.own().declare(flags::LEFT);
            if let Some(doorbell) = &self.local.doorbell {
                let _ = self.env.shutdown(doorbell.raw(), libc::SHUT_RDWR);
            }
            (self.shared.doorbell, self.local.dirty) = (Doorbell::HungUp, true);
        }
    }

    /// Closes this process's internal descriptors. Call [`hang_up`](Self::hang_up) first if the socket stays open.
    pub fn close_descriptors(&mut self) {
        self.local.handshake.abandon(self.env);
        [self.local.doorbell.take(), self.local.file.take()].into_iter().flatten().for_each(|fd| self.env.close_fd(fd));
    }
}
