//! A group: its settings, and starting and ending its threads.

#![allow(unsafe_code)] // `run` is where the caller accepts the rules of fibers.

use std::num::NonZero;
use std::panic::AssertUnwindSafe;
use std::sync::{Arc, Condvar, Mutex, PoisonError};
use std::thread::{self, Scope};
use std::{io, panic};

use tollfree_fiber::{Schedule, SchedulerGroup, is_effect, lock};

use crate::call::blocking;
use crate::client::Client;
use crate::counters::Counters;
use crate::error::{explain, invalid};
use crate::handle::{GroupHandle, Owner};
use crate::layout::{Layout, SharedPool, may_try_uring};
use crate::page::GroupPage;
use crate::polled::Poller;
use crate::pool::{CallSet, Calls, Kind, Pool, check_cpus, pin};
use crate::redirect::Sets;
use crate::running::Running;
use crate::settings::settings;
use crate::threads::Threads;
use crate::wait::Wait;

const STACK_SIZES: std::ops::RangeInclusive<usize> = 16 << 10..=1 << 30;

/// Threads, called clients, that each run their own fibers and carry those fibers' calls into the kernel together.
///
/// Settings are checked by [`run`](Self::run).
#[derive(Debug)]
#[must_use = "a group does nothing until it is run"]
pub struct Group {
    name: String,
    clients: usize,
    cpus: Option<Vec<usize>>,
    stack_size: usize,
    wait: Wait,
    schedule: Schedule,
    pools: Vec<(Calls, Pool)>,
    redirected: Sets,
    counters: Counters,
    owner: Owner,
}

impl Default for Group {
    fn default() -> Self {
        Self::new()
    }
}

impl Group {
    /// One client, with stacks of 256 KiB, round robin and the adaptive wait mode.
    pub fn new() -> Self {
        let counters = Counters::new();
        Self {
            name: "tollfree".into(),
            clients: 1,
            cpus: None,
            stack_size: 256 << 10,
            wait: Wait::adaptive(),
            schedule: Schedule::round_robin(),
            pools: Vec::new(),
            redirected: Sets::NONE,
            owner: Owner::new(counters.clone()),
            counters,
        }
    }

    /// The name from which its threads take theirs.
    pub fn name(self, name: &str) -> Self {
        Self { name: name.into(), ..self }
    }

    /// How many clients it has.
    pub fn clients(self, count: usize) -> Self {
        Self { clients: count, ..self }
    }

    /// Pins each client to one CPU, taking these in turn.
    pub fn cpus(self, cpus: impl IntoIterator<Item = usize>) -> Self {
        Self { cpus: Some(cpus.into_iter().collect()), ..self }
    }

    /// The size of each fiber's stack, from 16 KiB to 1 GiB. Only the pages that a fiber touches take memory.
    pub fn stack_size(self, bytes: usize) -> Self {
        Self { stack_size: bytes, ..self }
    }

    /// The wait mode of every pool that has none of its own.
    pub fn wait(self, wait: Wait) -> Self {
        Self { wait, ..self }
    }

    /// The order in which each client runs its ready fibers.
    pub fn schedule(self, schedule: Schedule) -> Self {
        Self { schedule, ..self }
    }

    /// Routes `calls` to `pool`. If a set is routed twice, the later pool takes it.
    pub fn pool(mut self, calls: Calls, pool: Pool) -> Self {
        self.pools.push((calls, pool));
        self
    }

    /// Starts every fiber with these sets of libc's calls [redirected](crate::redirect::redirect).
    pub fn redirect(self, sets: Sets) -> Self {
        Self { redirected: sets, ..self }
    }

    /// A handle by which any thread can stop it, spawn on its clients, or attach to it.
    pub fn handle(&self) -> GroupHandle {
        self.owner.0.clone()
    }

    /// A handle to its counts, which stays valid while it runs and afterwards.
    pub fn counters(&self) -> Counters {
        self.counters.clone()
    }

