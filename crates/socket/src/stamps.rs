//! When a writer last wrote, so that epoll can list connections in the order in which they became ready.
//!
//! A writer keeps the times of its last few writes beside the ring's tail, where they reach the reader with it. They
//! order nothing but a list of events, so every access is relaxed, and a peer that lies moves only its own place in it.

use core::sync::atomic::Ordering::Relaxed;

use tollfree_shm::channel::Watch;
use tollfree_sys::clock;

use crate::layout::Half;

/// This many fit in the tail's cache line, with room to spare.
const KEPT: usize = 8;

/// A moment, in units of 32 cycles. It wraps after about half a minute, so only recent ones compare well.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Stamp(u32);

impl Stamp {
    /// The present.
    #[inline(always)]
    pub fn now() -> Self {
        Self::new(clock::cycles(), false)
    }

    #[inline(always)]
    pub(crate) fn new(cycles: u64, follows_kernel: bool) -> Self {
        Self((cycles >> 5) as u32 & !1 | u32::from(follows_kernel))
    }

    /// Whether the writing thread's previous write, to any connection, shows only to a reader that asks the kernel.
    #[inline(always)]
    pub fn follows_kernel(self) -> bool {
        self.0 & 1 != 0
    }

    /// How much later than `other` it is.
    #[inline(always)]
    pub fn after(self, other: Self) -> i32 {
        self.0.wrapping_sub(other.0) as i32
    }

    /// Records a write that is about to be made. `count` counts them.
    #[inline(always)]
    pub(crate) fn record(self, half: &Half, count: &mut u8) {
        half.ring.spare_words()[usize::from(*count) % KEPT].store(self.0, Relaxed);
        *count = count.wrapping_add(1);
    }

    /// The peer's first write since this moment, if it has made one before `limit`.
    #[inline(always)]
    pub fn next_write(self, watch: Watch<'_>, limit: Self) -> Option<Self> {
        self.next_among(watch.peer().ring.spare_words()[..KEPT].iter().map(|stamp| stamp.load(Relaxed)), limit)
    }

    /// A place that was never written holds zero, which would pass for a write each time that the clock wraps.
    #[inline(always)]
    fn next_among(self, stamps: impl Iterator<Item = u32>, limit: Self) -> Option<Self> {
        let delay = stamps.map(|stamp| if stamp == 0 { u32::MAX } else { stamp.wrapping_sub(self.0) }).min()?;
        (delay < limit.0.wrapping_sub(self.0)).then(|| Self(self.0.wrapping_add(delay)))
    }

    /// A moment about a millisecond later.
    #[inline(always)]
    #[must_use]
    pub fn soon(self) -> Self {
        Self(self.0.wrapping_add(1 << 16))
    }
}

#[cfg(test)]
mod tests {
    use super::Stamp;

    #[test]
    fn an_unused_place_is_no_write_when_the_clock_wraps() {
        let (examined, limit) = (Stamp(u32::MAX - 99), Stamp(100));
        assert_eq!(examined.next_among([u32::MAX - 199, 40, 0, 0].into_iter(), limit), Some(Stamp(40)));
        assert_eq!(examined.next_among([u32::MAX - 199, 0].into_iter(), limit), None);
    }
}
