//! How a bell's waiters lend the network a hand.

use std::cell::Cell;
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::Relaxed;

use tollfree_fabric::Fabric;
use tollfree_shm::policy::{Backoff, Peer, Plan, may_spin};
use tollfree_shm::wait::Waiter;
use tollfree_sys::Linux;
use tollfree_sys::clock::{self, MICRO, MILLI, Nanos};

use super::process::with_fabric;
use crate::bell::make_way;

/// A round trip to a peer that has to wake first. A long transfer gets a nanosecond more for each byte, up to the most.
const PATIENCE: Nanos = 150 * MICRO;
const MOST_PATIENCE: Nanos = 4 * MILLI;

thread_local! {
    /// Apart from the thread's `Waiter`, which counts no spin as a success that lasts as long as a network round trip.
    static BACKOFF: Cell<Backoff> = Cell::default();
}

/// How long a waiter drives the network before it sleeps. It is zero, and off, until a peer on another host comes.
///
/// Relaxed throughout: the library's thread does whatever a waiter does not.
#[derive(Debug, Default)]
pub struct Helper(AtomicU64);

impl Helper {
    pub fn switch_on_if(&self, is_remote: bool) {
        if is_remote {
            self.expect(0);
        }
    }

    /// Says how many bytes the next wait is for.
    #[inline]
    pub(crate) fn expect(&self, bytes: usize) {
        self.0.store((PATIENCE + bytes as Nanos).min(MOST_PATIENCE), Relaxed);
    }

    #[inline(always)]
    pub fn is_on(&self) -> bool {
        self.0.load(Relaxed) != 0
    }

    /// Lets in what has come, for a caller that polls. Returns whether it is on.
    #[inline(always)]
    pub fn glance(&self) -> bool {
        self.is_on().then(|| with_fabric(Fabric::glance)).is_some()
    }

    /// Sends what was just published, without waiting for the library's thread to wake.
    #[inline(always)]
    pub fn push(&self) {
        if self.is_on() {
            with_fabric(Fabric::push);
        }
    }

    /// Drives the network until `look` finds something, for as long as that has been paying.
    #[inline(never)]
    pub fn bide<T>(&self, mut look: impl FnMut() -> Option<T>) -> Option<T> {
        let (mut backoff, mut found) = (BACKOFF.get(), None);
        if may_spin(&Linux, Peer::Running) && backoff.allows() {
            let plan = Plan::Spin(self.0.load(Relaxed));
            Waiter::default().spin(&Linux, plan, clock::now(), clock::NEVER, || {
                make_way();
                with_fabric(Fabric::help);
                found = look();
                found.is_some()
            });
            if found.is_some() { backoff.succeeded() } else { backoff.failed(1) }
        }
        BACKOFF.set(backoff);
        if found.is_none() {
            with_fabric(Fabric::hand_back);
        }
        found
    }
}
