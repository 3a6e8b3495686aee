//! The cost of a call that does nothing, by the size of its batch.

use anyhow::{Result, ensure};

use super::arena::{self, Arena, Series};
use crate::harness::notes;
use crate::harness::plot::{Axis, Plot};
use crate::harness::verdict::{Bound, Verdict};

const BATCHES: [usize; 11] = [1, 2, 4, 8, 16, 32, 64, 128, 256, 512, 1024];

/// Runs `sides` at each size, and plots them under the names beside them.
fn sweep(arena: &Arena, sides: [(&str, &str); 3], file: &str) -> Result<Vec<(usize, [Series; 3])>> {
    let [own, other] = arena.cpus;
    let at = |batch| {
        let run = |who: &str| Arena::measure(own, "nop", who, arena.time / 10, &[batch, other]);
        Ok((batch, arena.alternate(sides.map(|(who, _)| who), run)?))
    };
    let results = BATCHES.into_iter().map(at).collect::<Result<Vec<_>>>()?;
    let mut plot = Plot::new("A call that does nothing", Axis::log("batch", 2), Axis::log("ns for each call", 10));
    for (index, (_, name)) in sides.iter().enumerate() {
        plot = plot.series(name, results.iter().map(|(batch, series)| (*batch as f64, series[index].median(0))));
    }
    arena::save(plot, file)?;
    Ok(results)
}

pub fn inline(arena: &Arena) -> Result<Vec<Verdict>> {
    let sides = [("direct", "direct call"), ("inline", "fibers"), ("bare", "bare ring")];
    println!("| batch | direct, ns | bare ring, ns | fibers, ns | calls in a crossing |\n|--:|--:|--:|--:|--:|");
    let mut verdicts = Vec::new();
    for (batch, [direct, fibers, bare]) in sweep(arena, sides, "calls-nop")? {
        println!("| {batch} | {} | {} | {} | {} |", direct.cell(0), bare.cell(0), fibers.cell(0), fibers.cell(1));
        ensure!(fibers.median(1) > batch as f64 / 2.0, "the calls were not batched: is io_uring refused?");
        notes::gain(&format!("calls/nop-{batch}"), bare.over(&fibers), None);
        let (against, scores, bound) = match batch {
            4 => ("the direct call", fibers.over(&direct), 1.0),
            64.. => ("a bare ring", fibers.over(&bare), 1.35),
            _ => continue,
        };
        let what = format!("no-op in batches of {batch}: time over that of {against}");
        verdicts.push(Verdict { what, scores, bound: Bound::AtMost(bound) });
    }
    Ok(verdicts)
}

pub fn pools(arena: &Arena) -> Result<Vec<Verdict>> {
    let sides = [("direct", "direct call"), ("polled", "polled ring"), ("workers", "one worker")];
    println!("| batch | direct, ns | polled ring, ns | one worker, ns |\n|--:|--:|--:|--:|");
    for (batch, series) in sweep(arena, sides, "calls-pools")? {
        println!("| {batch} | {} |", series.map(|series| series.cell(0)).join(" | "));
    }
    Ok(Vec::new())
}
