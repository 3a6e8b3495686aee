//! A client: one thread that gives its fibers turns, and crosses when none is ready or the batch is at its bound.

#![allow(unsafe_code)] // The thread's pointer to its client, and a first fiber that borrows.

use std::cell::{Cell, RefCell};
use std::os::fd::AsFd;
use std::rc::Rc;
use std::sync::Arc;
use std::time::{Duration, Instant};
use std::{io, ptr, thread};

use rustix::event::{EventfdFlags, eventfd};
use tollfree_fiber::{self as fiber, Member, Scheduler, Turn};
use tollfree_observe::trace::Kind;

use crate::accept::AcceptQueues;
use crate::counters::Tally;
use crate::group::{Layout, Shared};
use crate::idle::Side;
use crate::operator::Post;
use crate::own::Own;
use crate::polled::Polled;
use crate::pool::Set;
use crate::ring::{MAX_BATCH, Ring};
use crate::wait::{Load, Spinner, Wait};
use crate::workers::Workers;

/// Ready fibers hold a queued call or a result back for this long at most, and then until the clock is next read.
const MAX_HOLD: Duration = Duration::from_micros(200);
/// The clock is read after 1, 4, 16 and 64 turns, and then after every this many: it costs more than a turn.
const MAX_STRIDE: usize = 64;

thread_local! {
    static CLIENT: Cell<*const Client> = const { Cell::new(ptr::null()) };
}

#[derive(Clone)]
enum Route {
    Own,
    Polled(Rc<Polled>),
    Workers(Rc<Workers>),
}

pub struct Client {
    pub own: Own,
    /// The wait mode of `own`.
    pub wait: Cell<Wait>,
    pub load: RefCell<Load>,
    /// For the waits that follow a part of a parallel loop.
    pub crew_spinner: RefCell<Spinner>,
    pub sides: Vec<Side>,
    routes: [Route; Set::ALL.len()],
    pub tally: Tally,
    pub post: Option<Post>,
    pub accept_queues: Option<Arc<AcceptQueues>>,
    /// Last, because it keeps the bell open.
    pub scheduler: Scheduler,
}

impl Client {
    pub fn new(layout: &Layout, tally: Tally) -> io::Result<Self> {
        let bell = eventfd(0, EventfdFlags::CLOEXEC | EventfdFlags::NONBLOCK)?;
        // SAFETY: the scheduler keeps the bell open, and is dropped last.
        let own = unsafe { Own::new(bell.as_fd(), layout.try_ring, tally.clone()) }?;
        let scheduler = Scheduler::new(layout.stack_size, move || _ = rustix::io::write(&bell, &1u64.to_ne_bytes()))?;
        let (mut sides, mut pools) = (Vec::new(), Vec::new());
        for (shared, wait) in &layout.pools {
            pools.push(match (shared, own.ring()) {
                (Shared::Poller(_), None) => Route::Own,
                (Shared::Poller(poller), Some(_)) => {
                    let polled = Rc::new(poller.attach(tally.clone())?);
                    sides.push(Side::new(polled.clone(), *wait));
                    Route::Polled(polled)
                }
                (Shared::Threads(threads, _), _) => {
                    let workers = Rc::new(Workers::new(Arc::clone(threads), scheduler.inbox().clone()));
                    sides.push(Side::new(workers.clone(), *wait));
                    Route::Workers(workers)
                }
            });
        }
        let routes = layout.routes.map(|pool| pool.map_or(Route::Own, |pool| pools[pool].clone()));
        let load = RefCell::new(Load::new(Instant::now()));
        let (wait, crew_spinner) = (Cell::new(layout.own_wait), RefCell::default());
        let accept_queues = layout.accept_queues.clone();
        Ok(Self { own, wait, load, crew_spinner, sides, routes, tally, post: None, accept_queues, scheduler })
    }

    /// The calling fiber's client, unless the caller has to make its calls directly. Do not keep it beyond the call.
    #[inline(always)]
    pub fn current<'a>() -> Option<&'a Self> {
        // SAFETY: the pointer is set only while `run` borrows the client, and that outlasts every fiber.
        if fiber::may_switch() { unsafe { CLIENT.get().as_ref() } } else { None }
    }

    #[inline(always)]
    pub fn ring_for(&self, set: Option<Set>) -> Option<&Ring> {
        match set.map_or(&Route::Own, |set| &self.routes[set as usize]) {
            Route::Own => self.own.ring(),
            Route::Polled(polled) => Some(&polled.0),
            Route::Workers(_) => None,
        }
    }

    /// Counts and traces one call of the running fiber's.
    #[inline(always)]
    pub fn count_call(&self, name: impl FnOnce() -> &'static str) {
        self.tally.call();
        self.scheduler.tracer.call(name);
    }

    /// Whether calls of this set are made on the client's own thread.
    pub fn keeps(&self, set: Set) -> bool {
        matches!(self.routes[set as usize], Route::Own)
    }

    pub fn workers_for(&self, set: Set) -> Option<&Workers> {
        if let Route::Workers(workers) = &self.routes[set as usize] { Some(workers) } else { None }
    }

