//! One comparison, and how its rounds are judged.

use std::collections::BTreeMap;

use anyhow::Result;
use serde::{Deserialize, Serialize};

use super::{Setup, stats};

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Side {
    /// Without tollfree; on loopback TCP where there are sockets.
    Kernel,
    /// Without tollfree, on a Unix socket.
    Unix,
    /// What the row is judged against instead of `Kernel`, if it has this side.
    Reference,
    Tollfree,
}

/// What one run showed.
#[derive(Clone, Copy, Debug, Default, Serialize, Deserialize)]
pub struct Sample {
    /// In the row's unit.
    pub value: f64,
    pub p99_us: Option<f64>,
    /// The whole machine's CPU time for each unit of work.
    pub cpu_us: Option<f64>,
    /// Bytes that crossed the loopback device, for each unit of work.
    pub kernel_bytes: f64,
    /// Whether the library was seen in the process. Only rows with `Proof::Preloaded` look.
    pub preloaded: bool,
    /// Whether the two CPUs shared a cache just before the run. A virtual machine's host can change that at any time.
    pub shared_cache: bool,
}

pub type Round = BTreeMap<Side, Sample>;

/// The p99 of any row that has one may be this many times the kernel's.
const P99_BOUND: f64 = 1.2;

/// A bound on tollfree's value, relative to the baseline's in the same round.
#[derive(Clone, Copy)]
pub enum Target {
    TimesAtLeast(f64),
    /// As `TimesAtLeast`, and the p99 is no worse than the kernel's.
    TimesAtLeastWithP99(f64),
    /// As `TimesAtLeast`, and the second figure bounds it against the Unix socket.
    TimesAtLeastAndUnix(f64, f64),
    TimesAtMost(f64),
    AddsAtMost(f64),
    /// Whatever the baseline's is.
    AtMost(f64),
    /// The two sides are the same.
    Control,
}

/// The variants go from the worst to the best.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Outcome {
    Missed,
    /// The result is nearer to its bound than the baseline is to itself.
    WithinNoise,
    Met,
}

impl Outcome {
    /// `margin` is by what share of its bound a result is on the right side.
    fn of(margin: Option<f64>, noise: f64) -> Self {
        match margin {
            Some(margin) if margin >= noise => Self::Met,
            Some(margin) if margin > -noise => Self::WithinNoise,
            _ => Self::Missed,
        }
    }
}

/// What shows that a launched run measured what the row says. Every round must show it.
#[derive(Clone, Copy)]
pub enum Proof {
    /// At most this share of the plain run's loopback bytes is left.
    LeavesKernel(f64),
    StaysInKernel,
    Preloaded,
    /// The product chooses, and the report shows how much stayed in the kernel.
    Either,
}

pub type Measure = Box<dyn Fn(&Setup, Side) -> Result<Sample>>;

pub struct Row {
    pub name: String,
    pub work: String,
    pub unit: &'static str,
    pub sides: &'static [Side],
    pub target: Target,
    pub proof: Proof,
    pub measure: Measure,
}

impl Target {
    /// One figure for each round: a ratio, a difference or the value itself.
    pub fn scores<'a>(self, rounds: impl IntoIterator<Item = &'a Round>) -> impl Iterator<Item = f64> {
        rounds.into_iter().map(move |round| {
            let baseline = round.get(&Side::Reference).unwrap_or(&round[&Side::Kernel]).value;
            match self {
                Self::AddsAtMost(_) => round[&Side::Tollfree].value - baseline,
                Self::AtMost(_) => round[&Side::Tollfree].value,
                _ => round[&Side::Tollfree].value / baseline,
            }
        })
    }

    /// Judges the median. `noise` is a share.
    pub fn outcome(self, rounds: &[Round], noise: f64) -> Outcome {
        let score = stats::median(self.scores(rounds));
        let at_least = |score: Option<f64>, bound| Outcome::of(score.map(|score| score / bound - 1.0), noise);
        match self {
            Self::TimesAtLeast(bound) | Self::TimesAtLeastWithP99(bound) => at_least(score, bound),
            Self::TimesAtLeastAndUnix(bound, unix) => at_least(score, bound).min(at_least(over_unix(rounds), unix)),
            Self::TimesAtMost(bound) | Self::AddsAtMost(bound) => {
                Outcome::of(score.map(|score| 1.0 - score / bound), noise)
            }
            Self::AtMost(bound) => Outcome::of(score.map(|score| 1.0 - score / bound), 0.0),
            Self::Control => Outcome::Met,
        }
    }

    /// The same for the p99.
    pub fn p99_outcome(self, rounds: &[Round], noise: f64) -> Outcome {
        match (self, p99_ratio(rounds)) {
            (Self::TimesAtLeastWithP99(_), ratio) => Outcome::of(ratio.map(|ratio| 1.0 - ratio), noise),
            (_, Some(ratio)) => Outcome::of(Some(1.0 - ratio / P99_BOUND), noise),
            (_, None) => Outcome::Met,
        }
    }
}

