//! Results as Markdown.

use super::row::{Outcome, Proof, Round, Row, Sample, Side, Target, kernel_shares, over_unix, p99_ratio};
use super::stats::{median, quantile};

pub const HEAD: &str = "\
| row | work | unit | kernel | Unix socket | reference | tollfree | result (range) | target | proof | verdict |
|---|---|---|--:|--:|--:|--:|--:|--:|---|---|
";

/// One line of the table that starts with `HEAD`. `noise` is as [`Target::outcome`] takes it.
pub fn line(row: &Row, rounds: &[Round], noise: f64) -> String {
    let sides = [Side::Kernel, Side::Unix, Side::Reference, Side::Tollfree].map(|side| cell(rounds, side)).join(" | ");
    let target = match row.target {
        Target::TimesAtLeast(bound) => format!("≥ {bound}x"),
        Target::TimesAtLeastWithP99(bound) => format!("≥ {bound}x, p99 no worse"),
        Target::TimesAtLeastAndUnix(bound, unix) => format!("≥ {bound}x, and {unix}x Unix"),
        Target::TimesAtMost(bound) => format!("≤ {bound}x"),
        Target::AddsAtMost(bound) => format!("≤ +{bound}"),
        Target::AtMost(bound) => format!("≤ {bound}"),
        Target::Control => String::new(),
    };
    let (result, proof, verdict) = (result(row.target, rounds), proof(row.proof, rounds), verdict(row, rounds, noise));
    format!("| {} | {} | {} | {sides} | {result} | {target} | {proof} | {verdict} |\n", row.name, row.work, row.unit)
}

/// The median and the range. Where the CPUs shared a cache in only some rounds, each group's median follows.
fn result(target: Target, rounds: &[Round]) -> String {
    let score = |share| relative(target, quantile(target.scores(rounds), share).unwrap_or(f64::NAN));
    let mut text = format!("**{}** ({} to {})", score(0.5), score(0.0), score(1.0));
    let group = |shared| median(target.scores(rounds.iter().filter(|it| it[&Side::Tollfree].shared_cache == shared)));
    match (group(true).map(|it| relative(target, it)), group(false).map(|it| relative(target, it))) {
        (Some(shared), Some(apart)) => text += &format!("; {shared} with a shared cache, {apart} without"),
        (None, _) => text += "; no shared cache",
        _ => {}
    }
    if let (Target::TimesAtLeastAndUnix(..), Some(ratio)) = (target, over_unix(rounds)) {
        text += &format!("; {}x Unix", figure(ratio));
    }
    text
}

fn verdict(row: &Row, rounds: &[Round], noise: f64) -> String {
    if let Target::Control = row.target {
        return format!("noise: {:.1}%", 100.0 * noise);
    }
    if !row.proof.holds(rounds) {
        return "**PROOF FAILED**".into();
    }
    let word = |outcome| match outcome {
        Outcome::Missed => "**MISSED**",
        Outcome::WithinNoise => "within the noise",
        Outcome::Met => "met",
    };
    let (main, p99) = (word(row.target.outcome(rounds, noise)), figure(p99_ratio(rounds).unwrap_or(f64::NAN)));
    match row.target.p99_outcome(rounds, noise) {
        Outcome::Met => main.into(),
        outcome => format!("{main}; p99 {p99}x, {}", word(outcome)),
    }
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
    let detail = |name, field: fn(&Sample) -> Option<f64>| {
        median(samples().filter_map(field)).map(|us| format!("{name} {} µs", figure(us)))
    };
    let details = Vec::from_iter([detail("p99", |it| it.p99_us), detail("CPU", |it| it.cpu_us)].into_iter().flatten());
    value.unwrap_or_default() + &if details.is_empty() { String::new() } else { format!(" ({})", details.join(", ")) }
}

fn proof(proof: Proof, rounds: &[Round]) -> String {
    let percent = |share| 100.0 * quantile(kernel_shares(rounds), share).unwrap_or(f64::NAN);
    match proof {
        Proof::LeavesKernel(_) | Proof::Either => format!("{:.1}% of bytes in the kernel", percent(1.0)),
        Proof::StaysInKernel => format!("meant to stay in the kernel: {:.0}% did", percent(0.0)),
        Proof::Preloaded if proof.holds(rounds) => "library loaded".into(),
        Proof::Preloaded => "library not loaded".into(),
    }
}

fn relative(target: Target, score: f64) -> String {
    match target {
        Target::AddsAtMost(_) => format!("{}{}", if score < 0.0 { "" } else { "+" }, figure(score)),
        Target::AtMost(_) => figure(score),
        _ => format!("{}x", figure(score)),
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
