//! What fibers cost by themselves.

use anyhow::Result;

use super::arena::Arena;
use crate::harness::verdict::{Bound, Verdict};
use crate::harness::{figure, notes};

const COUNTS: [usize; 3] = [1, 100, 1000];

pub fn yields(arena: &Arena) -> Result<Vec<Verdict>> {
    against_tokio(arena, "yield", 3.0)
}

pub fn spawns(arena: &Arena) -> Result<Vec<Verdict>> {
    against_tokio(arena, "spawn", 2.0)
}

/// tokio has two ways to run tasks on one thread. In each round the faster counts.
fn against_tokio(arena: &Arena, work: &str, times: f64) -> Result<Vec<Verdict>> {
    println!("| at once | tokio, ns | tokio's `LocalSet`, ns | tollfree, ns |\n|--:|--:|--:|--:|");
    let at = |count| {
        let run = |who: &str| Arena::measure(arena.cpus[0], work, who, arena.time / 10, &[count]);
        let [tokio, ours, local] = arena.alternate(["tokio", "tollfree", "tokio-local"], run)?;
        println!("| {count} | {} | {} | {} |", tokio.cell(0), local.cell(0), ours.cell(0));
        let scores: Vec<_> =
            tokio.over(&ours).into_iter().zip(local.over(&ours)).map(|(one, other)| one.min(other)).collect();
        notes::gain(&format!("calls/{work}-{count}"), scores.iter().copied(), None);
        Ok(Verdict {
            what: format!("{work}, {count} at once: rate over tokio's"),
            scores,
            bound: Bound::AtLeast(times),
        })
    };
    COUNTS.into_iter().map(at).collect()
}

/// Memory does not vary from run to run, so one is enough.
pub fn parked(arena: &Arena) -> Result<Vec<Verdict>> {
    let scores = Arena::measure(arena.cpus[0], "park", "tollfree", arena.time, &[1_000_000])?;
    println!("{} KiB each, page tables included.", figure(scores[0]));
    Ok(vec![Verdict { what: "1,000,000 parked fibers: KiB each".into(), scores, bound: Bound::AtMost(9.0) }])
}
