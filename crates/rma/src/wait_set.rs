//! Every wait of regions, streams and calls, as steps for the shared wait loop.
//!
//! A wait set is an epoll set of links' sockets, and an eventfd for changes made in this process. Any number of threads
//! and fibers may wait on one, each for something else. One **leads**: it sleeps on the set and drains the doorbells.
//! The rest **follow** on a condition variable. Each draining begins a new **round**, in which everyone looks again.
//!
//! A waiter notes the round before it announces. So whatever a peer does after the waiter's last look either is still
//! in the set, or has ended that round.
//!
//! A waiter whose peer is on another host spins by driving the network, which it leaves to the fabric's thread before
//! it sleeps.

use std::io::{Error, Result};
use std::mem::MaybeUninit;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicBool, AtomicUsize};

use rustix::event::epoll::{self, CreateFlags, EventData, EventFlags};
use rustix::event::{EventfdFlags, Timespec, eventfd};
use tollfree_fiber::host::caller_id;
use tollfree_fiber::sync::{Condvar, Mutex};
use tollfree_fiber::{Interrupt, admit, cooperate, interrupted};
use tollfree_rma_protocol::link::{Fault, Link, Want};
use tollfree_runtime::{note_if_signal, wait_readable};
use tollfree_shm::policy::Peer;
use tollfree_shm::ring::Consumer;
use tollfree_shm::sleep::{self, SleepToken};
use tollfree_shm::wait::{Step, Wait, Waiter};
use tollfree_shm::window::Window;
use tollfree_sys::Linux;
use tollfree_sys::clock::{self, Nanos};

use crate::fork::Creator;
use crate::network::poller::Poller;
use crate::threads::yield_to_fibers;

/// The token of the eventfd.
const WAKE_FD: u64 = u64::MAX;
const AT_ONCE: Timespec = Timespec { tv_sec: 0, tv_nsec: 0 };

thread_local! {
    /// Fibers never change threads, so a fiber may park while it borrows this.
    static WAITER: Waiter = Waiter::default();
}

/// Takes what `publish` or `consume` returned. A peer that was just woken needs longer to answer.
#[inline]
pub fn note_wake_up(woke_peer: bool) {
    if woke_peer {
        WAITER.with(|waiter| waiter.woke_peer.set(true));
    }
}

/// As [`Link::take_record`], and notes whether that woke the peer.
#[inline(always)]
pub fn take_record<T>(
    link: &Link,
    consumer: &mut Consumer,
    decode: impl Fn(Window<'_>) -> std::result::Result<(T, usize), Fault>,
) -> std::result::Result<Option<T>, Fault> {
    let Some((record, woke_peer)) = link.take_record(consumer, decode)? else { return Ok(None) };
    note_wake_up(woke_peer);
    Ok(Some(record))
}

/// The links that a wait set watches.
pub trait Links {
    /// Visits each, with what it is to be woken for if the waiter wants `want`.
    fn each(&self, want: Want, visit: impl FnMut(&Link, Want));
    /// Visits the one that was added with this token, if it is still there.
    fn find(&self, token: u64, visit: impl FnOnce(&Link));
}

impl Links for Link {
    fn each(&self, want: Want, mut visit: impl FnMut(&Link, Want)) {
        visit(self, want);
    }

    fn find(&self, _: u64, visit: impl FnOnce(&Link)) {
        visit(self);
    }
}

/// For a waiter that only [`WaitSet::wake_all`] wakes.
impl Links for () {
    fn each(&self, _: Want, _: impl FnMut(&Link, Want)) {}

    fn find(&self, _: u64, _: impl FnOnce(&Link)) {}
}

/// What a wait does next if a look finds nothing.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Next {
    Spin,
    /// Only the peer or an interruption ends a sleep.
    Sleep,
}

pub struct WaitSet {
    epoll: OwnedFd,
    wake_fd: OwnedFd,
    leadership: Mutex<Leadership>,
    new_round: Condvar,
    /// How many waiters have announced a sleep. It changes only under `leadership`.
    sleepers: AtomicUsize,
    /// Whether the program watches the set itself, and so counts as a sleeper for ever.
    is_exposed: AtomicBool,
    pub poller: Poller,
    /// Every handle that can wait has a wait set, so this is where a forked child is turned away.
    pub creator: Creator,
}

#[derive(Default)]
struct Leadership {
    round: u64,
    has_leader: bool,
}

/// One wait on a wait set, as steps for the wait loop.
struct SetWait<'a, L: Links, F, T> {
    wait_set: &'a WaitSet,
    links: &'a L,
    want: Want,
    look: F,
    /// Cleared once the network has been driven, which takes the place of spinning on the links.
    may_spin: bool,
    /// What `has_changed` found. A look takes what it finds, so the next poll must not look again.
    found: Option<T>,
    /// The deadline or cancellation that ended the last sleep.
    interruption: Option<Error>,
    /// Set from the first announcement until the wait ends.
    sleep_guard: Option<SleepGuard<'a, L>>,
}

