//! A clock that is cheap enough to read for every request.

use std::time::Duration;

use rustix::time::{ClockId, clock_gettime};

/// Monotonic time, at most one scheduler tick behind.
pub fn now() -> Duration {
    clock_gettime(ClockId::MonotonicCoarse).try_into().unwrap_or_default()
}
