//! What fibers cost by themselves, against tokio's tasks on one thread.

use std::fs;
use std::time::Duration;

use anyhow::{Context, Result, bail, ensure};
use tokio::runtime::Builder;
use tokio::task::{self, LocalSet};
use tollfree::Group;

use crate::on_fibers;
use crate::timing::{Race, Stopwatch};

/// Nanoseconds for each yield among `count`.
pub fn yields(who: &str, time: Duration, count: usize) -> Result<f64> {
    match who {
        "tollfree" => on_fibers(Group::new(), || Race::of_yields(time, count)),
        // Without its I/O and time drivers, tokio never enters the kernel here.
        "tokio" => Builder::new_current_thread().build()?.block_on(async {
            let tasks: Vec<_> = (0..count).map(|_| tokio::spawn(yield_for(time, count))).collect();
            let mut total = 0.0;
            for task in tasks {
                total += task.await?;
            }
            Ok(total / count as f64)
        }),
        "tokio-local" => {
            let (race, tasks) = (Race::new(time), LocalSet::new());
            for race in std::iter::repeat_n(race.clone(), count) {
                tasks.spawn_local(async move {
                    while race.goes_on() {
                        task::yield_now().await;
                    }
                });
            }
            Builder::new_current_thread().build()?.block_on(tasks);
            race.result.get().context("nobody ran")
        }
        _ => bail!("unknown contestant: {who}"),
    }
}

/// These tasks must be `Send`, so each times for itself the turns of all `count`.
async fn yield_for(time: Duration, count: usize) -> f64 {
    let (mut watch, mut done) = (Stopwatch::new(time), 0);
    loop {
        task::yield_now().await;
        done += 1;
        if let Some(nanoseconds) = watch.finished(done) {
            return nanoseconds / count as f64;
        }
    }
}

/// Nanoseconds for each spawn and join, when `count` are spawned and then all joined.
pub fn spawns(who: &str, time: Duration, count: usize) -> Result<f64> {
    match who {
        "tollfree" => on_fibers(Group::new(), || {
            let mut fibers = Vec::new();
            Stopwatch::repeat(time, count, || {
                for number in 0..count {
                    fibers.push(tollfree::spawn(move || number)?);
                }
                for (number, fiber) in fibers.drain(..).enumerate() {
                    ensure!(fiber.join().ok() == Some(number), "a wrong result");
                }
                Ok(())
            })
        }),
        // From a task: the future given to `block_on` is slower to wake.
        "tokio" => Builder::new_current_thread().build()?.block_on(async {
            tokio::spawn(spawn_for(time, count, |number| tokio::spawn(async move { number }))).await?
        }),
        "tokio-local" => LocalSet::new().block_on(&Builder::new_current_thread().build()?, async {
            task::spawn_local(spawn_for(time, count, |number| task::spawn_local(async move { number }))).await?
        }),
        _ => bail!("unknown contestant: {who}"),
    }
}

async fn spawn_for(time: Duration, count: usize, spawn: impl Fn(usize) -> task::JoinHandle<usize>) -> Result<f64> {
    let (mut watch, mut done, mut tasks) = (Stopwatch::new(time), 0, Vec::new());
    loop {
        tasks.extend((0..count).map(&spawn));
        for (number, task) in tasks.drain(..).enumerate() {
            ensure!(task.await? == number, "a wrong result");
        }
        done += count as u64;
        if let Some(nanoseconds) = watch.finished(done) {
            return Ok(nanoseconds);
        }
    }
}

/// The growth in resident memory and page tables for each of `count` sleeping fibers, with the default stack.
pub fn parked_kib(count: usize) -> Result<f64> {
    let used = || {
        let status = fs::read_to_string("/proc/self/status")?;
        let field = |name| status.split_once(name)?.1.split_whitespace().next()?.parse::<f64>().ok();
        field("VmRSS:").zip(field("VmPTE:")).map(|(pages, tables)| pages + tables).context("cannot read the status")
    };
    on_fibers(Group::new(), || {
        let before = used()?;
        let sleeper = |_| tollfree::spawn(|| tollfree::sleep(Duration::from_secs(3600)));
        let fibers = (0..count).map(sleeper).collect::<Result<Vec<_>, _>>();
        tollfree::yield_now();
        let (fibers, grown) = (fibers.unwrap_or_else(|error| give_up(error)), used()? - before);
        ensure!(fibers.iter().all(|fiber| !fiber.is_finished()), "a fiber did not park");
        fibers.iter().for_each(|fiber| fiber.cancel());
        Ok(grown / count as f64)
    })
}

/// Returning would wait for the fibers that did start.
fn give_up(error: std::io::Error) -> ! {
    eprintln!("{error}");
    std::process::exit(1)
}
