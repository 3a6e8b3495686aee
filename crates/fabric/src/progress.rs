//! Who drives the engine. A provider in software moves nothing unless it is called.
//!
//! A thread of the library's does, so that the program need take no part. But handing each message from one thread to
//! another costs more than the message does. So a program's thread that is waiting **drives** the engine itself, and
//! the library's thread stands by:
//!
//! ```text
//!            a waiter has just driven
//!   asleep ---------------------------> standby      asleep:  until the provider or a link has work
//!          <---------------------------              standby: for STANDBY_TIME, whatever the provider has,
//!            none has, or the waiter                          and again if a waiter is still driving then
//!            goes to sleep
//! ```
//!
//! A waiter that goes back to its own work delays the peers by about one standby. If that keeps happening, a
//! [`Backoff`] makes standbys rare. A standby always ends in a turn, so nothing that a waiter leaves undone is lost. A
//! waiter that gives the provider work while the thread is asleep wakes the thread.
//!
//! A datagram path has no descriptor. While one must be polled, a sleep lasts a fraction of the time for which nothing
//! has moved.

use std::io::Result;
use std::mem::MaybeUninit;
use std::net::SocketAddr;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};
use std::sync::atomic::{AtomicBool, AtomicU64, AtomicUsize};
use std::sync::{Arc, Mutex, MutexGuard};
use std::time::Duration;

use rustix::event::epoll::{self, CreateFlags, EventData, EventFlags};
use rustix::event::{EventfdFlags, PollFd, PollFlags, Timespec, eventfd, poll};
use tollfree_shm::policy::{Backoff, Peer, may_spin};
use tollfree_shm::sleep;
use tollfree_shm::wait::Waiter;
use tollfree_sys::Linux;
use tollfree_sys::clock::{self, MICRO, MILLI, Nanos};

use crate::cache::CacheCounts;
use crate::engine::{Engine, Settings};
use crate::hooks::Hooks;
use crate::lock::lock;
use crate::session::Urgency;

const STANDBY_TIME: Nanos = MILLI;
/// Waiters leave connections' events and the clock to the thread, so it takes a turn after this many standbys in any
/// case.
const MOST_STANDBYS: usize = 8;
/// A waiter that drove this recently is likely to drive again.
const RECENTLY: Nanos = 100 * MICRO;
/// For this long after a sign of a direct send, the thread takes it that bytes are coming in.
const DIRECT_WRITE_TIME: Nanos = 400 * MICRO;
/// The token of the eventfd. No session has the number zero.
const WAKE_FD: u64 = 0;

#[derive(Clone, Copy, PartialEq, Eq)]
enum ThreadState {
    Working,
    Asleep,
    Standby,
}

struct Shared {
    engine: Engine,
    thread_state: ThreadState,
}

/// A process's place on the network. It lasts as long as the process.
pub struct Fabric {
    shared: Mutex<Shared>,
    /// How many threads wait for the lock. Those who only poll give way to them. Relaxed: it is a hint.
    queued: AtomicUsize,
    /// When a waiter last drove the engine, or zero once that waiter sleeps. Relaxed: a stale time costs one more
    /// standby.
    last_driven: AtomicU64,
    /// Whether the last drive found something, and nobody has polled since. Relaxed: it is a hint.
    is_fresh: AtomicBool,
    /// Relaxed: the eventfd orders the first, and the second publishes nothing.
    is_leaving: AtomicBool,
    has_left: AtomicBool,
    set: Arc<OwnedFd>,
    wake_fd: OwnedFd,
    address: Option<SocketAddr>,
    timeout: Nanos,
}

