//! A parallel loop on two clients, against rayon on two threads.

use anyhow::Result;

use super::arena::Arena;
use crate::harness::verdict::{Bound, Verdict};

/// An item takes about a microsecond.
const ITEMS: [usize; 3] = [20_000, 2_000, 200];

/// rayon runs with chunks of the same size, and with two halves. In each round the faster counts.
pub fn compare(arena: &Arena) -> Result<Vec<Verdict>> {
    println!("| items | one thread, µs | rayon, µs | rayon in halves, µs | blocked, µs | cyclic, µs | dynamic, µs |");
    println!("|---|--:|--:|--:|--:|--:|--:|");
    let mut verdicts = Vec::new();
    for (items, (slope, shape)) in ITEMS.into_iter().flat_map(|items| [(items, (0, "even")), (items, (1, "rising"))]) {
        let numbers = [items, slope, arena.cpus[0], arena.cpus[1]];
        let run = |who: &str| Arena::measure_on(&arena.cpus, "loop", who, arena.time / 5, &numbers);
        let series = arena.alternate(["serial", "rayon", "rayon-halves", "blocked", "cyclic", "dynamic"], run)?;
        println!("| {items}, {shape} | {} |", series.each_ref().map(|series| series.cell(0)).join(" | "));
        let [_, rayon, halves, _, _, dynamic] = series;
        let scores = dynamic.over(&rayon).into_iter().zip(dynamic.over(&halves)).map(|(one, other)| one.max(other));
        verdicts.push(Verdict {
            what: format!("loop of {items} {shape} items, in dynamic chunks: time over rayon's"),
            scores: scores.collect(),
            bound: Bound::AtMost(1.1),
        });
    }
    Ok(verdicts)
}
