//! The `fabric` suite: mapped memory over libfabric's tcp provider, against that provider alone, iperf3 and UCX. The
//! gateway's rows are in [`sockets::hosts`].
//!
//! Each contender is two processes on loopback, each confined to one CPU with all its threads. A run fails unless its bytes
//! crossed that device. `send-8` is half a round trip, as the peers give theirs, while `idle-8` and `call-64` are whole
//! ones. `stream-1m` keeps four sends under way, and `send-1m` and `fetch-1m` one.

mod contender;

use anyhow::{Context, Result, ensure};

use crate::harness::stats::{median, quantile};
use crate::harness::{self, Options, Target, cpu, figure, network, notes};
use crate::sockets;
use contender::Contender::{self, *};
use contender::Trial;
pub use contender::build_peer;

const HEAD: &str = "\
| row | tollfree | | against | | ratio (range) | target | verdict |
|---|---|--:|---|--:|--:|--:|---|";

const MIB: usize = 1 << 20;

struct Row {
    name: &'static str,
    /// A row of long transfers is given as speeds, and any other as times.
    size: usize,
    ours: Contender,
    against: &'static [(Contender, Option<Target>)],
}

const ROWS: [Row; 6] = [
    Row {
        name: "send-8",
        size: 8,
        ours: Tollfree("ping-pong"),
        against: &[(PingPong, Some(Target::TimesAtMost(1.15))), (Ucx("ucp_put_lat"), None), (Ucx("tag_lat"), None)],
    },
    Row { name: "idle-8", size: 8, ours: Tollfree("send"), against: &[(PingPong, None)] },
    Row { name: "call-64", size: 64, ours: Tollfree("call"), against: &[(PingPong, None)] },
    Row {
        name: "stream-1m",
        size: MIB,
        ours: Tollfree("stream"),
        against: &[
            (Iperf { zero_copy: false }, Some(Target::TimesAtLeast(0.8))),
            (Iperf { zero_copy: true }, Some(Target::TimesAtLeast(0.8))),
            (Ucx("tag_bw"), None),
        ],
    },
    Row { name: "send-1m", size: MIB, ours: Tollfree("send"), against: &[(Iperf { zero_copy: false }, None)] },
    Row { name: "fetch-1m", size: MIB, ours: Tollfree("fetch"), against: &[(Iperf { zero_copy: false }, None)] },
];

/// Prints the report on standard output.
pub fn run(options: &Options) -> Result<()> {
    let gateways = sockets::hosts::suite();
    let is_gateways = |part: &String| gateways.rows.iter().any(|row| row.name.contains(part));
    for part in options.only.iter().filter(|part| !is_gateways(part)) {
        ensure!(ROWS.iter().any(|row| row.name.contains(part)), "no row's name contains `{part}`; see --list");
    }
    let is_chosen = |row: &&Row| options.only.is_empty() || options.only.iter().any(|part| row.name.contains(part));
    let (rows, only) =
        (Vec::from_iter(ROWS.iter().filter(is_chosen)), options.only.iter().filter(|it| is_gateways(it)));
    let (only, has_rows) = (Vec::from_iter(only.cloned()), !rows.is_empty() && !options.list);
    if options.list {
        rows.iter().for_each(|row| println!("{}", row.name));
    }
    // While the network is still there.
    has_rows.then(|| build_peer("fabric-peer")).transpose()?;
    let has_gateways = options.only.is_empty() || !only.is_empty();
    let outcome = if has_gateways { harness::run(&gateways, Options { only, ..options.clone() }) } else { Ok(()) };
    if has_rows { compare_all(&rows, options).and(outcome) } else { outcome }
}

fn compare_all(rows: &[&Row], options: &Options) -> Result<()> {
    harness::catch_interrupts();
    ensure!(network::isolate()?, "the peers listen on every interface, so this needs a private network namespace");
    println!("{}. Rounds: {}, of {} s.\n\n{HEAD}", cpu::describe()?, options.rounds, options.time.as_secs_f64());
    let mut missed = Vec::new();
    for row in rows {
        missed.extend((!row.compare(options).context(row.name)?).then_some(row.name));
    }
    ensure!(missed.is_empty() || !options.check, "missed a target: {}", missed.join(", "));
    Ok(())
}

impl Row {
    /// Prints a line for each peer. Returns whether the targets were met.
    fn compare(&self, options: &Options) -> Result<bool> {
        let (trial, is_long) = (Trial { size: self.size, time: options.time, cpus: cpu::pair()? }, self.size >= MIB);
        let contenders = [self.ours].into_iter().chain(self.against.iter().map(|&(contender, _)| contender));
        let mut results: Vec<_> = contenders.map(|contender| (contender, Vec::new())).collect();
        for round in 0..options.rounds {
            // The order reverses every round, so that drift favours nobody.
            let mut order: Vec<_> = results.iter_mut().collect();
            if round % 2 == 1 {
                order.reverse();
            }
            for (contender, values) in order {
                let nanos = trial.measure(*contender).with_context(|| contender.to_string())?;
                values.push(if is_long { self.size as f64 / nanos } else { nanos / 1000.0 });
            }
        }
        let cells = |(contender, values): &(Contender, Vec<f64>)| {
            let value = figure(median(values.iter().copied()).unwrap_or(f64::NAN));
            format!("{contender} | {value} {}", if is_long { "GB/s" } else { "µs" })
        };
        let mut are_met = true;
        for (theirs, &(_, target)) in results[1..].iter().zip(self.against) {
            let ratios = || results[0].1.iter().zip(&theirs.1).map(|(ours, theirs)| ours / theirs);
            let gains = ratios().map(|ratio| if is_long { ratio } else { ratio.recip() });
            notes::gain(&format!("fabric/{}, {}", self.name, theirs.0), gains, None);
            let [least, middle, most] = [0.0, 0.5, 1.0].map(|share| quantile(ratios(), share).unwrap_or(f64::NAN));
            let (bound, is_met) = match target {
                Some(Target::TimesAtMost(bound)) => (format!("≤ {bound}x"), middle <= bound),
                Some(Target::TimesAtLeast(bound)) => (format!("≥ {bound}x"), middle >= bound),
                _ => (String::new(), true),
            };
            let verdict = target.map_or("", |_| if is_met { "met" } else { "**MISSED**" });
            let ratio = format!("**{}x** ({} to {})", figure(middle), figure(least), figure(most));
            println!("| {} | {} | {} | {ratio} | {bound} | {verdict} |", self.name, cells(&results[0]), cells(theirs));
            are_met &= is_met;
        }
        Ok(are_met)
    }
}