    /// Runs `main` as the first fiber of each client, with that client's index, and returns the results in order once
    /// every fiber has ended. Until then, a client with no fibers stays to take part in parallel loops.
    ///
    /// While a fiber unwinds, its calls block the whole client for up to half a second, and only then let siblings
    /// run. Joining and the waits in `sync` let them run at once.
    ///
    /// # Errors
    ///
    /// If a setting is wrong, which is `InvalidInput`, or a client cannot start. Then `main` is never called.
    ///
    /// # Panics
    ///
    /// If `main` panics, the other fibers still run to their end, and then the panic continues in the caller.
    ///
    /// # Safety
    ///
    /// A client's fibers share its thread, and any call into this crate may switch between them. Code that assumes
    /// that a thread does one thing at a time, in nested order, must not be suspended half-way. So no fiber may wait
    /// or yield:
    ///
    /// - while a thread-local points to something on its stack, or borrowed by it, as with `scoped-tls`;
    /// - while it holds a lock that the same thread may take again, such as a re-entrant mutex, if that lock hands
    ///   out anything that two holders must not share;
    /// - inside a signal handler, or on a stack of some other coroutine library.
    ///
    /// Waiting while holding a `std::sync` lock is sound, but deadlocks the client if a sibling asks for that lock.
    pub unsafe fn run<T: Send>(self, main: impl Fn(usize) -> T + Sync) -> io::Result<Vec<T>> {
        let layout = self.layout()?;
        // This applies `TOLLFREE_SPIN`, which the clients' waits obey.
        settings();
        let running = Arc::new(Running {
            page: GroupPage::new(&self.name, self.clients, &layout),
            layout,
            schedulers: SchedulerGroup::new(self.clients),
            schedule: self.schedule.clone(),
            redirected: self.redirected,
        });
        let start = Start::new(self.clients);
        let main = &main;
        // The caller may itself be a fiber, whose siblings should not have to wait.
        let outcomes = blocking(|| {
            thread::scope(|scope| {
                let _close = CloseWorkers(&running.layout);
                for (shared, _) in &running.layout.pools {
                    if let SharedPool::Threads(threads, pool) = shared {
                        threads.start(scope, &self.name, pool)?;
                    }
                }
                self.run_clients(scope, &running, &start, main)
            })
        })?;
        Ok(outcomes.into_iter().map(|outcome| outcome.unwrap_or_else(|panic| panic::resume_unwind(panic))).collect())
    }

    /// Like [`run`](Self::run), but if `main` returns an error or panics on any client, the group is
    /// [stopped](GroupHandle::stop) at once.
    ///
    /// # Errors
    ///
    /// Those of `run`, or else the first of `main`'s that is not merely the effect of a cancellation.
    ///
    /// # Safety
    ///
    /// As for `run`.
    pub unsafe fn try_run<T: Send>(self, main: impl Fn(usize) -> io::Result<T> + Sync) -> io::Result<Vec<T>> {
        let (handle, errors) = (self.handle(), Mutex::new(Vec::new()));
        let guarded = |index| {
            let outcome = panic::catch_unwind(AssertUnwindSafe(|| main(index)));
            let value = outcome.map(|result| result.map_err(|error| lock(&errors).push(error)).ok());
            if !matches!(value, Ok(Some(_))) {
                handle.stop();
            }
            value.unwrap_or_else(|panic| panic::resume_unwind(panic))
        };
        // SAFETY: the caller's promise.
        let values = unsafe { self.run(guarded) }?;
        let cause = errors.into_inner().unwrap_or_else(PoisonError::into_inner).into_iter().min_by_key(is_effect);
        cause.map_or_else(|| Ok(values.into_iter().flatten().collect()), Err)
    }

    fn run_clients<'scope, T: Send + 'scope>(
        &'scope self,
        scope: &'scope Scope<'scope, '_>,
        running: &'scope Arc<Running>,
        start: &'scope Start,
        main: &'scope (impl Fn(usize) -> T + Sync),
    ) -> io::Result<Vec<thread::Result<T>>> {
        let mut threads = Vec::new();
        for index in 0..self.clients {
            let thread = thread::Builder::new().name(format!("{}-{index}", self.name)).spawn_scoped(scope, move || {
                // Making a policy runs the program's code.
                let client = panic::catch_unwind(AssertUnwindSafe(|| self.set_up(index, running)));
                if !matches!(client, Ok(Ok(_))) {
                    start.agree(false);
                }
                let client = client.unwrap_or_else(|panic| panic::resume_unwind(panic))?;
                let _place = self.owner.0.enter(&client);
                client.run(
                    Some(running.schedulers.add_member(index, client.scheduler.inbox())),
                    |able| start.agree(able),
                    || self.owner.0.begin(running, || main(index)),
                )
            });
            threads.push(thread.map_err(|error| explain("cannot start a client", error)).inspect_err(|_| {
                start.agree(false);
            })?);
        }
        let ended: Vec<_> = threads.into_iter().map(|thread| thread.join()).collect();
        let outcomes = ended.into_iter().map(|ended| ended.unwrap_or_else(|panic| Ok(Some(Err(panic)))));
        outcomes.filter_map(Result::transpose).collect()
    }

