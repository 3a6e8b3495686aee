//! Time limits and graceful shutdown, the same for every model.
//!
//! A connection notes in its [`Handle`] what it waits for and until when, which costs one store. The reaper's thread
//! scans the handles periodically, and calls `shutdown` on a socket that is overdue. That ends any kind of wait: a
//! blocked thread, a call in a ring, an entry in an epoll set. So no model has timers of its own. A stop works the same
//! way, on the listeners first. A connection whose client is still reading a response is never overdue: see `progress`.
//!
//! Every atomic here is relaxed, because none publishes other memory. A stale read is put right by the next scan.

use std::net::{Shutdown, TcpListener};
use std::os::fd::BorrowedFd;
use std::sync::atomic::{AtomicBool, AtomicU64, AtomicUsize, Ordering::Relaxed};
use std::sync::{Arc, Condvar, Mutex, MutexGuard, PoisonError};
use std::time::Duration;

use slab::Slab;
use socket2::SockRef;

use crate::http::Awaited;
use crate::progress::{Progress, Stall};
use crate::socket::Socket;
use crate::{Timeouts, clock};

/// The time between scans once the server is stopping.
const SHUTDOWN_SCAN_INTERVAL: Duration = Duration::from_millis(10);
/// How often a slow client's progress is looked at, within the time limit for a response.
const CHECKS_PER_LIMIT: u64 = 20;

/// How far a server is from its end. It only moves forward.
#[derive(Clone, Copy, PartialEq, PartialOrd)]
pub enum Stage {
    Serving,
    Draining,
    Aborting,
    Ended,
}

pub struct Reaper {
    timeouts: Timeouts,
    capacity: usize,
    /// The most connections that can wait for room at once without holding up others.
    senders: usize,
    entries: Mutex<Slab<Entry>>,
    stage: Mutex<Stage>,
    advanced: Condvar,
    /// The length of `entries`, which every request can read without a lock.
    count: AtomicUsize,
    /// Whether `stage` is past `Serving`, likewise.
    stopping: AtomicBool,
}

struct Entry {
    handle: Arc<Handle<dyn Socket>>,
    slow: Option<SlowClient>,
}

/// What is known of a client that has been slow to take a response.
struct SlowClient {
    /// The handle's count when this was first seen. A further write is progress, and starts afresh.
    written: u64,
    next_check: u64,
    stall: Stall,
}

/// Where a connection's output stands.
#[derive(PartialEq)]
enum Output {
    Delivered,
    Moving,
    Stalled,
}

/// The part of a connection that the reaper can reach.
pub struct Handle<S: ?Sized> {
    key: usize,
    /// The deadline in milliseconds, above a byte that holds the `Awaited`.
    wait: AtomicU64,
    overdue: AtomicBool,
    /// The bytes that the socket has count.
    written: AtomicU64,
    pub socket: S,
}

impl Reaper {
    pub fn new(timeouts: Timeouts, capacity: usize, senders: usize) -> Self {
        let (stage, advanced) = (Mutex::new(Stage::Serving), Condvar::new());
        Self {
            timeouts,
            capacity,
            senders,
            entries: Mutex::default(),
            stage,
            advanced,
            count: 0.into(),
            stopping: false.into(),
        }
    }

    pub fn is_full(&self) -> bool {
        self.count.load(Relaxed) >= self.capacity
    }

    pub fn is_stopping(&self) -> bool {
        self.stopping.load(Relaxed)
    }

    /// Watches `socket` until it is unregistered.
    pub fn register<S: Socket>(&self, socket: S) -> Arc<Handle<S>> {
        let wait = self.wait_for(Awaited::FirstRequest).into();
        let mut entries = lock(&self.entries);
        let handle =
            Arc::new(Handle { key: entries.vacant_key(), wait, overdue: false.into(), written: 0.into(), socket });
        entries.insert(Entry { handle: handle.clone(), slow: None });
        self.count.store(entries.len(), Relaxed);
        handle
    }

    pub fn unregister<S>(&self, handle: &Handle<S>) {
        let mut entries = lock(&self.entries);
        entries.remove(handle.key);
        self.count.store(entries.len(), Relaxed);
    }

    /// Starts the time limit for `awaited`, unless it is running already. A response's starts afresh at each part.
    pub fn expect<S>(&self, handle: &Handle<S>, awaited: Awaited) {
        if awaited == Awaited::Room || handle.wait.load(Relaxed) as u8 != awaited as u8 {
            handle.wait.store(self.wait_for(awaited), Relaxed);
        }
    }

    fn wait_for(&self, awaited: Awaited) -> u64 {
        let limit = match awaited {
            Awaited::FirstRequest | Awaited::RestOfRequest => self.timeouts.request,
            Awaited::NextRequest => self.timeouts.idle,
            // From then on, the client's progress decides.
            Awaited::Room => self.timeouts.response / CHECKS_PER_LIMIT as u32,
            Awaited::Delivery => Duration::ZERO,
            Awaited::Close => self.timeouts.linger,
        };
        ((clock::now() + limit).as_millis() as u64) << 8 | awaited as u64
    }

