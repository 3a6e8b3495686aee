//! Moments as nanoseconds on `CLOCK_MONOTONIC`, for code that cannot share an `Instant`.

use std::sync::LazyLock;
use std::time::{Duration, Instant};

use tollfree_sys::clock::{self, NEVER, Nanos};

/// The clock's zero. One estimate serves for good, so times keep their order and convert back exactly. It errs late, so
/// nobody is woken early.
static ZERO: LazyLock<Instant> = LazyLock::new(|| {
    let estimate = |_| {
        let since = Duration::from_nanos(clock::now());
        Instant::now() - since
    };
    // The thread may be preempted between the two readings.
    (0..3).map(estimate).min().expect("there are three")
});

/// `None` for [`NEVER`].
pub fn to_instant(time: Nanos) -> Option<Instant> {
    (time != NEVER).then(|| ZERO.checked_add(Duration::from_nanos(time)))?
}

/// [`NEVER`] for `None`.
pub fn to_nanos(time: Option<Instant>) -> Nanos {
    time.and_then(|time| time.saturating_duration_since(*ZERO).as_nanos().try_into().ok()).unwrap_or(NEVER)
}
