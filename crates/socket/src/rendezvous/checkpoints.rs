//! The bytes of a stream at which its two ends look for each other.
//!
//! The ends cannot talk yet, and become busy at different moments. So each takes the multiples of a power of two, which it
//! chooses alone. Whichever end has the larger spacing, its checkpoints are the other's too. The spacing grows with the
//! traffic, two checkpoints to a doubling, so a peer that never answers costs an ever smaller share.
//!
//! A few checkpoints are **major**. An end that doubts that its peer is on this host uses only those.

/// The first spacing is about half of this many segments.
const FIRST_SEGMENTS: u64 = 64;
/// The spacing stops growing after this many calls, so that a peer which is switched on late is still found.
const GROWING_CALLS: u64 = 8192;
/// A major checkpoint is a power of this, or a multiple of this many spacings. None comes within so many calls.
const MAJOR: u64 = 16;
const CALLS_BEFORE_MAJOR: u64 = 512;

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub(super) struct Checkpoint {
    /// The offset of its byte.
    pub offset: u64,
    pub is_major: bool,
}

/// One direction of a connection.
#[derive(Clone, Copy, Debug)]
pub(super) struct Checkpoints {
    /// How many bytes the program has written, or read.
    position: u64,
    next: Checkpoint,
    /// The bytes from which the spacing follows, and the calls that have added to them.
    volume: u64,
    calls: u64,
}

impl Checkpoints {
    /// For a stream that has carried this many bytes in this many segments.
    pub fn new(position: u64, segments: u32) -> Self {
        let volume = position.min((position / u64::from(segments.max(1))).saturating_mul(FIRST_SEGMENTS));
        let mut checkpoints = Self { position, next: Checkpoint::default(), volume, calls: 0 };
        // The peer may take a few more calls to begin.
        checkpoints.aim(position + volume / 8);
        Self { position, ..checkpoints }
    }

    /// Chooses the next checkpoint from this position on.
    pub fn aim(&mut self, position: u64) {
        let spacing = 1 << (self.volume / 2).max(1).ilog2();
        let offset = position.checked_next_multiple_of(spacing).unwrap_or(u64::MAX);
        let is_power = offset.is_power_of_two() && offset.ilog2().is_multiple_of(MAJOR.ilog2());
        let is_major = self.calls >= CALLS_BEFORE_MAJOR && (is_power || (offset / spacing).is_multiple_of(MAJOR));
        (self.position, self.next) = (position, Checkpoint { offset, is_major });
    }

    /// Counts a call's bytes, and returns the checkpoint if it was among them. Then [`aim`](Self::aim) again.
    /// Each failed proof lets the spacing grow for twice as long.
    pub fn advance(&mut self, count: u64, failed_proofs: u8) -> Option<Checkpoint> {
        if self.calls < GROWING_CALLS << failed_proofs.min(32) {
            (self.volume, self.calls) = (self.volume + count, self.calls + 1);
        }
        self.position += count;
        (self.position > self.next.offset).then_some(self.next)
    }

    pub fn position(&self) -> u64 {
        self.position
    }

    /// The next checkpoint, and how many bytes come before it.
    pub fn next(&self) -> (Checkpoint, u64) {
        (self.next, self.next.offset.saturating_sub(self.position))
    }
}

#[cfg(test)]
mod tests {
    use std::vec::Vec;

    use super::*;

    /// The checkpoints of an end that starts after `skipped` calls of `size` bytes, up to `end` bytes.
    fn passed(skipped: u32, size: u64, end: u64) -> Vec<Checkpoint> {
        let (mut stream, mut passed) = (Checkpoints::new(u64::from(skipped) * size, skipped), Vec::new());
        while stream.position() < end {
            if let Some(checkpoint) = stream.advance(size, 0) {
                passed.push(checkpoint);
                stream.aim(stream.position());
            }
        }
        passed
    }

    #[test]
    fn ends_that_start_apart_and_use_other_sizes_soon_share_a_checkpoint_and_later_a_major_one() {
        for (skipped, size) in [(0, 1), (1, 36), (200, 7), (64, 500), (100_000, 36)] {
            let (own, other) = (passed(skipped, size, 1 << 25), passed(64, 36, 1 << 25));
            let (own_start, other_start) = (u64::from(skipped) * size, 64 * 36);
            let shared = own.iter().find(|own| other.iter().any(|other| other.offset == own.offset)).unwrap();
            assert!(shared.offset <= 2 * own_start.max(other_start), "{shared:?} after {skipped} of {size}");
            assert!(own.iter().any(|own| own.is_major && other.contains(own)));
        }
    }

    #[test]
    fn a_peer_that_never_answers_costs_few_checkpoints_but_they_never_end() {
        let counts = |calls: u64| {
            let passed = passed(64, 36, 36 * calls);
            (passed.len(), passed.iter().filter(|checkpoint| checkpoint.is_major).count())
        };
        assert_eq!([counts(500), counts(8192), counts(1_000_000)], [(6, 0), (14, 1), (286, 19)]);
    }
}
