//! When a link's connections take the gateway, as a pure function of what was measured.
//!
//! Over a provider that enters the kernel, a message costs about what one write of a program's would, and the gateways add
//! work of their own. So connections gain only while each message holds several of their writes. Nothing shows that
//! beforehand. Once enough busy connections wait, the leader tries them, and returns them all if the messages stay thin.
//! Each trial that fails doubles the rest before the next.

use tollfree_sys::clock::{MILLI, Nanos, SECOND};

/// Connections gain from about this many pieces in a message.
const BREAK_EVEN: u64 = 8;
/// A trial takes this many connections. They are seldom all in one message.
pub const QUORUM: usize = 16;
/// Longer writes lose more by the gateways' copies than they save in crossings.
pub const LONGEST_WRITE: u64 = 8 << 10;
/// Connections take a moment to move, during which the messages are thin anyway.
const GRACE: Nanos = 200 * MILLI;
/// A trial fails after so many thin periods in a row.
const MOST_THIN_PERIODS: u8 = 3;
const FIRST_REST: Nanos = 4 * SECOND;
const LONGEST_REST: Nanos = 128 * SECOND;

/// What a link did during one period.
#[derive(Clone, Copy, Debug, Default)]
pub struct Period {
    pub pieces: u64,
    pub messages: u64,
    /// The connections that it carries at the period's end, and those whose two ends wait.
    pub carried: usize,
    pub paired: usize,
}

/// The leader's view of one link.
#[derive(Clone, Copy, Debug, Default)]
pub struct Trial {
    state: State,
    /// How long the last rest was.
    rest: Nanos,
}

#[derive(Clone, Copy, Debug)]
enum State {
    RestingUntil(Nanos),
    Carrying { since: Nanos, thin_periods: u8 },
}

impl Default for State {
    fn default() -> Self {
        Self::RestingUntil(0)
    }
}

impl Trial {
    /// Whether connections are to take the link now.
    pub fn is_carrying(&self) -> bool {
        matches!(self.state, State::Carrying { .. })
    }

    /// Takes in a period that has just ended.
    pub fn judge(&mut self, period: Period, now: Nanos) {
        let is_thin = period.pieces < BREAK_EVEN * period.messages;
        self.state = match self.state {
            State::RestingUntil(time) if now >= time && period.paired >= QUORUM => {
                State::Carrying { since: now, thin_periods: 0 }
            }
            State::RestingUntil(_) => self.state,
            State::Carrying { since, .. } if now < since + GRACE => self.state,
            State::Carrying { .. } if period.carried + period.paired == 0 => State::RestingUntil(now),
            State::Carrying { .. } if period.messages == 0 => self.state,
            State::Carrying { since, .. } if !is_thin => State::Carrying { since, thin_periods: 0 },
            State::Carrying { since, thin_periods } if thin_periods + 1 < MOST_THIN_PERIODS => {
                State::Carrying { since, thin_periods: thin_periods + 1 }
            }
            State::Carrying { since, .. } => {
                // A load that has gained for a while and then changed is no failed trial.
                self.rest = if now - since > FIRST_REST { 0 } else { (2 * self.rest).clamp(FIRST_REST, LONGEST_REST) };
                State::RestingUntil(now + self.rest)
            }
        };
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const PERIOD: Nanos = 100 * MILLI;

    /// For which of so many periods these connections are carried, if a message then holds this many pieces.
    fn run(trial: &mut Trial, periods: std::ops::Range<u64>, connections: usize, pieces: u64) -> Vec<u64> {
        let is_carried = |&number: &u64| {
            let period = match trial.is_carrying() {
                true => Period { pieces: 1000 * pieces, messages: 1000, carried: connections, paired: 0 },
                false => Period { paired: connections, ..Period::default() },
            };
            trial.judge(period, number * PERIOD);
            trial.is_carrying()
        };
        periods.filter(is_carried).collect()
    }

    #[test]
    fn a_few_connections_are_never_tried() {
        assert_eq!(run(&mut Trial::default(), 0..1000, QUORUM - 1, 100), []);
    }

    #[test]
    fn connections_that_share_their_messages_stay() {
        assert_eq!(run(&mut Trial::default(), 0..1000, 50, BREAK_EVEN).len(), 1000);
    }

    #[test]
    fn many_that_do_not_are_tried_ever_more_seldom() {
        let carried = run(&mut Trial::default(), 0..36_000, 500, BREAK_EVEN - 1);
        assert_eq!(carried[..9], [0, 1, 2, 3, 44, 45, 46, 47, 128]);
        assert!(carried.len() < 36_000 / 200, "{} periods of an hour", carried.len());
    }

    #[test]
    fn a_load_that_thins_out_is_returned_and_taken_again_when_it_comes_back() {
        let mut trial = Trial::default();
        run(&mut trial, 0..100, 50, 50);
        assert_eq!(run(&mut trial, 100..200, 2, 1), [100, 101]);
        assert_eq!(run(&mut trial, 200..300, 50, 50).len(), 100);
    }
}
