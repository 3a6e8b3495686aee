//! Who drives the engine. A provider in software moves nothing unless it is called.
//!
//! A thread of the library's does, so that the program need take no part. But handing each message from one thread to
//! another costs more than the message does. So a program's thread that is waiting **helps**, and the library's thread
//! then stands aside:
//!
//! ```text
//!              someone has just helped
//!   watching ---------------------------> napping       watching: asleep on the provider and the links
//!            <---------------------------               napping:  asleep for NAP, whatever comes, and again
//!              nobody has, or a helper                            if someone is still helping then
//!              goes to sleep
//! ```
//!
//! A helper that goes back to its own work delays the peers by about one nap. If that keeps happening, a [`Backoff`]
//! makes naps rare. Since a nap always ends in a turn, nothing that a helper leaves undone is lost; a helper that
//! disturbs the provider while the thread is watching kicks it.
//!
//! A rail has no descriptor. While one is alert, watching ends after a fraction of the time for which nothing has moved.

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

use crate::cache::{Cache, Tally};
use crate::channel::Tools;
use crate::engine::Engine;
use crate::handshake::Card;
use crate::lot::Lots;
use crate::provider::{Datagrams, Domain};
use crate::session::Haste;
use crate::shield::shield;
use crate::watch::Watch;
use crate::{Host, Settings, digest, lock};

const REGISTRATION_LIMIT: usize = 1 << 30;
const NAP: Nanos = MILLI;
/// Helpers leave connections' events and the clock to the thread, so it takes a turn after this many naps in any case.
const NAPS: usize = 8;
/// A helper that was here this recently is likely to come again.
const JUST_NOW: Nanos = 100 * MICRO;
/// For this long after a sign of a direct send, the thread takes it that bytes are coming in.
const WRITING: Nanos = 400 * MICRO;
/// The token of the eventfd. No session has the number zero.
const KICK: u64 = 0;

#[derive(Clone, Copy, PartialEq, Eq)]
enum Posture {
    Working,
    Watching,
    Napping,
}

struct Shared {
    engine: Engine,
    posture: Posture,
}

/// A process's place on the network. It lasts as long as the process.
pub struct Fabric {
    shared: Mutex<Shared>,
    /// How many threads wait for the lock. Those who only poll give way to them. Relaxed: it is a hint.
    queued: AtomicUsize,
    /// When someone last came to help, or zero once that helper sleeps. Relaxed: a stale time costs one more nap.
    last_help: AtomicU64,
    /// Whether the last help found something, and nobody has glanced since. Relaxed: it is a hint.
    is_fresh: AtomicBool,
    /// Relaxed: the kick orders the first, and the second publishes nothing.
    is_leaving: AtomicBool,
    has_left: AtomicBool,
    set: Arc<OwnedFd>,
    kick: OwnedFd,
    address: Option<SocketAddr>,
    timeout: Nanos,
}

