//! Measures several servers in turn, round after round.

use std::collections::BTreeMap;

use anyhow::{Context, Result};

use super::server::{Contender, Server};
use crate::harness::Setup;
use crate::harness::stats::median;

pub struct Rounds<T>(Vec<BTreeMap<Contender, T>>);

impl<T> Rounds<T> {
    /// Each run has a fresh server. The order reverses every round, so that drift favours nobody.
    pub fn run(
        setup: &Setup,
        count: usize,
        contenders: &[Contender],
        measure: impl Fn(&Server) -> Result<T>,
    ) -> Result<Self> {
        let mut order = contenders.to_vec();
        let run = |&contender: &Contender| {
            Ok((contender, contender.start(setup).and_then(|server| measure(&server)).context(contender.name())?))
        };
        let round = |_| {
            order.reverse();
            order.iter().map(run).collect()
        };
        (0..count).map(round).collect::<Result<_>>().map(Self)
    }

    pub fn each(&self, contender: Contender, value: impl Fn(&T) -> f64) -> impl Iterator<Item = f64> {
        self.0.iter().map(move |round| value(&round[&contender]))
    }

    pub fn median(&self, contender: Contender, value: impl Fn(&T) -> f64) -> f64 {
        median(self.each(contender, value)).unwrap_or(f64::NAN)
    }

    /// The value of `one` over that of `other`, for each round.
    pub fn ratios(&self, one: Contender, other: Contender, value: impl Fn(&T) -> f64) -> Vec<f64> {
        self.0.iter().map(|round| value(&round[&one]) / value(&round[&other])).collect()
    }
}
