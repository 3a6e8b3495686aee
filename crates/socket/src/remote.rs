//! A program's side of a connection to another host. Start at [`gateway`](crate::gateway) for the design.
//!
//! What the kernel shows can be ahead of the gateway's news: bytes that are not granted yet, or the end of the stream.
//! The connection is then **stalled**. It hides those events, and its waiters look again now and then. So they do while the
//! gateway is **lost**, and each look tries to reach a new one. Either state ends in a reset after the gateway's time-out.

use core::sync::atomic::Ordering::Release;

use tollfree_observe::Reason;
use tollfree_sys::clock::{MILLI, Nanos};
use tollfree_sys::events::{ALL, ALWAYS, RDHUP, READABLE};

use crate::budget;
use crate::buffers::MOST_BYTES;
use crate::call::{POLL_INTERVAL, RECHECK_INTERVAL};
use crate::connection::Connection;
use crate::doorbell::Doorbell;
use crate::env::Env;
use crate::gateway::ending::{self, Rings};
use crate::gateway::request::{Purpose, Request};
use crate::handshake::HandshakeError;
use crate::layout::{Channel, flags};
use crate::order::{self, Claim, Next};
use crate::state::{Direction, GatewayContact, Input, Phase, Remote};

/// A writer whose ring stays closed for so many writes is always ahead of its reader, and only pays for the gateway.
const MOST_KERNEL_WRITES: u16 = 256;
/// A writer wakes its gateway with each grant, unless it has no doorbell.
const POKE_AFTER: Nanos = 2 * MILLI;
/// After so many calls, a connection that no gateway has taken asks again.
const ASK_AGAIN: u32 = 4096;
/// How often a connection looks for a new gateway.
const RESUME_INTERVAL: Nanos = 50 * MILLI;

fn rings(channel: &Channel) -> Rings<'_> {
    Rings { outgoing: channel.own(), incoming: channel.peer() }
}

