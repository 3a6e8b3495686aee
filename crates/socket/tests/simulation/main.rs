//! Both ends of a connection, driven through the real core against a model kernel, and compared with a byte queue.
//!
//! ```text
//!   schedule --> program, transfer --> the core --> thread, process --> syscalls --> kernel
//!                       |                                 |
//!                       v                                 v
//!                     oracle                          scheduler
//! ```
//!
//! A seed fixes a schedule: what each thread does, and where it is preempted. `SIMULATION_SEED` replays one seed with a
//! trace, and `SIMULATION_SCHEDULES` sets how many are run.
//!
//! The core reads the real clock in two places that these schedules reach. Sleep tokens are only compared with each
//! other, and the choice of stores for a long copy changes no byte. So neither can change a schedule.

mod cases;
mod coverage;
mod kernel;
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

use crate::coverage::{Coverage, FLOORS};
use crate::random::Random;
use crate::schedule::Schedule;
use crate::world::{Memory, World};

const SCHEDULES: u64 = 10_000;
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

#[test]
fn random_schedules_behave_as_the_kernel_would() {
    let (mut simulator, total) = (Simulator::new(), Coverage::default());
    let seeds = seeds(variable("SIMULATION_SCHEDULES").unwrap_or(SCHEDULES));
    let count = seeds.end - seeds.start;
    for seed in seeds {
        let coverage = simulator.run(seed, Schedule::new);
        FLOORS.iter().for_each(|&(seen, _)| total.add(seen, coverage.get(seen)));
    }
    for &(seen, floor) in FLOORS {
        println!("{:>14} {seen:?}", total.get(seen));
        assert!(total.get(seen) >= count / 1000 * floor, "too few {seen:?} in {count} schedules");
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
