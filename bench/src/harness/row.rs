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
    /// Bytes that crossed the loopback device, for each unit of work.
    pub kernel_bytes: f64,
    /// Whether the library was seen in the process. Only rows with `Proof::Preloaded` look.
    pub preloaded: bool,
}

pub type Round = BTreeMap<Side, Sample>;

/// A bound on tollfree's value, relative to the baseline's in the same round.
#[derive(Clone, Copy)]
pub enum Target {
    TimesAtLeast(f64),
    /// As `TimesAtLeast`, and the p99 is no worse than the kernel's.
    TimesAtLeastWithP99(f64),
    TimesAtMost(f64),
    AddsAtMost(f64),
}

/// What shows that a launched run measured what the row says. Every round must show it.
#[derive(Clone, Copy)]
pub enum Proof {
    /// At most this share of the plain run's loopback bytes is left.
    LeavesKernel(f64),
    StaysInKernel,
    Preloaded,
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
    /// One figure for each round: a ratio or a difference.
    pub fn scores(self, rounds: &[Round]) -> impl Iterator<Item = f64> {
        rounds.iter().map(move |round| {
            let baseline = round.get(&Side::Reference).unwrap_or(&round[&Side::Kernel]).value;
            match self {
                Self::TimesAtLeast(_) | Self::TimesAtLeastWithP99(_) | Self::TimesAtMost(_) => {
                    round[&Side::Tollfree].value / baseline
                }
                Self::AddsAtMost(_) => round[&Side::Tollfree].value - baseline,
            }
        })
    }

    pub fn is_met(self, rounds: &[Round]) -> bool {
        stats::median(self.scores(rounds)).is_some_and(|score| match self {
            Self::TimesAtLeast(bound) => score >= bound,
            Self::TimesAtLeastWithP99(bound) => score >= bound && keeps_p99(rounds),
            Self::TimesAtMost(bound) | Self::AddsAtMost(bound) => score <= bound,
        })
    }
}

fn keeps_p99(rounds: &[Round]) -> bool {
    let ratio = |round: &Round| Some(round[&Side::Tollfree].p99_us? / round[&Side::Kernel].p99_us?);
    stats::median(rounds.iter().filter_map(ratio)).is_some_and(|ratio| ratio <= 1.0)
}

impl Proof {
    pub fn holds(self, rounds: &[Round]) -> bool {
        match self {
            Self::LeavesKernel(limit) => kernel_shares(rounds).all(|share| share <= limit),
            // Not 1: the number of bare acknowledgements depends on timing.
            Self::StaysInKernel => kernel_shares(rounds).all(|share| share >= 0.8),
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
    use super::*;

    fn round(kernel: f64, tollfree: f64) -> Round {
        let sample = |value| Sample { value, kernel_bytes: value, ..Sample::default() };
        [(Side::Kernel, sample(kernel)), (Side::Tollfree, sample(tollfree))].into()
    }

    #[test]
    fn the_score_is_the_median_of_ratios_not_the_ratio_of_medians() {
        let rounds = [round(1.0, 3.0), round(10.0, 10.0), round(20.0, 60.0)];
        assert!(Target::TimesAtLeast(3.0).is_met(&rounds));
        assert!(!Target::TimesAtMost(2.9).is_met(&rounds));
        assert!(Target::AddsAtMost(2.0).is_met(&rounds));
    }

    #[test]
    fn a_worse_or_missing_p99_misses_a_target_that_includes_it() {
        let is_met = |p99_us| {
            let mut round = round(1.0, 3.0);
            round.entry(Side::Kernel).and_modify(|sample| sample.p99_us = Some(10.0));
            round.entry(Side::Tollfree).and_modify(|sample| sample.p99_us = p99_us);
            Target::TimesAtLeastWithP99(3.0).is_met(&[round])
        };
        assert_eq!([Some(10.0), Some(10.1), None].map(is_met), [true, false, false]);
    }

    #[test]
    fn a_reference_replaces_the_kernel_as_the_baseline() {
        let mut round = round(100.0, 3.0);
        round.insert(Side::Reference, Sample { value: 1.0, ..Sample::default() });
        assert!(!Target::TimesAtMost(2.0).is_met(&[round]));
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
