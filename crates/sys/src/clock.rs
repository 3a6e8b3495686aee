//! Monotonic time, as a plain number that can live in shared or zeroed memory.

use core::cell::Cell;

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
pub fn coarse_now() -> Nanos {
    read(ClockId::MonotonicCoarse)
}

/// The wall clock, by which the kernel stamps packets. It can be set back, but no time namespace shifts it.
#[inline]
pub fn wall_now() -> Nanos {
    read(ClockId::Realtime)
}

/// A reading of the clock that serves for some microseconds. All zeros is a stale one.
#[derive(Clone, Debug, Default)]
pub struct Recent {
    cycles: Cell<u64>,
    time: Cell<Nanos>,
    latest: Cell<u64>,
}

impl Recent {
    /// At most 16 µs.
    const LIFETIME: u64 = 16_000;

    /// The time, at most that long ago. In a busy loop it costs a third of what [`now`] does.
    #[inline(always)]
    pub fn now(&self) -> Nanos {
        let cycles = arch::cycles();
        self.latest.set(cycles);
        if cycles.wrapping_sub(self.cycles.get()) > Self::LIFETIME {
            self.cycles.set(cycles);
            self.time.set(now());
        }
        self.time.get()
    }

    /// The [`cycles`] at the last call of [`now`](Self::now).
    #[inline(always)]
    pub fn cycles(&self) -> u64 {
        self.latest.get()
    }
}

/// A count that orders moments on all CPUs, to within tens of nanoseconds. It is the cheapest clock to read.
#[inline(always)]
pub fn cycles() -> u64 {
    arch::cycles()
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

/// The time until a deadline, or `None` if it never comes. Neither that nor a deadline of zero reads the clock.
pub fn remaining(deadline: Nanos) -> Option<libc::timespec> {
    let left = if deadline == 0 || deadline == NEVER { 0 } else { deadline.saturating_sub(now()) };
    (deadline != NEVER).then_some(libc::timespec { tv_sec: (left / SECOND) as _, tv_nsec: (left % SECOND) as _ })
}

/// The length of a time-out in milliseconds, where a negative one never ends.
#[inline]
pub fn from_millis(timeout: i32) -> Nanos {
    Nanos::try_from(timeout).map_or(NEVER, |timeout| timeout * MILLI)
}

/// The length of a time-out, where none never ends. `None` if the kernel would refuse it.
pub fn from_timespec(timeout: Option<&libc::timespec>) -> Option<Nanos> {
    let Some(timeout) = timeout else { return Some(NEVER) };
    let nanos = Nanos::try_from(timeout.tv_nsec).ok().filter(|&nanos| nanos < SECOND)?;
    Some(Nanos::try_from(timeout.tv_sec).ok()?.saturating_mul(SECOND).saturating_add(nanos))
}

/// Like [`from_timespec`], for `select`.
pub fn from_timeval(timeout: Option<&libc::timeval>) -> Option<Nanos> {
    let Some(timeout) = timeout else { return Some(NEVER) };
    let (seconds, micros) = (Nanos::try_from(timeout.tv_sec).ok()?, Nanos::try_from(timeout.tv_usec).ok()?);
    Some(seconds.saturating_mul(SECOND).saturating_add(micros.saturating_mul(MICRO)))
}
