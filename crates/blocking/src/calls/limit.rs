//! The absolute time limit of a wait for a lock.

use libc::{clockid_t, timespec};
use tollfree_sys::clock::{self, NEVER, Nanos, SECOND, from_timespec};

use super::context::AT_ONCE;

/// A moment on the real-time or the monotonic clock, or none.
#[derive(Clone, Copy)]
pub struct Limit(Option<(clockid_t, Nanos)>);

impl Limit {
    /// No limit.
    pub const NONE: Self = Self(None);

    /// `None` for a clock or a time that libc is to judge. It refuses those, or finds that they have passed.
    pub unsafe fn at(clock: clockid_t, time: *const timespec) -> Option<Self> {
        let time = time.as_ref().filter(|_| matches!(clock, libc::CLOCK_REALTIME | libc::CLOCK_MONOTONIC))?;
        Some(Self(Some((clock, from_timespec(Some(time))?))))
    }

    /// How long is left.
    pub(super) fn left(self) -> Nanos {
        self.0.map_or(NEVER, |(clock, end)| end.saturating_sub(now_on(clock)))
    }

    /// When a wait that starts now must end, unless the limit has passed. The clock may be set, so it is read each second.
    pub(super) fn next_look(self) -> Option<Nanos> {
        match self.left() {
            0 => None,
            NEVER => Some(NEVER),
            left => Some(clock::now() + left.min(SECOND)),
        }
    }
}

pub(super) fn now_on(clock: clockid_t) -> Nanos {
    let mut now = AT_ONCE;
    // SAFETY: it writes only to `now`.
    unsafe { libc::clock_gettime(clock, &mut now) };
    from_timespec(Some(&now)).unwrap_or(0)
}

/// The wall clock's time after this long, as libc's timed locks take it.
pub fn wall_time_in(length: Nanos) -> timespec {
    let end = clock::timespec(now_on(libc::CLOCK_REALTIME) + length);
    timespec { tv_sec: end.tv_sec, tv_nsec: end.tv_nsec }
}
