//! A client: one thread that gives its fibers turns, and submits their calls when none is ready or the batch is
//! at its bound.

#![allow(unsafe_code)] // The thread's pointer to its client, and a first fiber that borrows.

mod idle;
mod pool_wait;

use std::cell::{Cell, RefCell};
use std::collections::BTreeMap;
use std::os::fd::RawFd;
use std::rc::Rc;
use std::sync::Arc;
use std::time::{Duration, Instant};
use std::{io, iter, ptr, thread};

use rustix::event::{EventfdFlags, eventfd};
use tollfree_fiber::sync::Semaphore;
use tollfree_fiber::{self as fiber, Member, Scheduler, Turn};
use tollfree_observe::trace::Kind;
use tollfree_sys::fd::Owned;

use crate::accept_queue::AcceptQueues;
use crate::backend::Backend;
use crate::client::pool_wait::PoolWait;
use crate::counters::ClientCounts;
use crate::deferred_closes;
use crate::layout::{Layout, SharedPool};
use crate::page::ClientRow;
use crate::polled::Polled;
use crate::pool::CallSet;
use crate::uring::{MAX_BATCH, Uring};
use crate::wait::{Load, Spinner, Wait};
use crate::workers::Workers;

/// Ready fibers hold a queued call or a result back for this long at most, and then until the clock is next read.
const MAX_HOLD: Duration = Duration::from_micros(200);
/// The clock is read after 1, 4, 16 and 64 turns, and then after every this many: it costs more than a turn.
const MAX_STRIDE: usize = 64;

/// A client with this many calls queued or fibers ready is busy enough for a close to join its batch.
const BUSY: usize = 4;

thread_local! {
    static CLIENT: Cell<*const Client> = const { Cell::new(ptr::null()) };
}

#[derive(Clone)]
enum Route {
    Inline,
    Polled(Rc<Polled>),
    Workers(Rc<Workers>),
}

pub struct Client {
    pub backend: Backend,
    /// The wait mode of `backend`.
    wait: Cell<Wait>,
    load: RefCell<Load>,
    /// For the waits that follow a part of a parallel loop.
    group_spinner: RefCell<Spinner>,
    pools: Vec<PoolWait>,
    routes: [Route; CallSet::ALL.len()],
    pub counts: ClientCounts,
    pub row: Option<ClientRow>,
    pub accept_queues: Option<Arc<AcceptQueues>>,
    /// The listeners on which a worker is accepting for one of its fibers.
    pub accepting: RefCell<Vec<RawFd>>,
    /// By a futex's address. Fibers that wait on one word take turns, so that they need one worker between them.
    pub futex_turns: RefCell<BTreeMap<usize, Rc<Semaphore>>>,
    /// It has listed a [close](deferred_closes) since its last batch.
    has_closes: Cell<bool>,
    /// It belongs to no group, and serves [one call at a time](crate::private) of a plain thread's.
    pub is_private: bool,
    pub scheduler: Scheduler,
}

impl Client {
    pub fn new(layout: &Layout, counts: ClientCounts) -> io::Result<Self> {
        let wake_fd = Arc::new(eventfd(0, EventfdFlags::CLOEXEC | EventfdFlags::NONBLOCK)?);
        let backend = Backend::new(wake_fd.clone(), layout.try_uring, counts.clone())?;
        let scheduler = Scheduler::new(layout.stack_size, move || _ = rustix::io::write(&wake_fd, &1u64.to_ne_bytes()));
        let mut pools = Vec::new();
        let mut by_pool = Vec::new();
        for (shared, wait) in &layout.pools {
            by_pool.push(match (shared, backend.uring()) {
                (SharedPool::Poller(_), None) => Route::Inline,
                (SharedPool::Poller(poller), Some(_)) => {
                    let polled = Rc::new(poller.attach(counts.clone())?);
                    pools.push(PoolWait::new(polled.clone(), *wait));
                    Route::Polled(polled)
                }
                (SharedPool::Threads(threads, _), _) => {
                    let workers = Rc::new(Workers::new(Arc::clone(threads), scheduler.inbox().clone()));
                    pools.push(PoolWait::new(workers.clone(), *wait));
                    Route::Workers(workers)
                }
            });
        }
        let routes = layout.routes.map(|pool| pool.map_or(Route::Inline, |pool| by_pool[pool].clone()));
        let load = RefCell::new(Load::new(Instant::now()));
        let wait = Cell::new(layout.inline_wait);
        let group_spinner = RefCell::default();
        let accept_queues = layout.accept_queues.clone();
        let (row, accepting, futex_turns, has_closes, is_private) = Default::default();
        Ok(Self {
            backend,
            wait,
            load,
            group_spinner,
            pools,
            routes,
            counts,
            row,
            accept_queues,
            accepting,
            futex_turns,
            has_closes,
            is_private,
            scheduler,
        })
    }

