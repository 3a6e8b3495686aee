//! Wait modes: how many results a client with no ready fiber waits for. These are pure functions of what was seen.

use std::ops::RangeInclusive;
use std::time::{Duration, Instant};

use tollfree_fiber::FiberId;
use tollfree_observe::group;
use tollfree_shm::policy::Backoff;

/// The longest that the adaptive mode holds a result back, short of a crowd.
const LINGER: Duration = Duration::from_micros(250);
/// The adaptive mode judges the load over this long.
const WINDOW: Duration = Duration::from_millis(8);
/// The adaptive mode holds back at most one in this many of the active fibers, so the rest keep their peers busy.
const SHARE: usize = 8;
/// A batch of fewer results than this is not worth a timer.
const MIN_BATCH: usize = 4;
/// A crowd is a load that fills a batch of one of these sizes within `CROWD_LINGER`, and still leaves a third of its
/// fibers, and `CROWD_RESERVE` more, to keep their peers busy. Its requests already queue for longer than that.
const CROWD_BATCH: RangeInclusive<usize> = 160..=256;
const CROWD_LINGER: Duration = Duration::from_millis(2);
const CROWD_RESERVE: usize = 64;
/// How long a client spins for a pool that works on another core.
const SPIN: Duration = Duration::from_micros(50);

/// How a client waits for a pool when none of its fibers is ready.
///
/// Time-outs count from the start of the wait, and after one, the first result ends the wait. Timers are never held
/// back, and a wake from another thread for 4 ms at most.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Wait(Mode);

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
enum Mode {
    #[default]
    Adaptive,
    None,
    Some(usize, Duration),
}

impl Wait {
    /// Follows the load: like [`any`](Self::any) while few fibers are active, and like [`some`](Self::some) with a
    /// time-out of 250 µs when results come fast from many, or of 2 ms when they come very fast from hundreds. This is
    /// the default.
    pub const fn adaptive() -> Self {
        Self(Mode::Adaptive)
    }

    /// Does not sleep while the pool has calls in flight, and so uses a whole core. The program has asked for that, so
    /// it holds under `TOLLFREE_SPIN=off` and a CPU quota too.
    pub const fn none() -> Self {
        Self(Mode::None)
    }

    /// Sleeps until the first result.
    pub const fn any() -> Self {
        Self::some(1, Duration::ZERO)
    }

    /// Sleeps until `count` results are in, or all of them if fewer calls are in flight, or for `timeout`.
    pub const fn some(count: usize, timeout: Duration) -> Self {
        Self(Mode::Some(count, timeout))
    }

    /// Sleeps until every call in flight has its result, or for `timeout`.
    pub const fn all(timeout: Duration) -> Self {
        Self::some(usize::MAX, timeout)
    }

    pub(crate) fn to_page(self) -> group::Wait {
        match self.0 {
            Mode::Adaptive => group::Wait::Adaptive,
            Mode::None => group::Wait::None,
            Mode::Some(count, timeout) => group::Wait::Some(count.try_into().unwrap_or(u32::MAX), timeout),
        }
    }

    pub(crate) fn from_page(wait: group::Wait) -> Self {
        match wait {
            group::Wait::Adaptive => Self::adaptive(),
            group::Wait::None => Self::none(),
            group::Wait::Some(count, timeout) => Self::some(count as usize, timeout),
        }
    }

    pub(crate) fn is_adaptive(self) -> bool {
        self.0 == Mode::Adaptive
    }

    /// The target for a pool with calls in flight. `adaptive` gives the target that the load suggests.
    #[inline]
    pub(crate) fn target(self, in_flight: usize, adaptive: impl FnOnce() -> Target) -> Target {
        match self.0 {
            _ if in_flight == 0 => Target::ANY,
            Mode::Adaptive => adaptive(),
            Mode::None => Target { spin: Duration::MAX, ..Target::ANY },
            Mode::Some(count, linger) => Target { want: count.clamp(1, in_flight), linger, ..Target::ANY },
        }
    }
}

