//! Waiting threads drive libfabric's progress.

use std::cell::Cell;
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::Relaxed;

use tollfree_fabric::Fabric;
use tollfree_shm::policy::{Backoff, Peer, Plan, may_spin};
use tollfree_shm::wait::Waiter;
use tollfree_sys::Linux;
use tollfree_sys::clock::{self, MICRO, MILLI, Nanos};

use crate::network::process::with_fabric;
use crate::threads::yield_to_fibers;

/// A round trip to a peer that has to wake first. A long transfer gets a nanosecond more for each byte, up to the most.
const SPIN_TIME: Nanos = 150 * MICRO;
const LONGEST_SPIN: Nanos = 4 * MILLI;

thread_local! {
    /// Apart from the thread's `Waiter`, which counts no spin as a success that lasts as long as a network round trip.
    static BACKOFF: Cell<Backoff> = Cell::default();
}

/// How long a waiter drives the network before it sleeps. It is zero, and disabled, until a peer on another host comes.
///
/// Relaxed throughout: the library's thread does whatever a waiter does not.
#[derive(Debug, Default)]
pub struct Poller(AtomicU64);

impl Poller {
    pub fn enable_if(&self, is_remote: bool) {
        if is_remote {
            self.expect(0);
        }
    }

    /// Says how many bytes the next wait is for.
    #[inline]
    pub fn expect(&self, bytes: usize) {
        self.0.store((SPIN_TIME + bytes as Nanos).min(LONGEST_SPIN), Relaxed);
    }

    #[inline(always)]
    pub fn is_enabled(&self) -> bool {
        self.0.load(Relaxed) != 0
    }

    /// Lets in what has come, for a caller that polls. Returns whether it is enabled.
    #[inline(always)]
    pub fn poll(&self) -> bool {
        let is_enabled = self.is_enabled();
        if is_enabled {
            with_fabric(Fabric::poll);
        }
        is_enabled
    }

    /// Sends what was just published, without waiting for the library's thread to wake.
    #[inline(always)]
    pub fn flush(&self) {
        if self.is_enabled() {
            with_fabric(Fabric::flush);
        }
    }

    /// Drives the network until `look` finds something, for as long as that has been paying.
    #[inline(never)]
    pub fn spin<T>(&self, mut look: impl FnMut() -> Option<T>) -> Option<T> {
        let mut found = None;
        self.spin_until(&mut || {
            found = look();
            found.is_some()
        });
        found
    }

    fn spin_until(&self, is_found: &mut dyn FnMut() -> bool) {
        let (mut backoff, mut found) = (BACKOFF.get(), false);
        if may_spin(&Linux, Peer::Running) && backoff.allows() {
            let (start, limit) = (clock::now(), self.0.load(Relaxed));
            Waiter::default().spin(&Linux, Plan::Spin(limit), start, clock::NEVER, || {
                yield_to_fibers();
                with_fabric(Fabric::drive);
                found = is_found();
                // A look here makes system calls, so the spin's own clock reading would come far too late.
                found || clock::now() >= start + limit
            });
            if found { backoff.succeeded() } else { backoff.failed(1) }
        }
        BACKOFF.set(backoff);
        if !found {
            with_fabric(Fabric::stop_driving);
        }
    }
}