    /// Calls `f` with the calling fiber's client, or with `None` if the caller has to make its calls directly.
    #[inline(always)]
    pub fn with_current<T>(f: impl FnOnce(Option<&Self>) -> T) -> T {
        // SAFETY: the pointer is set only while `run` borrows the client. `f` runs on a fiber, and `run` outlasts them
        // all.
        f(if fiber::may_switch() { unsafe { CLIENT.get().as_ref() } } else { None })
    }

    #[inline(always)]
    pub fn uring_for(&self, set: Option<CallSet>) -> Option<&Uring> {
        match set.map_or(&Route::Inline, |set| &self.routes[set as usize]) {
            Route::Inline => self.backend.uring(),
            Route::Polled(polled) => Some(&polled.uring),
            Route::Workers(_) => None,
        }
    }

    /// Counts and traces one call of the running fiber's.
    #[inline(always)]
    pub fn count_call(&self, name: impl FnOnce() -> &'static str) {
        self.counts.count_call();
        self.scheduler.tracer.call(name);
    }

    /// Whether calls of this set are made on the client's own thread.
    pub fn keeps(&self, set: CallSet) -> bool {
        matches!(self.routes[set as usize], Route::Inline)
    }

    pub fn workers_for(&self, set: CallSet) -> Option<&Workers> {
        if let Route::Workers(workers) = &self.routes[set as usize] { Some(workers) } else { None }
    }

    /// The workers that take this set, or else those for closures.
    pub fn nearest_workers(&self, set: CallSet) -> &Workers {
        self.workers_for(set).or(self.workers_for(CallSet::Blocking)).expect("every group has workers for closures")
    }

    /// Adds the listed closes to the batch.
    #[cold]
    fn queue_closes(&self) {
        let fds = deferred_closes::take();
        match (self.workers_for(CallSet::Close), self.backend.uring()) {
            (Some(workers), _) => workers.close(fds),
            (_, Some(uring)) => fds.into_iter().for_each(|fd| uring.close(fd)),
            _ => drop(fds),
        }
    }

    /// Runs `main` as the first fiber, once `begin` has agreed, and returns when every fiber of the group has ended.
    ///
    /// `begin` is told whether this client is able to start. One that is no `member` ends with its own fibers.
    pub fn run<T>(
        &self,
        member: Option<Member>,
        begin: impl FnOnce(bool) -> bool,
        main: impl FnOnce() -> T,
    ) -> io::Result<Option<thread::Result<T>>> {
        let agreed = Cell::new(false);
        let first = self.scheduler.enter(|| {
            // SAFETY: `drive` returns only when the fiber has ended, and `enter` aborts if it unwinds.
            let first = unsafe { fiber::spawn_unchecked(|| agreed.get().then(main)) };
            agreed.set(begin(first.is_ok()));
            if let Some(member) = member.filter(|_| agreed.get()) {
                self.scheduler.join_group(member);
            }
            CLIENT.set(self);
            // SAFETY: `enter` has checked that the thread ran no fibers.
            unsafe { self.drive() };
            CLIENT.set(ptr::null());
            first
        });
        let outcome = first?.join().transpose();
        Ok(self.scheduler.take_policy_panic().map(Err).or(outcome))
    }

    /// The client's loop.
    ///
    /// # Safety
    ///
    /// The caller must be the client's thread, and not one of its fibers.
    unsafe fn drive(&self) {
        let mut now = Instant::now();
        loop {
            if let Some(row) = &self.row {
                row.begin_round(&self.scheduler, self.wait_modes());
            }
            if self.scheduler.has_policy() {
                self.give_picked_turns(now)
            } else {
                self.give_turns(now)
            }
            if let Some(row) = &self.row {
                row.end_round(&self.scheduler, &self.counts, self.backend.uring().is_some());
            }
            // The last round's closes need no batch of their own.
            if self.has_closes.take() {
                if self.scheduler.has_fibers() { self.queue_closes() } else { drop(deferred_closes::take()) }
            }
            if self.scheduler.ready() > 0 {
                self.pools.iter().for_each(|remote| remote.pool.flush());
                self.backend.submit_and_wait(0, None);
                // SAFETY: the caller's promise.
                unsafe { self.reap_backend() };
                for remote in &self.pools {
                    // SAFETY: only this client's fibers use its pools.
                    unsafe { remote.pool.reap(&self.scheduler) };
                }
                now = Instant::now();
                self.scheduler.tick(now);
            } else if self.scheduler.has_fibers() || self.scheduler.is_needed_by_group() {
                self.scheduler.tracer.note(Kind::Sleep, 0);
                // SAFETY: the caller's promise.
                now = unsafe { self.idle(now) };
                self.scheduler.tracer.note(Kind::Wake, 0);
                if self.is_signalled() {
                    fiber::cancel_roots();
                }
            } else {
                // The kernel stops at an entry that it refuses, so closes may still be queued.
                return self.backend.uring().into_iter().for_each(Uring::send_all);
            }
        }
    }

