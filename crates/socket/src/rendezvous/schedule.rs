//! When each end may write during a [proof](super::proof), and what it takes to believe that it did.
//!
//! The wall clock, which no time namespace shifts, is cut into frames of four slots. The key gives each end one slot in
//! each frame. A writer without the key meets its slot one time in four.

use sha2::{Digest, Sha256};
use tollfree_sys::clock::Nanos;

/// The slots of a frame.
pub(super) const SLOTS: u64 = 4;
/// The length of a slot at level zero. A write must reach the far socket within it.
const SHORTEST_SLOT: Nanos = 1 << 14;
/// Each level doubles that, up to this one.
const HIGHEST_LEVEL: u32 = 3;

/// An end, by its part in the meeting.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Side {
    Caller,
    Listener,
}

impl Side {
    pub fn other(self) -> Self {
        if self == Self::Caller { Self::Listener } else { Self::Caller }
    }
}

#[derive(Clone, Copy)]
pub(super) struct Schedule {
    key: [u8; 32],
    slot: Nanos,
}

impl Schedule {
    pub fn new(key: [u8; 32], level: u32) -> Self {
        Self { key, slot: SHORTEST_SLOT << level.min(HIGHEST_LEVEL) }
    }

    /// The lowest level whose slots hold this delay.
    pub fn level_for(delay: Nanos) -> u32 {
        (0..HIGHEST_LEVEL).find(|level| delay < SHORTEST_SLOT << level).unwrap_or(HIGHEST_LEVEL)
    }

    pub fn slot_length(&self) -> Nanos {
        self.slot
    }

    pub fn frame(&self, time: Nanos) -> u64 {
        time / (SLOTS * self.slot)
    }

    /// The start of this writer's slot in a frame.
    fn start(&self, writer: Side, frame: u64) -> Nanos {
        let digest = Sha256::new_with_prefix(self.key).chain_update([writer as u8]).chain_update(frame.to_ne_bytes());
        (frame * SLOTS + u64::from(digest.finalize()[0]) % SLOTS) * self.slot
    }

    pub fn is_in_slot(&self, writer: Side, time: Nanos) -> bool {
        time.wrapping_sub(self.start(writer, self.frame(time))) < self.slot
    }

    /// The start of this writer's first slot from `now` on, after it has let `skipped` of them pass.
    pub fn next_start(&self, writer: Side, now: Nanos, skipped: u64) -> Nanos {
        let frame = self.frame(now);
        self.start(writer, frame + u64::from(self.start(writer, frame) < now) + skipped)
    }
}

/// A sequential test of guesses that are right one time in four by chance. It is the logarithm of a likelihood ratio, in
/// fifths of a bit. By Ville's inequality, chance reaches `CONVINCED` at most once in 2<sup>40</sup> tests, however long.
#[derive(Clone, Copy, Debug, Default)]
pub(super) struct Score(i32);

impl Score {
    const HIT: i32 = 9;
    const MISS: i32 = -13;
    const CONVINCED: i32 = 5 * 40;
    const HOPELESS: i32 = 8 * Self::MISS;

    pub fn add(&mut self, is_hit: bool) {
        if !self.is_convincing() {
            self.0 += if is_hit { Self::HIT } else { Self::MISS };
        }
    }

    pub fn is_convincing(self) -> bool {
        self.0 >= Self::CONVINCED
    }

    pub fn is_hopeless(self) -> bool {
        self.0 <= Self::HOPELESS
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Whether a reader with one schedule comes to believe a writer with another, whose bytes take this long.
    fn convinces(reader: (Schedule, Side), writer: (Schedule, Side), delay: Nanos) -> bool {
        let (mut score, mut now) = (Score::default(), 1 << 60);
        while !score.is_convincing() && !score.is_hopeless() {
            let arrival = writer.0.next_start(writer.1, now, 0) + delay;
            score.add(reader.0.is_in_slot(reader.1, arrival));
            now = arrival + SLOTS * reader.0.slot_length();
        }
        score.is_convincing()
    }

    fn schedule(seed: u16) -> Schedule {
        Schedule::new(Sha256::digest(seed.to_ne_bytes()).into(), 0)
    }

    #[test]
    fn only_a_prompt_writer_with_the_same_key_and_side_convinces() {
        for seed in 0..200 {
            let reader = (schedule(seed), Side::Caller);
            assert!(convinces(reader, reader, 0) && convinces(reader, reader, SHORTEST_SLOT - 1));
            assert!(!convinces(reader, reader, SHORTEST_SLOT) && !convinces(reader, reader, 1_000_000));
            assert!(!convinces(reader, (schedule(seed + 1), Side::Caller), 0));
            assert!(!convinces(reader, (schedule(seed), Side::Listener), 0));
        }
    }

    #[test]
    fn guessing_loses_on_average_as_the_inequality_needs() {
        let (ratio, chance) = (|fifths: i32| (f64::from(fifths) / 5.0).exp2(), 1.0 / SLOTS as f64);
        assert!(chance * ratio(Score::HIT) + (1.0 - chance) * ratio(Score::MISS) <= 1.0);
    }

    #[test]
    fn a_writer_waits_less_than_two_frames_and_one_more_for_each_skip() {
        let (schedule, frame) = (schedule(1), SLOTS * SHORTEST_SLOT);
        for (now, skipped) in (1 << 60..).step_by(5_003).zip((0..SLOTS).cycle()).take(1000) {
            let start = schedule.next_start(Side::Listener, now, skipped);
            assert!((now..now + (2 + skipped) * frame).contains(&start) && schedule.is_in_slot(Side::Listener, start));
        }
    }
}
