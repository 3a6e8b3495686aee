//! A pool of worker threads, shared by a group's clients.
//!
//! At most `limit` workers run jobs at once. While jobs are queued, a supervisor looks at the busy workers, and stops
//! counting any that sleeps in the kernel until its job ends. Another takes its place, newly started if need be, so
//! jobs that wait for ever cannot starve the rest. Workers inherit the supervisor's CPUs and priority.
//!
//! A client wakes one thread for a batch, and that thread wakes the others. So a batch costs the client one crossing.

use std::collections::{HashMap, VecDeque};
use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Arc, Condvar, Mutex, MutexGuard, OnceLock, PoisonError};
use std::thread::{self, Scope};
use std::time::Duration;
use std::{fs, io, mem};

use rustix::thread::{Pid, gettid};
use tollfree_fiber::lock;

use crate::error::explain;
use crate::job::Job;
use crate::pool::{Pool, pin};
use crate::pool_row::PoolRow;

/// How often the supervisor checks for blocked workers.
const CHECK_INTERVAL: Duration = Duration::from_micros(200);
/// Where `/proc` cannot be read, a worker that has had no CPU time for this long counts as blocked.
const SLOW_CHECK_INTERVAL: Duration = Duration::from_millis(50);
/// A worker beyond the pool's size ends after being idle for this long.
const SURPLUS_IDLE: Duration = Duration::from_secs(1);

#[derive(Default)]
struct State {
    queue: VecDeque<Job>,
    /// The workers that count towards the limit, and the serial number of each one's job.
    running: HashMap<Pid, u64>,
    jobs_taken: u64,
    workers: usize,
    idle: usize,
    /// Idle workers that have been notified, and have yet to look at the queue.
    notified: usize,
    /// New workers that have yet to look at the queue.
    starting: usize,
    supervisor_sleeps: bool,
    /// The first job is to start the supervisor.
    is_dormant: bool,
    closed: bool,
}

pub struct Threads {
    size: usize,
    limit: usize,
    row: OnceLock<PoolRow>,
    state: Mutex<State>,
    work: Condvar,
    supervisor_wakeup: Condvar,
}

impl Threads {
    pub fn new(size: usize, limit: usize) -> Self {
        Self {
            size,
            limit,
            row: OnceLock::new(),
            state: Mutex::default(),
            work: Condvar::new(),
            supervisor_wakeup: Condvar::new(),
        }
    }

    /// A pool that has no thread until its first job, and that nobody has to [start](Self::start).
    pub fn dormant(size: usize) -> Self {
        Self { state: Mutex::new(State { is_dormant: true, ..State::default() }), ..Self::new(size, size) }
    }

    /// Shows the pool's size and limit in a row of the group's page, and takes its settings from there from now on.
    pub fn attach_row(&self, row: PoolRow) {
        // Relaxed, here and in `limit`: each is a single fact.
        row.row().threads.store(self.size.try_into().unwrap_or(u32::MAX), Relaxed);
        row.row().concurrency.store(self.limit.try_into().unwrap_or(u32::MAX), Relaxed);
        let _ = self.row.set(row);
    }

    fn limit(&self) -> usize {
        self.row.get().map_or(self.limit, |row| row.row().concurrency.load(Relaxed).max(1) as usize)
    }

