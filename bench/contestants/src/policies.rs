//! What the schedules cost, and how well they keep their promises.

use std::cell::Cell;
use std::io;
use std::time::{Duration, Instant};

use anyhow::{Result, bail, ensure};
use rustix::time::{ClockId, clock_gettime};
use tollfree::{Group, Policy, Schedule, Setting, scope, sleep, yield_now};

use crate::on_fibers;
use crate::timing::Race;

const PERIOD: Duration = Duration::from_millis(1);
const BUSY_TURN: Duration = Duration::from_micros(10);

/// Leaves every choice to the client.
struct Empty;

impl Policy for Empty {}

fn group(who: &str) -> Result<Group> {
    Ok(Group::new().schedule(match who {
        "round-robin" => Schedule::round_robin(),
        "priority" => Schedule::priority(),
        "deadline" => Schedule::earliest_deadline(),
        "shares" => Schedule::shares([4, 1]),
        "random" => Schedule::random(1),
        "empty" => Schedule::custom(|_| Empty),
        _ => bail!("unknown contestant: {who}"),
    }))
}

/// Nanoseconds for each yield among `count`.
pub fn turn(who: &str, time: Duration, count: usize) -> Result<f64> {
    on_fibers(group(who)?, || Race::of_yields(time, count))
}

fn compute_for(time: Duration) {
    let start = Instant::now();
    while start.elapsed() < time {}
}

/// The CPU time of the set with weight 4 over that of the set with weight 1. Each has a number of fibers, and a length
/// of turn in microseconds. The time is the kernel's account of the thread, which the policy never sees.
pub fn shares(time: Duration, sets: [(usize, usize); 2]) -> Result<f64> {
    let cpu_time = || Duration::try_from(clock_gettime(ClockId::ThreadCPUTime)).map_err(io::Error::other);
    on_fibers(group("shares")?, || {
        let start = Instant::now() + time / 4;
        let (used, last) = (&[const { Cell::new(Duration::ZERO) }; 2], &Cell::new(cpu_time()?));
        let work = |set: usize, turn| {
            while Instant::now() < start + time {
                compute_for(turn);
                let now = cpu_time()?;
                let spent = now - last.replace(now);
                if Instant::now() >= start {
                    used[set].set(used[set].get() + spent);
                }
                yield_now();
            }
            Ok(())
        };
        scope(|scope| {
            sets.into_iter().enumerate().try_for_each(|(set, (fibers, turn))| {
                Setting::Share(set).apply()?;
                (0..fibers).try_for_each(|_| scope.spawn(move || work(set, Duration::from_micros(turn as u64))))
            })
        })?;
        Ok(used[0].get().div_duration_f64(used[1].get()))
    })
}

/// How many microseconds late a periodic fiber begins, beside that many busy ones: the median and the 99th percentile.
/// A period that it has missed altogether is skipped.
pub fn lateness(who: &str, time: Duration, busy: usize) -> Result<Vec<f64>> {
    on_fibers(group(who)?, || {
        let (done, turns, mut late) = (Cell::new(false), Cell::new(0), Vec::new());
        let work = || {
            while !done.get() {
                compute_for(BUSY_TURN);
                turns.set(turns.get() + 1);
                yield_now();
            }
            Ok(())
        };
        scope(|scope| {
            (0..busy).try_for_each(|_| scope.spawn(work))?;
            let start = Instant::now() + time / 4;
            let mut due = Instant::now();
            while due < start + time {
                while due <= Instant::now() {
                    due += PERIOD;
                }
                Setting::Deadline(Some(due + PERIOD)).apply()?;
                sleep(due - Instant::now())?;
                late.extend((due >= start).then(|| due.elapsed().as_secs_f64() * 1e6));
            }
            done.set(true);
            Ok(())
        })?;
        ensure!(turns.get() >= busy && !late.is_empty(), "the run was too short for every fiber to have a turn");
        late.sort_by(f64::total_cmp);
        Ok(vec![late[late.len() / 2], late[late.len() * 99 / 100]])
    })
}
