//! What `poll` and `ioctl` would say of a connection that has rings.

use libc::pollfd;
use tollfree_sys::clock::Nanos;
use tollfree_sys::events::{self, ALWAYS, ERR, IN, PRI, RDHUP, READABLE, WRBAND, WRITABLE};

use crate::connection::Connection;
use crate::env::Env;
use crate::kind::Kind;
use crate::order::{self, Next};
use crate::relay;
use crate::state::{Input, Phase};

impl<E: Env> Connection<'_, E> {
    /// The events that the rings alone prove, and whether the kernel must be asked about the rest of `interest`.
    #[inline(always)]
    pub fn ring_events(&mut self, interest: u32) -> (u32, bool) {
        let Some(channel) = self.channel() else { return (0, true) };
        let next = self.next(channel);
        let writable = self.shared.tx.takes_ring();
        let mut events = if self.shared.health.error().is_some() { ERR } else { 0 };
        if matches!(next, Next::Ring(_)) {
            order::note_seen(channel.peer());
            events |= READABLE;
        }
        if writable {
            events |= self.kind().writable_events();
        }
        let reads_in_kernel = next == Next::Kernel;
        let ask = self.shared.rx.is_sealed()
            || self.shared.tx.is_sealed()
            || self.shared.remote.is_some_and(|remote| remote.waiting_since.is_some())
            || (reads_in_kernel && interest & (READABLE | PRI | RDHUP) != 0)
            || (!writable && interest & (WRITABLE | WRBAND) != 0);
        (events & (interest | ALWAYS), ask)
    }

    /// The connection's events, given what the kernel has just reported of the real socket.
    pub fn events(&mut self, interest: u32, mut kernel: u32) -> u32 {
        let (ring, _) = self.ring_events(interest);
        let is_next = self.channel().is_none_or(|channel| self.look(channel) != Next::Nothing);
        let is_gone = || {
            kernel & READABLE != 0 && self.shared.rx.is_sealed() && self.env.poll([(self.local.socket, IN)], 0) == [0]
        };
        if kernel & RDHUP == 0 && (!is_next || is_gone()) {
            // Another thread has read those bytes since, or they repeat the ring's.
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
        let Some(mapped) = self.mapped.get() else { return events };
        let kernel = self.ask_kernel(&mapped.channel, self.env.now());
        // The ring's bytes may have been sent again since the kernel answered, and then neither look shows them.
        events & (ERR | READABLE) | self.events(interest, kernel)
    }

    /// What a sleeper with this interest should ask of the real socket.
    pub fn kernel_entry(&self, interest: u32) -> pollfd {
        let (hidden, may_read) = (self.hidden_end(), self.is_bound() && self.shared.rx.kernel_room() > 0);
        let is_premature = hidden != 0 || (self.needs_recheck() && !may_read);
        let interest = if is_premature { interest & !READABLE } else { interest };
        let interest = if self.shared.input == Input::Open { interest | RDHUP } else { interest };
        // No interest would keep an error or a hang-up from ending the sleep.
        events::entry(if hidden & ALWAYS != 0 { -1 } else { self.local.socket }, interest & !hidden)
    }

    /// Whether a sleeper must wake now and then, because the kernel's bytes do not show when it has some to read.
    pub fn needs_recheck(&self) -> bool {
        (self.has_rings() && self.shared.rx.is_sealed() && self.shared.rx.claim().may_repeat()) || self.needs_gateway()
    }

    /// Has the next write take the kernel, which then shows when the peer has read it.
    pub fn spill_next_write(&mut self) {
        self.shared.ring_until = 0;
    }

    /// Takes in what a wait that ended `now` reported of the real socket and the doorbell. Returns the socket's events,
    /// which are newer if the report needed confirming.
    pub fn observe(&mut self, kernel: u32, doorbell: u32, now: Nanos) -> u32 {
        self.note_events(if self.is_remote() { 0 } else { kernel & RDHUP });
        let Some(channel) = self.channel() else { return kernel };
        let unexpected = kernel & READABLE != 0 && self.next(channel) != Next::Kernel;
        let has_hung_up = doorbell & ALWAYS != 0 || self.local.doorbell.is_some_and(|doorbell| doorbell.has_hung_up());
        if unexpected || kernel & (RDHUP | ALWAYS) != 0 || has_hung_up || self.needs_gateway() {
            return self.ask_kernel(channel, now);
        }
        self.trust_liveness(now, 1);
        kernel
    }

    /// How many bytes a read would find, given how many the kernel has just said that it holds.
    pub fn unread(&mut self, queued: usize) -> usize {
        let Some(channel) = self.channel() else { return queued };
        let span = self.next(channel).span();
        order::note_seen(channel.peer());
        if !self.shared.rx.is_sealed() || self.is_bound() {
            return span.size() + queued.min(self.shared.rx.kernel_room());
        }
        // The peer may be moving the ring's bytes to the kernel. It says so before the kernel has any.
        let queued = self.env.queued(self.local.socket);
        match self.channel().map_or(Next::Kernel, |channel| self.look(channel)) {
            Next::Kernel => self.env.queued(self.local.socket),
            next if self.shared.rx.claim().may_repeat() => next.span().size(),
            // Repeats were discarded by that look, or else can only have come after it.
            next => next.span().size() + queued.min(self.env.queued(self.local.socket)),
        }
    }

    /// The answer to `SIOCOUTQ`, given the kernel's.
    pub fn send_queue(&mut self, kernel: usize) -> usize {
        match (self.kind(), self.phase()) {
            // TCP counts what is not acknowledged, and a ring's bytes have all arrived.
            (Kind::Tcp, _) => kernel,
            (Kind::Unix, Phase::Relayed) if kernel <= relay::GUARD_MEMORY => 0,
            (Kind::Unix, _) => kernel + self.unconsumed(),
        }
    }
}
