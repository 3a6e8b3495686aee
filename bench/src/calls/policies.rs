//! What the schedules cost, and how well they keep their promises.

use anyhow::Result;

use super::arena::Arena;
use crate::harness::verdict::{Bound, Verdict};

pub fn turns(arena: &Arena) -> Result<Vec<Verdict>> {
    println!(
        "| at once | round robin, ns | empty policy, ns | random, ns | priority, ns | deadline, ns | shares, ns |"
    );
    println!("|--:|--:|--:|--:|--:|--:|--:|");
    for count in [1, 100, 1000] {
        let run = |who: &str| Arena::measure(arena.cpus[0], "turn", who, arena.time / 10, &[count]);
        let series = arena.alternate(["round-robin", "empty", "random", "priority", "deadline", "shares"], run)?;
        println!("| {count} | {} |", series.map(|series| series.cell(0)).join(" | "));
    }
    Ok(Vec::new())
}

/// The sets are alike, and then differ in each direction, so that counting fibers or turns would not do.
pub fn shares(arena: &Arena) -> Result<Vec<Verdict>> {
    println!("| weight 4 | weight 1 | CPU time of the first over the second |\n|---|---|--:|");
    let with = |numbers @ [fibers, turn, other_fibers, other_turn]: [usize; 4]| {
        let run = |who: &str| Arena::measure(arena.cpus[0], "shares", who, arena.time, &numbers);
        let [ratio] = arena.alternate(["tollfree"], run)?;
        let (heavy, light) = (format!("{fibers} × {turn} µs"), format!("{other_fibers} × {other_turn} µs"));
        println!("| {heavy} | {light} | {} |", ratio.cell(0));
        Ok(Verdict {
            what: format!("shares, {heavy} against {light}: % away from 4 to 1"),
            scores: ratio.values().map(|ratio| (ratio / 4.0 - 1.0).abs() * 100.0).collect(),
            bound: Bound::AtMost(5.0),
        })
    };
    [[10, 10, 10, 10], [1, 5, 100, 50], [100, 50, 1, 5]].into_iter().map(with).collect()
}

pub fn lateness(arena: &Arena) -> Result<Vec<Verdict>> {
    let run = |who: &str| Arena::measure(arena.cpus[0], "late", who, arena.time, &[1000]);
    let [deadline, round_robin] = arena.alternate(["deadline", "round-robin"], run)?;
    println!("| schedule | median, µs | 99th percentile, µs |\n|---|--:|--:|");
    for (name, series) in [("earliest deadline", &deadline), ("round robin", &round_robin)] {
        println!("| {name} | {} | {} |", series.cell(0), series.cell(1));
    }
    let what = "earliest deadline, beside 1,000 busy fibers: µs late at the median".into();
    Ok(vec![Verdict { what, scores: deadline.values().collect(), bound: Bound::AtMost(100.0) }])
}
