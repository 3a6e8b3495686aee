//! Back to the kernel: sealing the rings, shutting down, closing, and aborting a connection that is broken.

use tollfree_observe::Reason;
use tollfree_shm::array::Array;
use tollfree_sys::events::{ERR, RDHUP};
use tollfree_sys::{Errno, RawFd};

use crate::connection::Connection;
use crate::env::Env;
use crate::kind::Kind;
use crate::layout::{Channel, flags};
use crate::order::Next;
use crate::sharing::Turn;
use crate::state::{Event, Health, Input, Phase, Remote};

impl<E: Env> Connection<'_, E> {
    /// Sends all further bytes through the kernel, whichever holder sends them. Reads still take what the ring holds, and
    /// then the channel is let go.
    pub fn demote(&mut self, reason: Reason) {
        self.check_both();
        if !self.phase().is_demoted() {
            // Every connection closes in the end, so an earlier reason says more.
            self.set_reason(self.shared.reason.filter(|_| reason == Reason::Closing).or(Some(reason)));
            self.advance(Event::Demote);
            if self.is_shared() {
                self.marks().pin_to_kernel();
            }
            self.withdraw_launched();
        }
        self.seal_both();
    }

    /// Like [`demote`](Self::demote), but once the rings are drained the connection may be promoted afresh.
    pub fn yield_rings(&mut self, reason: Reason) {
        let Some(channel) = self.channel().filter(|_| self.phase() == Phase::Promoted) else { return };
        if channel.own().has_declared(flags::SHUT) || channel.peer().has_declared(flags::SHUT) {
            return self.demote(Reason::Closing);
        }
        self.check_both();
        if self.phase() == Phase::Promoted {
            channel.own().declare(flags::AGAIN);
            self.set_reason(Some(reason));
            self.advance(Event::Yield);
        }
        self.seal_both();
    }

    fn check_both(&mut self) {
        if let Some(channel) = self.channel() {
            self.check_outgoing(channel);
            self.check_incoming(channel);
        }
    }

    pub(crate) fn seal_both(&mut self) {
        if let Some(channel) = self.channel() {
            self.shared.tx.seal(channel.own());
            self.shared.rx.seal(channel.peer());
            self.wake_gateway(channel);
        }
    }

    /// With the incoming ring sealed: does what the peer still needs, and ends the use of the channel when nothing is owed.
    pub(crate) fn finish_draining(&mut self, channel: &Channel, next: Next) {
        let is_declared = |flag| channel.own().has_declared(flag) || channel.peer().has_declared(flag);
        if self.shared.tx.route(channel.own()).is_err() {
            return self.abort(Reason::Garbled);
        }
        if is_declared(flags::AGAIN) {
            // Whoever declared that may have been stopped before it sealed the other ring.
            self.yield_rings(match () {
                () if is_declared(flags::HURRY) => Reason::GatewayDown,
                () if self.is_remote() => Reason::NoGain,
                () if channel.own().has_declared(flags::AGAIN) => Reason::Shared,
                () => Reason::PeerLeft,
            });
        } else if self.shared.tx.is_sealed() && !self.phase().is_demoted() {
            self.demote(Reason::PeerLeft);
        }
        if !self.shared.tx.is_sealed() {
            return;
        }
        self.serve_resend(channel);
        let is_aborted_here = channel.own().has_declared(flags::RESET) && self.phase() != Phase::Aborted;
        if is_aborted_here || (is_declared(flags::RESET) && !self.shared.health.is_reset()) {
            return self.abort(Reason::Garbled);
        }
        // Bytes of ours that the peer has not read may yet be asked for again, or be the cause of a reset.
        let is_owed = self.unconsumed() > 0 || self.shared.health.error().is_some() || self.awaits_relay(channel);
        if next == Next::Kernel && !is_owed && !self.owes_gateway(channel) {
            self.end_rings();
        }
    }

    fn end_rings(&mut self) {
        self.advance(Event::Drained);
        self.clear_locker();
        if self.phase() == Phase::Counting {
            self.count_again();
        }
    }

    /// Ends a hand-over to a holder that cannot read a ring, unless bytes are still unread. Returns whether it did.
    pub fn finish_handover(&mut self) -> bool {
        let Some(channel) = self.channel() else { return true };
        self.serve_resend(channel);
        if self.unconsumed() > 0 {
            self.ask_kernel(channel, self.env.now());
        }
        channel.own().declare(flags::DETACHED | flags::OTHER_WRITERS | flags::MAY_SHUT_READING);
        // A reset that is only emulated cannot be put into the socket either.
        let is_empty = self.look(channel) == Next::Kernel && self.shared.health.error() != Some(Errno::CONNRESET);
        if is_empty {
            self.end_rings();
        }
        is_empty || self.phase() == Phase::Relayed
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
            channel.own().declare(flags::SHUT);
            self.shared.tx.seal(channel.own());
        }
        if how != libc::SHUT_WR {
            self.check_incoming(channel);
            channel.own().declare(flags::MAY_SHUT_READING | flags::SHUT_READING);
            self.shared.input = Input::ShutDown;
            self.shared.rx.seal(channel.peer());
        }
        if self.shared.tx.is_sealed() && self.shared.rx.is_sealed() {
            self.demote(Reason::Closing);
        } else if self.is_shared() {
            self.marks().pin_to_kernel();
        }
        self.wake_gateway(channel);
        self.local.dirty = true;
    }

    /// Call this before the last holder's last `close`.
    pub fn before_close(&mut self) {
        self.record_length();
        // Nobody is left to tell.
        self.local.notice = Default::default();
        if !self.has_rings() {
            self.local.sharing.turn = Turn::Sole;
        }
        self.demote(Reason::Closing);
        let Some(channel) = self.channel() else { return };
        self.serve_resend(channel);
        channel.own().declare(flags::CLOSED);
        self.wake_gateway(channel);
        // The look also discards repeats, which the kernel would take for unread bytes.
        if self.has_unread_ring_bytes() && self.kind() == Kind::Tcp {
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
        self.channel().is_some_and(|channel| matches!(self.look(channel), Next::Ring(_)))
    }

    /// Resets a connection whose bytes can no longer be put in order, at both ends.
    #[cold]
    pub(crate) fn abort(&mut self, reason: Reason) {
        let Some(channel) = self.channel().filter(|_| self.phase() != Phase::Aborted) else { return };
        channel.own().declare(flags::RESET);
        self.shared.rx.abandon(channel.peer());
        self.shared.tx.abandon(channel.own());
        self.advance(Event::Abort);
        self.shared.remote = self.shared.remote.map(|_| Remote::default());
        self.wake_gateway(channel);
        if self.is_shared() {
            self.marks().pin_to_kernel();
        }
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
        // One call takes it all, so that another holder cannot read from the middle.
        let (mut small, mut large) = ([0; 1024], Array::new());
        let size = if self.is_shared() { self.env.queued(self.local.socket) } else { 0 };
        let is_large = size > small.len() && (0..size).try_for_each(|_| large.push(0)).is_ok();
        let room = if is_large { &mut large[..] } else { &mut small };
        while self.env.recv(self.local.socket, room, 0).is_ok_and(|count| count > 0) {}
    }

    /// Aborts it if it has rings, and otherwise keeps it in the kernel. This is for a holder that has lost track of it.
    pub fn give_up(&mut self) {
        self.abort(Reason::Shared);
        self.demote(Reason::Shared);
    }

    /// Lets go of the doorbell, which is about to hang up although the socket stays open.
    pub fn drop_doorbell(&mut self) {
        if let Some(mapped) = self.mapped.get() {
            mapped.channel.own().declare(flags::DETACHED);
        }
        if self.has_own_rings() {
            self.yield_rings(Reason::Descriptors);
        }
        self.local.doorbell.take().inspect(|doorbell| self.env.drop_doorbell(doorbell));
        self.local.dirty = true;
    }

    /// Closes an internal descriptor of its own: a handshake's, a channel's or, once this process has taken its turn, the
    /// locker.
    pub fn give_up_descriptor(&mut self, fd: RawFd) {
        if let Some(file) = self.local.channel_file.take_if(|file| file.raw() == fd) {
            self.env.close_fd(file);
            if self.has_own_rings() {
                self.yield_rings(Reason::Descriptors);
            }
        }
        self.local.handshake.abandon(self.env.settings(), self.env);
        if self.local.sharing.locker.as_ref().is_some_and(|locker| locker.raw() == fd) {
            if self.is_shared() {
                self.demote(Reason::Descriptors);
            }
            self.local.sharing.locker.take().into_iter().for_each(|locker| self.env.close_fd(locker));
        }
    }
}