    fn set_up(&self, index: usize, running: &Running) -> io::Result<Client> {
        // Before pinning, or an unplaced polling thread could be confined to this client's CPU.
        let mut client = running.new_client(index, self.counters.add_client())?;
        if let Some(cpus) = &self.cpus {
            pin(&[cpus[index % cpus.len()]])?;
        }
        running.follow_schedule(&mut client, index)?;
        Ok(client)
    }

    fn check(&self) -> io::Result<()> {
        if self.clients == 0 {
            return Err(invalid("a group needs at least one client"));
        }
        if !STACK_SIZES.contains(&self.stack_size) {
            return Err(invalid(format!("a stack of {} bytes is not between 16 KiB and 1 GiB", self.stack_size)));
        }
        if self.name.contains('\0') {
            return Err(invalid("a group's name cannot contain a NUL"));
        }
        if let Some(cpus) = &self.cpus {
            check_cpus(cpus)?;
        }
        self.pools.iter().try_for_each(|(calls, pool)| pool.check(*calls))
    }

    fn layout(&self) -> io::Result<Layout> {
        self.check()?;
        let fallback = (Calls::BLOCKING, Pool::threads(thread::available_parallelism().map_or(1, NonZero::get)));
        let pools: Vec<_> = [&fallback].into_iter().chain(&self.pools).collect();
        let chosen =
            CallSet::ALL.map(|set| pools.iter().rposition(|(calls, pool)| calls.contains(set) && pool.takes(set)));
        let mut shared = Vec::new();
        let mut routes = [None; CallSet::ALL.len()];
        let mut inline_wait = None;
        for (index, (_, pool)) in pools.iter().enumerate().filter(|&(index, _)| chosen.contains(&Some(index))) {
            let resource = match pool.kind {
                Kind::Inline if pool.wait.is_some() && inline_wait.is_some() && pool.wait != inline_wait => {
                    return Err(invalid("inline pools share the client's io_uring, so they must share a wait mode"));
                }
                Kind::Inline => {
                    inline_wait = inline_wait.or(pool.wait);
                    continue;
                }
                Kind::Polled => SharedPool::Poller(Poller::new(pool.cpus.as_ref().map(|cpus| cpus[0]))),
                Kind::Threads(count) => {
                    SharedPool::Threads(Arc::new(Threads::new(count, pool.concurrency.unwrap_or(count))), pool.clone())
                }
            };
            for (route, _) in routes.iter_mut().zip(chosen).filter(|&(_, choice)| choice == Some(index)) {
                *route = Some(shared.len());
            }
            shared.push((resource, pool.wait.unwrap_or(self.wait)));
        }
        let inline_wait = inline_wait.unwrap_or(self.wait);
        Ok(Layout {
            stack_size: self.stack_size,
            try_uring: may_try_uring()?,
            inline_wait,
            pools: shared,
            routes,
            accept_queues: (self.clients > 1).then(Arc::default),
        })
    }
}

struct CloseWorkers<'a>(&'a Layout);

impl Drop for CloseWorkers<'_> {
    fn drop(&mut self) {
        self.0.close_workers();
    }
}

/// Lets the clients begin together, or not at all.
struct Start {
    /// How many clients have yet to agree. `None` once any has refused.
    missing: Mutex<Option<usize>>,
    changed: Condvar,
}

impl Start {
    fn new(clients: usize) -> Self {
        Self { missing: Mutex::new(Some(clients)), changed: Condvar::new() }
    }

    fn agree(&self, able: bool) -> bool {
        let mut missing = lock(&self.missing);
        *missing = if able { missing.map(|count| count - 1) } else { None };
        self.changed.notify_all();
        let undecided = |missing: &mut Option<usize>| missing.is_some_and(|count| count > 0);
        self.changed.wait_while(missing, undecided).unwrap_or_else(PoisonError::into_inner).is_some()
    }
}
