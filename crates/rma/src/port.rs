//! What the layers above regions need beyond the public API: links that are waited for together, and loans of a
//! process's own memory. `tollfree` re-exports none of it.

use std::io::Result;
use std::mem::MaybeUninit;
use std::os::fd::{AsFd, AsRawFd, OwnedFd};
use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicBool, AtomicUsize};
use std::sync::{Arc, Mutex};
use std::thread::JoinHandle;

use rustix::event::epoll::{self, CreateFlags, EventData, EventFlags};
use rustix::event::{EventfdFlags, eventfd};
use tollfree_fiber::lock;
use tollfree_rma_protocol::link::{Link, Want};
use tollfree_sys::clock::{self, MILLI, Nanos};

use crate::acceptor::Acceptor;
use crate::address::{Address, ServiceKind};
pub use crate::address::{HOST_WIDE, until_found};
pub use crate::copy::fill;
pub use crate::import::mapped_bytes;
pub use crate::job::{own_address, root_address};
use crate::line::Backlog;
pub use crate::line::Line;
use crate::peer_table::{PeerTable, same_user};
pub use crate::random::secret as random;
pub use crate::rank::{MAX_NUMBERS, Rank, SPAWNED, hash, is_spawned};
pub use crate::remote::loan::{Loan, Pull};
use crate::stream::{self, Reader, Writer};
use crate::switches::follow_switches;
use crate::threads;
pub use crate::threads::{join as join_thread, spawn as spawn_thread};
use crate::wait_set::{Links, WaitSet};
pub use crate::wait_set::{note_wake_up, take_record};

/// How often a watcher runs while there is work that no caller may be waiting for.
const TICK: Nanos = 5 * MILLI;
/// The watcher's token for all but the lines.
const ALARM: u64 = u64::MAX;

/// Lines that any number of threads and fibers wait for together.
pub struct Port {
    wait_set: Arc<WaitSet>,
    lines: Mutex<Vec<Arc<Line>>>,
    /// How many of those lead to other hosts. Relaxed: it is a hint.
    remote_lines: AtomicUsize,
    /// What a [`Watcher`] sleeps on: the lines' hang-ups, its listener, and `alarm`.
    watched: OwnedFd,
    alarm: OwnedFd,
    /// Whether the watcher will tick again unasked. Relaxed: the lock of the port's user orders it.
    is_ticking: AtomicBool,
}

/// Makes a stream of a line on which nothing was read or written yet.
pub fn into_stream(line: Line) -> Result<(Reader, Writer)> {
    stream::split(line, WaitSet::new()?)
}

fn token(line: &Line) -> u64 {
    line.link().as_fd().as_raw_fd() as u64
}

impl Port {
    /// Makes one with no lines.
    pub fn new() -> Result<Arc<Self>> {
        follow_switches();
        let (watched, alarm) = (epoll::create(CreateFlags::CLOEXEC)?, eventfd(0, EventfdFlags::CLOEXEC)?);
        epoll::add(&watched, &alarm, EventData::new_u64(ALARM), EventFlags::IN | EventFlags::ET)?;
        let (wait_set, (lines, remote_lines, is_ticking)) = (Arc::new(WaitSet::new()?), Default::default());
        Ok(Arc::new(Self { wait_set, lines, remote_lines, watched, alarm, is_ticking }))
    }

    /// Makes a line's bytes and its hang-up wake this port's waiters.
    pub fn add(&self, line: Line) -> Result<Arc<Line>> {
        let (line, mut lines) = (Arc::new(line), lock(&self.lines));
        self.wait_set.add(line.link(), token(&line))?;
        let events = EventFlags::RDHUP | EventFlags::ONESHOT;
        epoll::add(&self.watched, line.link(), EventData::new_u64(token(&line)), events)?;
        self.wait_set.poller.enable_if(line.peer().is_remote());
        self.remote_lines.fetch_add(line.peer().is_remote().into(), Relaxed);
        lines.push(line.clone());
        drop(lines);
        self.wake_all();
        Ok(line)
    }

    /// Closes a line, and forgets it.
    pub fn remove(&self, line: &Arc<Line>) {
        for line in lock(&self.lines).extract_if(.., |other| Arc::ptr_eq(other, line)) {
            self.wait_set.remove(line.link());
            // It fails only if the link is not in the set.
            let _ = epoll::delete(&self.watched, line.link());
            self.remote_lines.fetch_sub(line.peer().is_remote().into(), Relaxed);
            line.link().close();
        }
    }

    /// Fails in a forked child.
    #[inline(always)]
    pub fn check(&self) -> Result<()> {
        self.wait_set.creator.check()
    }

    /// Waits until `look` finds something. What is there already is found even after a deadline or a cancellation.
    #[inline]
    pub fn wait<T>(&self, mut look: impl FnMut() -> Option<T>) -> Result<T> {
        self.wait_set.wait(self, Want::Bytes, &mut look).or_else(|error| self.poll(look)?.ok_or(error))
    }

