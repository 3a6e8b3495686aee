//! After how many calls a connection is busy, by how long earlier ones to the same listener have lasted.
//!
//! A promotion costs about as much as [`USUAL`] calls save. So a connection that will make more should be promoted at once,
//! and one that will make fewer never. Each end guesses for itself, and the handshake waits for the later one.

use core::sync::atomic::AtomicU8;
use core::sync::atomic::Ordering::Relaxed;

use crate::connection::Connection;
use crate::discovery;
use crate::env::Env;
use crate::state::Forecast;

/// The calls after which a handshake begins, unless the last connections were long: they made this many.
const USUAL: u32 = 128;
/// Otherwise it begins after this many, and is over by the sixteenth.
const EARLY: u32 = 8;

/// By a hash of the listener's address. Relaxed: they order nothing, and an update that is lost only spoils a guess.
static SCORES: [AtomicU8; 256] = [const { AtomicU8::new(0) }; 256];

/// How many short connections in a row it takes to stop expecting long ones.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
struct Score(u8);

impl Score {
    fn busy_after(self) -> u32 {
        if self.0 > 0 { EARLY } else { USUAL }
    }

    /// Takes in a connection that has ended after this many calls, or has become long. So no more promotions are wasted
    /// than there are long connections.
    fn after(self, calls: u32) -> Self {
        Self(if calls < USUAL { self.0.saturating_sub(1) } else { (self.0 + 1).min(2) })
    }
}

impl<E: Env> Connection<'_, E> {
    /// How many calls make it busy.
    pub(crate) fn busy_after(&mut self) -> u32 {
        if let Some(chosen) = self.env.settings().promote_after {
            return chosen;
        }
        if self.shared.forecast.busy_after.is_none() && self.shared.calls >= EARLY {
            let place = discovery::hash_listener(self.borrow_socket(), self.shared.role);
            let busy_after = Score(SCORES[usize::from(place)].load(Relaxed)).busy_after();
            self.shared.forecast = Forecast { busy_after: Some(busy_after as u16), place: Some(place) };
        }
        self.shared.forecast.busy_after.map_or(USUAL, u32::from)
    }

    /// Counts a read or a write, by either route.
    #[inline(always)]
    pub(crate) fn count_call(&mut self) {
        self.shared.calls = self.shared.calls.wrapping_add(1);
        if self.shared.calls == USUAL {
            self.record_length();
        }
    }

    /// Counts the connection in its listener's score, once.
    #[cold]
    pub(crate) fn record_length(&mut self) {
        if let Some(score) = self.shared.forecast.place.take().map(|place| &SCORES[usize::from(place)]) {
            score.store(Score(score.load(Relaxed)).after(self.shared.calls).0, Relaxed);
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn threshold_after(lengths: &[u32]) -> u32 {
        lengths.iter().fold(Score(0), |score, &calls| score.after(calls)).busy_after()
    }

    #[test]
    fn a_long_connection_has_the_next_promoted_early() {
        assert_eq!(
            [&[][..], &[USUAL - 1], &[USUAL], &[20, 20, 20, 1000]].map(threshold_after),
            [USUAL, USUAL, EARLY, EARLY]
        );
    }

    #[test]
    fn at_most_two_short_connections_undo_that() {
        assert_eq!(
            [&[1000, 20][..], &[1000, 1000, 20], &[1000, 1000, 1000, 20, 20]].map(threshold_after),
            [USUAL, EARLY, USUAL]
        );
    }
}
