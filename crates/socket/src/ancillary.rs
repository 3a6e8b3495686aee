//! The control data that the kernel would have attached to bytes which came by the ring.

use libc::{IPPROTO_TCP, SOL_SOCKET};

use crate::buffers::Sink;
use crate::end::Stream;
use crate::events::RDHUP;
use crate::lane::Next;
use crate::sys;

/// The pid, user and group that the kernel gives for bytes sent before the receiver asked for credentials.
pub(crate) const ANONYMOUS: [u32; 3] = [0, 65534, 65534];

/// What the program has asked to get with each read.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub(crate) enum Ancillary {
    #[default]
    None,
    /// `TCP_INQ`: how many bytes remain.
    Remaining,
    /// `SO_PASSCRED`. Setting it seals the rings, so each byte in them was sent before.
    Credentials,
}

impl Stream<'_> {
    pub(crate) fn refresh_ancillary(&mut self) {
        let (level, name, kind) = match self.end.tcp {
            true => (IPPROTO_TCP, libc::TCP_INQ, Ancillary::Remaining),
            false => (SOL_SOCKET, libc::SO_PASSCRED, Ancillary::Credentials),
        };
        let is_set = sys::option(self.socket(), level, name).is_ok_and(|[value]| value != 0);
        self.end.ancillary = if is_set { kind } else { Ancillary::None };
    }

    /// Call this before a read.
    #[inline]
    pub(crate) fn prepare_sink(&self, sink: &mut impl Sink) {
        if self.end.ancillary == Ancillary::Remaining {
            sink.drop_kernel_control();
        }
    }

    /// Call this when a read has taken bytes from the ring. Credentials end the read, so that those of later bytes are
    /// not taken for theirs.
    #[inline]
    pub(crate) fn label_ring_bytes(&self, sink: &mut impl Sink) {
        if self.end.ancillary == Ancillary::Credentials && !sink.is_complete() {
            sink.put_control(SOL_SOCKET, libc::SCM_CREDENTIALS, ANONYMOUS.map(u32::to_ne_bytes).as_flattened());
        }
    }

    /// Ends a read whose sink has dropped the kernel's control data, by saying how many bytes remain.
    pub fn report_remaining(&mut self, sink: &mut impl Sink) {
        let remaining = match self.view().map(|view| self.next(view)) {
            Some(Next::Nothing) => 0,
            Some(Next::Ring(span)) if self.end.rx.is_open() => span.size(),
            // The end of the stream counts as one byte, so that the program reads again.
            _ => {
                let ended = sys::poll([(self.holder.socket, RDHUP)], 0)[0] & RDHUP != 0 && !self.end.shut_for_reading;
                self.unread(sys::queued(self.socket())) + usize::from(ended)
            }
        };
        sink.put_control(IPPROTO_TCP, libc::TCP_CM_INQ, &(remaining as i32).to_ne_bytes());
    }
}