/// Counts a waiter among the sleepers, until it is dropped.
struct SleepGuard<'a, L: Links> {
    wait_set: &'a WaitSet,
    links: &'a L,
    /// The round before the waiter's last announcement.
    round: u64,
}

impl WaitSet {
    pub fn new() -> Result<Self> {
        let (epoll, wake_fd) = (epoll::create(CreateFlags::CLOEXEC)?, eventfd(0, EventfdFlags::CLOEXEC)?);
        // By edge, each write is an event and the counter need never be read.
        epoll::add(&epoll, &wake_fd, EventData::new_u64(WAKE_FD), EventFlags::IN | EventFlags::ET)?;
        let (leadership, new_round) = (Mutex::new(Leadership::default()), Condvar::new());
        let (sleepers, is_exposed) = (AtomicUsize::new(0), AtomicBool::new(false));
        Ok(Self {
            epoll,
            wake_fd,
            leadership,
            new_round,
            sleepers,
            is_exposed,
            poller: Poller::default(),
            creator: Creator::current(),
        })
    }

    pub fn add(&self, link: &Link, token: u64) -> Result<()> {
        let events = EventFlags::IN | EventFlags::RDHUP | EventFlags::ET;
        Ok(epoll::add(&self.epoll, link, EventData::new_u64(token), events)?)
    }

    pub fn remove(&self, link: &Link) {
        // It fails only if the link is not in the set.
        let _ = epoll::delete(&self.epoll, link);
    }

    /// Makes every waiter look again. Only a change that no peer sends a wake-up for needs this.
    pub fn wake_all(&self) {
        // Pairs with the fence in the wait loop and in `poll`: they see the change, or this sees them.
        sleep::fence();
        if self.sleepers.load(Relaxed) != 0 || self.is_exposed.load(Relaxed) {
            // The counter cannot fill in a lifetime.
            let _ = rustix::io::write(&self.wake_fd, &1_u64.to_ne_bytes());
        }
    }

    /// A descriptor that is readable whenever `poll` may find something.
    pub fn expose_fd(&self) -> BorrowedFd<'_> {
        // Relaxed: `wake_all` orders it. Nothing is announced yet, so start with a false alarm.
        if !self.is_exposed.swap(true, Relaxed) {
            self.wake_all();
        }
        self.epoll.as_fd()
    }

    /// Looks without waiting. If the descriptor is exposed and nothing is found, it is silent until there is something.
    pub fn poll<T>(&self, links: &impl Links, mut look: impl FnMut() -> Option<T>) -> Result<Option<T>> {
        self.creator.check()?;
        let found = look();
        if found.is_some() {
            return Ok(found);
        }
        if !self.is_exposed.load(Relaxed) {
            return Ok(if self.poller.poll() { look() } else { None });
        }
        let mut leadership = self.leadership.lock();
        if !leadership.has_leader {
            self.drain(links, Some(&AT_ONCE));
            leadership.round += 1;
        }
        drop(leadership);
        links.each(Want::Bytes, Link::announce);
        // Pairs with the fence in a peer's wake-up, and in `wake_all`.
        sleep::fence();
        // More may lie behind this one, and its wake-up may have been drained.
        let found = look();
        if found.is_some() {
            self.wake_all();
        }
        Ok(found)
    }

    /// Waits until `look` finds something. A caller that is cancelled or past its deadline fails without a look.
    #[inline]
    pub fn wait<T>(&self, links: &impl Links, want: Want, mut look: impl FnMut() -> Option<T>) -> Result<T> {
        self.creator.check()?;
        cooperate();
        interrupted()?;
        self.run(links, want, true, |_| look())
    }

    /// As [`wait`](Self::wait), for a `look` that takes what a peer has sent, and is told when a sleep is next.
    ///
    /// A caller that is past its deadline still gets what has arrived, within its cooperative budget. `backlog` gives
    /// an upper bound on how many items that is.
    #[inline]
    pub fn receive<T>(
        &self,
        links: &impl Links,
        backlog: impl FnOnce() -> usize,
        look: impl FnMut(Next) -> Option<T>,
    ) -> Result<T> {
        self.creator.check()?;
        cooperate();
        match interrupted() {
            Ok(()) => {
                admit(self, backlog)?;
                self.run(links, Want::Bytes, true, look)
            }
            Err(Interrupt::Deadline) => {
                self.poller.poll();
                if let count @ 1.. = backlog() {
                    admit(self, || count)?;
                }
                // The sleep ends at once, but a caller that only ever polls learns of a hang-up there.
                self.run(links, Want::Bytes, false, look)
            }
            Err(cancelled) => Err(cancelled.into()),
        }
    }

    #[inline]
    fn run<T>(&self, links: &impl Links, want: Want, may_spin: bool, look: impl FnMut(Next) -> Option<T>) -> Result<T> {
        let mut wait =
            SetWait { wait_set: self, links, want, look, may_spin, found: None, interruption: None, sleep_guard: None };
        WAITER.with(|waiter| waiter.wait(&Linux, &mut wait))
    }

    fn lead(&self, links: &impl Links) -> Result<()> {
        if caller_id().is_some() || tollfree_fiber::deadline().is_some() {
            let waited = wait_readable(self.epoll.as_fd(), None);
            self.drain(links, Some(&AT_ONCE));
            return waited.map(drop);
        }
        // Nothing else can end this thread's wait, so one system call will do.
        self.drain(links, None);
        Ok(())
    }

    /// Takes the set's events. Any that do not fit keep it readable.
    fn drain(&self, links: &impl Links, timeout: Option<&Timespec>) {
        let mut events = [MaybeUninit::uninit(); 64];
        let waited = epoll::wait(&self.epoll, &mut events, timeout).inspect_err(|&error| note_if_signal(error));
        let Ok((events, _)) = waited else { return };
        for event in events.iter().filter(|event| { event.data }.u64() != WAKE_FD) {
            let hung_up = { event.flags }.intersects(EventFlags::RDHUP | EventFlags::HUP | EventFlags::ERR);
            links.find({ event.data }.u64(), |link| if hung_up { link.note_hang_up() } else { link.drain_doorbell() });
        }
    }
}