    pub fn blocking_workers(&self) -> &Workers {
        self.workers_for(Set::Blocking).expect("every group has workers for closures")
    }

    /// Runs `main` as the first fiber, once `begin` has agreed, and returns when every fiber of the crew has ended.
    ///
    /// `begin` is told whether this client is able to.
    pub fn run<T>(
        &self,
        member: Member,
        begin: impl FnOnce(bool) -> bool,
        main: impl FnOnce() -> T,
    ) -> io::Result<Option<thread::Result<T>>> {
        let agreed = Cell::new(false);
        let first = self.scheduler.enter(|| {
            // SAFETY: `drive` returns only when the fiber has ended, and `enter` aborts if it unwinds.
            let first = unsafe { fiber::spawn_unchecked(|| agreed.get().then(main)) };
            agreed.set(begin(first.is_ok()));
            if agreed.get() {
                self.scheduler.join_crew(member);
            }
            CLIENT.set(self);
            self.drive();
            CLIENT.set(ptr::null());
            first
        });
        let outcome = first?.join().transpose();
        Ok(self.scheduler.take_policy_panic().map(Err).or(outcome))
    }

    fn drive(&self) {
        let mut now = Instant::now();
        loop {
            self.post.as_ref().inspect(|post| post.begin_round(self));
            if self.scheduler.has_policy() {
                self.give_picked_turns(now)
            } else {
                self.give_turns(now)
            }
            self.post.as_ref().inspect(|post| post.end_round(self));
            if self.scheduler.ready() > 0 {
                self.sides.iter().for_each(|side| side.source.flush());
                self.own.cross(0, None);
                self.reap_own();
                self.sides.iter().for_each(|side| _ = side.source.reap(&self.scheduler));
                now = Instant::now();
                self.scheduler.tick(now);
            } else if self.scheduler.has_fibers() || self.scheduler.rests() {
                self.scheduler.tracer.note(Kind::Sleep, 0);
                now = self.idle(now);
                self.scheduler.tracer.note(Kind::Wake, 0);
            } else {
                return;
            }
        }
    }

    /// Runs fibers until none is ready or it is time to cross.
    #[inline]
    fn give_turns(&self, start: Instant) {
        let (mut turns, mut stride) = (0, 1);
        while let Some(yields_in_a_row) = Scheduler::run_turns(stride) {
            turns += stride;
            stride = (turns * 3).min(MAX_STRIDE);
            let now = Instant::now();
            self.scheduler.tick(now);
            if self.is_time_to_cross(now - start, turns, yields_in_a_row.min(turns)) {
                return;
            }
        }
    }

    /// The same under a policy. The clock is read after every turn, so a fiber whose timer is due competes for the next.
    #[inline(never)]
    fn give_picked_turns(&self, start: Instant) {
        let (mut now, mut turns, mut yields_in_a_row, sent) = (start, 0, 0, self.tally.counts().0);
        while let Some(turn) = self.scheduler.run_picked(&mut now) {
            turns += 1;
            yields_in_a_row = if turn == Turn::Yielded { yields_in_a_row + 1 } else { 0 };
            if self.scheduler.ready() == 0 {
                return;
            }
            self.scheduler.tick(now);
            let calls = (self.tally.counts().0 - sent) as usize;
            if (calls > 0 && self.scheduler.policy_sends_batch(calls))
                || self.is_time_to_cross(now - start, turns, yields_in_a_row)
            {
                return;
            }
        }
    }

    #[inline]
    fn is_time_to_cross(&self, held: Duration, turns: usize, yields_in_a_row: usize) -> bool {
        // When all that are ready only yield, the batch has stopped growing.
        let complete = yields_in_a_row >= self.scheduler.ready();
        // A turn queues one call at most, so this bounds the batch's count.
        let full = turns >= MAX_BATCH;
        held >= MAX_HOLD || ((complete || full) && self.has_work())
    }

    /// Whether calls wait to be sent or results to be handed out, as far as can be told without crossing.
    fn has_work(&self) -> bool {
        let own =
            self.own.ring().is_some_and(|ring| ring.queued() > 0 || ring.has_results() || ring.has_withheld_results());
        own || self.sides.iter().any(|side| side.source.has_work())
    }

    #[inline]
    pub fn reap_own(&self) -> usize {
        let (had_ring, mut load) = (self.own.ring().is_some(), self.load.borrow_mut());
        let count = self.own.reap(&self.scheduler, |fiber| load.result_for(fiber));
        if had_ring && self.own.ring().is_none() {
            self.post.as_ref().inspect(|post| post.note_refusal());
        }
        count
    }
}

/// Whether spinning in the calling fiber would hold back a sibling, or a sibling's call.
pub fn others_ready() -> bool {
    Client::current().is_some_and(|client| client.scheduler.ready() > 0 || client.has_work())
}

/// Sends the calls that the calling fiber's siblings have queued.
pub fn flush() {
    if let Some(client) = Client::current() {
        client.sides.iter().for_each(|side| side.source.flush());
        if client.own.ring().is_some_and(|ring| ring.queued() > 0) {
            client.own.cross(0, None);
        }
    }
}
