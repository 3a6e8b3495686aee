//! The seeded generator behind every choice.

use std::cell::Cell;

/// SplitMix64.
pub struct Random(Cell<u64>);

impl Random {
    pub fn new(seed: u64) -> Self {
        Self(Cell::new(seed))
    }

    pub fn next(&self) -> u64 {
        self.0.set(self.0.get().wrapping_add(0x9e37_79b9_7f4a_7c15));
        let mix = |value: u64, shift: u32, factor: u64| (value ^ value >> shift).wrapping_mul(factor);
        mix(mix(mix(self.0.get(), 30, 0xbf58_476d_1ce4_e5b9), 27, 0x94d0_49bb_1331_11eb), 31, 1)
    }

    pub fn below(&self, limit: usize) -> usize {
        (((self.next() >> 32) * limit as u64) >> 32) as usize
    }

    pub fn one_in(&self, odds: usize) -> bool {
        self.below(odds) == 0
    }

    pub fn pick<T: Copy>(&self, choices: &[T]) -> T {
        choices[self.below(choices.len())]
    }

    /// A number from 1 to `most`. Each power of two is about as likely as the next.
    pub fn up_to(&self, most: u64) -> u64 {
        1 + self.next() % (most >> self.below(most.ilog2() as usize + 1))
    }
}
