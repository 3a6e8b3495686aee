//! The rows that have targets.

use anyhow::Result;

use super::load::{self, Sample};
use super::rounds::Rounds;
use super::server::Contender::{self, Async, Cluster, FixedCluster, Nginx, NginxSendfile, Thread};
use super::server::Server;
use super::{Report, Run};
use crate::harness::stats::quantile;
use crate::harness::{figure, notes};

pub const CONNECTIONS: u32 = 400;
/// TCP's own cost is large and noisy, so a ratio of times gets this many more rounds than the rest.
const MORE_ROUNDS: usize = 5;
/// A read and a write: what each request costs if every call is a crossing of its own.
const CALLS_PER_REQUEST: f64 = 2.0;

pub fn busy(run: &Run) -> Result<Report> {
    let (rounds, mut report) = compare(run, &[Nginx, NginxSendfile, Cluster, Thread, Async], CONNECTIONS)?;
    let per_cpu_second = |sample: &Sample| 1e6 / sample.cpu_us;
    let is_sendfile_better = rounds.median(NginxSendfile, per_cpu_second) > rounds.median(Nginx, per_cpu_second);
    let best_nginx = if is_sendfile_better { NginxSendfile } else { Nginx };
    for (row, peer, bound) in [("nginx", best_nginx, 1.2), ("thread", Thread, 1.4), ("async", Async, 1.15)] {
        notes::gain(&format!("http/busy-{row}"), rounds.ratios(Cluster, peer, per_cpu_second), None);
        let claim = format!("requests per CPU second, cluster over {}", peer.name());
        judge(&mut report, &claim, &rounds.ratios(Cluster, peer, per_cpu_second), bound, "x");
    }
    let p99 = |sample: &Sample| sample.p99_us;
    let quickest = if rounds.median(NginxSendfile, p99) < rounds.median(Nginx, p99) { NginxSendfile } else { Nginx };
    judge(
        &mut report,
        &format!("p99, {} over cluster", quickest.name()),
        &rounds.ratios(quickest, Cluster, p99),
        1.0,
        "x",
    );
    Ok(report)
}

pub fn lone(run: &Run) -> Result<Report> {
    let (rounds, mut report) = compare(run, &[Cluster, Thread], 1)?;
    let ratios = rounds.ratios(Cluster, Thread, |sample| sample.rate);
    judge(&mut report, "requests a second, cluster over thread", &ratios, 0.9, "x");
    notes::gain("http/lone", ratios, None);
    Ok(report)
}

pub fn crossings(run: &Run) -> Result<Report> {
    let contenders = [Cluster, FixedCluster, Thread, Async, Nginx];
    let rounds =
        Rounds::run(run.setup, run.rounds, &contenders, |server| load::crossings(run.setup, server, CONNECTIONS))?;
    let mut report = Report::from("| server | system calls per request |\n|---|--:|\n".to_owned());
    for contender in contenders {
        report.text += &format!("| {} | {:.4} |\n", contender.name(), rounds.median(contender, |&calls| calls));
    }
    report.text += "\n";
    for (contender, bound) in [(Cluster, 99.0), (FixedCluster, 99.0)] {
        let saved: Vec<_> = rounds.each(contender, |calls| 100.0 * (1.0 - calls / CALLS_PER_REQUEST)).collect();
        judge(&mut report, &format!("crossings saved, {}", contender.name()), &saved, bound, "%");
    }
    Ok(report)
}

fn compare(run: &Run, contenders: &[Contender], connections: u32) -> Result<(Rounds<Sample>, Report)> {
    tabulate(run, contenders, |server| load::wrk(run.setup, server, connections))
}

/// Measures the contenders in turn, and starts a report with a table of their medians.
pub fn tabulate(
    run: &Run,
    contenders: &[Contender],
    measure: impl Fn(&Server) -> Result<Sample>,
) -> Result<(Rounds<Sample>, Report)> {
    let rounds = Rounds::run(run.setup, MORE_ROUNDS * run.rounds, contenders, measure)?;
    let mut text = "| server | requests/s | p99, µs | requests per CPU second |\n|---|--:|--:|--:|\n".to_owned();
    let columns: [fn(&Sample) -> f64; 3] = [|it| it.rate, |it| it.p99_us, |it| 1e6 / it.cpu_us];
    for &contender in contenders {
        let cells = columns.map(|column| figure(rounds.median(contender, column)));
        text += &format!("| {} | {} |\n", contender.name(), cells.join(" | "));
    }
    Ok((rounds, Report::from(text + "\n")))
}

/// The median of `scores` has to reach `bound`.
pub fn judge(report: &mut Report, claim: &str, scores: &[f64], bound: f64, unit: &str) {
    let [low, middle, high] = [0.0, 0.5, 1.0].map(|share| quantile(scores.iter().copied(), share).unwrap_or(f64::NAN));
    let is_met = middle >= bound;
    let verdict = if is_met { "met" } else { "**MISSED**" };
    report.text +=
        &format!("- {claim}: **{middle:.2}{unit}** ({low:.2} to {high:.2}), target {bound}{unit}: {verdict}\n");
    report.has_miss |= !is_met;
}

#[test]
fn the_median_decides() {
    let has_miss = |scores: &[f64]| {
        let mut report = Report::from(String::new());
        judge(&mut report, "", scores, 1.2, "x");
        report.has_miss
    };
    assert_eq!([has_miss(&[0.1, 1.2, 1.3]), has_miss(&[1.0, 1.1, 9.0]), has_miss(&[])], [false, true, true]);
}
