//! Handing a connection over to the kernel whole, for a holder that cannot read a ring.
//!
//! Unread bytes in the ring are the difficulty. The reader first asks the writer to send them again through the kernel.
//! That works if the writer is in, or soon enters, a call on the connection, and has sent nothing after them. Otherwise a
//! relay takes over.
//!
//! ```text
//!   IDLE  --reader-->  ASKED  --writer-->  SENDING  --writer-->  DONE + the number of bytes
//!     ^                  |
//!     +-----reader-------+  after RESEND_TIMEOUT
//! ```

#![allow(unsafe_code)] // It sends straight from the ring.

use core::sync::atomic::Ordering::{AcqRel, Acquire, Release};

use tollfree_observe::Reason;
use tollfree_sys::clock::{MICRO, MILLI, Nanos, SECOND};
use tollfree_sys::events::HUP;
use tollfree_sys::{Errno, Result};

use crate::connection::Connection;
use crate::env::Env;
use crate::layout::{Channel, Half, flags};
use crate::order::Next;
use crate::state::{Direction, Event, Phase};

/// How long a reader waits for the writer to start resending.
pub const RESEND_TIMEOUT: Nanos = 20 * MILLI;
/// How long it waits for a writer that has started. One that takes longer is stopped or lying.
const RESEND_LIMIT: Nanos = 2 * SECOND;

pub(crate) const IDLE: u32 = 0;
pub(crate) const ASKED: u32 = 1;
pub(crate) const SENDING: u32 = 2;
pub(crate) const DONE: u32 = 1 << 31;

/// Moves a direction's request on, unless the other side has moved it first.
pub(crate) fn step(half: &Half, from: u32, to: u32) -> bool {
    // AcqRel: pairs with itself. Asking releases the head from which the writer is to resend.
    state(half) == from && half.extension.resend.compare_exchange(from, to, AcqRel, Acquire).is_ok()
}

pub(crate) fn state(half: &Half) -> u32 {
    // Acquire: pairs with `step` and `answer`.
    half.extension.resend.load(Acquire)
}

pub(crate) fn answer(half: &Half, resent: usize) {
    // Release: pairs with `state`.
    half.extension.resend.store(DONE + resent as u32, Release);
}

impl<E: Env> Connection<'_, E> {
    /// Demotes it, and asks for what is unread. Many connections can be asked before any is waited for.
    pub fn begin_handover(&mut self, reason: Reason) {
        self.demote(reason);
        let Some(channel) = self.channel() else { return };
        if self.has_unread_ring_bytes() && self.live_doorbell().is_some() {
            if step(channel.peer(), IDLE, ASKED) {
                self.shared.phase = self.phase().after(Event::RequestResend);
            }
            self.notify();
        }
    }

    /// Waits until `deadline` for the answer, and starts a relay for what that did not bring back. It waits with the
    /// connection locked. If it fails, the connection is as `demote` left it.
    pub fn finish_handover(&mut self, deadline: Nanos) -> Result<()> {
        let Some(channel) = self.channel() else { return Ok(()) };
        self.await_resend(channel, deadline);
        self.serve_resend(channel);
        if self.unconsumed() > 0 {
            self.ask_kernel(channel, self.env.now());
        }
        // A reset that is only emulated cannot be put into the socket either.
        if self.has_unread_ring_bytes() || self.shared.health.error() == Some(Errno::CONNRESET) {
            return self.start_relay(channel);
        }
        channel.own().declare(flags::LEFT);
        self.advance(Event::Drained);
        Ok(())
    }

    /// Ends a request of ours one way or the other. The ring must not be read while one is open.
    pub(crate) fn await_resend(&mut self, channel: &Channel, deadline: Nanos) {
        if self.phase() != Phase::AwaitingResend {
            return;
        }
        self.shared.phase = self.phase().after(Event::ResendEnded);
        let (start, mut is_there) = (self.env.now(), true);
        // Counting from a deadline that many connections share keeps their peers from adding their delays up.
        let limit =
            if deadline == 0 { start + RESEND_LIMIT } else { (deadline + RESEND_LIMIT).max(start + RESEND_TIMEOUT) };
        let resent = loop {
            let now = self.env.now();
            match state(channel.peer()) {
                ASKED if (now >= deadline || !is_there) && step(channel.peer(), ASKED, IDLE) => return,
                ASKED if now < limit => {}
                // A writer that has hung up on purpose can still answer.
                SENDING if now < limit && (is_there || channel.peer().has_declared(flags::LEFT)) => {}
                state => break state.checked_sub(DONE).map(|count| count as usize),
            }
            // The peer may be handing over too, and waiting for this end.
            self.serve_resend(channel);
            let doorbell = self.live_doorbell().filter(|_| is_there).unwrap_or(-1);
            is_there &= self.env.poll([(doorbell, 0)], 50 * MICRO)[0] & HUP == 0;
        };
        match (resent, self.look(channel)) {
            (Some(count), Next::Ring(unread) | Next::Before(_, unread)) if count <= unread.size() => {
                self.shared.rx.resent(channel.peer(), count);
            }
            _ => self.abort(Reason::Garbled),
        }
    }

    /// Answers the peer's request, if there is one, with as much as the kernel takes at once.
    pub(crate) fn serve_resend(&mut self, channel: &Channel) {
        if !step(channel.own(), ASKED, SENDING) {
            return;
        }
        self.shared.tx.seal(channel.own());
        let is_in_order = !self.shared.tx.has_spilled() && self.shared.in_kernel[Direction::Out as usize] == 0;
        let (unread, mut resent) = (self.shared.tx.unconsumed(channel.own()).ok().filter(|_| is_in_order), 0);
        for piece in unread.into_iter().flat_map(|span| channel.outgoing(span)).filter(|piece| piece.size() > 0) {
            let flags = (libc::MSG_DONTWAIT | libc::MSG_NOSIGNAL) as usize;
            let arguments = [self.local.socket as usize, piece.as_ptr() as usize, piece.size(), flags];
            // SAFETY: the kernel only reads the piece.
            let count = unsafe { self.env.syscall(libc::SYS_sendto, arguments) }.unwrap_or(0);
            resent += count;
            if count < piece.size() {
                break;
            }
        }
        self.count_kernel_bytes(Direction::Out, resent);
        answer(channel.own(), resent);
    }
}
