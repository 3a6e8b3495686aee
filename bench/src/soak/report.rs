//! The soak's tables and plots.

use std::path::Path;

use anyhow::Result;

use super::Scene;
use super::verdict::{GAUGES, History, RoundRecord, ends, promoted_share};
use crate::harness::plot::{Axis, Plot};

/// The most points on a line.
const POINTS: usize = 35;

pub fn print(histories: &[(Scene, History)]) {
    println!("| scene | faults | connections | requests | MB checked | promoted |\n|---|--:|--:|--:|--:|--:|");
    for (scene, History { records }) in histories {
        let sum = |read: fn(&RoundRecord) -> u64| records.iter().map(read).sum::<u64>();
        let (connections, requests) = (sum(|one| one.connections), sum(|one| one.requests));
        let (megabytes, share) = (sum(|one| one.bytes) / 1_000_000, promoted_share(records) * 100.0);
        println!("| {} | {} | {connections} | {requests} | {megabytes} | {share:.0}% |", scene.name(), records.len());
    }

    println!("\nMedians of the first and last third of a process's life:\n");
    println!("| scene | process | {} |\n|---|---|--:|--:|--:|", GAUGES.map(|gauge| gauge.name).join(" | "));
    for (scene, history) in histories {
        for (who, life) in history.lives() {
            let cells = GAUGES.map(|gauge| {
                let [early, late] = ends(&life).map(|part| {
                    let mut values: Vec<_> = part.iter().map(gauge.read).collect();
                    *values.select_nth_unstable(part.len() / 2).1
                });
                format!("{early} → {late}")
            });
            println!("| {} | {who} | {} |", scene.name(), cells.join(" | "));
        }
    }
}

pub fn plot(histories: &[(Scene, History)], folder: &Path) -> Result<()> {
    let new = |title, y| Plot::new(title, Axis::linear("minutes"), Axis::linear(y));
    let mut rate = new("Paced load under faults", "checked requests a second");
    let mut share = new("Promoted traffic under faults", "% of bytes that skipped the kernel");
    for (scene, History { records }) in histories {
        let (mut start, mut rates, mut shares) = (0.0, Vec::new(), Vec::new());
        for part in records.chunks(records.len().div_ceil(POINTS)) {
            let end = part[part.len() - 1].end;
            rates.push((end / 60.0, part.iter().map(|one| one.requests as f64).sum::<f64>() / (end - start)));
            shares.push((end / 60.0, promoted_share(part) * 100.0));
            start = end;
        }
        (rate, share) = (rate.series(&scene.name(), rates), share.series(&scene.name(), shares));
    }
    rate.save(&folder.join("soak-rate.svg"))?;
    share.save(&folder.join("soak-share.svg"))
}
