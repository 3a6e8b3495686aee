//! Monotonic time, as a plain number that can live in shared or zeroed memory.

use rustix::time::{ClockId, Timespec, clock_gettime};

use crate::arch;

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

/// A reading of the clock that serves for some microseconds. All zeros is a stale one.
#[derive(Clone, Copy, Debug, Default)]
pub struct Recent {
    cycles: u64,
    time: Nanos,
}

impl Recent {
    /// At most 16 µs.
    const LIFETIME: u64 = 16_000;

    /// The time, at most that long ago. In a busy loop it costs a third of what [`now`] does.
    #[inline(always)]
    pub fn now(&mut self) -> Nanos {
        let cycles = arch::cycles();
        if cycles.wrapping_sub(self.cycles) > Self::LIFETIME {
            *self = Self { cycles, time: now() };
        }
        self.time
    }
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
