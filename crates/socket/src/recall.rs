//! Handing a connection back to the kernel whole, for a holder that cannot read a ring.
//!
//! Unread bytes in the ring are the difficulty. The reader first **recalls** them: it asks the writer to send them again
//! through the kernel. That works if the writer is in, or soon enters, a call on the connection, and has sent nothing
//! after them. Otherwise a [relay](crate::relay) takes over.
//!
//! ```text
//!   IDLE  --reader-->  ASKED  --writer-->  SENDING  --writer-->  DONE + the number of bytes
//!     ^                  |
//!     +-----reader-------+  after a moment
//! ```

#![allow(unsafe_code)] // It sends straight from the ring.

use std::sync::atomic::Ordering::{AcqRel, Acquire, Release};

use rustix::io::{Errno, Result};
use tollfree_mem::arch::syscall;
use tollfree_mem::clock::{self, MICRO, MILLI, Nanos, SECOND};
use tollfree_observe::Reason;

use crate::end::{Direction, Stream};
use crate::events::HUP;
use crate::header::Party;
use crate::lane::Next;
use crate::link::View;
use crate::phase::Event;
use crate::sys;

/// How long a reader waits for the writer to start resending.
pub const MOMENT: Nanos = 20 * MILLI;
/// How long it waits for a writer that has started. One that takes longer is stopped or lying.
const RESEND_LIMIT: Nanos = 2 * SECOND;

const IDLE: u32 = 0;
const ASKED: u32 = 1;
const SENDING: u32 = 2;
const DONE: u32 = 1 << 31;

impl Stream<'_> {
    /// Leaves, and recalls what is unread. Many connections can be asked before any is waited for.
    pub fn begin_hand_back(&mut self, reason: Reason) {
        self.leave(reason);
        let Some(view) = self.view() else { return };
        if self.has_unread_ring_bytes() && self.live_bell().is_some() {
            // AcqRel: pairs with `serve_recall`, and releases the head from which it is to resend.
            let asked = view.incoming().requests.recall.compare_exchange(IDLE, ASKED, AcqRel, Acquire).is_ok();
            self.end.recalling |= asked;
            self.ring_bell();
        }
    }

    /// Waits until `deadline` for the recall, and starts a relay for what it did not bring back. It waits with the
    /// connection locked. If it fails, the connection is as `leave` left it.
    pub fn finish_hand_back(&mut self, deadline: Nanos) -> Result<()> {
        let Some(view) = self.view() else { return Ok(()) };
        self.conclude_recall(view, deadline);
        self.serve_recall(view);
        if self.unconsumed() > 0 {
            self.probe(view, clock::now());
        }
        // A reset that is only emulated cannot be put into the socket either.
        if self.has_unread_ring_bytes() || self.end.error == Some(Errno::CONNRESET) {
            return self.start_relay(view);
        }
        view.declare(Party::LEFT);
        self.advance(Event::Drained);
        Ok(())
    }

    /// Settles a recall of ours one way or the other. The ring must not be read while one is open.
    pub(crate) fn conclude_recall(&mut self, view: View, deadline: Nanos) {
        if !std::mem::take(&mut self.end.recalling) {
            return;
        }
        let (word, start) = (&view.incoming().requests.recall, clock::now());
        // Counting from a deadline that many connections share keeps their peers from adding their delays up.
        let limit = if deadline == 0 { start + RESEND_LIMIT } else { (deadline + RESEND_LIMIT).max(start + MOMENT) };
        let mut listening = true;
        let resent = loop {
            let now = clock::now();
            // Acquire and AcqRel: pair with `serve_recall`.
            match word.load(Acquire) {
                ASKED if now >= deadline || !listening => {
                    if word.compare_exchange(ASKED, IDLE, AcqRel, Acquire).is_ok() {
                        return;
                    }
                }
                ASKED => {}
                SENDING if now < limit && listening => {}
                state => break state.checked_sub(DONE).map(|count| count as usize),
            }
            if now >= limit {
                break None;
            }
            // The peer may be handing back too, and waiting for this end.
            self.serve_recall(view);
            listening = sys::poll([(self.live_bell().unwrap_or(-1), 0)], 50 * MICRO)[0] & HUP == 0;
        };
        match (resent, self.look(view)) {
            (Some(count), Next::Ring(unread) | Next::Before(_, unread)) if count <= unread.size() => {
                self.end.rx.resent(view.incoming(), count);
            }
            _ => self.break_off(Reason::Garbled),
        }
    }

    /// Answers the peer's recall, if there is one, with as much as the kernel takes at once.
    pub(crate) fn serve_recall(&mut self, view: View) {
        let (lane, word) = (view.outgoing(), &view.outgoing().requests.recall);
        // Acquire and AcqRel: pair with `begin_hand_back` and `conclude_recall`.
        if word.load(Acquire) != ASKED || word.compare_exchange(ASKED, SENDING, AcqRel, Acquire).is_err() {
            return;
        }
        self.end.tx.seal(lane);
        let in_order = !self.end.tx.has_spilled() && self.end.in_kernel[Direction::Out as usize] == 0;
        let mut resent = 0;
        for (from, size) in self.end.tx.unconsumed(lane).into_iter().flat_map(|span| view.outgoing_pieces(span)) {
            let flags = (libc::MSG_DONTWAIT | libc::MSG_NOSIGNAL) as usize;
            let arguments = [sys::number(self.socket()), from as usize, size, flags];
            // SAFETY: the piece lies within the ring.
            let count = if in_order { unsafe { syscall(libc::SYS_sendto, arguments) }.unwrap_or(0) } else { 0 };
            resent += count;
            if count < size {
                break;
            }
        }
        self.count_kernel_bytes(Direction::Out, resent);
        // Release: pairs with `conclude_recall`.
        word.store(DONE + resent as u32, Release);
    }
}
