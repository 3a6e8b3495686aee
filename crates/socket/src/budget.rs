//! What a whole process may spend on promotions: memory, and time.
//!
//! These counters order nothing, so every access is relaxed.

use core::sync::atomic::Ordering::Relaxed;
use core::sync::atomic::{AtomicBool, AtomicU64};

use rustix::process::{Resource, getrlimit};
use tollfree_shm::channel::FILE_SIZE;
use tollfree_shm::ring::CAPACITY;
use tollfree_sys::clock::{self, MICRO, MILLI, Nanos, SECOND};
use tollfree_sys::load;

/// Attempts start at least this far apart.
const PACE: Nanos = 500 * MICRO;
/// They take at most one part in this many of a CPU. Finding a Unix socket takes the kernel a scan of all the others.
const SHARE: u64 = 3;
/// This many can start at once after a quiet time.
const BURST: u64 = 16;
/// From this many costly attempts in a row on, each is charged all the time that it took.
const TREND: u64 = 4;
/// Rings take at most one part in this many of `RLIMIT_AS`.
const SHARE_OF_SPACE: u64 = 16;
/// Half of the kernel's usual limit on a process's mappings.
const MOST_CHANNELS: u64 = 1 << 15;

/// A search that finds nobody takes about 100 µs, and is charged so much that such searches stay below 1% of a CPU.
const FRUITLESS_SEARCH: Nanos = 20 * MILLI;
/// A search that meets somebody pays for this many that do not.
const SEARCHES_EARNED: u64 = 4;
const MOST_EARNED: u64 = 4096;

static EARNED: AtomicU64 = AtomicU64::new(0);
static SEARCHED_UNTIL: AtomicU64 = AtomicU64::new(0);
static COSTLY: AtomicU64 = AtomicU64::new(0);
static IN_USE: AtomicU64 = AtomicU64::new(0);
static CHANNELS: AtomicU64 = AtomicU64::new(0);
static BUSY_UNTIL: AtomicU64 = AtomicU64::new(0);

/// One connection's share of `--max-memory`. The pages of a ring count at the end that writes them.
#[derive(Debug)]
pub struct Allowance {
    /// It covers the whole outgoing ring, and not only the first pages.
    is_wide: AtomicBool,
}

fn add_within(counter: &AtomicU64, more: u64, limit: u64) -> bool {
    counter.fetch_update(Relaxed, Relaxed, |total| Some(total + more).filter(|&total| total <= limit)).is_ok()
}

/// Shows an operator what is in use, after each change.
fn show_memory() {
    tollfree_observe::own::page().inspect(|page| page.memory.store(IN_USE.load(Relaxed), Relaxed));
}

impl Allowance {
    /// What every promoted connection counts.
    const LEAN: u64 = 32 << 10;
    const WIDE: u64 = CAPACITY as u64;

    /// Takes a share, unless all shares would then exceed `limit`, or their channels too much of the address space.
    pub(crate) fn take(limit: u64) -> Option<Self> {
        let space = getrlimit(Resource::As).current.unwrap_or(u64::MAX) / SHARE_OF_SPACE;
        add_within(&CHANNELS, 1, MOST_CHANNELS.min(space / FILE_SIZE as u64)).then_some(())?;
        if !add_within(&IN_USE, Self::LEAN, limit) {
            CHANNELS.fetch_sub(1, Relaxed);
            return None;
        }
        show_memory();
        Some(Self { is_wide: AtomicBool::new(false) })
    }

    /// Makes it cover the whole outgoing ring, likewise. Returns whether it does.
    pub(crate) fn widen(&self, limit: u64) -> bool {
        let is_wide = self.is_wide.load(Relaxed) || add_within(&IN_USE, Self::WIDE, limit);
        self.is_wide.store(is_wide, Relaxed);
        show_memory();
        is_wide
    }

    /// Undoes that.
    pub(crate) fn narrow(&self) {
        if self.is_wide.swap(false, Relaxed) {
            IN_USE.fetch_sub(Self::WIDE, Relaxed);
            show_memory();
        }
    }
}

impl Drop for Allowance {
    fn drop(&mut self) {
        self.narrow();
        IN_USE.fetch_sub(Self::LEAN, Relaxed);
        CHANNELS.fetch_sub(1, Relaxed);
        show_memory();
    }
}

/// Makes an attempt at promotion, unless recent ones have used up the time for that, or the CPUs are swamped.
pub(crate) fn paced<T>(attempt: impl FnOnce() -> T) -> Option<T> {
    let now = clock::now();
    let later = |until: Nanos| (until < now + BURST * PACE).then(|| until.max(now) + PACE);
    BUSY_UNTIL.fetch_update(Relaxed, Relaxed, later).ok()?;
    if load::is_swamped() {
        return None;
    }
    let start = clock::thread_time();
    let outcome = attempt();
    let used = clock::thread_time().saturating_sub(start);
    let costly_in_a_row = if used > PACE { COSTLY.load(Relaxed) + 1 } else { 0 };
    COSTLY.store(costly_in_a_row.min(TREND), Relaxed);
    // One attempt that met cold pages or was preempted must not hold ordinary promotions up.
    let cost = if costly_in_a_row >= TREND { clock::now().saturating_sub(now) } else { used.min(PACE) };
    BUSY_UNTIL.fetch_add((SHARE * cost).saturating_sub(PACE), Relaxed);
    Some(outcome)
}

/// Whether searches for a far end have found enough, or been few enough, to go on at every checkpoint.
pub(crate) fn may_search_freely() -> bool {
    EARNED.load(Relaxed) > 0 || SEARCHED_UNTIL.load(Relaxed) < clock::coarse_now() + BURST * FRUITLESS_SEARCH
}

/// Counts a search.
pub(crate) fn charge_search(has_met: bool) {
    let now = clock::coarse_now();
    let later = |until: Nanos| Some((until.max(now) + FRUITLESS_SEARCH).min(now + SECOND));
    if has_met {
        add_within(&EARNED, SEARCHES_EARNED, MOST_EARNED);
    } else if EARNED.fetch_update(Relaxed, Relaxed, |earned| earned.checked_sub(1)).is_err() {
        let _ = SEARCHED_UNTIL.fetch_update(Relaxed, Relaxed, later);
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn costly_attempts_hold_the_next_back_for_longer_than_they_took() {
        let cost = 2 * BURST * PACE;
        let work = || {
            let from = clock::thread_time();
            while clock::thread_time() - from < cost {}
        };
        (1..TREND).for_each(|_| paced(work).unwrap());
        let start = clock::now();
        paced(work).unwrap();
        while paced(|| ()).is_none() {}
        assert!(clock::now() - start >= SHARE * cost - BURST * PACE);
    }
}
