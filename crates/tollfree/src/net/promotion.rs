//! Whether this process's streams may move to shared memory.

use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;

static WANTED: AtomicBool = AtomicBool::new(true);

/// Sets whether the streams that are connected or accepted from now on may move to shared memory. By default they may.
///
/// A busy stream moves there if its peer is on this host and is either a stream of this crate or a program under
/// `tollfree run`. The variables that `tollfree run` reads apply here too, and `TOLLFREE_OFF=1` overrides this.
pub fn set_promotion(allowed: bool) {
    // Relaxed, here and below: it orders nothing.
    WANTED.store(allowed, Relaxed);
}

pub(crate) fn is_allowed() -> bool {
    WANTED.load(Relaxed) && !tollfree_runtime::settings().off
}
