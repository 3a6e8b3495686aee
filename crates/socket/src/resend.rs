//! Putting a ring's unread bytes into the kernel after all, for a holder that cannot read a ring.
//!
//! Only the writer can do that, and only if it has sent nothing after them. Each step changes the ring's [`Claim`]:
//!
//! ```text
//!   None --reader--> Asked --writer--> Resending --writer: the kernel took all--> None, with the ring empty
//!                                           +--writer: it took some, or a reader was quicker--> Repeated --reader--> None
//! ```
//!
//! A reader never has to wait. If it takes bytes from the ring while they are being sent, it later discards their repeats.
//!
//! Discarding is a system call, which cannot be one step with a change of the claim. So among several holders the claim is
//! `Discarding` meanwhile, and the others leave the kernel's bytes alone. If that holder is killed there, nobody can tell
//! which bytes are next, and the connection is reset.

#![allow(unsafe_code)] // It sends straight from the ring.

use tollfree_observe::Reason;
use tollfree_shm::sleep::SleepToken;
use tollfree_sys::clock::{MILLI, Nanos};
use tollfree_sys::events::RDHUP;

use crate::connection::Connection;
use crate::doorbell::Doorbell;
use crate::env::Env;
use crate::layout::{Channel, Half, flags};
use crate::order::Claim;
use crate::state::{Direction, Input};

/// How long a hand-over waits for the writer to resend.
pub const RESEND_TIMEOUT: Nanos = 20 * MILLI;

/// Says that the kernel has taken `resent` of the `unread` bytes that followed `position`.
pub(crate) fn answer(half: &Half, position: u32, unread: usize, resent: usize) {
    let done = Claim::None.at(position.wrapping_add(unread as u32));
    if resent < unread || !half.ring.move_head(Claim::Resending.at(position), done) {
        // After this end's own shutdown, a reader may have dealt with the repeats already, and then made another claim.
        Claim::update(half, |claim| (claim == Claim::Resending).then_some(Claim::Repeated(resent as u32)));
    }
}