impl Fabric {
    /// Loads libfabric, which takes a moment, and starts the thread. Unless it is to listen, `peer` picks the provider.
    pub fn start(settings: Settings, peer: SocketAddr, hooks: Hooks) -> Result<&'static Self> {
        let (set, wake_fd) = (Arc::new(epoll::create(CreateFlags::CLOEXEC)?), eventfd(0, EventfdFlags::CLOEXEC)?);
        // By edge, each write is an event and the counter need never be read.
        epoll::add(&set, &wake_fd, EventData::new_u64(WAKE_FD), EventFlags::IN | EventFlags::ET)?;
        let (timeout, engine) = (settings.timeout, Engine::open(settings, peer, hooks, set.clone())?);
        let address = engine.address();
        let fabric = &*Box::leak(Box::new(Self {
            shared: Mutex::new(Shared { engine, thread_state: ThreadState::Working }),
            last_driven: AtomicU64::new(0),
            queued: AtomicUsize::new(0),
            is_fresh: AtomicBool::new(false),
            is_leaving: AtomicBool::new(false),
            has_left: AtomicBool::new(false),
            set,
            wake_fd,
            address,
            timeout,
        }));
        (hooks.spawn)("tollfree-fabric", Box::new(move || fabric.run())).map(|()| fabric)
    }

    /// Where it listens.
    pub fn address(&self) -> Option<SocketAddr> {
        self.address
    }

    /// What the registration cache has done.
    pub fn counts(&self) -> CacheCounts {
        self.lock().engine.resources.cache.counts()
    }

    fn lock(&self) -> MutexGuard<'_, Shared> {
        self.shared.try_lock().unwrap_or_else(|_| {
            self.queued.fetch_add(1, Relaxed);
            let shared = lock(&self.shared);
            self.queued.fetch_sub(1, Relaxed);
            shared
        })
    }

    fn lock_if_free(&self) -> Option<MutexGuard<'_, Shared>> {
        if self.queued.load(Relaxed) == 0 { self.shared.try_lock().ok() } else { None }
    }

    /// Wakes the thread, if it is in this state.
    fn wake_if(&self, shared: &mut Shared, thread_state: ThreadState) {
        if shared.thread_state == thread_state {
            shared.thread_state = ThreadState::Working;
            self.wake();
        }
    }

    fn wake(&self) {
        // The counter cannot fill in a lifetime.
        let _ = rustix::io::write(&self.wake_fd, &1_u64.to_ne_bytes());
    }

    /// Makes a change, and sends what comes of it.
    pub(crate) fn change<T>(&self, change: impl FnOnce(&mut Engine) -> T) -> T {
        let shared = &mut *self.lock();
        let (sessions, urgency) = (shared.engine.sessions.len(), shared.urgency());
        let result = change(&mut shared.engine);
        shared.engine.pump(urgency);
        let is_congested = shared.engine.is_congested();
        if is_congested {
            shared.engine.turn(urgency);
        }
        if is_congested || sessions != shared.engine.sessions.len() || shared.engine.polling_since().is_some() {
            self.wake_if(shared, ThreadState::Asleep);
        }
        result
    }

    /// Sends what the program has just written to a proxied link.
    pub fn flush(&self) {
        self.change(|_| {});
    }

    /// Takes a turn for a thread that is waiting.
    ///
    /// It sleeps for the lock. Whoever holds that may be waiting for this very CPU, as after waking this thread.
    #[inline]
    pub fn drive(&self) {
        self.last_driven.store(clock::now(), Relaxed);
        let shared = &mut *self.lock();
        // What it holds back came in this turn, which then wakes the thread, or the program has sent a wake-up for it.
        let has_worked = shared.engine.turn(Urgency::Soon);
        self.is_fresh.store(has_worked, Relaxed);
        if has_worked {
            // A turn that moves megabytes takes longer than `RECENTLY`.
            self.last_driven.store(clock::now(), Relaxed);
        }
        if has_worked || shared.engine.polling_since().is_some() {
            self.wake_if(shared, ThreadState::Asleep);
        }
    }

    fn is_driven(&self) -> bool {
        clock::now().saturating_sub(self.last_driven.load(Relaxed)) < RECENTLY
    }

    /// Drives the engine for a thread that polls, unless the last turn has just found something.
    #[inline]
    pub fn poll(&self) {
        if self.is_fresh.load(Relaxed) { self.is_fresh.store(false, Relaxed) } else { self.drive() }
    }

    /// Gives the work back to the library's thread, for a waiter that is about to sleep.
    pub fn stop_driving(&self) {
        // The lock orders this before the thread's next choice of a state, unless it has chosen already.
        self.last_driven.store(0, Relaxed);
        self.wake_if(&mut self.lock(), ThreadState::Standby);
    }

    /// For a process that is ending: waits, for at most the timeout, until its peers have all that it sent.
    pub fn leave(&self) {
        // It takes no lock, which the caller may have been interrupted under.
        // Release: pairs with the load in `run`, whose next turn must see the program's last acts.
        self.is_leaving.store(true, Release);
        self.wake();
        let end = clock::now() + self.timeout + 500 * MILLI;
        while !self.has_left.load(Relaxed) && clock::now() < end {
            std::thread::sleep(Duration::from_micros(200));
        }
    }

    fn run(&self) {
        let (mut standbys, waiter) = (Backoff::default(), Waiter::default());
        let (mut has_stood_by, mut has_local_events) = (false, true);
        let mut exit_deadline = None;
        loop {
            let mut shared = self.lock_if_free().unwrap_or_else(|| {
                // Whoever waits for the lock has been woken, and would otherwise find it taken again.
                std::thread::yield_now();
                self.lock()
            });
            shared.thread_state = ThreadState::Working;
            let (now, last_driven, is_driven) = (clock::now(), self.last_driven.load(Relaxed), self.is_driven());
            let engine = &mut shared.engine;
            if std::mem::take(&mut has_local_events) {
                self.take_local_events(engine);
            }
            // Acquire: pairs with the store in `leave`. It comes after the wake-up is read, which would otherwise be
            // lost, and before the turn, or a `Bye` could overtake the program's last acts.
            let is_leaving = self.is_leaving.load(Acquire);
            if is_leaving {
                self.take_local_events(engine);
            }
            engine.tick(now);
            let has_worked = engine.take_events() | engine.turn(Urgency::Now);
            let is_written_to =
                now < engine.resources.last_direct + DIRECT_WRITE_TIME && may_spin(&Linux, Peer::Running);
            if is_leaving {
                engine.say_bye(now > *exit_deadline.get_or_insert(now + self.timeout));
                if engine.is_stopped {
                    return self.has_left.store(true, Relaxed);
                }
            }
            if std::mem::take(&mut has_stood_by) && last_driven != 0 {
                if has_worked && !is_driven { standbys.failed(2) } else { standbys.succeeded() }
            }
            if is_driven && standbys.allows() {
                (has_stood_by, has_local_events) = (true, self.stand_by(shared, &mut standbys));
            } else if has_worked || (is_written_to && !is_driven) {
                drop(shared);
                has_local_events = true;
                if !is_driven {
                    self.spin(&waiter, last_driven);
                }
            } else {
                has_local_events = self.sleep(shared);
            }
        }
    }

    /// Serves a busy peer without sleeping in between, for up to a standby's time, unless a waiter takes over.
    fn spin(&self, waiter: &Waiter, last_driven: Nanos) {
        let (end, mut is_relieved) = (clock::now() + STANDBY_TIME / 4, false);
        while !is_relieved && clock::now() < end {
            let plan = waiter.plan(&Linux, Peer::Running);
            let look = || {
                is_relieved = self.last_driven.load(Relaxed) != last_driven;
                is_relieved
                    || self.lock_if_free().is_some_and(|mut shared| {
                        shared.engine.turn(Urgency::Now)
                            || clock::now() < shared.engine.resources.last_direct + DIRECT_WRITE_TIME
                    })
            };
            let (has_found, _) = waiter.spin(&Linux, plan, clock::now(), clock::NEVER, look);
            if !has_found {
                return;
            }
        }
    }

    /// Leaves the engine to waiters. Returns whether a local socket, or the eventfd, is readable.
    fn stand_by(&self, mut shared: MutexGuard<'_, Shared>, standbys: &mut Backoff) -> bool {
        shared.thread_state = ThreadState::Standby;
        drop(shared);
        for _ in 0..MOST_STANDBYS {
            let has_local_events = sleep_on([self.set.as_fd()], Some(STANDBY_TIME));
            if has_local_events || (!self.is_driven() && self.shared.try_lock().is_ok()) {
                return has_local_events;
            }
            standbys.succeeded();
        }
        false
    }

    /// Sleeps until there is work. Returns whether a local socket, or the eventfd, may be readable.
    fn sleep(&self, mut shared: MutexGuard<'_, Shared>) -> bool {
        let engine = &mut shared.engine;
        engine.sessions.values().for_each(|session| session.announce());
        // Pairs with the fence after a program's change to a link: the pump sees the change, or the program wakes this
        // thread.
        sleep::fence();
        engine.pump(Urgency::Now);
        if !engine.resources.domain.may_sleep() {
            return true;
        }
        let time = engine.longest_sleep();
        let [completions, events, signal] = engine.resources.domain.descriptors();
        shared.thread_state = ThreadState::Asleep;
        drop(shared);
        sleep_on([self.set.as_fd(), completions, events, signal], time)
    }

    fn take_local_events(&self, engine: &mut Engine) {
        let mut room = [MaybeUninit::uninit(); 64];
        let Ok((events, _)) = epoll::wait(&self.set, &mut room, Some(&Timespec::default())) else { return };
        for event in events {
            let (token, flags) = ({ event.data }.u64(), { event.flags });
            if let Some(session) = engine.sessions.get_mut(&((token >> 32) as u32)) {
                session.on_local_event(
                    token as u32,
                    flags.intersects(EventFlags::RDHUP | EventFlags::HUP),
                    &mut engine.resources,
                );
            }
        }
    }
}

/// Returns whether the first is readable.
fn sleep_on<const N: usize>(sources: [BorrowedFd<'_>; N], time: Option<Nanos>) -> bool {
    let mut sources = sources.map(|source| PollFd::from_borrowed_fd(source, PollFlags::IN));
    // It can only be interrupted, as by a debugger.
    let _ = poll(&mut sources, time.map(clock::timespec).as_ref());
    !sources[0].revents().is_empty()
}

impl Shared {
    /// Unless the thread is asleep, it is sure to take a turn.
    fn urgency(&self) -> Urgency {
        if self.thread_state == ThreadState::Asleep { Urgency::Now } else { Urgency::Soon }
    }
}
