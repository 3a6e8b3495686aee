//! The figures that a run has found, by row, for `--record` to keep.

use std::collections::BTreeMap;
use std::sync::Mutex;

use super::row::{Round, Row, Sample, Side};
use super::stats::{median, quantile};

/// A row's figures, by name.
pub type Figures = BTreeMap<String, f64>;

static NOTES: Mutex<Vec<(String, Figures)>> = Mutex::new(Vec::new());

/// Notes how many times as fast as its peer tollfree was in each round, and perhaps its own time or rate.
pub fn gain(row: &str, gains: impl IntoIterator<Item = f64>, own: Option<f64>) {
    let gains = Vec::from_iter(gains);
    let at = |share| quantile(gains.iter().copied(), share);
    note(row, figures([("ratio", at(0.5)), ("least", at(0.0)), ("most", at(1.0)), ("tollfree", own)]));
}

/// Notes the medians of a row that has the kernel as its baseline.
pub fn rounds(row: &Row, rounds: &[Round]) {
    note(&row.name, medians(rounds, row.proof.holds(rounds)));
}

/// All that has been noted since the last call.
pub fn take() -> Vec<(String, Figures)> {
    std::mem::take(&mut NOTES.lock().unwrap())
}

fn note(row: &str, figures: Figures) {
    NOTES.lock().unwrap().push((row.into(), figures));
}

fn medians(rounds: &[Round], is_proven: bool) -> Figures {
    let middle = |side, part: fn(&Sample) -> Option<f64>| median(rounds.iter().filter_map(|it| part(it.get(&side)?)));
    figures([
        ("kernel", middle(Side::Kernel, |it| Some(it.value))),
        ("unix", middle(Side::Unix, |it| Some(it.value))),
        ("tollfree", middle(Side::Tollfree, |it| Some(it.value))),
        ("kernel_p99", middle(Side::Kernel, |it| it.p99_us)),
        ("tollfree_p99", middle(Side::Tollfree, |it| it.p99_us)),
        ("ratio", median(rounds.iter().map(|it| it[&Side::Tollfree].value / it[&Side::Kernel].value))),
        ("unproven", (!is_proven).then_some(1.0)),
    ])
}

/// Keeps those that are numbers, to three decimal places.
fn figures<const N: usize>(all: [(&str, Option<f64>); N]) -> Figures {
    let keep = |(name, value): (&str, Option<f64>)| {
        Some((name.to_owned(), (value.filter(|it| it.is_finite())? * 1e3).round() / 1e3))
    };
    all.into_iter().filter_map(keep).collect()
}

#[test]
fn a_row_is_noted_by_its_medians_and_its_proof() {
    let sample = |value| Sample { value, ..Sample::default() };
    let round = |(kernel, tollfree)| Round::from([(Side::Kernel, sample(kernel)), (Side::Tollfree, sample(tollfree))]);
    let json = |rounds: &[Round], is_proven| serde_json::to_string(&medians(rounds, is_proven)).unwrap();
    let rounds = [(1.0, 3.0), (10.0, 10.0), (20.0, 60.0)].map(round);
    assert_eq!(json(&rounds, true), r#"{"kernel":10.0,"ratio":3.0,"tollfree":10.0}"#);
    assert_eq!(json(&[round((0.0, 1.0 / 3.0))], false), r#"{"kernel":0.0,"tollfree":0.333,"unproven":1.0}"#);
}