impl<E: Env> Connection<'_, E> {
    /// Asks for the unread bytes of a sealed ring. Many connections can be asked before any is waited for.
    pub fn ask_for_resend(&mut self) {
        let Some(channel) = self.channel() else { return };
        let has_gateway_left = self.is_remote() && channel.peer().has_declared(flags::OVER);
        if self.has_unread_ring_bytes() && self.live_doorbell().is_some() && !has_gateway_left {
            Claim::update(channel.peer(), |claim| (claim == Claim::None).then_some(Claim::Asked));
            self.notify(channel.own().sleepers.reader.claim().unwrap_or(SleepToken::ALWAYS));
        }
    }

    /// Whether an answer may still come. It also answers the peer, which may be waiting likewise.
    pub fn awaits_resend(&mut self) -> bool {
        let Some(channel) = self.channel() else { return false };
        self.serve_resend(channel);
        let is_open = self.has_unread_ring_bytes() && matches!(self.shared.rx.claim(), Claim::Asked | Claim::Resending);
        if is_open {
            self.check_liveness(self.env.now());
        }
        // A writer that has shut down or gone can send nothing.
        is_open && self.shared.input == Input::Open && self.live_doorbell().is_some()
    }

    /// Answers the peer's request, if there is one.
    pub(crate) fn serve_resend(&mut self, channel: &Channel) {
        if Claim::of(channel.own().ring.head()) == Claim::Asked {
            self.resend(channel);
        }
    }

    /// Lets the kernel account for the unread bytes, if they are more than the send buffer is about to allow.
    pub fn before_send_buffer(&mut self, size: usize) {
        let Some(channel) = self.channel().filter(|_| !self.is_remote() && self.unconsumed() > size) else { return };
        self.yield_rings(Reason::Feature);
        self.resend(channel);
    }

    fn resend(&mut self, channel: &Channel) {
        self.shared.tx.seal(channel.own());
        let is_last = !self.shared.tx.has_spilled() && self.shared.in_kernel[Direction::Out as usize] == 0;
        // Any other holder could write in between, or have done so.
        let is_alone = || self.is_only_holder() && !channel.own().has_declared(flags::OTHER_WRITERS);
        let claim = if is_last && is_alone() { Claim::Resending } else { Claim::None };
        // A gateway that has withdrawn its request has told the reader that nothing is repeated.
        let change = |old| (old == Claim::Asked || (old == Claim::None && !self.is_remote())).then_some(claim);
        let Some(head) = Claim::update(channel.own(), change).filter(|_| claim == Claim::Resending) else {
            return self.wake_gateway(channel);
        };
        // A reader may move the head again at once, and then counts on the repeats starting here.
        let Ok(unread) = self.shared.tx.producer().since(head.position()) else { return self.abort(Reason::Garbled) };
        let mut resent = 0;
        for piece in channel.outgoing(unread).into_iter().filter(|piece| piece.size() > 0) {
            let flags = (libc::MSG_DONTWAIT | libc::MSG_NOSIGNAL) as usize;
            let arguments = [self.local.socket as usize, piece.as_ptr() as usize, piece.size(), flags];
            // SAFETY: the kernel only reads the piece.
            let outcome = unsafe { self.env.syscall(libc::SYS_sendto, arguments) };
            let count = outcome.inspect_err(|&error| self.defer(error)).unwrap_or(0);
            resent += count;
            if count < piece.size() {
                break;
            }
        }
        self.count_kernel_bytes(Direction::Out, resent);
        answer(channel.own(), head.position(), unread.size(), resent);
        self.wake_gateway(channel);
    }

    /// Discards what the kernel holds of the bytes that repeat the ring's. Returns whether the claim may have changed.
    pub(crate) fn discard_repeats(&mut self, channel: &Channel) -> bool {
        // The end comes first, so that the queue then holds all that was ever sent.
        let [socket, doorbell] =
            self.env.poll([(self.local.socket, RDHUP), (self.local.doorbell.map_or(-1, Doorbell::fd), 0)], 0);
        // After any holder's shutdown for reading, only the doorbell can show that the writer has gone.
        let has_ended = socket != 0 && (doorbell != 0 || !channel.own().has_declared(flags::SHUT_READING));
        let queued = self.env.queued(self.local.socket);
        let (count, rest) = match self.shared.rx.claim() {
            Claim::Repeated(count) if !has_ended => (queued.min(count as usize), count.saturating_sub(queued as u32)),
            Claim::Repeated(count) => (queued.min(count as usize), 0),
            // The writer has died on the way, and so has sent nothing else.
            Claim::Resending if has_ended && !self.is_remote() => (queued, 0),
            claim @ Claim::Discarding(_) if !self.marks().has_other_discarder() => {
                // Its mark outlasts its claim, unless it has died.
                if self.shared.rx.change_claim(channel.peer(), claim) {
                    self.abort(Reason::Shared);
                }
                return true;
            }
            _ => return false,
        };
        if count == 0 && rest > 0 {
            return false;
        }
        if count == 0 || !self.is_shared() {
            if self.shared.rx.change_claim(channel.peer(), Claim::Repeated(rest)) {
                self.discard(count);
            }
            return true;
        }
        let _ = self.marks().set_discarding(true);
        if self.shared.rx.change_claim(channel.peer(), Claim::Discarding(count as u32 + rest)) {
            self.discard(count);
            Claim::update(channel.peer(), |_| Some(Claim::Repeated(rest)));
        }
        let _ = self.marks().set_discarding(false);
        true
    }

    fn discard(&mut self, mut count: usize) {
        self.shared.rx.received_from_kernel(count);
        let mut room = [0; 2048];
        while let Some(piece) = room.get_mut(..count.min(2048)).filter(|piece| !piece.is_empty()) {
            count -= self.env.recv(self.local.socket, piece, 0).ok().filter(|&read| read > 0).unwrap_or(count);
        }
    }
}
