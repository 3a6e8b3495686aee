//! The bytes of a stream at which its two ends look for each other.
//!
//! The ends cannot talk yet, and become busy at different moments. So each takes the multiples of a power of two, which it
//! chooses alone. Whichever end has the larger spacing, its checkpoints are the other's too. The spacing grows with the
//! traffic, two checkpoints to a doubling, so a peer that never answers costs an ever smaller share.

/// The first spacing is about half of this many segments.
const FIRST_SEGMENTS: u64 = 64;
/// The spacing stops growing after this many calls, so that a peer which is switched on late is still found.
const GROWING_CALLS: u64 = 8192;
/// It is this much larger for a peer that is probably on another host.
const FAR: u64 = 16;

/// One direction of a connection.
#[derive(Clone, Copy, Debug)]
pub(super) struct Checkpoints {
    /// How many bytes the program has written, or read.
    position: u64,
    /// The offset of the next checkpoint's byte.
    next: u64,
    /// The bytes from which the spacing follows, and the calls that have added to them.
    volume: u64,
    calls: u64,
}

impl Checkpoints {
    /// For a stream that has carried this many bytes in this many segments.
    pub fn new(position: u64, segments: u32, is_near: bool) -> Self {
        let volume = position.min((position / u64::from(segments.max(1))).saturating_mul(FIRST_SEGMENTS));
        let mut checkpoints = Self { position, next: 0, volume, calls: 0 };
        checkpoints.aim(position, is_near);
        checkpoints
    }

    /// Chooses the next checkpoint from this position on.
    pub fn aim(&mut self, position: u64, is_near: bool) {
        let spacing = (1u64 << (self.volume / 2).max(1).ilog2()).saturating_mul(if is_near { 1 } else { FAR });
        (self.position, self.next) = (position, position.checked_next_multiple_of(spacing).unwrap_or(u64::MAX));
    }

    /// Counts a call's bytes, and returns the checkpoint if it was among them. Then [`aim`](Self::aim) again.
    /// Each failed proof lets the spacing grow for twice as long.
    pub fn advance(&mut self, count: u64, failed_proofs: u8) -> Option<u64> {
        if self.calls < GROWING_CALLS << failed_proofs.min(32) {
            (self.volume, self.calls) = (self.volume + count, self.calls + 1);
        }
        self.position += count;
        (self.position > self.next).then_some(self.next)
    }

    pub fn position(&self) -> u64 {
        self.position
    }

    /// The next checkpoint, and how many bytes come before it.
    pub fn next(&self) -> (u64, u64) {
        (self.next, self.next.saturating_sub(self.position))
    }
}

#[cfg(test)]
mod tests {
    use std::vec::Vec;

    use super::*;

    /// The checkpoints of an end that starts after `skipped` calls of `size` bytes, up to `end` bytes.
    fn passed(skipped: u32, size: u64, end: u64, is_near: bool) -> Vec<u64> {
        let (mut stream, mut passed) = (Checkpoints::new(u64::from(skipped) * size, skipped, is_near), Vec::new());
        while stream.position() < end {
            if let Some(checkpoint) = stream.advance(size, 0) {
                passed.push(checkpoint);
                stream.aim(stream.position(), is_near);
            }
        }
        passed
    }

    #[test]
    fn ends_that_start_apart_and_use_other_sizes_soon_share_a_checkpoint() {
        for (skipped, size) in [(0, 1), (1, 36), (200, 7), (64, 500), (100_000, 36)] {
            let (own, other) = (passed(skipped, size, 1 << 23, true), passed(64, 36, 1 << 23, true));
            let (own_start, other_start) = (u64::from(skipped) * size, 64 * 36);
            let shared = *own.iter().find(|checkpoint| other.contains(checkpoint)).unwrap();
            assert!(shared <= 2 * own_start.max(other_start), "{shared} after {skipped} of {size}");
        }
    }

    #[test]
    fn a_peer_that_never_answers_costs_few_checkpoints_but_they_never_end() {
        let count = |calls: u64, is_near| passed(64, 36, 36 * calls, is_near).len();
        assert!(count(8192, true) <= 15 && count(8192, false) <= 3);
        assert!((200..=500).contains(&count(1_000_000, true)));
    }
}
