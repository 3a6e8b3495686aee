//! Results as Markdown.

use super::row::{Proof, Round, Row, Side, Target, kernel_shares};
use super::stats::{median, quantile};

pub const HEAD: &str = "\
| row | work | unit | kernel | Unix socket | reference | tollfree | result (range) | target | proof | verdict |
|---|---|---|--:|--:|--:|--:|--:|--:|---|---|
";

/// One line of the table that starts with `HEAD`.
pub fn line(row: &Row, rounds: &[Round]) -> String {
    let sides = [Side::Kernel, Side::Unix, Side::Reference, Side::Tollfree].map(|side| cell(rounds, side)).join(" | ");
    let score = |share| relative(row.target, quantile(row.target.scores(rounds), share).unwrap_or(f64::NAN));
    let result = format!("**{}** ({} to {})", score(0.5), score(0.0), score(1.0));
    let target = match row.target {
        Target::TimesAtLeast(bound) => format!("≥ {bound}x"),
        Target::TimesAtLeastWithP99(bound) => format!("≥ {bound}x, p99 no worse"),
        Target::TimesAtMost(bound) => format!("≤ {bound}x"),
        Target::AddsAtMost(bound) => format!("≤ +{bound}"),
    };
    let verdict = match (row.proof.holds(rounds), row.target.is_met(rounds)) {
        (false, _) => "**PROOF FAILED**",
        (true, false) => "**MISSED**",
        (true, true) => "met",
    };
    let proof = proof(row.proof, rounds);
    format!("| {} | {} | {} | {sides} | {result} | {target} | {proof} | {verdict} |\n", row.name, row.work, row.unit)
}

/// One round, for someone who is watching.
pub fn progress(row: &Row, round: &Round) -> String {
    let rounds = std::slice::from_ref(round);
    let sides: Vec<_> = round.keys().map(|&side| format!("{side:?} {}", cell(rounds, side))).collect();
    format!("{} {}; {}", sides.join(", "), row.unit, proof(row.proof, rounds))
}

fn cell(rounds: &[Round], side: Side) -> String {
    let samples = || rounds.iter().filter_map(|round| round.get(&side));
    let value = median(samples().map(|sample| sample.value)).map(figure);
    let p99 = median(samples().filter_map(|sample| sample.p99_us)).map(|p99| format!(" (p99 {} µs)", figure(p99)));
    value.unwrap_or_default() + &p99.unwrap_or_default()
}

fn proof(proof: Proof, rounds: &[Round]) -> String {
    let percent = |share| 100.0 * quantile(kernel_shares(rounds), share).unwrap_or(f64::NAN);
    match proof {
        Proof::LeavesKernel(_) => format!("{:.1}% of bytes in the kernel", percent(1.0)),
        Proof::StaysInKernel => format!("meant to stay in the kernel: {:.0}% did", percent(0.0)),
        Proof::Preloaded if proof.holds(rounds) => "no socket; library loaded".into(),
        Proof::Preloaded => "library not loaded".into(),
    }
}

fn relative(target: Target, score: f64) -> String {
    match target {
        Target::AddsAtMost(_) => format!("{}{}", if score < 0.0 { "" } else { "+" }, figure(score)),
        Target::TimesAtLeast(_) | Target::TimesAtLeastWithP99(_) | Target::TimesAtMost(_) => {
            format!("{}x", figure(score))
        }
    }
}

/// About three significant digits, with commas between thousands.
pub fn figure(value: f64) -> String {
    match value.abs() {
        ..10.0 => format!("{value:.2}"),
        10.0..100.0 => format!("{value:.1}"),
        _ => {
            let mut text = format!("{value:.0}");
            let first = usize::from(value < 0.0) + 1;
            (first..text.len()).rev().skip(2).step_by(3).for_each(|at| text.insert(at, ','));
            text
        }
    }
}

#[test]
pub fn figures_are_rounded_and_grouped() {
    let figures = [0.951, 12.34, 999.0, 999.6, -123_456.0, 1_234_567.0].map(figure);
    assert_eq!(figures, ["0.95", "12.3", "999", "1,000", "-123,456", "1,234,567"]);
}