/// What ends one wait for one pool.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Target {
    want: usize,
    /// After this, one result is enough.
    linger: Duration,
    /// Until this, the client does not sleep.
    spin: Duration,
}

impl Target {
    pub const ANY: Self = Self { want: 1, linger: Duration::ZERO, spin: Duration::ZERO };

    /// How many results end the wait, once it has lasted for `waited`.
    #[inline]
    pub fn need(&self, waited: Duration) -> usize {
        if waited < self.linger { self.want } else { 1 }
    }

    /// How long until [`Self::need`] falls.
    #[inline]
    pub fn linger_left(&self, waited: Duration) -> Option<Duration> {
        (self.need(waited) > 1).then(|| self.linger - waited)
    }

    #[inline]
    pub fn spins(&self, waited: Duration) -> bool {
        waited < self.spin
    }
}

/// The adaptive mode on a client's own io_uring: how fast results come, and for how many fibers.
///
/// The rate alone would mislead. A few fibers in lockstep with their peers can be very fast, yet while they are held
/// back nothing else will arrive.
pub(crate) struct Load {
    since: Instant,
    results: usize,
    /// A bit for each fiber that had a result in this window. Beyond 1,024 they share bits.
    active: [u64; 16],
    /// How many results to wait for, judging by the last window.
    batch: usize,
    /// The same for a crowd, or zero.
    crowd_batch: usize,
}

impl Load {
    pub fn new(now: Instant) -> Self {
        Self { since: now, results: 0, active: [0; 16], batch: 0, crowd_batch: 0 }
    }

    #[inline(always)]
    pub fn result_for(&mut self, fiber: FiberId) {
        self.count(fiber.index());
    }

    #[inline(always)]
    fn count(&mut self, fiber: usize) {
        self.results += 1;
        self.active[fiber / 64 % 16] |= 1 << (fiber % 64);
    }

    /// `has_remote_calls` says that a result from another thread may come, which must not wait as long as a crowd's.
    #[inline]
    pub fn target(&mut self, now: Instant, in_flight: usize, has_remote_calls: bool) -> Target {
        let window = now.saturating_duration_since(self.since);
        if window >= WINDOW {
            let active = self.active.iter().map(|bits| bits.count_ones() as usize).sum::<usize>();
            let expected = |time: Duration| (self.results as u128 * time.as_nanos() / window.as_nanos()) as usize;
            let batch = expected(LINGER).min(active / SHARE);
            let crowd_batch = expected(CROWD_LINGER).min(crowd_share(active)).min(*CROWD_BATCH.end());
            *self = Self { batch, crowd_batch, ..Self::new(now) };
        }
        if self.is_crowd() && !has_remote_calls {
            let want = self.crowd_batch.min(crowd_share(in_flight));
            if CROWD_BATCH.contains(&want) {
                return Target { want, linger: CROWD_LINGER, ..Target::ANY };
            }
        }
        let want = self.batch.min(in_flight / SHARE);
        if want < MIN_BATCH { Target::ANY } else { Target { want, linger: LINGER, ..Target::ANY } }
    }

    #[inline]
    pub fn is_crowd(&self) -> bool {
        self.crowd_batch >= *CROWD_BATCH.start()
    }

    /// Learns how many results a wait brought. A wait that gathered too few ends the lingering for this window.
    #[inline]
    pub fn waited_for(&mut self, target: Target, results: usize, waited: Duration) {
        if target.want > 1 && waited >= target.linger {
            self.batch = if results < MIN_BATCH { 0 } else { self.batch };
            self.crowd_batch = if results < target.want / 2 { 0 } else { self.crowd_batch };
        }
    }
}

/// How many of a crowd of this many fibers may be held back.
fn crowd_share(fibers: usize) -> usize {
    fibers.saturating_sub(CROWD_RESERVE) * 2 / 3
}

