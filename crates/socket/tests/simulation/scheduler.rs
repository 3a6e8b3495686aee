//! Threads as coroutines, and the virtual clock.
//!
//! One task runs at a time, until the generator preempts it at a [switch point](Scheduler::switch) or it
//! [waits](Scheduler::wait). The clock moves a little at each switch point, and jumps ahead when every task waits.

#![allow(unsafe_code)] // The running task's yielder is kept as a pointer.

use std::cell::{Cell, RefCell};
use std::mem::ManuallyDrop;
use std::panic::{AssertUnwindSafe, catch_unwind, resume_unwind};
use std::rc::Rc;
use std::{fmt, ptr, thread};

use corosensei::stack::DefaultStack;
use corosensei::{Coroutine, CoroutineResult, Yielder};
use tollfree_sys::clock::{MILLI, NEVER, Nanos, SECOND};

use crate::random::Random;

/// The time at which a schedule begins.
const START: Nanos = 10 * SECOND;
/// A schedule that passes this many switch points is in an endless loop.
const MOST_STEPS: u64 = 2_000_000;
/// The longest that a thread is kept off its CPU.
const LONGEST_STALL: Nanos = 3 * MILLI;

/// What unwinds the threads of a process that has been killed.
pub struct Killed;

enum Yield {
    Preempted,
    /// It waits until this time at the latest. It has done nothing since its last wait unless it `has_run`.
    Waiting {
        until: Nanos,
        has_run: bool,
    },
}

/// What the scheduler knows of a process.
#[derive(Default)]
pub struct Life {
    pub id: usize,
    end: usize,
    pub stopped_until: Cell<Nanos>,
    pub is_killed: Cell<bool>,
    /// How many more switch points it may reach. At zero it stands still.
    pub steps_left: Cell<Option<u32>>,
}

impl Life {
    pub fn new(id: usize, end: usize) -> Self {
        Self { id, end, ..Self::default() }
    }

    /// The time before which none of its threads runs.
    pub fn held_until(&self) -> Nanos {
        match self.steps_left.get() {
            _ if self.is_killed.get() => 0,
            Some(0) => NEVER,
            _ => self.stopped_until.get(),
        }
    }
}

pub struct Task {
    pub name: &'static str,
    /// That of the process which it belongs to, if any.
    pub life: Option<Rc<Life>>,
    pub body: Box<dyn FnOnce()>,
}

struct Running {
    name: &'static str,
    life: Option<Rc<Life>>,
    /// A failure leaks it, since a coroutine that has not finished must not be dropped.
    coroutine: ManuallyDrop<Coroutine<(), Yield, thread::Result<()>>>,
    /// Resuming it before this time is in vain, unless another task runs first.
    until: Nanos,
}

pub struct Scheduler {
    pub random: Random,
    new_tasks: RefCell<Vec<Task>>,
    now: Cell<Nanos>,
    steps: Cell<u64>,
    /// The odds against a preemption, and against a stall, at each switch point.
    odds: (usize, usize),
    is_traced: bool,
    current: RefCell<(&'static str, Option<Rc<Life>>)>,
    yielder: Cell<*const Yielder<(), Yield>>,
}

impl Scheduler {
    pub fn new(random: Random, is_traced: bool) -> Self {
        Self {
            odds: (random.pick(&[1, 3, 8, 8, 24]), random.pick(&[40, 300, 5000])),
            random,
            new_tasks: RefCell::default(),
            now: Cell::new(START),
            steps: Cell::new(0),
            is_traced,
            current: RefCell::new(("", None)),
            yielder: Cell::new(ptr::null()),
        }
    }

    pub fn now(&self) -> Nanos {
        self.now.get()
    }

    pub fn steps(&self) -> u64 {
        self.steps.get()
    }

    pub fn trace(&self, event: fmt::Arguments<'_>) {
        if self.is_traced {
            let (name, life) = &*self.current.borrow();
            let process = life.as_ref().map_or("--".into(), |life| format!("{}{}", ['A', 'B'][life.end], life.id));
            println!("{:>12} {process} {name:<8} {event}", self.now());
        }
    }

