//! All the waiting: look, bide by the shared policy, announce, look again, sleep.
//!
//! A bell is an epoll set of links' sockets, and an eventfd for changes made in this process. Any number of threads and
//! fibers may wait on one, each for something else. One **leads**: it sleeps on the set and empties what rang. The rest
//! **follow** on a condition variable. Each emptying begins a new **round**, in which everyone looks again.
//!
//! A waiter notes the round before it announces. So whatever a peer does after the waiter's last look either is still
//! in the set, or has ended that round.
//!
//! A bell that waits for another host bides by driving the network itself, and hands that work back before it sleeps.

use std::io::{Error, Result};
use std::mem::MaybeUninit;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicBool, AtomicUsize};

use rustix::event::epoll::{self, CreateFlags, EventData, EventFlags};
use rustix::event::{EventfdFlags, Timespec, eventfd};
use tollfree_fiber::sync::{Condvar, Mutex};
use tollfree_fiber::{Interrupt, admit, cooperate, interrupted, on_fiber};
use tollfree_rma_protocol::link::{Fault, Link, Want};
use tollfree_runtime::{others_ready, wait_readable};
use tollfree_shm::policy::Peer;
use tollfree_shm::ring::Consumer;
use tollfree_shm::sleep::{self, SleepToken};
use tollfree_shm::wait::{Step, Wait, Waiter};
use tollfree_shm::window::Window;
use tollfree_sys::Linux;
use tollfree_sys::clock::{self, Nanos};

use super::fork::Home;
use super::remote;

/// The token of the eventfd.
const LOCAL: u64 = u64::MAX;
const AT_ONCE: Timespec = Timespec { tv_sec: 0, tv_nsec: 0 };

thread_local! {
    /// Fibers never change threads, so a fiber may park while it borrows this.
    static WAITER: Waiter = Waiter::default();
}

/// Takes what `publish` or `consume` returned. A peer that was rung needs longer to answer.
#[inline]
pub fn note(rang: bool) {
    if rang {
        WAITER.with(|waiter| waiter.woke_peer.set(true));
    }
}

/// As `Link::take_record`, which it notes.
#[inline(always)]
pub fn take_record<T>(
    link: &Link,
    consumer: &mut Consumer,
    decode: impl Fn(Window<'_>) -> std::result::Result<(T, usize), Fault>,
) -> std::result::Result<Option<T>, Fault> {
    let Some((record, rang)) = link.take_record(consumer, decode)? else { return Ok(None) };
    note(rang);
    Ok(Some(record))
}

/// The links that a bell watches.
pub trait Links {
    /// Visits each, with what it is to be rung for if the waiter wants `want`.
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

/// For a waiter that only [`Bell::stir`] wakes.
impl Links for () {
    fn each(&self, _: Want, _: impl FnMut(&Link, Want)) {}

    fn find(&self, _: u64, _: impl FnOnce(&Link)) {}
}

/// How far a wait has got.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Stage {
    Spinning,
    /// If this look finds nothing, only the peer or an interruption ends the wait.
    Sleeping,
}

pub struct Bell {
    set: OwnedFd,
    local: OwnedFd,
    turn: Mutex<Turn>,
    new_round: Condvar,
    /// Those who have stopped biding. It changes only under `turn`.
    sleepers: AtomicUsize,
    /// Whether the program watches the set itself, and so counts as a sleeper for ever.
    lent: AtomicBool,
    pub remote: remote::Helper,
    /// Every handle that can wait has a bell, so this is where a forked child is turned away.
    pub home: Home,
}

#[derive(Default)]
struct Turn {
    round: u64,
    led: bool,
}

/// One wait on a bell, as steps for the wait loop.
struct SetWait<'a, L: Links, F, T> {
    bell: &'a Bell,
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
    stay: Option<Stay<'a, L>>,
}

/// Counts a waiter among the sleepers, until it is dropped.
struct Stay<'a, L: Links> {
    bell: &'a Bell,
    links: &'a L,
    /// The round before the waiter's last announcement.
    round: u64,
}

