//! The holders of both ends of a connection, driven through the real core against a model kernel, and compared with a
//! byte queue.
//!
//! ```text
//!   schedule --> program, transfer, holders --> the core --> thread, process --> syscalls --> kernel, locks
//!                            |                                     |
//!                            v                                     v
//!                          oracle                              scheduler
//! ```
//!
//! In some schedules the two ends are on two hosts, with `gateways` between their channels.
//!
//! A seed fixes a schedule: what each thread does, and where it is preempted. `SIMULATION_SEED` replays one seed with a
//! trace, and `SIMULATION_SCHEDULES` sets how many are run.
//!
//! The core reads the real clock in three places that these schedules reach. Sleep tokens are only compared with each
//! other, only epoll reads a write's stamp, and the choice of stores for a long copy changes no byte. So none can change a
//! schedule.

mod cases;
mod coverage;
mod crowd;
mod gateways;
mod holders;
mod kernel;
mod locks;
mod oracle;
mod process;
mod program;
mod random;
mod schedule;
mod scheduler;
mod syscalls;
mod thread;
mod transfer;
mod world;

use std::ops::Range;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::rc::Rc;

use corosensei::stack::DefaultStack;
use tollfree_sys::clock::SECOND;

use crate::coverage::{Coverage, FLOORS, FLOORS_BETWEEN_HOSTS, Seen};
use crate::random::Random;
use crate::schedule::{Disturbance, Schedule};
use crate::world::{Memory, World};

const SCHEDULES: u64 = 10_000;
/// How many schedules are run again for each step of one holder.
const SWEEPS: u64 = 12;
const SEED: &str = "SIMULATION_SEED";

struct Simulator {
    memory: Rc<Memory>,
    stacks: Vec<DefaultStack>,
}

impl Simulator {
    fn new() -> Self {
        Self { memory: Rc::new(Memory::new()), stacks: Vec::new() }
    }

    fn run(&mut self, seed: u64, schedule: impl FnOnce(&Random) -> Schedule) -> Coverage {
        let world = Rc::new(World::new(seed, schedule, self.memory.clone(), variable(SEED).is_some()));
        world.scheduler.trace(format_args!("{:?}", world.schedule));
        let outcome = catch_unwind(AssertUnwindSafe(|| program::run(&world, &mut self.stacks)));
        world.processes.take();
        if outcome.is_err() {
            let test = std::thread::current().name().unwrap_or_default().to_owned();
            panic!("replay it with: {SEED}={seed} cargo test -p tollfree-socket --test simulation {test}");
        }
        world.coverage.clone()
    }
}

fn variable(name: &str) -> Option<u64> {
    std::env::var(name).ok().map(|value| value.parse().unwrap_or_else(|_| panic!("{name} must be a whole number")))
}

/// The first `count` seeds, or the one that is to be replayed.
fn seeds(count: u64) -> Range<u64> {
    variable(SEED).map_or(0..count, |seed| seed..seed + 1)
}

/// Runs this many random schedules, which together must reach the floors.
fn run_many(count: u64, schedule: fn(&Random) -> Schedule, floors: &[(Seen, u64)]) {
    let (mut simulator, total) = (Simulator::new(), Coverage::default());
    let seeds = seeds(variable("SIMULATION_SCHEDULES").unwrap_or(count));
    let count = seeds.end - seeds.start;
    for seed in seeds {
        total.include(&simulator.run(seed, schedule));
    }
    for &(seen, _) in FLOORS {
        println!("{:>14} {seen:?}", total.get(seen));
    }
    for &(seen, floor) in floors {
        assert!(total.get(seen) >= count / 1000 * floor, "too few {seen:?} in {count} schedules");
    }
}

#[test]
fn random_schedules_behave_as_the_kernel_would() {
    run_many(SCHEDULES, Schedule::new, FLOORS);
}

#[test]
fn schedules_between_hosts_do_so_too_or_end_in_a_reset() {
    run_many(SCHEDULES / 2, gateways::schedule, FLOORS_BETWEEN_HOSTS);
}

#[test]
fn a_holder_can_be_killed_or_stopped_at_each_step() {
    let mut simulator = Simulator::new();
    for seed in seeds(SWEEPS) {
        let (script, time) = (1 + seed as usize % 2, if seed % 3 == 0 { crowd::SHARING } else { crowd::MEETING });
        for disturbance in [Disturbance::Kill, Disturbance::Stop(SECOND)] {
            // Until the blow falls, each run of a seed takes the same steps.
            let is_reached = |&step: &u32| {
                let disturbances = crowd::blow(script, time, step, disturbance);
                simulator.run(seed, |random| Schedule { disturbances, ..crowd::calm(random) }).get(Seen::ChosenSteps)
                    > 0
            };
            let steps = (0..).take_while(is_reached).count();
            println!("seed {seed}: {disturbance:?} at each of {steps} steps");
            assert!(steps > 0, "the holder of seed {seed} takes no step");
        }
    }
}

#[test]
fn a_seed_gives_the_same_run_whatever_ran_before() {
    let mut simulator = Simulator::new();
    let forwards: Vec<_> = seeds(300).map(|seed| (seed, simulator.run(seed, Schedule::new))).collect();
    for (seed, coverage) in forwards.into_iter().rev() {
        assert_eq!(simulator.run(seed, Schedule::new), coverage, "seed {seed}");
    }
}