    /// A point at which any other task may run, and this one may be stopped or killed.
    pub fn switch(&self) {
        self.steps.set(self.steps() + 1);
        assert!(self.steps() < MOST_STEPS, "the schedule never ends");
        self.now.set(self.now() + self.random.below(1000) as Nanos);
        let count = |life: &Rc<Life>| {
            life.steps_left.update(|left| left.map(|left| left.saturating_sub(1)));
            life.steps_left.get() == Some(0)
        };
        if self.current.borrow().1.as_ref().is_some_and(count) {
            self.suspend(Yield::Preempted);
        } else if self.random.one_in(self.odds.1) {
            self.pause(self.random.up_to(LONGEST_STALL / 1000) * 1000);
        } else if self.random.one_in(self.odds.0) {
            self.suspend(Yield::Preempted);
        }
    }

    /// Waits until a condition holds, and returns true, or until a time.
    pub fn wait(&self, until: Nanos, mut condition: impl FnMut() -> bool) -> bool {
        let mut has_run = true;
        while !condition() {
            if self.now() >= until {
                return false;
            }
            self.suspend(Yield::Waiting { until, has_run });
            has_run = false;
        }
        true
    }

    pub fn pause(&self, length: Nanos) {
        self.wait(self.now() + length, || false);
    }

    pub fn pause_until(&self, since_start: Nanos) {
        self.wait(START + since_start, || false);
    }

    fn suspend(&self, reason: Yield) {
        let yielder = self.yielder.get();
        // SAFETY: only tasks come here, and each sets the pointer to its own yielder whenever it starts to run.
        unsafe { &*yielder }.suspend(reason);
        self.yielder.set(yielder);
        self.exit_if_killed();
    }

    fn exit_if_killed(&self) {
        if self.current.borrow().1.as_ref().is_some_and(|life| life.is_killed.get()) {
            resume_unwind(Box::new(Killed));
        }
    }

    pub fn spawn(&self, task: Task) {
        self.new_tasks.borrow_mut().push(task);
    }

    /// Runs tasks to their ends. It calls `on_resume` before a process runs, and `on_idle` whenever all tasks wait. The
    /// stacks are kept for the next run.
    pub fn run(self: &Rc<Self>, stacks: &mut Vec<DefaultStack>, on_resume: impl Fn(&Life), on_idle: impl Fn()) {
        let mut tasks = Vec::new();
        loop {
            tasks.extend(self.new_tasks.take().into_iter().map(|task| self.start(task, stacks.pop())));
            if tasks.is_empty() {
                return;
            }
            let due = |task: &Running| task.until.max(task.life.as_deref().map_or(0, Life::held_until));
            let ready = || (0..tasks.len()).filter(|&index| due(&tasks[index]) <= self.now());
            let Some(index) = ready().nth(self.random.below(ready().count())) else {
                on_idle();
                self.now.set(tasks.iter().map(due).min().unwrap());
                let names =
                    || Vec::from_iter(tasks.iter().map(|task| (task.life.as_ref().map(|life| life.id), task.name)));
                assert!(self.now() != NEVER, "these threads wait for ever: {:?}", names());
                continue;
            };
            self.current.replace((tasks[index].name, tasks[index].life.clone()));
            tasks[index].life.as_deref().inspect(|life| on_resume(life));
            let outcome = tasks[index].coroutine.resume(());
            if !matches!(outcome, CoroutineResult::Yield(Yield::Waiting { has_run: false, .. })) {
                tasks.iter_mut().for_each(|task| task.until = 0);
            }
            match outcome {
                CoroutineResult::Yield(Yield::Preempted) => {}
                CoroutineResult::Yield(Yield::Waiting { until, .. }) => tasks[index].until = until,
                CoroutineResult::Return(Err(failure)) if !failure.is::<Killed>() => resume_unwind(failure),
                CoroutineResult::Return(_) => {
                    stacks.push(ManuallyDrop::into_inner(tasks.remove(index).coroutine).into_stack());
                }
            }
        }
    }

    fn start(self: &Rc<Self>, Task { name, life, body }: Task, stack: Option<DefaultStack>) -> Running {
        let scheduler = self.clone();
        let coroutine = Coroutine::with_stack(stack.unwrap_or_default(), move |yielder, ()| {
            scheduler.yielder.set(yielder);
            catch_unwind(AssertUnwindSafe(|| {
                scheduler.exit_if_killed();
                body();
            }))
        });
        Running { name, life, coroutine: ManuallyDrop::new(coroutine), until: 0 }
    }
}