    /// Starts the supervisor, which runs until [`Self::close`].
    pub fn start<'scope>(&'scope self, scope: &'scope Scope<'scope, '_>, name: &str, pool: &Pool) -> io::Result<()> {
        let (report, placed) = std::sync::mpsc::channel();
        let (cpus, nice) = (pool.cpus.clone(), pool.nice);
        let name = format!("{name}-worker");
        let supervisor = thread::Builder::new().name(name.clone()).spawn_scoped(scope, move || {
            let _ = report.send(place(cpus.as_deref(), nice));
            self.supervise(scope, &name);
        });
        supervisor.map_err(|error| explain("cannot start a worker pool", error))?;
        placed.recv().map_err(io::Error::other)?
    }

    pub fn close(&self) {
        lock(&self.state).closed = true;
        self.work.notify_all();
        self.supervisor_wakeup.notify_all();
    }

    pub fn submit(self: &Arc<Self>, jobs: impl Iterator<Item = Job>) {
        let mut state = lock(&self.state);
        state.queue.extend(jobs);
        if state.is_dormant {
            return self.start_detached(state);
        }
        if state.notified + state.starting > 0 {
            // A worker is on its way, and will call for help.
        } else if self.shortage(&state) > 0 && state.idle > 0 {
            state.notified += 1;
            drop(state);
            self.work.notify_one();
        } else if mem::take(&mut state.supervisor_sleeps) {
            drop(state);
            self.supervisor_wakeup.notify_one();
        }
    }

    #[cold]
    fn start_detached(self: &Arc<Self>, mut state: MutexGuard<'_, State>) {
        const NAME: &str = "tollfree-worker";
        let this = self.clone();
        let supervise = move || thread::scope(|scope| this.supervise(scope, NAME));
        state.is_dormant = thread::Builder::new().name(NAME.into()).spawn(supervise).is_err();
        if state.is_dormant {
            let jobs = mem::take(&mut state.queue);
            drop(state);
            jobs.into_iter().for_each(Job::run);
        }
    }

    /// Unlocks, and wakes workers for the jobs that are still queued.
    fn call_for_help(&self, mut state: MutexGuard<'_, State>) {
        let notified = self.pick_idle(&mut state);
        // Each worker on its way takes one job. Any other might be left behind workers that block.
        let alert = state.queue.len() > state.notified + state.starting && state.supervisor_sleeps;
        state.supervisor_sleeps &= !alert;
        drop(state);
        (0..notified).for_each(|_| self.work.notify_one());
        if alert {
            self.supervisor_wakeup.notify_one();
        }
    }

    /// Removes a job that no worker has taken, and says whether there was one.
    pub fn withdraw(&self, is_wanted: impl Fn(&Job) -> bool) -> bool {
        let queue = &mut lock(&self.state).queue;
        queue.iter().position(is_wanted).and_then(|index| queue.remove(index)).is_some()
    }

    /// How many more workers could take a job now.
    fn shortage(&self, state: &State) -> usize {
        let room = self.limit().saturating_sub(state.running.len());
        room.min(state.queue.len()).saturating_sub(state.notified + state.starting)
    }

    /// Picks idle workers for the queued jobs. Returns how many the caller must notify.
    fn pick_idle(&self, state: &mut State) -> usize {
        let count = self.shortage(state).min(state.idle - state.notified);
        state.notified += count;
        count
    }

    fn supervise<'scope>(&'scope self, scope: &'scope Scope<'scope, '_>, name: &str) {
        let mut state = lock(&self.state);
        while !state.closed {
            if state.queue.is_empty() {
                state.supervisor_sleeps = true;
                state = self.supervisor_wakeup.wait(state).unwrap_or_else(PoisonError::into_inner);
                continue;
            }
            (0..self.pick_idle(&mut state)).for_each(|_| self.work.notify_one());
            if self.shortage(&state) > 0 {
                state = self.add_worker(state, scope, name);
                continue;
            }
            let mut blocked = state.running.clone();
            state =
                self.supervisor_wakeup.wait_timeout(state, CHECK_INTERVAL).unwrap_or_else(PoisonError::into_inner).0;
            blocked.retain(|worker, job| state.running.get(worker) == Some(job));
            drop(state);
            blocked.retain(|&worker, _| !is_runnable(worker));
            state = lock(&self.state);
            state.running.retain(|worker, job| blocked.get(worker) != Some(job));
        }
    }

    fn add_worker<'scope>(
        &'scope self,
        mut state: MutexGuard<'scope, State>,
        scope: &'scope Scope<'scope, '_>,
        name: &str,
    ) -> MutexGuard<'scope, State> {
        state.starting += 1;
        drop(state);
        let started = thread::Builder::new().name(name.into()).spawn_scoped(scope, || self.work());
        let mut state = lock(&self.state);
        if started.is_err() {
            // No more threads can be had. The supervisor is the last one that can make progress.
            state.starting -= 1;
            if let Some(job) = state.queue.pop_front() {
                drop(state);
                job.run();
                return lock(&self.state);
            }
        }
        state
    }

    fn work(&self) {
        let me = gettid();
        let mut state = lock(&self.state);
        state.starting -= 1;
        state.workers += 1;
        let mut has_timed_out = false;
        let mut changes = 0;
        while !state.closed {
            if state.running.len() < self.limit()
                && let Some(job) = state.queue.pop_front()
            {
                state.jobs_taken += 1;
                let serial = state.jobs_taken;
                state.running.insert(me, serial);
                self.call_for_help(state);
                if let Some(row) = self.row.get() {
                    row.follow(&mut changes);
                }
                job.run();
                state = lock(&self.state);
                state.running.remove(&me);
                has_timed_out = false;
                continue;
            }
            if !state.queue.is_empty() && state.supervisor_sleeps {
                state.supervisor_sleeps = false;
                self.supervisor_wakeup.notify_one();
            }
            let surplus = state.workers > self.size;
            if surplus && has_timed_out {
                break;
            }
            state.idle += 1;
            let timeout = if surplus { SURPLUS_IDLE } else { Duration::MAX };
            let waited;
            (state, waited) = self.work.wait_timeout(state, timeout).unwrap_or_else(PoisonError::into_inner);
            has_timed_out = waited.timed_out();
            state.idle -= 1;
            state.notified = state.notified.saturating_sub(1);
        }
        state.workers -= 1;
    }
}

fn place(cpus: Option<&[usize]>, nice: Option<i32>) -> io::Result<()> {
    if let Some(cpus) = cpus {
        pin(cpus)?;
    }
    let Some(nice) = nice else { return Ok(()) };
    // On Linux this sets one thread's priority.
    rustix::process::setpriority_process(Some(gettid()), nice)
        .map_err(|error| explain(format_args!("cannot give workers the nice value {nice}"), error))
}

/// Whether a thread is running or waits only for a processor.
fn is_runnable(thread: Pid) -> bool {
    let Ok(stat) = fs::read(format!("/proc/self/task/{}/stat", thread.as_raw_nonzero())) else {
        // There is no `/proc`, or no descriptor to spare.
        let before = cpu_time(thread);
        thread::sleep(SLOW_CHECK_INTERVAL);
        return cpu_time(thread) != before;
    };
    // The state follows the name, which is in brackets and may contain anything.
    stat.rsplit(|&byte| byte == b')').next().is_some_and(|rest| rest.starts_with(b" R"))
}

#[allow(unsafe_code)] // rustix cannot name another thread's clock.
fn cpu_time(thread: Pid) -> (i64, i64) {
    // As `pthread_getcpuclockid` makes it: the thread's number, and "scheduler time, of one thread".
    let clock = (!thread.as_raw_nonzero().get() << 3) | 6;
    let mut time = libc::timespec { tv_sec: 0, tv_nsec: 0 };
    // SAFETY: it writes only to `time`.
    unsafe { libc::clock_gettime(clock, &mut time) };
    (time.tv_sec, time.tv_nsec)
}
