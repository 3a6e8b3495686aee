//! What a whole process may spend on promotions: memory, and time.
//!
//! These counters order nothing, so every access is relaxed.

use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::Relaxed;

use tollfree_mem::clock::{self, MICRO, Nanos};

use crate::header::REGION_SIZE;

/// Attempts start at least this far apart.
const PACE: Nanos = 500 * MICRO;
/// They take at most one part in this many of a CPU. Finding a Unix socket takes the kernel a scan of all the others.
const SHARE: u64 = 3;
/// This many can start at once after a quiet time.
const BURST: u64 = 16;

static MAPPED: AtomicU64 = AtomicU64::new(0);
static BUSY_UNTIL: AtomicU64 = AtomicU64::new(0);

/// One connection's share of `--max-memory`.
#[derive(Debug)]
pub(crate) struct Allowance(());

impl Allowance {
    pub fn take(limit: u64) -> Option<Self> {
        let more = |mapped: u64| Some(mapped + REGION_SIZE as u64).filter(|&total| total <= limit);
        MAPPED.fetch_update(Relaxed, Relaxed, more).ok().map(|_| Self(()))
    }
}

impl Drop for Allowance {
    fn drop(&mut self) {
        MAPPED.fetch_sub(REGION_SIZE as u64, Relaxed);
    }
}

/// Makes an attempt at promotion, unless recent ones have used up the time for that.
pub(crate) fn paced<T>(attempt: impl FnOnce() -> T) -> Option<T> {
    let now = clock::now();
    let later = |until: Nanos| (until < now + BURST * PACE).then(|| until.max(now) + PACE);
    BUSY_UNTIL.fetch_update(Relaxed, Relaxed, later).ok()?;
    let start = clock::thread_time();
    let outcome = attempt();
    // A cheap attempt is not charged for having been preempted, which would hold ordinary promotions up.
    let used = clock::thread_time().saturating_sub(start);
    let cost = if used > PACE { clock::now().saturating_sub(now) } else { used };
    BUSY_UNTIL.fetch_add((SHARE * cost).saturating_sub(PACE), Relaxed);
    Some(outcome)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_dear_attempt_holds_the_next_one_back_for_longer_than_it_took() {
        let (start, cost) = (clock::now(), 2 * BURST * PACE);
        let work = || {
            let from = clock::thread_time();
            while clock::thread_time() - from < cost {}
        };
        paced(work).unwrap();
        while paced(|| ()).is_none() {}
        assert!(clock::now() - start >= SHARE * cost - BURST * PACE);
    }
}
