//! What `poll` would say of a linked connection, and noticing that the peer is gone.
//!
//! A peer that closes or shuts down seals the rings first, which sends this end to the kernel for the truth. A peer that
//! is killed cannot, so the kernel is also asked on a time budget. A call made within that budget of the peer's death
//! acts as if it had come just before.

use rustix::io::Errno;
use rustix::net::{Shutdown, shutdown};
use tollfree_mem::clock::{self, MICRO, MILLI, Nanos};
use tollfree_observe::Reason;

use crate::end::Stream;
use crate::events::{ALL, ALWAYS, ERR, HUP, IN, PRI, RDHUP, READABLE, WRBAND, WRITABLE};
use crate::header::Party;
use crate::lane::Next;
use crate::link::{View, Watch};
use crate::sys;

/// For how long the kernel's last answer is taken as still true.
pub const BUDGET: Nanos = 50 * MICRO;
const LONGEST_GRACE: Nanos = 10 * MILLI;

impl Stream<'_> {
    /// The incoming ring as it is now. Take this before looking, so that no later change is missed.
    #[inline]
    pub fn watch(&self) -> Option<Watch> {
        self.view().map(|view| Watch::new(view, self.end.rx.next_offset(view.incoming())))
    }

    /// The events that the rings alone prove, and whether the kernel must be asked about the rest of `interest`.
    #[inline(always)]
    pub fn ring_events(&mut self, interest: u32) -> (u32, bool) {
        let Some(view) = self.view() else { return (0, true) };
        let next = self.next(view);
        let writable = self.end.tx.is_open();
        let mut events = if self.end.error.is_some() { ERR } else { 0 };
        if matches!(next, Next::Ring(_)) {
            view.incoming().note_seen();
            events |= READABLE;
        }
        if writable {
            events |= if self.end.tcp { WRITABLE } else { WRITABLE | WRBAND };
        }
        let reads_in_kernel = !matches!(next, Next::Ring(_) | Next::Nothing);
        let ask = self.end.rx.is_sealed()
            || self.end.tx.is_sealed()
            || reads_in_kernel && interest & (READABLE | PRI | RDHUP) != 0
            || !writable && interest & (WRITABLE | WRBAND) != 0;
        (events & (interest | ALWAYS), ask)
    }

    /// The connection's events, given what the kernel has just reported of the real socket.
    pub fn events(&mut self, interest: u32, mut kernel: u32) -> u32 {
        let (ring, _) = self.ring_events(interest);
        if self.end.rx.is_open() && kernel & RDHUP == 0 && self.view().is_some_and(|v| self.look(v) == Next::Nothing) {
            // Another thread has read those bytes since.
            kernel &= !READABLE;
        }
        ring | kernel & (interest | ALWAYS)
    }

    /// The connection's events, asking the kernel if the rings cannot tell or if `suspicious`.
    #[inline(always)]
    pub fn poll(&mut self, interest: u32, suspicious: bool) -> u32 {
        let (events, ask) = self.ring_events(interest);
        if ask || suspicious { self.poll_kernel(interest, events) } else { events }
    }

    /// Completes the events that the rings gave.
    #[inline(never)]
    fn poll_kernel(&mut self, interest: u32, events: u32) -> u32 {
        let Some(link) = &self.holder.link else { return events };
        let kernel = self.probe(link.view, clock::now());
        events & ERR | self.events(interest, kernel)
    }

    /// What a sleeper with this interest should ask of the real socket.
    pub fn kernel_interest(&self, interest: u32) -> u32 {
        if self.end.stream_ended { interest } else { interest | RDHUP }
    }

    /// Takes in what a wait that ended `now` reported of the real socket and the bell. Returns the socket's events,
    /// which are newer if the report needed confirming.
    pub fn observe(&mut self, kernel: u32, bell: u32, now: Nanos) -> u32 {
        self.end.stream_ended |= kernel & RDHUP != 0;
        let Some(view) = self.view() else { return kernel };
        let unexpected = kernel & READABLE != 0 && matches!(self.next(view), Next::Ring(_) | Next::Nothing);
        if unexpected || kernel & (RDHUP | ALWAYS) != 0 || bell & ALWAYS != 0 {
            return self.probe(view, now);
        }
        self.vouch(now, 1);
        kernel
    }

    /// Notes that a wait asked the kernel at time `checked`, and is reporting this connection among `reported`. The
    /// program gets a budget for each of them before a write has to ask again.
    #[inline]
    pub fn vouch(&mut self, checked: Nanos, reported: usize) {
        self.end.checked = self.end.checked.max(checked);
        self.end.grace = (BUDGET * reported as Nanos).min(LONGEST_GRACE);
    }

    /// When the kernel was last asked about the peer.
    pub fn checked(&self) -> Nanos {
        self.end.checked
    }

    #[inline(always)]
    pub(crate) fn is_check_due(&self, now: Nanos) -> bool {
        now.saturating_sub(self.end.checked) > self.end.grace
    }

    /// Asks the kernel about the peer, if its last answer is too old. Returns whether it asked.
    #[inline]
    pub fn check_on_peer(&mut self, now: Nanos) -> bool {
        self.view().filter(|_| self.is_check_due(now)).map(|view| self.probe(view, now)).is_some()
    }

    /// Asks the kernel about the peer just after a write of `size` bytes. If it turns out to be gone, and nothing shows that
    /// it was still there for them, they count as never written. Asking first would delay each reply by a clock reading.
    #[cold]
    pub(crate) fn was_written_in_vain(&mut self, view: View, size: usize, now: Nanos) -> bool {
        self.end.unconfirmed = size;
        self.probe(view, now);
        std::mem::take(&mut self.end.unconfirmed) == 0
    }

    /// Asks the kernel for the real socket's events, and acts on what they say of the peer.
    #[cold]
    pub(crate) fn probe(&mut self, view: View, now: Nanos) -> u32 {
        let ask = |stream: &Self| sys::poll([(stream.holder.socket, ALL), (stream.live_bell().unwrap_or(-1), 0)], 0);
        let [kernel, bell] = ask(self);
        if !self.is_linked() {
            return kernel;
        }
        self.vouch(now, 1);
        self.end.bell_hung_up |= bell & HUP != 0;
        self.end.kernel_reset |= kernel & ERR != 0;
        self.end.stream_ended |= kernel & RDHUP != 0;

        let end = &*self.end;
        let ended = kernel & RDHUP != 0 && !end.shut_for_reading && !view.peer_declared(Party::SHUT);
        let gone = kernel & ERR != 0 || ended || kernel & RDHUP != 0 && end.bell_hung_up;
        if gone {
            self.mourn(view);
        } else if end.bell_hung_up {
            self.leave(Reason::PeerLeft);
        } else if kernel & RDHUP != 0 && !end.rx.is_sealed() {
            // An honest peer has done this already.
            self.end.rx.seal(view.incoming());
        } else if kernel & (IN | RDHUP) == IN && matches!(self.next(view), Next::Ring(_) | Next::Nothing) {
            self.check_incoming(view);
        }
        if self.end.error.is_some() { ask(self)[0] } else { kernel }
    }

    /// The peer has closed or died. If that left bytes of ours unread, the kernel would have reset the connection.
    fn mourn(&mut self, view: View) {
        if view.peer_declared(Party::RESET) {
            return self.break_off(Reason::Garbled);
        }
        let mut lost = self.end.tx.unconsumed(view.outgoing()).map_or(usize::MAX, |span| span.size());
        if lost >= self.end.unconfirmed && !view.outgoing().has_reached_reader() {
            lost -= std::mem::take(&mut self.end.unconfirmed);
        }
        self.end.tx.abandon(view.outgoing());
        let half_closed = self.end.tcp && view.peer_declared(Party::SHUT);
        // Once both ends have shut down, TCP has no connection left to reset.
        let over = self.end.kernel_reset || half_closed && view.declared(Party::SHUT);
        if lost > 0 && !over && !view.peer_declared(Party::LEFT) {
            self.reset(if half_closed { Errno::PIPE } else { Errno::CONNRESET });
        }
        self.leave(Reason::PeerLeft);
    }

    /// Makes the socket act as one that was reset. Shutting it down gives all of that but the error.
    pub(crate) fn reset(&mut self, error: Errno) {
        let _ = shutdown(self.socket(), Shutdown::Both);
        self.end.kernel_reset = true;
        self.end.error = Some(error);
        self.holder.news = true;
    }

    /// Takes the pending error, for `SO_ERROR`, given the one that the kernel has just given up.
    pub fn take_error(&mut self, kernel: i32) -> i32 {
        self.end.kernel_reset |= kernel != 0;
        if let Some(view) = self.view() {
            self.probe(view, clock::now());
        }
        self.end.error.take().map_or(kernel, Errno::raw_os_error)
    }
}
