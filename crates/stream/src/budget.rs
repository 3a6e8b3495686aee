//! What a whole process may spend on promotions: memory, and time.
//!
//! These counters order nothing, so every access is relaxed.

use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::Relaxed;

use tollfree_mem::clock::{MICRO, Nanos};

use crate::header::REGION_SIZE;

/// A promotion takes about 200 µs, so at this pace a flood of them leaves most of a CPU to the program.
const PACE: Nanos = 500 * MICRO;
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

/// Whether a promotion may start now.
pub(crate) fn may_start(now: Nanos) -> bool {
    let later = |until: Nanos| (until < now + BURST * PACE).then(|| until.max(now) + PACE);
    BUSY_UNTIL.fetch_update(Relaxed, Relaxed, later).is_ok()
}
