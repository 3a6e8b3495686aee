//! The `calls` suite: fibers and cluster calls, against a bare ring and against other runtimes.
//!
//! The programs measured are in `contestants/`. Each is pinned to one CPU, or two for `loop`, and its load to the other.
//! A server's CPU time is its whole process's, in the kernel and out of it. The bare ring is a loop with no fibers, on a
//! registered io_uring with deferred task work, and the direct call is `getppid`.

mod arena;
mod echo;
mod fibers;
mod hiredis;
mod loops;
mod nop;
mod policies;
mod proxy;

use anyhow::{Result, ensure};

use crate::harness::verdict::{self, Verdict};
use crate::harness::{self, Options, cpu, network};
use arena::Arena;

/// A row prints its own tables, and returns how it fared against its targets.
type Measure = fn(&Arena) -> Result<Vec<Verdict>>;

const ROWS: [(&str, &str, Measure); 13] = [
    ("nop", "a no-op call, in batches of 1 to 1,024", nop::inline),
    ("pools", "the same on a polled ring and on a worker", nop::pools),
    ("yield", "yielding, against tokio", fibers::yields),
    ("spawn", "spawning and joining, against tokio", fibers::spawns),
    ("parked", "the memory of 1,000,000 parked fibers", fibers::parked),
    ("loop", "a compute-bound loop on two clients, against rayon", loops::compare),
    ("turns", "the cost of a turn under each schedule", policies::turns),
    ("shares", "the CPU time of two sets with shares of 4 to 1", policies::shares),
    ("deadline", "the lateness of a periodic fiber beside 1,000 busy ones", policies::lateness),
    ("echo", "echo at 400 connections, against tokio, monoio, may and Go", echo::compare),
    ("layout", "the same with accepts on one pool of workers, and the rest on another", echo::layouts),
    ("proxy", "the example proxy at 400 connections, against tokio and HAProxy", proxy::compare),
    ("hiredis", "1,000 blocking hiredis clients, against threads", hiredis::compare),
];

/// Prints the report on standard output, and progress on standard error.
pub fn run(options: &Options) -> Result<()> {
    let rows = options.choose(ROWS, |(name, work, _)| (name, work))?;
    if options.list {
        return Ok(());
    }
    let arena = Arena::build(options)?;
    harness::catch_interrupts();
    network::isolate()?;
    println!("{}. Rounds: {}, of {} s.", cpu::describe()?, options.rounds, options.time.as_secs_f64());
    let mut verdicts = Vec::new();
    for (name, work, measure) in rows {
        println!("\n## {name}: {work}\n");
        verdicts.extend(measure(&arena).map_err(|error| error.context(format!("cannot run {name}")))?);
    }
    println!("\n## Targets\n\n{}", verdict::table(&verdicts));
    ensure!(!options.check || verdicts.iter().all(Verdict::is_met), "the check failed");
    Ok(())
}
