//! Waits that end now and then, to look at something else.

use std::io::{ErrorKind, Result};
use std::time::{Duration, Instant};

use tollfree_fiber::{interrupted, with_deadline};

/// `None` if `wait` is not over after `time`. The caller's own deadline is still an error.
pub fn for_at_most<T>(time: Duration, wait: impl FnOnce() -> Result<T>) -> Result<Option<T>> {
    match with_deadline(Instant::now() + time, wait) {
        Err(error) if error.kind() == ErrorKind::TimedOut && interrupted().is_ok() => Ok(None),
        outcome => outcome.map(Some),
    }
}
