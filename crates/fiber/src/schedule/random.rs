//! Seeded random order. The generator, SplitMix64, is written out so that no update can change what a seed means.

use std::time::Duration;

use crate::schedule::policy::Policy;
use crate::schedule::table::entry;

pub struct Random {
    state: u64,
    ready: Vec<usize>,
    /// Where each fiber is in `ready`.
    places: Vec<Option<usize>>,
}

impl Random {
    pub fn new(seed: u64, client: usize) -> Self {
        Self { state: seed ^ mix(client as u64), ready: Vec::new(), places: Vec::new() }
    }
}

fn mix(word: u64) -> u64 {
    let word = (word ^ word >> 30).wrapping_mul(0xbf58_476d_1ce4_e5b9);
    let word = (word ^ word >> 27).wrapping_mul(0x94d0_49bb_1331_11eb);
    word ^ word >> 31
}

impl Policy for Random {
    fn ready(&mut self, fiber: usize) {
        *entry(&mut self.places, fiber) = Some(self.ready.len());
        self.ready.push(fiber);
    }

    fn pick(&mut self) -> Option<usize> {
        // A turn with no choice draws nothing, so a lone fiber's sleeps and calls do not disturb what follows.
        if self.ready.len() > 1 {
            self.state = self.state.wrapping_add(0x9e37_79b9_7f4a_7c15);
        }
        let place = (u128::from(mix(self.state)) * self.ready.len() as u128) >> 64;
        self.ready.get(place as usize).copied()
    }

    fn stopped(&mut self, fiber: usize, _ran: Duration, _ended: bool) {
        let Some(place) = self.places[fiber].take() else { return };
        self.ready.swap_remove(place);
        if let Some(&moved) = self.ready.get(place) {
            self.places[moved] = Some(place);
        }
    }
}
