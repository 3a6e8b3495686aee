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

use crate::connection::Connection;
use crate::env::Env;
use crate::kind::{Kind, TcpCounts};
use crate::layout::{Channel, flags};
use crate::order::{Next, Route};
use crate::state::{Direction, Phase, Reader};

/// TCP sends a full segment at once, and holds back only less than this.
const LARGEST_SEGMENT: i64 = 64 << 10;

impl<E: Env> Connection<'_, E> {
    /// Takes the kernel's figure for a ring epoch that is about to begin. Returns whether the epoch may begin.
    pub(crate) fn take_baseline(&mut self) -> bool {
        if self.kind() != Kind::Tcp {
            self.shared.baseline = self.env.send_queue(self.local.socket);
            return true;
        }
        let Some((counts, written)) = TcpCounts::with_sequence(self.env, self.local.socket) else { return false };
        // Nagle's algorithm or a cork holds these back for more, which the ring would keep from the kernel.
        if (1..LARGEST_SEGMENT).contains(&counts.unsent) {
            return false;
        }
        // The end that connected counts its SYN too.
        let (baseline, counted) = (written - self.shared.tx.kernel_position(), self.shared.tx.kernel_position());
        let right =
            if self.shared.tx.has_opened() { baseline == self.shared.baseline } else { counts.written == counted };
        self.shared.baseline = baseline;
        if !right {
            self.demote(Reason::Bypassed);
        }
        right
    }

    /// Call this before ending a ring epoch of the outgoing direction.
    pub(crate) fn check_outgoing(&mut self, channel: &Channel) {
        if !self.shared.tx.is_open() || self.shared.tx.route(channel.own()) != Ok(Route::Ring) {
            return;
        }
        let bypassed = if self.kind() == Kind::Tcp {
            let expected = self.shared.tx.kernel_position() + self.shared.baseline;
            TcpCounts::with_sequence(self.env, self.local.socket).is_some_and(|(_, written)| written > expected)
        } else {
            // A reader that has reached the ring has emptied the queue. The kernel shows 1 while it frees a buffer.
            let backlog = if self.shared.tx.has_been_read_from(channel.own()) { 0 } else { self.shared.baseline };
            self.env.send_queue(self.local.socket) > backlog + 1
        };
        self.abort_if(bypassed);
    }

    /// Call this before ending a ring epoch of the incoming direction, or when the kernel has bytes for no known reason.
    pub(crate) fn check_incoming(&mut self, channel: &Channel) {
        if self.shared.reader != Reader::Verified || self.shared.rx.is_sealed() {
            return;
        }
        // The kernel is asked first, so that a spill which it shows has closed the ring or moved the mark by then.
        let queued = self.env.queued(self.local.socket);
        let expected = match self.look(channel) {
            Next::Before(before, _) => before,
            _ => 0,
        };
        self.abort_if(self.shared.rx.is_open() && queued > expected);
    }

    /// Call this before shutting the writing side down, or closing a socket that no other process can write to.
    pub fn declare_count_final(&mut self) {
        let exact = !self.phase().is_demoted() && self.shared.in_kernel[Direction::Out as usize] == 0;
        if let Some(channel) =
            self.channel().filter(|_| exact && self.kind() != Kind::Tcp && self.shared.tx.has_opened())
        {
            channel.own().declare(flags::FINAL);
        }
    }

    /// Call this before a write that may race with that, and before writes cease to be counted.
    pub(crate) fn withdraw_final_count(&self) {
        if let Some(channel) = self.channel().filter(|channel| channel.own().has_declared(flags::FINAL)) {
            channel.own().withdraw(flags::FINAL);
        }
    }

    /// Compares what the kernel has delivered with a count that the writer has declared final.
    pub(crate) fn check_final_count(&mut self, channel: &Channel) {
        if channel.peer().has_declared(flags::FINAL) && self.phase() != Phase::Aborted {
            let surplus = self.shared.rx.surplus(channel.peer(), self.env.queued(self.local.socket));
            // A write that races with a shutdown withdraws the flag first.
            self.abort_if(surplus > 0 && channel.peer().has_declared(flags::FINAL));
        }
    }

    fn abort_if(&mut self, bypassed: bool) {
        // After an unseen `close`, the number may name another file.
        if bypassed && self.is_socket(self.local.socket) {
            self.abort(Reason::Bypassed);
        }
    }
}
