//! Weighted shares. Each set has a clock that advances by the length of its turns over its weight, and of the sets with
//! a ready fiber, the one whose clock is furthest behind runs next.

use std::collections::VecDeque;
use std::io;
use std::time::Duration;

use crate::schedule::policy::{Policy, Setting};
use crate::schedule::table::entry;

/// The most sets. A pick looks at every one.
pub const MOST_SHARES: usize = 256;

struct Share {
    /// How far a nanosecond moves its clock.
    pace: u64,
    clock: u128,
    ready: VecDeque<usize>,
}

pub struct Shares {
    sets: Vec<Share>,
    /// The index in `sets` of each fiber's set.
    share_by_fiber: Vec<usize>,
    /// The clock of the set that was last picked. One that has been idle starts from here, so it saves nothing up.
    present: u128,
}

impl Shares {
    pub fn new(weights: &[u32]) -> io::Result<Self> {
        if !(1..=MOST_SHARES).contains(&weights.len()) {
            return Err(invalid(format!("shares need 1 to {MOST_SHARES} weights, not {}", weights.len())));
        }
        if let Some(set) = weights.iter().position(|&weight| weight == 0) {
            return Err(invalid(format!("the weight of share {set} is zero")));
        }
        let set = |&weight| Share { pace: (1 << 48) / u64::from(weight), clock: 0, ready: VecDeque::new() };
        Ok(Self { sets: weights.iter().map(set).collect(), share_by_fiber: Vec::new(), present: 0 })
    }

    /// The fiber's set, with its clock brought up to the present.
    fn share_of(&mut self, fiber: usize) -> &mut Share {
        let set = &mut self.sets[self.share_by_fiber[fiber]];
        set.clock = set.clock.max(self.present);
        set
    }
}

impl Share {
    /// Even a fiber that the client ran unasked is the first here, since it had waited longest of all.
    fn take(&mut self, running: usize) {
        if self.ready.front() == Some(&running) {
            self.ready.pop_front();
        }
    }
}

impl Policy for Shares {
    fn spawned(&mut self, fiber: usize, parent: Option<usize>) {
        *entry(&mut self.share_by_fiber, fiber) = parent.map_or(0, |parent| self.share_by_fiber[parent]);
    }

    fn ready(&mut self, fiber: usize) {
        self.share_of(fiber).ready.push_back(fiber);
    }

    fn pick(&mut self) -> Option<usize> {
        let set = self.sets.iter().filter(|set| !set.ready.is_empty()).min_by_key(|set| set.clock)?;
        self.present = set.clock;
        set.ready.front().copied()
    }

    fn stopped(&mut self, fiber: usize, ran: Duration, _ended: bool) {
        let set = self.share_of(fiber);
        set.take(fiber);
        set.clock += ran.as_nanos() * u128::from(set.pace);
    }

    fn set(&mut self, fiber: usize, setting: Setting) -> io::Result<()> {
        let Setting::Share(set) = setting else { return Ok(()) };
        if set >= self.sets.len() {
            return Err(invalid(format!("there is no share {set}: the last is {}", self.sets.len() - 1)));
        }
        self.share_of(fiber).take(fiber);
        self.share_by_fiber[fiber] = set;
        Ok(())
    }
}

fn invalid(message: String) -> io::Error {
    io::Error::new(io::ErrorKind::InvalidInput, message)
}

#[cfg(test)]
mod tests {
    use super::*;

    /// A policy whose fibers are in these sets, with none ready.
    fn with_fibers(weights: &[u32], sets: &[usize]) -> Shares {
        let mut shares = Shares::new(weights).unwrap();
        for (fiber, &set) in sets.iter().enumerate() {
            shares.spawned(fiber, None);
            shares.set(fiber, Setting::Share(set)).unwrap();
        }
        shares
    }

    /// The microseconds that each fiber gets in that many turns, if it always yields after its own `length`.
    fn simulate<const N: usize>(shares: &mut Shares, length: [u64; N], turns: usize) -> [u64; N] {
        let mut got = [0; N];
        for _ in 0..turns {
            let fiber = shares.pick().unwrap();
            got[fiber] += length[fiber];
            shares.stopped(fiber, Duration::from_micros(length[fiber]), false);
            shares.ready(fiber);
        }
        got
    }

    #[test]
    fn time_follows_the_weights_whatever_the_number_of_fibers_and_the_length_of_turns() {
        let mut shares = with_fibers(&[4, 7, 1], &[0, 2, 2, 2]);
        (0..4).for_each(|fiber| shares.ready(fiber));
        let [heavy, light @ ..] = simulate(&mut shares, [3, 50, 50, 50], 100_000);
        assert!(heavy.abs_diff(4 * light.iter().sum::<u64>()) <= 4 * 50, "{heavy} against {light:?}");
        assert!(light[0].abs_diff(light[2]) <= 50);
    }

    #[test]
    fn an_idle_set_saves_nothing_up() {
        let mut shares = with_fibers(&[1, 1], &[0, 1]);
        shares.ready(0);
        simulate(&mut shares, [10, 10], 1000);
        shares.ready(1);
        let [busy, late] = simulate(&mut shares, [10, 10], 100);
        assert!(busy.abs_diff(late) <= 20, "{busy} against {late}");
    }
}