    /// Looks without waiting.
    pub fn poll<T>(&self, look: impl FnMut() -> Option<T>) -> Result<Option<T>> {
        self.wait_set.poll(self, look)
    }

    /// Makes every waiter look again.
    pub fn wake_all(&self) {
        self.wait_set.wake_all();
    }

    /// Sends what was just published to other hosts.
    #[inline]
    pub fn flush(&self) {
        self.wait_set.poller.flush();
    }

    /// Says how many bytes are on their way between hosts, which makes waiters drive the network for longer.
    pub fn expect(&self, bytes: usize) {
        if self.remote_lines.load(Relaxed) > 0 {
            self.wait_set.poller.expect(bytes);
        }
    }

    /// What the fabric calls when a loan or a pull has ended.
    pub fn waker(&self) -> Arc<dyn Fn() + Send + Sync> {
        let wait_set = self.wait_set.clone();
        Arc::new(move || wait_set.wake_all())
    }

    /// Starts or stops the watcher's ticks. Calls must not overlap.
    #[inline]
    pub fn set_ticking(&self, is_ticking: bool) {
        if self.is_ticking.load(Relaxed) != is_ticking {
            self.is_ticking.store(is_ticking, Relaxed);
            if is_ticking {
                self.ring_alarm();
            }
        }
    }

    fn ring_alarm(&self) {
        // The counter cannot fill in a lifetime.
        let _ = rustix::io::write(&self.alarm, &1_u64.to_ne_bytes());
    }
}

impl Links for Port {
    fn each(&self, want: Want, mut visit: impl FnMut(&Link, Want)) {
        for line in lock(&self.lines).iter() {
            visit(line.link(), if line.0.wants_room.load(Relaxed) { Want::Either } else { want });
        }
    }

    fn find(&self, wanted: u64, visit: impl FnOnce(&Link)) {
        if let Some(line) = lock(&self.lines).iter().find(|line| token(line) == wanted) {
            visit(line.link());
        }
    }
}

/// Why a [`Watcher`] calls.
pub enum Cue {
    /// A peer has dialed.
    Accepted(Line),
    /// A line has hung up, or a tick has passed.
    Look,
}

/// A thread that accepts lines and notices their hang-ups, so that the program need take no part.
pub struct Watcher {
    port: Arc<Port>,
    /// Relaxed: the alarm orders it.
    is_stopping: Arc<AtomicBool>,
    thread: Option<JoinHandle<()>>,
    _acceptor: Acceptor<Backlog>,
}

impl Watcher {
    /// Takes a stream's name for this user's processes to dial. `idle_tick` is the time between ticks when the port has
    /// asked for none.
    pub fn start(
        port: &Arc<Port>,
        name: &str,
        idle_tick: Option<Nanos>,
        mut on_cue: impl FnMut(Cue) + Send + 'static,
    ) -> Result<Self> {
        let backlog = PeerTable::new(Backlog, same_user)?;
        epoll::add(&port.watched, backlog.wait_set.expose_fd(), EventData::new_u64(ALARM), EventFlags::IN)?;
        let _acceptor = Acceptor::named(&backlog, Address::own(ServiceKind::Stream, name)?)?;
        let is_stopping = Arc::new(AtomicBool::new(false));
        let (own_port, stop) = (port.clone(), is_stopping.clone());
        let thread = threads::spawn("tollfree-watch", move || {
            while !stop.load(Relaxed) {
                while let Ok(Some(entry)) = backlog.wait_set.poll(&(), || backlog.take_first()) {
                    on_cue(Cue::Accepted(Line(entry)));
                }
                if own_port.watch(idle_tick) {
                    on_cue(Cue::Look);
                }
            }
        })?;
        Ok(Self { port: port.clone(), is_stopping, thread: Some(thread), _acceptor })
    }
}

impl Port {
    /// Sleeps for the watcher. Returns whether a line has hung up, or a tick has passed.
    fn watch(&self, idle_tick: Option<Nanos>) -> bool {
        let mut room = [MaybeUninit::uninit(); 16];
        let timeout = self.is_ticking.load(Relaxed).then_some(TICK).or(idle_tick).map(clock::timespec);
        // It can only be interrupted, as by a debugger.
        let Ok((events, _)) = epoll::wait(&self.watched, &mut room, timeout.as_ref()) else { return false };
        let lines = events.iter().map(|event| { event.data }.u64()).filter(|&token| token != ALARM);
        // The descriptor may be another line's by now, so the kernel is asked again.
        lines.map(|token| self.find(token, Link::probe)).count() > 0 || events.is_empty()
    }
}

impl Drop for Watcher {
    fn drop(&mut self) {
        let thread = self.thread.take();
        if self.port.check().is_err() {
            // The thread does not exist in a forked child.
            return std::mem::forget(thread);
        }
        self.is_stopping.store(true, Relaxed);
        self.port.ring_alarm();
        threads::join(thread);
    }
}