impl<L: Links, F: FnMut(Next) -> Option<T>, T> SetWait<'_, L, F, T> {
    #[inline(always)]
    fn look(&mut self) -> Option<T> {
        (self.look)(if self.sleep_guard.is_some() { Next::Sleep } else { Next::Spin })
    }
}

impl<L: Links, F: FnMut(Next) -> Option<T>, T> Wait for SetWait<'_, L, F, T> {
    type Output = Result<T>;

    #[inline(always)]
    fn poll(&mut self, now: Option<Nanos>) -> Step<Result<T>> {
        if let Some(found) = self.found.take().or_else(|| self.look()) {
            return Step::Done(Ok(found));
        }
        if let Some(error) = self.interruption.take() {
            return Step::Done(Err(error));
        }
        let wait_set = self.wait_set;
        if self.may_spin && self.sleep_guard.is_none() && wait_set.poller.is_enabled() {
            self.may_spin = false;
            if let Some(found) = wait_set.poller.spin(|| self.look()) {
                return Step::Done(Ok(found));
            }
        }
        Step::Idle { now: now.unwrap_or_else(clock::now), deadline: clock::NEVER }
    }

    #[inline]
    fn peer(&mut self, woke_peer: bool) -> Peer {
        let mut best = Peer::Absent;
        if self.may_spin {
            self.links.each(Want::Either, |link, _| best = best.max(link.peer_state(woke_peer)));
        }
        best
    }

    #[inline]
    fn has_changed(&mut self) -> bool {
        if self.sleep_guard.is_none() {
            yield_to_fibers();
        }
        self.found = self.look();
        self.found.is_some()
    }

    fn announce(&mut self, _: SleepToken) {
        self.sleep_guard.get_or_insert_with(|| SleepGuard::new(self.wait_set, self.links));
        self.links.each(self.want, Link::announce);
    }

    fn sleep(&mut self) {
        if let Some(sleep_guard) = &mut self.sleep_guard {
            self.interruption = sleep_guard.sleep().err();
        }
    }

    /// All sleepers share the announcements, so the last [`SleepGuard`] withdraws them as it is dropped.
    fn retract(&mut self, _: SleepToken) {}
}

impl<'a, L: Links> SleepGuard<'a, L> {
    #[inline(never)]
    fn new(wait_set: &'a WaitSet, links: &'a L) -> Self {
        let leadership = wait_set.leadership.lock();
        // Relaxed: the wait loop's fence orders it, and pairs with the fence in `wake_all`.
        wait_set.sleepers.fetch_add(1, Relaxed);
        Self { wait_set, links, round: leadership.round }
    }

    /// Sleeps, as the leader or as a follower, unless the round has ended already.
    #[inline(never)]
    fn sleep(&mut self) -> Result<()> {
        let wait_set = self.wait_set;
        let mut leadership = wait_set.leadership.lock();
        let mut slept = Ok(());
        if leadership.round == self.round && leadership.has_leader {
            (leadership, slept) = wait_set.new_round.wait(leadership);
        } else if leadership.round == self.round {
            leadership.has_leader = true;
            drop(leadership);
            slept = wait_set.lead(self.links);
            leadership = wait_set.leadership.lock();
            leadership.has_leader = false;
            leadership.round += 1;
            wait_set.new_round.notify_all();
        }
        self.round = leadership.round;
        slept
    }
}

impl<L: Links> Drop for SleepGuard<'_, L> {
    fn drop(&mut self) {
        let Self { wait_set, links, .. } = *self;
        let _turn = wait_set.leadership.lock();
        let last = wait_set.sleepers.fetch_sub(1, Relaxed) == 1;
        if wait_set.is_exposed.load(Relaxed) {
            // This waiter may have drained wake-ups that were meant for the program's event loop.
            wait_set.wake_all();
        } else if last {
            links.each(Want::Either, |link, _| link.retract());
        }
    }
}