impl Fabric {
    /// Loads libfabric, which takes a moment, and starts the thread. Unless it is to listen, `peer` picks the provider.
    pub fn start(settings: Settings, peer: SocketAddr, host: Host) -> Result<&'static Self> {
        let Settings { listen, secret, timeout, job, registration_limit } = settings;
        let (set, kick) = (Arc::new(epoll::create(CreateFlags::CLOEXEC)?), eventfd(0, EventfdFlags::CLOEXEC)?);
        // By edge, each write is an event and the counter need never be read.
        epoll::add(&set, &kick, EventData::new_u64(KICK), EventFlags::IN | EventFlags::ET)?;
        let (domain, datagrams) = Domain::open(listen.unwrap_or(peer), listen.is_some())?;
        let address = listen.map(|_| domain.address()).transpose()?;
        // The listener is never closed.
        std::mem::forget(address.and_then(|address| shield(host, address, None)));
        let is_exposed = datagrams.is_some_and(Datagrams::exposes_registrations);
        let registration_limit = registration_limit.unwrap_or(if is_exposed { 0 } else { REGISTRATION_LIMIT });
        let watch = (registration_limit > 0).then(|| Watch::start(host.spawn)).flatten();
        let tools = Tools {
            domain,
            datagrams,
            cache: Cache::new(registration_limit, watch),
            lots: Lots::default(),
            host,
            set: set.clone(),
            last_direct: 0,
        };
        let rail = datagrams.map_or(0, |datagrams| digest(datagrams.0.provider().as_bytes()) as u64);
        let engine = Engine::new(tools, secret, Card::own(timeout, rail, job, address)?);
        let fabric = &*Box::leak(Box::new(Self {
            shared: Mutex::new(Shared { engine, posture: Posture::Working }),
            last_help: AtomicU64::new(0),
            queued: AtomicUsize::new(0),
            is_fresh: AtomicBool::new(false),
            is_leaving: AtomicBool::new(false),
            has_left: AtomicBool::new(false),
            set,
            kick,
            address,
            timeout,
        }));
        (host.spawn)("tollfree-fabric", Box::new(move || fabric.run())).map(|()| fabric)
    }

    /// Where it listens.
    pub fn address(&self) -> Option<SocketAddr> {
        self.address
    }

    /// What the registration cache has done.
    pub fn tally(&self) -> Tally {
        self.lock().engine.tools.cache.tally()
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
        (self.queued.load(Relaxed) == 0).then(|| self.shared.try_lock().ok()).flatten()
    }

    /// Wakes the thread, if it is in this posture.
    fn rouse(&self, shared: &mut Shared, posture: Posture) {
        if shared.posture == posture {
            shared.posture = Posture::Working;
            self.kick();
        }
    }

    fn kick(&self) {
        // The counter cannot fill in a lifetime.
        let _ = rustix::io::write(&self.kick, &1_u64.to_ne_bytes());
    }

    /// Makes a change, and sends what comes of it.
    pub(crate) fn change<T>(&self, change: impl FnOnce(&mut Engine) -> T) -> T {
        let shared = &mut *self.lock();
        let (sessions, haste) = (shared.engine.sessions.len(), shared.haste());
        let result = change(&mut shared.engine);
        shared.engine.pump(haste);
        let is_clogged = shared.engine.is_clogged();
        if is_clogged {
            shared.engine.turn(haste);
        }
        if is_clogged || sessions != shared.engine.sessions.len() || shared.engine.alert_since().is_some() {
            self.rouse(shared, Posture::Watching);
        }
        result
    }

    /// Sends what the program has just written to a relayed link.
    pub fn push(&self) {
        self.change(|_| {});
    }

    /// Takes a turn for a thread that is waiting.
    ///
    /// It sleeps for the lock. Whoever holds that may be waiting for this very CPU, as after waking this thread.
    #[inline]
    pub fn help(&self) {
        self.last_help.store(clock::now(), Relaxed);
        let shared = &mut *self.lock();
        // What it holds back came in this turn, which then rouses the thread, or the program has rung for it.
        let has_worked = shared.engine.turn(Haste::Soon);
        self.is_fresh.store(has_worked, Relaxed);
        if has_worked {
            // A turn that moves megabytes takes longer than `JUST_NOW`.
            self.last_help.store(clock::now(), Relaxed);
        }
        if has_worked || shared.engine.alert_since().is_some() {
            self.rouse(shared, Posture::Watching);
        }
    }

    fn is_helped(&self) -> bool {
        clock::now().saturating_sub(self.last_help.load(Relaxed)) < JUST_NOW
    }

    /// Helps for a thread that is about to look, and may find what it wants. Right after news, it saves the trouble.
    #[inline]
    pub fn glance(&self) {
        if self.is_fresh.load(Relaxed) { self.is_fresh.store(false, Relaxed) } else { self.help() }
    }

    /// Gives the work back to the library's thread, for a helper that is about to sleep.
    pub fn hand_back(&self) {
        // The lock orders this before the thread's next choice of a posture, unless it has chosen already.
        self.last_help.store(0, Relaxed);
        self.rouse(&mut self.lock(), Posture::Napping);
    }

    /// For a process that is ending: waits, for at most the timeout, until its peers have all that it sent.
    pub fn leave(&self) {
        // It takes no lock, which the caller may have been interrupted under.
        // Release: pairs with the load in `run`, whose next turn must see the program's last acts.
        self.is_leaving.store(true, Release);
        self.kick();
        let end = clock::now() + self.timeout + 500 * MILLI;
        while !self.has_left.load(Relaxed) && clock::now() < end {
            std::thread::sleep(Duration::from_micros(200));
        }
    }

    fn run(&self) {
        let (mut naps, waiter) = (Backoff::default(), Waiter::default());
        let (mut has_napped, mut is_rung) = (false, true);
        let mut last_moment = None;
        loop {
            let mut shared = self.lock_if_free().unwrap_or_else(|| {
                // Whoever waits for the lock has been woken, and would otherwise find it taken again.
                std::thread::yield_now();
                self.lock()
            });
            shared.posture = Posture::Working;
            let (now, last_help, is_helped) = (clock::now(), self.last_help.load(Relaxed), self.is_helped());
            let engine = &mut shared.engine;
            if std::mem::take(&mut is_rung) {
                self.answer_rings(engine);
            }
            // Acquire: pairs with the store in `leave`. It comes after the kick is taken, which would otherwise be lost,
            // and before the turn, or a farewell could overtake the program's last acts.
            let is_leaving = self.is_leaving.load(Acquire);
            if is_leaving {
                self.answer_rings(engine);
            }
            engine.tick(now);
            let has_worked = engine.take_events() | engine.turn(Haste::Now);
            let is_written_to = now < engine.tools.last_direct + WRITING && may_spin(&Linux, Peer::Running);
            if is_leaving {
                engine.take_leave(now > *last_moment.get_or_insert(now + self.timeout));
                if engine.is_stopped {
                    return self.has_left.store(true, Relaxed);
                }
            }
            if std::mem::take(&mut has_napped) && last_help != 0 {
                if has_worked && !is_helped { naps.failed(2) } else { naps.succeeded() }
            }
            if is_helped && naps.allows() {
                (has_napped, is_rung) = (true, self.nap(shared, &mut naps));
            } else if has_worked || is_written_to && !is_helped {
                drop(shared);
                is_rung = true;
                if !is_helped {
                    self.spin(&waiter, last_help);
                }
            } else {
                is_rung = self.watch(shared);
            }
        }
    }

    /// Serves a busy peer without sleeping in between, for up to a nap's time, unless a helper takes over.
    fn spin(&self, waiter: &Waiter, last_help: Nanos) {
        let (end, mut is_relieved) = (clock::now() + NAP / 4, false);
        while !is_relieved && clock::now() < end {
            let plan = waiter.plan(&Linux, Peer::Running);
            let look = || {
                is_relieved = self.last_help.load(Relaxed) != last_help;
                is_relieved
                    || self.lock_if_free().is_some_and(|mut shared| {
                        shared.engine.turn(Haste::Now) || clock::now() < shared.engine.tools.last_direct + WRITING
                    })
            };
            let (has_found, _) = waiter.spin(&Linux, plan, clock::now(), clock::NEVER, look);
            if !has_found {
                return;
            }
        }
    }

    /// Stands aside. Returns whether a local socket, or the kick, rang.
    fn nap(&self, mut shared: MutexGuard<'_, Shared>, naps: &mut Backoff) -> bool {
        shared.posture = Posture::Napping;
        drop(shared);
        for _ in 0..NAPS {
            let is_rung = sleep_on([self.set.as_fd()], Some(NAP));
            if is_rung || !self.is_helped() && self.shared.try_lock().is_ok() {
                return is_rung;
            }
            naps.succeeded();
        }
        false
    }

    /// Sleeps until there is work. Returns whether a local socket, or the kick, may have rung.
    fn watch(&self, mut shared: MutexGuard<'_, Shared>) -> bool {
        let engine = &mut shared.engine;
        engine.sessions.values().for_each(|session| session.announce());
        // Pairs with the fence after a program's change to a link: the pump sees the change, or the program rings.
        sleep::fence();
        engine.pump(Haste::Now);
        if !engine.tools.domain.may_sleep() {
            return true;
        }
        // A provider that has declined something gives no sign when it is ready.
        let is_brief = engine.sessions.values().any(|session| session.pipe.has_staged());
        let time = if is_brief { Some(NAP) } else { (!engine.sessions.is_empty()).then(|| engine.period()) };
        let time = engine.alert_since().map(|since| (clock::now().saturating_sub(since) / 8).min(NAP)).or(time);
        let [completions, events, signal] = engine.tools.domain.descriptors();
        shared.posture = Posture::Watching;
        drop(shared);
        sleep_on([self.set.as_fd(), completions, events, signal], time)
    }

    fn answer_rings(&self, engine: &mut Engine) {
        let mut room = [MaybeUninit::uninit(); 64];
        let Ok((events, _)) = epoll::wait(&self.set, &mut room, Some(&Timespec::default())) else { return };
        for event in events {
            let (token, flags) = ({ event.data }.u64(), { event.flags });
            if let Some(session) = engine.sessions.get_mut(&((token >> 32) as u32)) {
                session.rang(token as u32, flags.intersects(EventFlags::RDHUP | EventFlags::HUP), &mut engine.tools);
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
    /// Unless the thread is watching, it is sure to take a turn.
    fn haste(&self) -> Haste {
        if self.posture == Posture::Watching { Haste::Now } else { Haste::Soon }
    }
}
