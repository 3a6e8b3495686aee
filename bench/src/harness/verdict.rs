//! Judging a target by the median of its rounds.

use std::fmt::Write;

use super::{figure, stats};

pub enum Bound {
    AtLeast(f64),
    AtMost(f64),
}

pub struct Verdict {
    pub what: String,
    /// One for each round.
    pub scores: Vec<f64>,
    pub bound: Bound,
}

impl Verdict {
    fn quantile(&self, share: f64) -> f64 {
        stats::quantile(self.scores.iter().copied(), share).unwrap_or(f64::NAN)
    }

    pub fn is_met(&self) -> bool {
        match self.bound {
            Bound::AtLeast(bound) => self.quantile(0.5) >= bound,
            Bound::AtMost(bound) => self.quantile(0.5) <= bound,
        }
    }
}

pub fn table(verdicts: &[Verdict]) -> String {
    let mut table = "| what | result (range) | target | verdict |\n|---|--:|--:|---|\n".to_owned();
    for verdict in verdicts {
        let [median, least, most] = [0.5, 0.0, 1.0].map(|share| figure(verdict.quantile(share)));
        let target = match verdict.bound {
            Bound::AtLeast(bound) => format!("≥ {bound}"),
            Bound::AtMost(bound) => format!("≤ {bound}"),
        };
        let word = if verdict.is_met() { "met" } else { "**MISSED**" };
        let _ = writeln!(table, "| {} | **{median}** ({least} to {most}) | {target} | {word} |", verdict.what);
    }
    table
}

#[test]
fn the_median_decides_and_no_rounds_meet_nothing() {
    let met = |scores: &[f64], bound| Verdict { what: String::new(), scores: scores.into(), bound }.is_met();
    assert!(met(&[1.0, 3.0, 3.5], Bound::AtLeast(3.0)));
    assert!(!met(&[1.0, 3.0, 3.5], Bound::AtMost(2.9)));
    assert!(!met(&[], Bound::AtMost(1.0)));
}
