//! The control data that the kernel would have attached to bytes which came by the ring.

use libc::{IPPROTO_TCP, SOL_SOCKET};
use tollfree_sys::events::RDHUP;

use crate::buffers::Sink;
use crate::connection::Connection;
use crate::env::Env;
use crate::kind::Kind;
use crate::options::Ancillary;
use crate::order::Next;
use crate::state::Input;

/// The pid, user and group that the kernel gives for bytes sent before the receiver asked for credentials.
pub(crate) const ANONYMOUS: [u32; 3] = [0, 65534, 65534];

impl<E: Env> Connection<'_, E> {
    pub(crate) fn refresh_ancillary(&mut self) {
        let (level, name, kind) = match self.kind() {
            Kind::Tcp => (IPPROTO_TCP, libc::TCP_INQ, Ancillary::Remaining),
            Kind::Unix => (SOL_SOCKET, libc::SO_PASSCRED, Ancillary::Credentials),
        };
        let is_set = self.env.option(self.local.socket, level, name).is_ok_and(|[value]| value != 0);
        self.shared.ancillary = if is_set { kind } else { Ancillary::None };
    }

    /// Call this before a read.
    #[inline]
    pub(crate) fn prepare_sink(&self, sink: &mut impl Sink) {
        if self.shared.ancillary == Ancillary::Remaining {
            sink.drop_kernel_control();
        }
    }

    /// Call this when a read has taken bytes from the ring. Credentials end the read, so that those of later bytes are
    /// not taken for theirs.
    #[inline]
    pub(crate) fn label_ring_bytes(&self, sink: &mut impl Sink) {
        if self.shared.ancillary == Ancillary::Credentials && !sink.is_complete() {
            sink.put_control(SOL_SOCKET, libc::SCM_CREDENTIALS, ANONYMOUS.map(u32::to_ne_bytes).as_flattened());
        }
    }

    /// Ends a read whose sink has dropped the kernel's control data, by saying how many bytes remain.
    pub fn report_remaining(&mut self, sink: &mut impl Sink) {
        let remaining = match self.channel().map(|channel| self.next(channel)) {
            Some(Next::Nothing) => 0,
            Some(Next::Ring(span)) if self.shared.rx.is_open() => span.size(),
            // The end of the stream counts as one byte, so that the program reads again.
            _ => {
                let ended = self.env.poll([(self.local.socket, RDHUP)], 0)[0] & RDHUP != 0
                    && self.shared.input != Input::ShutDown;
                self.unread(self.env.queued(self.local.socket)) + usize::from(ended)
            }
        };
        sink.put_control(IPPROTO_TCP, libc::TCP_CM_INQ, &(remaining as i32).to_ne_bytes());
    }
}
