//! How a client waits when none of its fibers is ready.
//!
//! It sleeps in one place only: its own ring, or its epoll set. Everything else that can finish a call is a
//! [`Source`], which is asked for its results and can end that sleep. The first pool whose wait mode is satisfied ends
//! the wait, and so does a timer or a wake from another thread.

use std::cell::Cell;
use std::rc::Rc;
use std::time::{Duration, Instant};

use tollfree_fiber::Scheduler;
use tollfree_shm::policy::{Peer, may_spin};
use tollfree_sys::Linux;

use crate::client::Client;
use crate::operator::Post;
use crate::own::Own;
use crate::wait::{Plan, Spinner, Wait};

/// Something besides the client's own ring that finishes calls.
pub trait Source {
    fn in_flight(&self) -> usize;

    /// Whether `flush` or `reap` has anything to do. It must not enter the kernel.
    fn has_work(&self) -> bool;

    /// Sets the queued calls going.
    fn flush(&self);

    /// Wakes the fibers whose calls have ended, and returns their number.
    fn reap(&self, scheduler: &Scheduler) -> usize;

    /// Arranges for a sleep in `own` to end by the time that `want` more results are in. Returns `false` if the client
    /// must not sleep.
    fn prepare_to_sleep(&self, own: &Own, want: usize) -> bool;
}

/// A source, with its wait mode and its part in the present wait.
pub struct Side {
    pub source: Rc<dyn Source>,
    pub wait: Cell<Wait>,
    spinner: Cell<Spinner>,
    plan: Cell<Plan>,
    results: Cell<usize>,
}

impl Side {
    pub fn new(source: Rc<dyn Source>, wait: Wait) -> Self {
        Self {
            source,
            wait: Cell::new(wait),
            spinner: Cell::default(),
            plan: Cell::new(Plan::ANY),
            results: Cell::new(0),
        }
    }

    fn with_spinner<T>(&self, f: impl FnOnce(&mut Spinner) -> T) -> T {
        let mut spinner = self.spinner.get();
        let outcome = f(&mut spinner);
        self.spinner.set(spinner);
        outcome
    }

    /// How many more results would satisfy it.
    fn missing(&self, waited: Duration) -> usize {
        self.plan.get().need(waited).saturating_sub(self.results.get())
    }
}

fn plan_spin(spinner: &mut Spinner) -> Plan {
    if may_spin(&Linux, Peer::Running) { spinner.plan() } else { Plan::ANY }
}

impl Client {
    /// Sends the batch and waits. Takes the time at which the last wait or crossing ended, and returns the next.
    #[inline]
    pub fn idle(&self, last: Instant) -> Instant {
        let in_flight = self.own.in_flight();
        let plan = self.wait.get().plan(in_flight, || match self.own.ring() {
            Some(_) => self.load.borrow_mut().plan(last, in_flight),
            // Each call is a crossing of its own here, so company saves little.
            None => Plan::ANY,
        });
        let has_sides = self.sides.iter().any(|side| side.source.in_flight() > 0);
        let sides = if has_sides { &self.sides[..] } else { &[] };
        for side in sides {
            side.plan.set(side.wait.get().plan(side.source.in_flight(), || side.with_spinner(plan_spin)));
            side.results.set(0);
        }
        // Waking a thread takes longer than a short loop does.
        let for_crew = self.scheduler.expects_crew().then(|| plan_spin(&mut self.crew_spinner.borrow_mut()));
        // Without timers or sides the exact time is not worth its cost: the kernel times the first sleep.
        let is_timed = has_sides || for_crew.is_some() || self.scheduler.next_tick().is_some();
        let start = if is_timed { Instant::now() } else { last };
        let (mut now, mut waited, mut results) = (start, Duration::ZERO, 0);
        loop {
            sides.iter().for_each(|side| side.source.flush());
            if !for_crew.is_some_and(|plan| plan.spins(waited)) && self.prepare_to_sleep(plan, sides, waited) {
                // To the kernel a side's signal is one more result, so it would wait out a fixed mode's time-out.
                let want = if has_sides && !self.wait.get().is_adaptive() { 1 } else { plan.need(waited) - results };
                let timer = self.scheduler.next_tick().map(|at| at.saturating_duration_since(now));
                let patience = sides.iter().filter_map(|side| side.plan.get().patience(waited));
                self.own.cross(want, patience.chain(plan.patience(waited)).chain(timer).min());
            } else {
                self.own.cross(0, None);
                std::hint::spin_loop();
            }
            results += self.reap_own();
            now = Instant::now();
            waited = now - start;
            let mut over = self.scheduler.tick(now) || results >= plan.need(waited);
            for side in sides {
                side.results.set(side.results.get() + side.source.reap(&self.scheduler));
                over |= side.missing(waited) == 0;
            }
            if over || self.post.as_ref().is_some_and(Post::has_changes) {
                break;
            }
        }
        self.load.borrow_mut().waited_for(plan, results, waited);
        if let Some(plan) = for_crew {
            self.crew_spinner.borrow_mut().waited_for(plan, 1, waited);
        }
        for side in sides {
            side.with_spinner(|spinner| spinner.waited_for(side.plan.get(), side.results.get(), waited));
        }
        now
    }

    #[inline]
    fn prepare_to_sleep(&self, own: Plan, sides: &[Side], waited: Duration) -> bool {
        let busy = || sides.iter().filter(|side| side.source.in_flight() > 0);
        !own.spins(waited)
            && !busy().any(|side| side.plan.get().spins(waited))
            && busy().all(|side| side.source.prepare_to_sleep(&self.own, side.missing(waited)))
            && self.scheduler.try_sleep()
    }
}

#[test]
fn no_spin_is_planned_once_spinning_is_switched_off() {
    crate::settings::settings();
    tollfree_observe::own::switches().set_spin(false);
    assert_eq!(plan_spin(&mut Spinner::default()), Plan::ANY);
}
