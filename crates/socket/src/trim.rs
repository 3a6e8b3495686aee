//! Giving the pages of idle rings back. There is no thread for it, so whoever is about to sleep on a connection does it.
//!
//! Small messages stay in a ring's first pages. A writer that goes beyond them says that the ring has **spread**. Once it
//! has not done so for a while, either end frees the rest of an empty ring. The reader first closes it, so that a write
//! which is under way fails to publish.

#![allow(unsafe_code)] // It frees pages.

use core::sync::atomic::Ordering::Relaxed;

use tollfree_shm::ring::CAPACITY;
use tollfree_shm::window::Window;
use tollfree_sys::clock::{MILLI, NEVER, Nanos};
use tollfree_sys::{Kernel, page_size};

use crate::connection::Connection;
use crate::env::Env;
use crate::layout::{Channel, Half};
use crate::order::{self, KEPT};

/// For how long a ring keeps pages that it does not use.
pub const TRIM_AFTER: Nanos = 500 * MILLI;

/// When a ring last spread, or zero if it has been trimmed since. Relaxed, here and below: it is only a hint.
fn spread(half: &Half) -> u32 {
    half.extension.spread.load(Relaxed)
}

fn spreads(channel: &Channel) -> [u32; 2] {
    [spread(channel.own()), spread(channel.peer())]
}

impl<E: Env> Connection<'_, E> {
    /// Frees what has been idle for long enough. Returns when to call this again, if nothing is read or written before.
    pub fn trim(&mut self, now: Nanos) -> Nanos {
        let Some(channel) = self.channel().filter(|_| self.has_own_rings()) else { return NEVER };
        let (seen, (before, since)) = (spreads(channel), self.shared.spread);
        if seen[0] == 0 {
            self.narrow(channel);
        }
        if seen == [0; 2] {
            return NEVER;
        }
        if seen != before {
            self.shared.spread = (seen, now);
            return now + TRIM_AFTER;
        }
        if now < since + TRIM_AFTER {
            return since + TRIM_AFTER;
        }
        // The bytes of a sealed ring may be read without moving its head.
        if seen[0] != 0 && self.unconsumed() == 0 && !order::is_sealed(channel.own()) {
            free(self.env, channel.own(), channel.outgoing_buffer());
            self.narrow(channel);
        }
        if seen[1] != 0 && !self.has_unread_ring_bytes() {
            self.check_incoming(channel);
            let was_inviting = self.shared.rx.is_inviting();
            if self.shared.rx.close_if_empty(channel.peer()) {
                free(self.env, channel.peer(), channel.incoming_buffer());
            }
            if was_inviting {
                self.renew_invitation(channel);
            }
        }
        // Whoever reads what remains will wait again.
        self.shared.spread.0 = spreads(channel);
        NEVER
    }

    /// Lets the writer go beyond the ring's first pages, unless that would exceed `--max-memory`.
    #[cold]
    pub(crate) fn widen(&mut self) -> bool {
        let allowance = self.mapped.get().and_then(|mapped| mapped.allowance.as_ref());
        self.shared.tx.is_narrow = allowance.is_some_and(|it| !it.widen(self.env.settings().max_memory));
        !self.shared.tx.is_narrow
    }

    fn narrow(&mut self, channel: &Channel) {
        if !core::mem::replace(&mut self.shared.tx.is_narrow, true) {
            self.shared.tx.rewind(channel.own());
            self.mapped.get().and_then(|mapped| mapped.allowance.as_ref()).inspect(|allowance| allowance.narrow());
        }
    }
}

/// Frees all but the first pages of an empty ring.
pub(crate) fn free(kernel: &impl Kernel, half: &Half, buffer: Window<'_>) {
    let kept = KEPT.max(page_size());
    half.extension.spread.store(0, Relaxed);
    let arguments = [buffer.as_ptr() as usize + kept, CAPACITY - kept, libc::MADV_REMOVE as usize];
    // SAFETY: the pages stay mapped and read as zeros, and a window's bytes may change at any moment.
    let _ = unsafe { kernel.syscall(libc::SYS_madvise, arguments) };
}