impl Bell {
    pub fn new() -> Result<Self> {
        let (set, local) = (epoll::create(CreateFlags::CLOEXEC)?, eventfd(0, EventfdFlags::CLOEXEC)?);
        // By edge, each write is an event and the counter need never be read.
        epoll::add(&set, &local, EventData::new_u64(LOCAL), EventFlags::IN | EventFlags::ET)?;
        let (turn, new_round) = (Mutex::new(Turn::default()), Condvar::new());
        let (sleepers, lent) = (AtomicUsize::new(0), AtomicBool::new(false));
        Ok(Self { set, local, turn, new_round, sleepers, lent, remote: remote::Helper::default(), home: Home::here() })
    }

    pub fn add(&self, link: &Link, token: u64) -> Result<()> {
        let events = EventFlags::IN | EventFlags::RDHUP | EventFlags::ET;
        Ok(epoll::add(&self.set, link, EventData::new_u64(token), events)?)
    }

    pub fn remove(&self, link: &Link) {
        // It fails only if the link is not in the set.
        let _ = epoll::delete(&self.set, link);
    }

    /// Makes every waiter look again. Only a change that no peer rings for needs this.
    pub fn stir(&self) {
        // Pairs with the fence in the wait loop and in `poll`: they see the change, or this sees them.
        sleep::fence();
        if self.sleepers.load(Relaxed) != 0 || self.lent.load(Relaxed) {
            // The counter cannot fill in a lifetime.
            let _ = rustix::io::write(&self.local, &1_u64.to_ne_bytes());
        }
    }