impl<E: Env> Connection<'_, E> {
    /// Whether its channel leads to a gateway.
    #[inline]
    pub fn is_remote(&self) -> bool {
        self.shared.remote.is_some() && self.has_rings()
    }

    /// Whether bytes may still come by the ring, whatever this end does.
    #[inline]
    pub fn is_bound(&self) -> bool {
        self.shared.rx.is_bound() && self.has_rings()
    }

    /// Takes in a step of the handshake that has failed. If it has just begun a search, this turns to the gateway instead.
    pub(crate) fn consult_gateway(&mut self, error: HandshakeError) -> HandshakeError {
        match error {
            HandshakeError::NotYet(_) if self.local.handshake.search().is_some() => {
                self.ask_gateway().map_or(error, HandshakeError::NotYet)
            }
            HandshakeError::NotYet(reason @ (Reason::NoGateway | Reason::Version | Reason::Credentials))
                if self.shared.gateway_contact == GatewayContact::Met && self.local.handshake.is_idle() =>
            {
                (self.shared.gateway_contact, self.shared.gateway_reason) = (GatewayContact::Refused, Some(reason));
                error
            }
            _ => error,
        }
    }

    /// Asks again now and then during a search, since a gateway may have started or been given the peer. Returns whether the
    /// search is over.
    #[inline]
    pub(crate) fn ask_gateway_again(&mut self) -> bool {
        let is_due = self.shared.calls.is_multiple_of(ASK_AGAIN) && !self.local.handshake.is_open();
        if !is_due || !self.env.may_promote() {
            return false;
        }
        self.shared.gateway_contact = GatewayContact::None;
        budget::paced(|| self.ask_gateway()).flatten().is_some()
    }

    /// Gives up a search for a peer that seems to be on another host. Only a gateway could still help.
    pub(crate) fn end_search(&mut self, reason: Reason) {
        if core::mem::take(&mut self.shared.gateway_contact) != GatewayContact::Refused {
            return self.demote(reason);
        }
        self.leave_folder();
        self.shared.next_step = ASK_AGAIN;
        self.set_reason(Some(reason));
    }

    /// Returns the reason for waiting, unless the search is to go on.
    fn ask_gateway(&mut self) -> Option<Reason> {
        if self.shared.gateway_contact == GatewayContact::Refused || !self.env.may_use_gateway() {
            return None;
        }
        let bytes = self.shared.rx.kernel_position() + self.shared.tx.kernel_position();
        let (mean_size, is_private) =
            ((bytes / i64::from(self.shared.calls.max(1))) as u32, self.shared.wants_own_doorbell);
        let complete = |request| Request { purpose: Purpose::Attach, is_private, mean_size, ..request };
        let socket = self.borrow_socket();
        match self.local.handshake.ask_gateway(socket, complete, self.env.settings(), self.env) {
            Ok(()) => {
                self.shared.gateway_contact = GatewayContact::Met;
                Some(Reason::NoAnswer)
            }
            // A gateway that was there is likely to come back.
            Err(reason) if self.shared.gateway_contact == GatewayContact::Met => {
                self.local.handshake.abandon(self.env.settings(), self.env);
                Some(reason)
            }
            Err(reason) => {
                self.shared.gateway_reason = (reason == Reason::GatewayUntrusted).then_some(reason);
                None
            }
        }
    }

    /// Makes sure that the writer knows how many bytes the kernel has, and grants those. Returns whether it does.
    pub(crate) fn begin_granting(&mut self, channel: &Channel) -> bool {
        let is_known = self.shared.in_kernel[Direction::Out as usize] == 0 && self.check_count();
        if is_known {
            self.grant(channel, 0);
        }
        is_known
    }

    /// Call this before a kernel write of at most `size` bytes, with the ring closed and that write counted.
    #[cold]
    pub(crate) fn grant(&mut self, channel: &Channel, size: usize) {
        let (sent, has_company) =
            (self.shared.tx.kernel_position(), self.shared.in_kernel[Direction::Out as usize] > 1);
        let Some(remote) = self.shared.remote.as_mut().filter(|_| !order::is_sealed(channel.own())) else { return };
        let size = size.min(MOST_BYTES) as i64;
        remote.granted = if has_company { remote.granted + size } else { remote.granted.max(sent + size) };
        remote.kernel_writes += 1;
        remote.is_futile = remote.kernel_writes > MOST_KERNEL_WRITES;
        // Release: pairs with the gateway's load, which must then find the ring's last bytes.
        channel.own().extension.sent.store(remote.granted, Release);
        if remote.is_futile {
            self.yield_rings(Reason::NoGain);
        }
        self.wake_gateway(channel);
    }

    /// Call this after changing anything that the gateway mirrors, but for a write to the ring.
    #[inline]
    pub(crate) fn wake_gateway(&mut self, channel: &Channel) {
        if self.shared.remote.is_some() && self.local.doorbell.is_some() {
            channel.own().sleepers.reader.claim().map(|token| self.notify(token));
        }
    }

    /// Whether it is stalled or its gateway lost, or else its waiters may be unable to hear from that.
    pub(crate) fn needs_gateway(&self) -> bool {
        let is_waiting = self.shared.remote.is_some_and(|remote| remote.waiting_since.is_some());
        let may_be_deaf = || self.shared.rx.is_sealed() || self.local.doorbell.is_some_and(Doorbell::has_hung_up);
        (is_waiting || (self.shared.rx.is_bound() && may_be_deaf())) && self.has_rings()
    }

    /// How long a waiter may sleep while the connection [needs that](Self::needs_recheck).
    pub(crate) fn recheck_interval(&self, now: Nanos) -> Nanos {
        let since = self.shared.remote.and_then(|remote| remote.waiting_since);
        since.map_or(RECHECK_INTERVAL, |since| (now.saturating_sub(since) / 2).clamp(POLL_INTERVAL, RECHECK_INTERVAL))
    }

    /// The events of the stream's end that the kernel has shown, and the program must not see yet.
    pub(crate) fn hidden_end(&self) -> u32 {
        self.shared.remote.filter(|_| self.has_rings()).map_or(0, |remote| remote.hidden_end)
    }

    /// Takes in the real socket's events. Returns those that the program may see.
    #[cold]
    pub(crate) fn follow_gateway(&mut self, channel: &Channel, mut kernel: u32, now: Nanos) -> u32 {
        let end = kernel & (ALWAYS | if self.shared.input == Input::ShutDown { 0 } else { RDHUP });
        if end != 0 && !channel.own().has_declared(flags::SAW_END) {
            self.seal_both();
            channel.own().declare(flags::SAW_END);
            self.wake_gateway(channel);
        }
        // These come first, so that the look below is no older. Whatever ends a wait changes the ring.
        let ring = channel.peer().ring.state();
        if let Some(remote) = self.shared.remote.as_mut().filter(|remote| remote.ring != ring) {
            (remote.ring, remote.waiting_since, remote.has_resumed) = (ring, None, false);
        }
        let is_head_known = channel.peer().has_declared(flags::ENDED | flags::CLOSED | flags::OVER);
        let next = self.look(channel);
        let is_resending = self.shared.rx.claim() == Claim::Resending;
        let is_hidden = end != 0 && (self.is_bound() || is_resending || (!is_head_known && self.unconsumed() > 0));
        if is_hidden {
            let has_bytes = next == Next::Kernel && self.env.queued(self.local.socket) > 0;
            kernel &= !(end | if has_bytes { 0 } else { READABLE });
        }
        let is_ungranted = self.is_bound() && next == Next::Nothing && kernel & (READABLE | RDHUP) == READABLE;
        let is_lost = self.phase() != Phase::Aborted && self.seek_gateway(channel, now);
        let is_handed_over = self.shared.remote.is_some_and(|remote| remote.is_awaited) && self.is_unsettled();
        let is_waiting = (is_hidden || is_ungranted || is_lost || is_handed_over) && self.phase() != Phase::Aborted;
        let Some(remote) = &mut self.shared.remote else { return kernel };
        remote.hidden_end = if is_hidden && is_waiting { end } else { 0 };
        remote.waiting_since = is_waiting.then(|| remote.waiting_since.unwrap_or(now));
        let waited = remote.waiting_since.map_or(0, |since| now.saturating_sub(since));
        if waited > order::gateway_timeout(channel.peer()) {
            ending::give_up(rings(channel));
            self.shared.remote = self.shared.remote.map(|it| Remote { waiting_since: None, hidden_end: 0, ..it });
            self.next(channel);
            return self.env.poll([(self.local.socket, ALL)], 0)[0];
        }
        if waited > POKE_AFTER && !is_lost {
            channel.own().declare(flags::POKE);
            self.wake_gateway(channel);
        }
        kernel
    }

    /// Resets the connection if its gateway has given up on it.
    pub(crate) fn notice_break(&mut self, channel: &Channel) -> bool {
        let is_broken = self.shared.remote.is_some() && channel.peer().has_declared(flags::BROKEN);
        if is_broken {
            self.abort(Reason::GatewayLost);
        }
        is_broken
    }

    /// Gives the channel to a new gateway, if the last has gone. Returns whether none serves it.
    fn seek_gateway(&mut self, channel: &Channel, now: Nanos) -> bool {
        if rings(channel).has_ended() {
            return false;
        }
        if !self.local.doorbell.is_some_and(Doorbell::has_hung_up) {
            return channel.peer().has_declared(flags::UNSERVED);
        }
        channel.peer().declare(flags::UNSERVED);
        let remote = self.shared.remote.as_mut().filter(|remote| now >= remote.next_attempt);
        let Some((remote, file)) = remote.zip(self.local.channel_file.as_ref()) else { return true };
        remote.next_attempt = now + RESUME_INTERVAL;
        let (file, socket, is_private) = (file.raw(), self.borrow_socket(), self.shared.wants_own_doorbell);
        let Some((doorbell, peer_pid)) = self.env.resume(channel, file, socket, is_private) else { return true };
        self.local.doorbell.replace(doorbell).inspect(|old| self.env.drop_doorbell(old));
        self.shared.peer_pid = if peer_pid == 0 { doorbell.alias() } else { peer_pid };
        // However late this call is, the new gateway gets one time-out to answer. It may refuse each attempt.
        if let Some(remote) = self.shared.remote.as_mut().filter(|remote| !remote.has_resumed) {
            (remote.waiting_since, remote.has_resumed) = (None, true);
        }
        self.local.dirty = true;
        true
    }

    /// Notes a wait that only the kernel can end. A bound reader cannot have its bytes sent that way, so it leaves the
    /// gateway, and comes back with a doorbell of its own. If it has had one, two waiters compete for it.
    pub fn begin_kernel_sleep(&mut self) {
        self.count_kernel_watcher(1);
        if self.is_bound() && !self.needs_gateway() {
            let is_futile = core::mem::replace(&mut self.shared.wants_own_doorbell, true);
            self.shared.remote = self.shared.remote.map(|remote| Remote { is_futile, ..remote });
            self.yield_rings(Reason::Shared);
        }
    }

    /// Seals the rings of a connection to another host, because another program is about to get the socket. Then
    /// [wait](Self::awaits_gateway). Returns whether it is such a connection.
    pub fn leave_gateway(&mut self) -> bool {
        if self.is_remote() {
            self.yield_rings(Reason::Escaped);
        }
        self.is_remote()
    }

    /// Whether the unread bytes are not all in the ring yet, or are being sent again.
    pub(crate) fn is_unsettled(&self) -> bool {
        self.is_bound() || (self.is_remote() && self.shared.rx.claim() == Claim::Resending)
    }

    /// Whether a hand-over must wait on. It need not for longer than the gateway's time-out.
    pub fn awaits_gateway(&mut self) -> bool {
        let Some(channel) = self.channel().filter(|_| self.is_remote()) else { return false };
        self.shared.remote = self.shared.remote.map(|it| Remote { is_awaited: true, ..it });
        self.serve_resend(channel);
        self.ask_kernel(channel, self.env.now());
        self.is_unsettled()
    }

    /// Whether a kernel write of this size could block for a reader that cannot be granted its bytes, for want of a gateway.
    /// Nobody would then look for a new one.
    #[cold]
    pub(crate) fn would_block_unserved(&mut self, channel: &Channel, size: usize) -> bool {
        self.check_liveness(self.env.now());
        let room = || {
            let buffer = self.env.option(self.local.socket, libc::SOL_SOCKET, libc::SO_SNDBUF);
            buffer.map_or(0, |[size]| i64::from(size) / 2) - self.env.send_queue(self.local.socket)
        };
        channel.peer().has_declared(flags::UNSERVED) && self.owes_gateway(channel) && room() < size as i64
    }

    /// Whether the far end may still need this one to reach a new gateway.
    pub(crate) fn owes_gateway(&self, channel: &Channel) -> bool {
        self.shared.remote.is_some() && !channel.peer().has_declared(flags::ARRIVED | flags::OVER | flags::BROKEN)
    }
}
