//! The soak's tables.

use super::Scene;
use super::verdict::{GAUGES, History, RoundRecord, ends, promoted_share};

pub fn print(histories: &[(Scene, History)]) {
    println!("| scene | faults | connections | requests | MB checked | promoted |\n|---|--:|--:|--:|--:|--:|");
    for (scene, History { records }) in histories {
        let sum = |read: fn(&RoundRecord) -> u64| records.iter().map(read).sum::<u64>();
        let (connections, requests) = (sum(|one| one.connections), sum(|one| one.requests));
        let (megabytes, share) = (sum(|one| one.bytes) / 1_000_000, promoted_share(records) * 100.0);
        println!("| {} | {} | {connections} | {requests} | {megabytes} | {share:.0}% |", scene.name(), records.len());
    }

    println!("\nMedians of the first and last third of a process's life:\n");
    let names = GAUGES.map(|gauge| gauge.name).join(" | ");
    println!("| scene | process | {names} |\n|---|---|{}", "--:|".repeat(GAUGES.len()));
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