/// The adaptive mode for a pool or a client on another core: spin briefly, and ever more rarely while that does not
/// pay.
#[derive(Clone, Copy, Default)]
pub(crate) struct Spinner(Backoff);

impl Spinner {
    pub fn target(&mut self) -> Target {
        if self.0.allows() { Target { spin: SPIN, ..Target::ANY } } else { Target::ANY }
    }

    /// Records how a wait ended. A spin that something else cut short counts neither way.
    pub fn waited_for(&mut self, target: Target, results: usize, waited: Duration) {
        if target.spin != SPIN {
            return;
        }
        if waited >= SPIN {
            self.0.failed(1);
        } else if results > 0 {
            self.0.succeeded();
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// The load after a window in which `fibers` shared `results`.
    fn after(fibers: usize, results: usize) -> (Load, Instant) {
        let start = Instant::now();
        let mut load = Load::new(start);
        (0..results).for_each(|result| load.count(result % fibers));
        (load, start + WINDOW)
    }

    #[test]
    fn a_few_fast_fibers_never_linger() {
        for fibers in 1..SHARE * MIN_BATCH {
            let (mut load, now) = after(fibers, 10_000);
            assert_eq!(load.target(now, 5_000, false), Target::ANY);
        }
    }

    #[test]
    fn many_slow_fibers_never_linger() {
        let (mut load, now) = after(400, 100);
        assert_eq!(load.target(now, 400, false), Target::ANY);
    }

    #[test]
    fn many_fast_fibers_wait_for_what_is_due_within_the_bound() {
        let (mut load, now) = after(280, 960);
        let target = load.target(now, 280, false);
        assert_eq!((target.need(Duration::ZERO), target.need(LINGER)), (30, 1));
        assert_eq!(load.target(now, 1, false), Target::ANY);
    }

    #[test]
    fn only_a_crowd_gets_a_large_batch() {
        let need = |fibers, results, has_remote_calls| {
            let (mut load, now) = after(fibers, results);
            load.target(now, fibers, has_remote_calls).need(LINGER)
        };
        assert_eq!([400, 1000].map(|fibers| need(fibers, 1600, false)), [224, 256]);
        assert_eq!([need(300, 1600, false), need(400, 600, false), need(400, 1600, true)], [1; 3]);
    }

    #[test]
    fn lingering_ends_with_the_load() {
        let (mut load, now) = after(400, 4_000);
        let target = load.target(now, 400, false);
        assert_ne!(target, Target::ANY);
        load.waited_for(target, 1, CROWD_LINGER);
        assert_eq!(load.target(now, 400, false), Target::ANY);

        let (mut load, now) = after(400, 4_000);
        assert_eq!(load.target(now + Duration::from_secs(1), 400, false), Target::ANY);
    }

    #[test]
    fn a_fixed_count_asks_for_no_more_than_is_in_flight() {
        let need = |wait: Wait, in_flight| wait.target(in_flight, || unreachable!()).need(Duration::ZERO);
        assert_eq!([0, 3, 500].map(|in_flight| need(Wait::some(400, WINDOW), in_flight)), [1, 3, 400]);
        assert_eq!(need(Wait::some(0, WINDOW), 5), 1);
        assert_eq!(need(Wait::all(WINDOW), 500), 500);
    }

    #[test]
    fn failed_spins_grow_rare_and_one_success_restores_them() {
        let mut spinner = Spinner::default();
        let mut spins = |waits, waited| {
            let spun = (0..waits).filter(|_| {
                let target = spinner.target();
                spinner.waited_for(target, 1, waited);
                target.spins(Duration::ZERO)
            });
            spun.count()
        };
        assert!(spins(1_000, WINDOW) < 15);
        assert!(spins(1_024, Duration::ZERO) > 0);
        assert_eq!(spins(1_000, Duration::ZERO), 1_000);
    }
}
