//! Noticing a write that no wrapper saw, such as a JIT's own `syscall` instruction or native AIO.
//!
//! While a ring is open the kernel should get no byte, and nobody can say where one that it does get belongs in the
//! stream. So the connection is reset, and never ends cleanly. Whoever ends a ring epoch checks first:
//!
//! | who ends it | evidence |
//! |---|---|
//! | the writer, on TCP | The kernel has taken more bytes than the writer counted. |
//! | the writer, on a Unix socket | The send queue has grown since the epoch began. It is not counted in bytes, so a writer that closes also declares its count final, and the reader compares. |
//! | the reader, or the writer's death | The receive queue holds more than comes before the ring's bytes. |

use tollfree_observe::Reason;

use crate::end::{Direction, Stream};
use crate::header::Party;
use crate::lane::{Next, Route};
use crate::link::View;
use crate::sys;

/// TCP sends a full segment at once, and holds back only less than this.
const LARGEST_SEGMENT: i64 = 64 << 10;

impl Stream<'_> {
    /// Takes the kernel's figure for a ring epoch that is about to begin. Returns whether the epoch may begin.
    pub(crate) fn take_baseline(&mut self) -> bool {
        if !self.end.tcp {
            self.end.baseline = sys::send_queue(self.socket());
            return true;
        }
        let Some((counts, written)) = sys::tcp_written(self.socket()) else { return false };
        // Nagle's algorithm or a cork holds these back for more, which the ring would keep from the kernel.
        if (1..LARGEST_SEGMENT).contains(&counts.unsent) {
            return false;
        }
        // The end that connected counts its SYN too.
        let (baseline, counted) = (written - self.end.tx.kernel_position(), self.end.tx.kernel_position());
        let right = if self.end.tx.has_opened() { baseline == self.end.baseline } else { counts.written == counted };
        self.end.baseline = baseline;
        if !right {
            self.leave(Reason::Bypassed);
        }
        right
    }

    /// Call this before ending a ring epoch of the outgoing direction.
    pub(crate) fn check_outgoing(&mut self, view: View) {
        if !self.end.tx.is_open() || self.end.tx.route(view.outgoing()) != Ok(Route::Ring) {
            return;
        }
        let bypassed = if self.end.tcp {
            let expected = self.end.tx.kernel_position() + self.end.baseline;
            sys::tcp_written(self.socket()).is_some_and(|(_, written)| written > expected)
        } else {
            // A reader that has reached the ring has emptied the queue. The kernel shows 1 while it frees a buffer.
            let backlog = if self.end.tx.has_been_read_from(view.outgoing()) { 0 } else { self.end.baseline };
            sys::send_queue(self.socket()) > backlog + 1
        };
        self.reset_if(bypassed);
    }

    /// Call this before ending a ring epoch of the incoming direction, or when the kernel has bytes for no known reason.
    pub(crate) fn check_incoming(&mut self, view: View) {
        if !self.end.counted || self.end.rx.is_sealed() {
            return;
        }
        // The kernel is asked first, so that a spill which it shows has closed the ring or moved the mark by then.
        let queued = sys::queued(self.socket());
        let expected = match self.look(view) {
            Next::Before(before, _) => before,
            _ => 0,
        };
        self.reset_if(self.end.rx.is_open() && queued > expected);
    }

    /// Call this before shutting the writing side down, or closing a socket that no other process can write to.
    pub fn declare_count_final(&mut self) {
        let exact = !self.end.leaving && self.end.in_kernel[Direction::Out as usize] == 0;
        if let Some(view) = self.view().filter(|_| exact && !self.end.tcp && self.end.tx.has_opened()) {
            view.declare(Party::FINAL);
        }
    }

    /// Call this before a write that may race with that, and before writes cease to be counted.
    pub(crate) fn withdraw_final_count(&self) {
        if let Some(view) = self.view().filter(|view| view.declared(Party::FINAL)) {
            view.withdraw(Party::FINAL);
        }
    }

    /// Compares what the kernel has delivered with a count that the writer has declared final.
    pub(crate) fn check_final_count(&mut self, view: View) {
        if view.peer_declared(Party::FINAL) && !self.end.broken {
            let surplus = self.end.rx.surplus(view.incoming(), sys::queued(self.socket()));
            // A write that races with a shutdown withdraws the flag first.
            self.reset_if(surplus > 0 && view.peer_declared(Party::FINAL));
        }
    }

    fn reset_if(&mut self, bypassed: bool) {
        // After an unseen `close`, the number may name another file.
        if bypassed && self.is_socket(self.holder.socket) {
            self.break_off(Reason::Bypassed);
        }
    }
}