    /// Whether a signal is to end the call that a private client serves.
    #[inline]
    fn is_signalled(&self) -> bool {
        self.is_private && fiber::signalled_at().is_some()
    }

    /// The wait mode of the back end, and then that of each remote pool.
    #[inline]
    fn wait_modes(&self) -> impl Iterator<Item = &Cell<Wait>> {
        iter::once(&self.wait).chain(self.pools.iter().map(|remote| &remote.wait))
    }

    /// Runs fibers until none is ready or it is time to submit the batch.
    #[inline]
    fn give_turns(&self, start: Instant) {
        let mut turns = 0;
        let mut stride = 1;
        while let Some(yields_in_a_row) = Scheduler::run_turns(stride) {
            turns += stride;
            stride = (turns * 3).min(MAX_STRIDE);
            let now = Instant::now();
            self.scheduler.tick(now);
            if self.is_time_to_submit(now - start, turns, yields_in_a_row.min(turns)) {
                return;
            }
        }
    }

    /// The same under a policy. The clock is read after every turn, so a fiber whose timer is due competes for the
    /// next.
    #[inline(never)]
    fn give_picked_turns(&self, start: Instant) {
        let sent = self.counts.calls();
        let mut now = start;
        let mut turns = 0;
        let mut yields_in_a_row = 0;
        while let Some(turn) = self.scheduler.run_picked(&mut now) {
            turns += 1;
            yields_in_a_row = if turn == Turn::Yielded { yields_in_a_row + 1 } else { 0 };
            if self.scheduler.ready() == 0 {
                return;
            }
            self.scheduler.tick(now);
            let calls = (self.counts.calls() - sent) as usize;
            if (calls > 0 && self.scheduler.policy_sends_batch(calls))
                || self.is_time_to_submit(now - start, turns, yields_in_a_row)
            {
                return;
            }
        }
    }

    #[inline]
    fn is_time_to_submit(&self, held: Duration, turns: usize, yields_in_a_row: usize) -> bool {
        // When all that are ready only yield, the batch has stopped growing.
        let complete = yields_in_a_row >= self.scheduler.ready();
        // A turn queues one call at most, so this bounds the batch's count.
        let full = turns >= MAX_BATCH;
        held >= MAX_HOLD || ((complete || full) && self.has_work())
    }

    /// Whether calls wait to be sent or results to be handed out, as far as can be told without a system call.
    fn has_work(&self) -> bool {
        let backend = self
            .backend
            .uring()
            .is_some_and(|uring| uring.queued() > 0 || uring.has_results() || uring.has_withheld_results());
        backend || self.pools.iter().any(|remote| remote.pool.has_work())
    }

    /// # Safety
    ///
    /// No fiber may be running.
    #[inline]
    unsafe fn reap_backend(&self) -> usize {
        let had_uring = self.backend.uring().is_some();
        let mut load = self.load.borrow_mut();
        // SAFETY: only this client's fibers use its back end, and the caller answers for the rest.
        let count = unsafe { self.backend.reap(&self.scheduler, |fiber| load.result_for(fiber)) };
        if had_uring
            && self.backend.uring().is_none()
            && let Some(row) = &self.row
        {
            row.note_refusal();
        }
        count
    }
}

/// Whether spinning in the calling fiber would hold back a sibling, or a sibling's call.
pub fn others_ready() -> bool {
    Client::with_current(|client| client.is_some_and(|client| client.scheduler.ready() > 0 || client.has_work()))
}

/// Sends the calls that the calling fiber's siblings have queued.
pub fn flush() {
    Client::with_current(|client| {
        let Some(client) = client else { return };
        client.pools.iter().for_each(|remote| remote.pool.flush());
        if client.backend.uring().is_some_and(|uring| uring.queued() > 0) {
            client.backend.submit_and_wait(0, None);
        }
    });
}

/// Closes a connection: with the next batch if the caller's client is busy, and otherwise now.
pub fn close_connection(socket: Owned) {
    Client::with_current(|client| {
        let Some(client) = client else { return };
        let is_busy = |uring: &Uring| uring.queued() + client.scheduler.ready() >= BUSY;
        let joins_batch = match client.routes[CallSet::Close as usize] {
            Route::Inline => client.backend.uring().is_some_and(is_busy),
            Route::Workers(_) => client.scheduler.ready() >= BUSY,
            // Its thread could still be behind when the client ends.
            Route::Polled(_) => false,
        };
        if joins_batch && deferred_closes::defer(socket) {
            client.has_closes.set(true);
            client.scheduler.tracer.call(|| "close");
        }
    });
}

/// Whether the caller runs on a [private](crate::private) client.
pub fn is_private() -> bool {
    Client::with_current(|client| client.is_some_and(|client| client.is_private))
}

/// Has the calling fiber's client watched from now on.
pub fn watch_for_stalls() {
    Client::with_current(|client| {
        if let Some(Client { row: Some(row), .. }) = client {
            row.watch_for_stalls();
        }
    });
}
