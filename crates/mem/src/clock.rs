//! Monotonic time, as a plain number that can live in shared or zeroed memory.

use rustix::time::{ClockId, Timespec, clock_gettime};

/// A moment or a length of time, in nanoseconds.
pub type Nanos = u64;

/// One microsecond.
pub const MICRO: Nanos = 1_000;
/// One millisecond.
pub const MILLI: Nanos = 1_000_000;
/// One second.
pub const SECOND: Nanos = 1_000_000_000;
/// A moment that never comes.
pub const NEVER: Nanos = Nanos::MAX;

/// The time, read without a system call.
#[inline]
pub fn now() -> Nanos {
    read(ClockId::Monotonic)
}

/// The time at the kernel's last tick, a few milliseconds ago. It is five times as quick to read.
#[inline]
pub fn roughly_now() -> Nanos {
    read(ClockId::MonotonicCoarse)
}

/// The CPU time that this thread has used. Reading it is a system call.
pub fn thread_time() -> Nanos {
    read(ClockId::ThreadCPUTime)
}

#[inline]
fn read(clock: ClockId) -> Nanos {
    let time = clock_gettime(clock);
    time.tv_sec as Nanos * SECOND + time.tv_nsec as Nanos
}

/// A length of time, in the kernel's form.
pub fn timespec(length: Nanos) -> Timespec {
    Timespec { tv_sec: (length / SECOND) as i64, tv_nsec: (length % SECOND) as i64 }
}