    pub fn advance(&self, to: Stage) {
        let mut stage = lock(&self.stage);
        if *stage < to {
            *stage = to;
            self.stopping.store(true, Relaxed);
            self.advanced.notify_all();
        }
    }

    /// Advances when the result is dropped, so that no failure leaves other threads running.
    pub fn on_drop(&self, to: Stage) -> impl Drop {
        struct Guard<'a>(&'a Reaper, Stage);
        impl Drop for Guard<'_> {
            fn drop(&mut self) {
                self.0.advance(self.1);
            }
        }
        Guard(self, to)
    }

    /// Enforces the time limits until [`Stage::Ended`].
    pub fn run(&self, listeners: &[TcpListener]) {
        let Timeouts { request, idle, response, linger, grace } = self.timeouts;
        while self.sleep(Stage::Serving, request.min(idle).min(response).min(linger) / 10) == Stage::Serving {
            self.scan(Stage::Serving);
        }
        for listener in listeners {
            // Linux stops listening, and fails every `accept` with EINVAL, those in progress too.
            let _ = SockRef::from(listener).shutdown(Shutdown::Read);
        }
        let (end_of_grace, mut stage) = (clock::now() + grace, Stage::Draining);
        while stage != Stage::Ended {
            self.scan(if clock::now() < end_of_grace { stage } else { Stage::Aborting });
            stage = self.sleep(stage, SHUTDOWN_SCAN_INTERVAL);
        }
    }

    /// Sleeps for `time`, or until the stage is past `known`.
    fn sleep(&self, known: Stage, time: Duration) -> Stage {
        let woken = self.advanced.wait_timeout_while(lock(&self.stage), time, |stage| *stage == known);
        *woken.unwrap_or_else(PoisonError::into_inner).0
    }

    fn scan(&self, stage: Stage) {
        let now = clock::now().as_millis() as u64;
        let mut entries = lock(&self.entries);
        let sending = entries.iter().filter(|(_, entry)| entry.handle.wait.load(Relaxed) as u8 == Awaited::Room as u8);
        let others_wait = self.is_full() || sending.count() >= self.senders;
        for (_, entry) in entries.iter_mut() {
            let wait = entry.handle.wait.load(Relaxed);
            let awaits = |awaited| wait as u8 == awaited as u8;
            let is_late = wait >> 8 < now;
            // The end of a response can still be on its way when the wait for the next request or a close runs out.
            let output = if is_late && !awaits(Awaited::FirstRequest) && !awaits(Awaited::RestOfRequest) {
                self.check_output(entry, awaits(Awaited::Room), now, others_wait)
            } else {
                Output::Delivered
            };
            let overdue = is_late && output == Output::Delivered;
            let is_idle = [Awaited::FirstRequest, Awaited::NextRequest, Awaited::Delivery].into_iter().any(awaits);
            if stage == Stage::Aborting || output == Output::Stalled {
                interrupt(entry.handle.socket.as_fd(), Shutdown::Both);
            } else if overdue || (is_idle && stage == Stage::Draining) {
                entry.handle.overdue.store(overdue, Relaxed);
                // A request that has arrived already can still be read.
                interrupt(entry.handle.socket.as_fd(), Shutdown::Read);
            }
        }
    }

    fn check_output(&self, entry: &mut Entry, awaits_room: bool, now: u64, others_wait: bool) -> Output {
        let (limit, written) = (self.timeouts.response.as_millis() as u64, entry.handle.written.load(Relaxed));
        entry.slow.take_if(|slow| slow.written != written);
        if awaits_room && entry.slow.as_ref().is_some_and(|slow| now < slow.next_check) {
            return Output::Moving;
        }
        let progress = Progress::of(&entry.handle.socket, written);
        if !awaits_room && !progress.is_sending {
            return Output::Delivered;
        }
        let slow = entry.slow.get_or_insert(SlowClient { written, next_check: now, stall: Stall::new(progress, now) });
        slow.next_check = now + limit / CHECKS_PER_LIMIT;
        slow.stall.observe(progress, now);
        if slow.stall.is_too_long(now, limit, others_wait) { Output::Stalled } else { Output::Moving }
    }
}

impl<S> Handle<S> {
    /// Only the thread that has the connection calls this, so it needs no atomic addition.
    pub fn count_written(&self, count: usize) {
        self.written.store(self.written.load(Relaxed) + count as u64, Relaxed);
    }

    /// Whether the reaper has ended a wait for input because it took too long.
    pub fn is_overdue(&self) -> bool {
        self.overdue.load(Relaxed)
    }
}

/// Goes through libc, for a connection that `tollfree run` has promoted. It fails only if the peer has gone, which ends
/// the wait as well.
fn interrupt(socket: BorrowedFd<'_>, how: Shutdown) {
    let socket = SockRef::from(&socket);
    if how == Shutdown::Both {
        // Without this, the kernel would keep the unsent bytes for minutes after the close.
        let _ = socket.set_linger(Some(Duration::ZERO));
    }
    let _ = socket.shutdown(how);
}

/// Nothing that can panic happens halfway through a change under these locks.
pub fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}