    /// A descriptor that is readable whenever `poll` may find something.
    pub fn lend(&self) -> BorrowedFd<'_> {
        // Relaxed: `stir` orders it. Nothing is announced yet, so start with a false alarm.
        if !self.lent.swap(true, Relaxed) {
            self.stir();
        }
        self.set.as_fd()
    }

    /// Looks without waiting. If the descriptor is lent and nothing is found, it is silent until there is something.
    pub fn poll<T>(&self, links: &impl Links, mut look: impl FnMut() -> Option<T>) -> Result<Option<T>> {
        self.home.check()?;
        let found = look();
        if found.is_some() || !self.lent.load(Relaxed) {
            return Ok(found.or_else(|| self.remote.glance().then(look).flatten()));
        }
        let mut turn = self.turn.lock();
        if !turn.led {
            self.empty(links, Some(&AT_ONCE));
            turn.round += 1;
        }
        drop(turn);
        links.each(Want::Bytes, Link::announce);
        // Pairs with the fence in a peer's wake-up, and in `stir`.
        sleep::fence();
        // More may lie behind this one, and its ring may be gone.
        Ok(look().inspect(|_| self.stir()))
    }

    /// Waits until `look` finds something. A caller that is cancelled or past its deadline fails without a look.
    #[inline]
    pub fn wait<T>(&self, links: &impl Links, want: Want, mut look: impl FnMut() -> Option<T>) -> Result<T> {
        self.home.check()?;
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
        look: impl FnMut(Stage) -> Option<T>,
    ) -> Result<T> {
        self.home.check()?;
        cooperate();
        match interrupted() {
            Ok(()) => {
                admit(self, backlog)?;
                self.run(links, Want::Bytes, true, look)
            }
            Err(Interrupt::Deadline) => {
                self.remote.glance();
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
    fn run<T>(
        &self,
        links: &impl Links,
        want: Want,
        may_spin: bool,
        look: impl FnMut(Stage) -> Option<T>,
    ) -> Result<T> {
        let mut wait = SetWait { bell: self, links, want, look, may_spin, found: None, interruption: None, stay: None };
        WAITER.with(|waiter| waiter.wait(&Linux, &mut wait))
    }

    fn lead(&self, links: &impl Links) -> Result<()> {
        if on_fiber() || tollfree_fiber::deadline().is_some() {
            let waited = wait_readable(self.set.as_fd(), None);
            self.empty(links, Some(&AT_ONCE));
            return waited.map(drop);
        }
        // Nothing else can end this thread's wait, so one system call will do.
        self.empty(links, None);
        Ok(())
    }

    /// Takes the set's events. Any that do not fit keep it readable.
    fn empty(&self, links: &impl Links, timeout: Option<&Timespec>) {
        let mut events = [MaybeUninit::uninit(); 64];
        let Ok((events, _)) = epoll::wait(&self.set, &mut events, timeout) else { return };
        for event in events.iter().filter(|event| { event.data }.u64() != LOCAL) {
            let hung_up = { event.flags }.intersects(EventFlags::RDHUP | EventFlags::HUP | EventFlags::ERR);
            links.find({ event.data }.u64(), |link| if hung_up { link.note_hang_up() } else { link.silence() });
        }
    }
}

impl<L: Links, F: FnMut(Stage) -> Option<T>, T> SetWait<'_, L, F, T> {
    #[inline(always)]
    fn look(&mut self) -> Option<T> {
        (self.look)(if self.stay.is_some() { Stage::Sleeping } else { Stage::Spinning })
    }
}

impl<L: Links, F: FnMut(Stage) -> Option<T>, T> Wait for SetWait<'_, L, F, T> {
    type Output = Result<T>;

    #[inline(always)]
    fn poll(&mut self, now: Option<Nanos>) -> Step<Result<T>> {
        if let Some(found) = self.found.take().or_else(|| self.look()) {
            return Step::Done(Ok(found));
        }
        if let Some(error) = self.interruption.take() {
            return Step::Done(Err(error));
        }
        let bell = self.bell;
        if self.may_spin && self.stay.is_none() && bell.remote.is_on() {
            self.may_spin = false;
            if let Some(found) = bell.remote.bide(|| self.look()) {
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
        if self.stay.is_none() {
            make_way();
        }
        self.found = self.look();
        self.found.is_some()
    }

    fn announce(&mut self, _: SleepToken) {
        self.stay.get_or_insert_with(|| Stay::new(self.bell, self.links));
        self.links.each(self.want, Link::announce);
    }

    fn sleep(&mut self) {
        if let Some(stay) = &mut self.stay {
            self.interruption = stay.sleep().err();
        }
    }

    /// All sleepers share the announcements, so the last [`Stay`] withdraws them as it is dropped.
    fn retract(&mut self, _: SleepToken) {}
}

impl<'a, L: Links> Stay<'a, L> {
    #[inline(never)]
    fn new(bell: &'a Bell, links: &'a L) -> Self {
        let turn = bell.turn.lock();
        // Relaxed: the wait loop's fence orders it, and pairs with the fence in `stir`.
        bell.sleepers.fetch_add(1, Relaxed);
        Self { bell, links, round: turn.round }
    }

    /// Sleeps, as the leader or as a follower, unless the round has ended already.
    #[inline(never)]
    fn sleep(&mut self) -> Result<()> {
        let bell = self.bell;
        let mut turn = bell.turn.lock();
        let mut slept = Ok(());
        if turn.round == self.round && turn.led {
            (turn, slept) = bell.new_round.wait(turn);
        } else if turn.round == self.round {
            turn.led = true;
            drop(turn);
            slept = bell.lead(self.links);
            turn = bell.turn.lock();
            turn.led = false;
            turn.round += 1;
            bell.new_round.notify_all();
        }
        self.round = turn.round;
        slept
    }
}

impl<L: Links> Drop for Stay<'_, L> {
    fn drop(&mut self) {
        let Self { bell, links, .. } = *self;
        let _turn = bell.turn.lock();
        let last = bell.sleepers.fetch_sub(1, Relaxed) == 1;
        if bell.lent.load(Relaxed) {
            // This waiter may have emptied the set of rings that it will not answer.
            bell.stir();
        } else if last {
            links.each(Want::Either, |link, _| link.retract());
        }
    }
}

#[inline]
pub fn make_way() {
    if on_fiber() && others_ready() {
        tollfree_fiber::yield_now();
    }
}
