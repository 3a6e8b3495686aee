//! Noticing a write that no wrapper saw, such as a JIT's own `syscall` instruction or native AIO.
//!
//! While a ring is open the kernel should have no byte, and nobody can say where one that it does have belongs in the
//! stream. So the connection is reset, and never ends cleanly. Whoever closes or seals an open ring checks first:
//!
//! | who | evidence |
//! |---|---|
//! | the writer, on TCP | The kernel has taken more bytes than the writer counted. |
//! | the writer, on a Unix socket | The send queue is not empty. |
//! | a reader on the same host, also after the writer's death | The receive queue is not empty. |

use tollfree_observe::Reason;

use crate::connection::Connection;
use crate::env::Env;
use crate::kind::{Kind, TcpCounts};
use crate::layout::{Channel, flags};
use crate::order;
use crate::state::{Count, Reader};

impl<E: Env> Connection<'_, E> {
    /// Makes sure of the count of bytes that a TCP socket has taken. Returns whether the ring may open.
    pub(crate) fn check_count(&mut self) -> bool {
        let Some((counts, written)) = TcpCounts::with_sequence(self.env, self.local.socket) else { return false };
        if self.shared.count == Count::Partial && !self.shared.tx.has_opened() {
            self.shared.tx.set_kernel_position(counts.written);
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

    /// Whether a Unix socket holds bytes that the peer has not read. The kernel shows 1 while it frees a buffer.
    pub(crate) fn has_send_queue(&self) -> bool {
        self.env.send_queue(self.local.socket) > 1
    }

    /// Call this before closing or sealing the outgoing ring.
    pub(crate) fn check_outgoing(&mut self, channel: &Channel) {
        // A gateway seals a ring without this check. But then other holders may write, and a FIN takes a sequence number.
        let is_remote = self.is_remote();
        let is_excused = || match is_remote {
            true => channel.own().has_declared(flags::OTHER_WRITERS | flags::SHUT),
            false => order::is_sealed(channel.own()),
        };
        let is_open = if is_remote { self.shared.tx.has_left_open() } else { self.shared.tx.is_open() };
        if !is_open || is_excused() {
            return;
        }
        let bypassed = if self.kind() == Kind::Tcp {
            let expected = self.shared.tx.kernel_position() + self.shared.baseline;
            TcpCounts::with_sequence(self.env, self.local.socket).is_some_and(|(_, written)| written > expected)
        } else {
            self.has_send_queue()
        };
        // Another holder seals the ring before it writes.
        self.abort_if(bypassed && !is_excused());
    }

    /// Call this before sealing the incoming ring, or when the kernel has bytes for no known reason.
    pub(crate) fn check_incoming(&mut self, channel: &Channel) {
        if self.shared.reader < Reader::Invited || self.shared.rx.is_sealed() || self.is_remote() {
            return;
        }
        // The kernel is asked first, so that a spill which it shows has closed the ring by then. The ring cannot open
        // again before that spill is read, and other threads read only under the lock or with the writer not invited.
        let is_queued = self.env.queued(self.local.socket) > 0;
        self.look(channel);
        self.abort_if(is_queued && self.shared.rx.is_open());
    }

    fn abort_if(&mut self, bypassed: bool) {
        // After an unseen `close`, the number may name another file.
        if bypassed && self.is_socket(self.local.socket) {
            self.abort(Reason::Bypassed);
        }
    }
}
