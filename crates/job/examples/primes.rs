//! Counts the primes below ten million on nodes that the program starts itself. A worker that dies costs only its task.
//!
//! ```text
//! cargo run --release -p tollfree-job --example primes
//! ```

use std::collections::HashMap;
use std::env;
use std::io::Result;
use std::process::Command;

use tollfree::job::{Job, failed_node};

const WORKERS: usize = 3;
const TASK: u64 = 100_000;
/// The tags: a worker's count for its last task, the first number of its next, and that there is none.
const COUNT: u64 = 0;
const WORK: u64 = 1;
const STOP: u64 = 2;

fn main() -> Result<()> {
    let job = Job::join()?;
    if job.node() == 0 {
        for _ in 0..WORKERS {
            job.spawn(&mut Command::new(env::current_exe()?))?;
        }
        println!("{} primes", direct(&job, 100)?);
    } else {
        work(&job)?;
    }
    job.leave();
    Ok(())
}

/// Hands out so many tasks, and adds up their counts.
pub fn direct(job: &Job, tasks: u64) -> Result<u64> {
    let (mut waiting, mut given) = ((0..tasks).collect::<Vec<_>>(), HashMap::new());
    let (mut idle, mut total, mut count) = (Vec::new(), 0, [0; 8]);
    while !(waiting.is_empty() && given.is_empty()) {
        match job.receive(None, Some(COUNT), &mut count) {
            Ok(envelope) => {
                total += given.remove(&envelope.node).map_or(0, |_| u64::from_le_bytes(count));
                idle.push(envelope.node);
            }
            Err(error) => {
                let dead = failed_node(&error).ok_or(error)?;
                idle.retain(|&worker| worker != dead);
                waiting.extend(given.remove(&dead));
            }
        }
        while let Some((&worker, &task)) = idle.last().zip(waiting.last()) {
            if job.send(worker, WORK, &(task * TASK).to_le_bytes()).is_ok() {
                given.extend(waiting.pop().map(|task| (worker, task)));
            }
            idle.pop();
        }
    }
    // It fails for those that have died.
    job.nodes().into_iter().skip(1).for_each(|worker| drop(job.send(worker, STOP, &[])));
    Ok(total)
}

/// Takes tasks until there are none.
pub fn work(job: &Job) -> Result<()> {
    let (mut count, mut first) = (0, [0; 8]);
    loop {
        // Node 0 may have finished without this worker, whose `STOP` is still to be had then.
        let _ = job.send(0, COUNT, &u64::to_le_bytes(count));
        if job.receive(Some(0), None, &mut first)?.tag == STOP {
            return Ok(());
        }
        let is_prime = |&number: &u64| number > 1 && (2..=number.isqrt()).all(|factor| !number.is_multiple_of(factor));
        count = (u64::from_le_bytes(first)..).take(TASK as usize).filter(is_prime).count() as u64;
    }
}
