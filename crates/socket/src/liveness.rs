//! Noticing that the peer is gone.
//!
//! A peer that closes or shuts down seals the rings first, which sends this end to the kernel for the truth. A peer that
//! is killed cannot, so the kernel is also asked whenever its last answer is too old. A call that is made within that time
//! of the peer's death acts as if it had come just before.

use tollfree_observe::Reason;
use tollfree_sys::Errno;
use tollfree_sys::clock::{MICRO, MILLI, Nanos};
use tollfree_sys::events::{ALL, ERR, HUP, IN, RDHUP};

use crate::connection::Connection;
use crate::doorbell::Doorbell;
use crate::env::Env;
use crate::kind::Kind;
use crate::layout::{Channel, flags};
use crate::order::{self, Next};
use crate::state::{Health, Input};

/// For how long the kernel's last answer is taken as still true.
pub const LIVENESS_TTL: Nanos = 50 * MICRO;
const LONGEST_TTL: Nanos = 10 * MILLI;

impl<E: Env> Connection<'_, E> {
    /// Notes that a wait asked the kernel at time `checked`, and reports this connection in a batch of this size. The
    /// answer holds for longer in a large batch, since the program has the others to deal with before it replies.
    #[inline]
    pub fn trust_liveness(&mut self, checked: Nanos, batch_size: usize) {
        self.shared.checked = self.shared.checked.max(checked);
        self.shared.liveness_ttl = (LIVENESS_TTL * batch_size as Nanos).min(LONGEST_TTL);
    }

    /// When the kernel was last asked about the peer.
    pub fn checked(&self) -> Nanos {
        self.shared.checked
    }

    #[inline(always)]
    pub(crate) fn is_check_due(&self, now: Nanos) -> bool {
        now.saturating_sub(self.shared.checked) > self.shared.liveness_ttl
    }

    /// Asks the kernel about the peer, if its last answer is too old. Returns whether it asked.
    #[inline]
    pub(crate) fn check_liveness(&mut self, now: Nanos) -> bool {
        self.channel().filter(|_| self.is_check_due(now)).map(|channel| self.ask_kernel(channel, now)).is_some()
    }

    /// Asks the kernel about the peer just after a write of `size` bytes. If it turns out to be gone, and nothing shows that
    /// it was still there for them, they count as never written. Asking first would delay each reply by a clock reading.
    /// Where the doorbell `is_alive`, and no relative of the peer's can have it instead, the question can wait.
    #[cold]
    pub(crate) fn was_written_in_vain(&mut self, channel: &Channel, size: usize, now: Nanos, is_alive: bool) -> bool {
        if is_alive && !channel.peer().has_declared(flags::DETACHED) && now - self.shared.checked < LONGEST_TTL {
            return false;
        }
        // Between hosts, a write is always on its way for a while.
        let size = if self.is_remote() { 0 } else { size };
        self.shared.unconfirmed = size;
        self.ask_kernel(channel, now);
        core::mem::take(&mut self.shared.unconfirmed) != size
    }

    /// Asks the kernel for the real socket's events, and acts on what they say of the peer.
    #[cold]
    pub(crate) fn ask_kernel(&mut self, channel: &Channel, now: Nanos) -> u32 {
        let (socket, doorbell) = (self.local.socket, self.live_doorbell().map_or(-1, Doorbell::fd));
        let [kernel, doorbell_events] = self.env.poll([(socket, ALL), (doorbell, 0)], 0);
        if !self.has_rings() {
            return kernel;
        }
        self.trust_liveness(now, 1);
        if doorbell_events & HUP != 0 {
            self.local.doorbell.inspect(|doorbell| doorbell.note_hung_up());
        }
        let (peer, is_remote) = (channel.peer(), self.is_remote());
        let kernel = if is_remote { self.follow_gateway(channel, kernel, now) } else { kernel };
        if self.hidden_end() != 0 || !self.has_rings() {
            return kernel;
        }
        self.note_events(kernel);
        let has_hung_up = match is_remote {
            true => peer.has_declared(flags::HUNG_UP),
            false => self.local.doorbell.is_some_and(Doorbell::has_hung_up),
        };
        // After a shutdown, the end of the stream does not show whether the socket has been closed as well.
        let is_half_closed = channel.own().has_declared(flags::MAY_SHUT_READING) || peer.has_declared(flags::SHUT);
        let is_closed = peer.has_declared(flags::CLOSED) || (has_hung_up && !peer.has_declared(flags::DETACHED));
        // A holder without the channel can shut down and not say so, but then it has read from a copy.
        if kernel & ERR != 0 || (kernel & RDHUP != 0 && (is_closed || !is_half_closed)) {
            self.on_peer_closed(channel);
        } else if has_hung_up {
            self.yield_rings(Reason::PeerLeft);
        } else if kernel & RDHUP != 0 && !self.shared.rx.is_sealed() {
            // An honest peer has done this already.
            self.shared.rx.seal(channel.peer());
        } else if kernel & (IN | RDHUP) == IN && self.next(channel) != Next::Kernel {
            self.check_incoming(channel);
        }
        if self.shared.health.error().is_some() { self.env.poll([(socket, ALL)], 0)[0] } else { kernel }
    }

    /// Records what the real socket's events say for good.
    pub(crate) fn note_events(&mut self, events: u32) {
        if events & ERR != 0 {
            self.shared.health = self.shared.health.after_reset();
        }
        if events & RDHUP != 0 {
            self.shared.input = self.shared.input.max(Input::Ended);
        }
    }

    /// The peer has closed or died. If that left bytes of ours unread, the kernel would have reset the connection.
    fn on_peer_closed(&mut self, channel: &Channel) {
        if channel.peer().has_declared(flags::RESET) {
            return self.abort(Reason::Garbled);
        }
        let mut lost = self.shared.tx.unconsumed(channel.own()).map_or(usize::MAX, |span| span.size());
        if lost >= self.shared.unconfirmed && !order::has_reached_reader(channel.own()) {
            let unconfirmed = core::mem::take(&mut self.shared.unconfirmed);
            lost -= unconfirmed;
            if unconfirmed > 0 && lost == 0 {
                // Those bytes stay in the ring, where another holder would take them for the cause of a reset.
                channel.own().declare(flags::REPORTED);
            }
        }
        self.shared.tx.abandon(channel.own());
        let half_closed = self.kind() == Kind::Tcp && channel.peer().has_declared(flags::SHUT);
        // Once both ends have shut down, TCP has no connection left to reset.
        let over = self.shared.health.is_reset() || (half_closed && channel.own().has_declared(flags::SHUT));
        if lost > 0 && !over && !channel.own().has_declared(flags::REPORTED) {
            self.reset(if half_closed { Errno::PIPE } else { Errno::CONNRESET });
        }
        self.demote(Reason::PeerLeft);
    }

    /// Makes the socket act as one that was reset. Shutting it down gives all of that but the error.
    pub(crate) fn reset(&mut self, error: Errno) {
        let _ = self.env.shutdown(self.local.socket, libc::SHUT_RDWR);
        self.shared.health = Health::Resetting(error);
        self.local.dirty = true;
    }

    /// Takes the pending error, for `SO_ERROR`, given the one that the kernel has just given up.
    pub fn take_error(&mut self, kernel: i32) -> i32 {
        self.note_events(if kernel != 0 { ERR } else { 0 });
        if let Some(channel) = self.channel() {
            self.ask_kernel(channel, self.env.now());
        }
        self.take_error_if(|_| true).map_or(kernel, Errno::raw_os_error)
    }
}