/// tollfree's p99 over the kernel's.
pub fn p99_ratio(rounds: &[Round]) -> Option<f64> {
    let ratio = |round: &Round| Some(round[&Side::Tollfree].p99_us? / round[&Side::Kernel].p99_us?);
    stats::median(rounds.iter().filter_map(ratio))
}

/// tollfree's value over the Unix socket's.
pub fn over_unix(rounds: &[Round]) -> Option<f64> {
    stats::median(rounds.iter().filter_map(|round| Some(round[&Side::Tollfree].value / round.get(&Side::Unix)?.value)))
}

/// How far two equal things appear to differ, as a share, from rounds whose sides were the same: the median distance.
pub fn noise(rounds: &[Round]) -> f64 {
    stats::median(Target::Control.scores(rounds).map(|ratio| (ratio - 1.0).abs())).unwrap_or(0.0)
}

impl Proof {
    pub fn holds(self, rounds: &[Round]) -> bool {
        match self {
            Self::LeavesKernel(limit) => kernel_shares(rounds).all(|share| share <= limit),
            // Not 1: the number of bare acknowledgements depends on timing.
            Self::StaysInKernel => kernel_shares(rounds).all(|share| share >= 0.8),
            Self::Either => true,
            Self::Preloaded => rounds.iter().all(|round| round[&Side::Tollfree].preloaded),
        }
    }
}

/// Each launched run's loopback bytes for a unit of work, as a share of the plain run's.
pub fn kernel_shares(rounds: &[Round]) -> impl Iterator<Item = f64> {
    rounds.iter().map(|round| {
        let reference = round.get(&Side::Reference).map_or(0.0, |sample| sample.kernel_bytes);
        round[&Side::Tollfree].kernel_bytes.max(reference) / round[&Side::Kernel].kernel_bytes
    })
}

#[cfg(test)]
mod tests {
    use super::Outcome::{Met, Missed, WithinNoise};
    use super::*;

    fn round(kernel: f64, tollfree: f64) -> Round {
        let sample = |value| Sample { value, kernel_bytes: value, ..Sample::default() };
        [(Side::Kernel, sample(kernel)), (Side::Tollfree, sample(tollfree))].into()
    }

    #[test]
    fn the_score_is_the_median_of_ratios_not_the_ratio_of_medians() {
        let rounds = [round(1.0, 3.0), round(10.0, 10.0), round(20.0, 60.0)];
        let targets = [Target::TimesAtLeast(3.0), Target::TimesAtMost(2.9), Target::AddsAtMost(2.0)];
        assert_eq!(targets.map(|target| target.outcome(&rounds, 0.0)), [Met, Missed, Met]);
    }

    #[test]
    fn no_verdict_is_finer_than_the_noise() {
        let noise = noise(&[round(100.0, 103.0), round(100.0, 96.0), round(100.0, 110.0)]);
        let outcome = |value| Target::TimesAtLeast(1.0).outcome(&[round(100.0, value)], noise);
        assert_eq!([95.0, 97.0, 103.0, 105.0].map(outcome), [Missed, WithinNoise, WithinNoise, Met]);
    }

    #[test]
    fn a_second_bound_holds_against_the_unix_socket() {
        let mut round = round(1.0, 3.0);
        round.insert(Side::Unix, Sample { value: 2.0, ..Sample::default() });
        let outcome = |unix| Target::TimesAtLeastAndUnix(2.0, unix).outcome(std::slice::from_ref(&round), 0.0);
        assert_eq!([1.5, 1.6].map(outcome), [Met, Missed]);
    }

    #[test]
    fn every_p99_has_a_bound_and_a_target_can_tighten_it() {
        let outcomes = |target: Target| {
            [Some(10.0), Some(10.1), Some(12.1), None].map(|p99_us| {
                let mut round = round(1.0, 3.0);
                round.entry(Side::Kernel).and_modify(|sample| sample.p99_us = Some(10.0));
                round.entry(Side::Tollfree).and_modify(|sample| sample.p99_us = p99_us);
                target.p99_outcome(&[round], 0.0)
            })
        };
        assert_eq!(outcomes(Target::TimesAtLeastWithP99(3.0)), [Met, Missed, Missed, Missed]);
        assert_eq!(outcomes(Target::TimesAtLeast(3.0)), [Met, Met, Missed, Met]);
    }

    #[test]
    fn a_reference_replaces_the_kernel_as_the_baseline() {
        let mut round = round(100.0, 3.0);
        round.insert(Side::Reference, Sample { value: 1.0, ..Sample::default() });
        assert_eq!(Target::TimesAtMost(2.0).outcome(&[round], 0.0), Missed);
    }

    #[test]
    fn one_round_in_the_kernel_fails_the_proof() {
        assert!(Proof::LeavesKernel(0.1).holds(&[round(100.0, 1.0)]));
        assert!(!Proof::LeavesKernel(0.1).holds(&[round(100.0, 1.0), round(100.0, 1.0), round(100.0, 99.0)]));
    }

    #[test]
    fn a_counter_that_never_moves_proves_nothing() {
        assert!(!Proof::LeavesKernel(0.1).holds(&[round(0.0, 0.0)]));
        assert!(!Proof::StaysInKernel.holds(&[round(0.0, 0.0)]));
    }
}
