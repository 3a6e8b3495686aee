//! A set's slot: its lock, its numbers, and who else can see it.

use core::{mem, ptr};

use tollfree_observe::Reason;
use tollfree_shm::array::Array;
use tollfree_shm::hot_set::HotSet;
use tollfree_socket::doorbell::Doorbell;
use tollfree_socket::stamps::Stamp;
use tollfree_sys::clock::{self, Nanos};
use tollfree_sys::fork::Outcome;
use tollfree_sys::{RawFd, Result};

use super::registration::{Registration, Scope};
use crate::fork_shared::{Allocator, ForkShared};
use crate::lock::{Guard, Lock};
use crate::slab::Slab;
use crate::socket::slot::{Locked, Socket};
use crate::table::{self, Entry, Target};
use crate::{platform, thread, unread};

pub static SETS: Lock<Slab<Set>> = Lock::new(Slab::new());

#[derive(Default)]
pub struct Set {
    pub state: Lock<State>,
}

// SAFETY: only sockets have a tag too, and theirs is 1.
unsafe impl Target for Set {
    const TAG: usize = 2;
}

/// Whether anything but this process's waits can see a set's readiness.
#[derive(Clone, Copy, Default, PartialEq, Eq)]
pub(super) enum Visibility {
    #[default]
    Private,
    /// A `fork` had no room for its record or its mirrors, or a `vfork` child has passed it on. The next call exposes it.
    Leaked,
    /// All its connections have gone back to the kernel.
    Exposed,
}

#[derive(Default)]
pub struct State {
    /// One of the program's numbers for the set, and how many it has.
    pub(super) fd: RawFd,
    numbers: u32,
    /// Changes when the set is closed, so that a sleeper can tell.
    pub(super) generation: u32,
    /// By descriptor number.
    pub(super) registrations: HotSet<Registration>,
    /// The doorbells that it has, and how many registrations need each.
    pub(super) doorbells: Array<(&'static Doorbell, u32)>,
    /// The registrations that the last scan found ready, each under its place in time, and when that scan began.
    pub(super) ready: Array<u64>,
    pub(super) scanned: Stamp,
    /// Those that must be examined again soon, so that the next sleep must be short, and when that was last done.
    pub(super) rechecked: Array<RawFd>,
    pub(super) rechecked_at: Nanos,
    /// Sockets that must be reconciled once the set is unlocked.
    pub(super) dirty: Array<&'static Socket>,
    pub(super) sleepers: u32,
    /// How many events the rings gave last time.
    pub(super) batch_size: usize,
    /// When the kernel last answered.
    pub(super) answered: Nanos,
    /// When the kernel last had nothing for the program. Zero makes the next wait ask.
    pub(super) checked: Nanos,
    /// The last wait ran out of room, so the next starts with the rings.
    pub(super) rings_first: bool,
    /// The program has waited on it through this crate.
    pub(super) is_waited_on: bool,
    /// It came through `fork`, so its registrations are the parent's.
    pub(super) is_inherited: bool,
    pub(super) visibility: Visibility,
    pub(super) fork: Option<ForkShared>,
    /// Tells it from every other set of this process and its relatives. It is set at its first `fork`.
    pub(super) identity: u64,
    /// When to look again at the registrations that stayed the kernel's because a child held the set, if there are any.
    pub(super) postponed: Option<Nanos>,
    /// When its connections were last asked to give idle pages back.
    pub(super) trimmed: Nanos,
}

impl Set {
    /// Makes a set for a new epoll descriptor.
    pub fn new(fd: RawFd) -> Option<&'static Self> {
        let set = SETS.lock().take(|_| Self::default())?;
        let mut state = set.state.lock();
        (state.fd, state.numbers) = (fd, 1);
        Some(set)
    }

    /// Locks the set that a number names, for a call by the program.
    #[inline(always)]
    pub(super) fn lock_number(fd: RawFd) -> Option<(&'static Self, Guard<'static, State>)> {
        loop {
            let entry = table::get(fd);
            let set = entry.get::<Self>()?;
            let mut state = set.state.lock();
            if table::get(fd) != entry {
                continue;
            }
            if !state.must_expose() {
                return Some((set, state));
            }
            drop(state);
            let _ = set.expose();
        }
    }

    /// Unlocks, and reconciles the sockets that were waiting for that.
    #[inline(always)]
    pub(super) fn release(&'static self, state: Guard<'static, State>) {
        if !state.dirty.is_empty() {
            self.reconcile(state);
        }
    }

    #[cold]
    fn reconcile(&'static self, mut state: Guard<'static, State>) {
        while let Some(socket) = state.dirty.pop() {
            drop(state);
            socket.reconcile();
            state = self.state.lock();
        }
    }

    /// Counts a copy of the number `fd`. Returns false if that no longer names the set.
    pub fn add_number(&'static self, fd: RawFd) -> bool {
        let mut state = self.state.lock();
        let is_same = table::get(fd) == Entry::of(self);
        state.numbers += u32::from(is_same);
        is_same
    }

    /// Forgets a number that has left the table, and the whole set with its last number.
    pub fn drop_number(&'static self, fd: RawFd) {
        let mut state = self.state.lock();
        state.numbers = state.numbers.saturating_sub(1);
        if state.numbers > 0 {
            state.fd = table::numbers_of(self).next().filter(|_| state.fd == fd).unwrap_or(state.fd);
            return;
        }
        state.depart();
        state.for_each_member(|_| true, |state, fd, locked| state.remove(self, fd, locked));
        state.registrations.clear();
        state.ready.truncate(0);
        let fresh = State {
            registrations: mem::take(&mut state.registrations),
            ready: mem::take(&mut state.ready),
            generation: state.generation.wrapping_add(1),
            dirty: mem::take(&mut state.dirty),
            ..State::default()
        };
        let fork = mem::replace(&mut *state, fresh).fork;
        self.release(state);
        SETS.lock().give_back(self);
        if let Some(shared) = fork {
            shared.release();
        }
    }

    /// Hands all its connections over to the kernel, now and in future.
    #[cold]
    fn expose(&'static self) -> Result<()> {
        let mut state = self.state.lock();
        if mem::replace(&mut state.visibility, Visibility::Exposed) == Visibility::Exposed {
            return Ok(());
        }
        state.fork.as_ref().map(ForkShared::expose);
        // From here on, this process puts the program's registrations back as if they were its own.
        state.is_inherited = false;
        drop(state);
        let outcome = unread::hand_over(&self.members().map(|(fd, _)| fd), Reason::Nested);
        self.members().for_each(|(_, socket)| socket.reconcile());
        outcome
    }

    /// Exposes it, given the caller's number for it. A `vfork` child exposes as much as it can reach, and its parent does
    /// the rest at its next call on the set.
    pub fn expose_as(&'static self, number: RawFd) -> Result<()> {
        if !thread::current().is_vfork_child() {
            return self.expose();
        }
        self.state.lock().leak();
        let outcome = unread::hand_over(&self.members().map(|(fd, _)| fd), Reason::Nested);
        for (fd, socket) in self.members() {
            let mut state = self.state.lock();
            if state.member(fd, socket).is_some() {
                let mut locked = socket.lock();
                state.restore_in_vfork_child(number, fd, &mut locked);
                // The parent reconciles it.
                let _ = locked.unlock();
            }
        }
        outcome
    }

    /// Its sockets, with their numbers. The set must be unlocked at each step.
    fn members(&self) -> impl Iterator<Item = (RawFd, &'static Socket)> + Clone {
        let keys = self.state.lock().registrations.keys();
        keys.map(|key| key as RawFd).filter_map(|fd| {
            let socket = self.state.lock().registrations.get_mut(fd as usize)?.socket?;
            (table::get(fd) == Entry::of(socket)).then_some((fd, socket))
        })
    }
}

impl State {
    /// Whether it is not exposed yet, although another process uses it too, or may.
    #[inline(always)]
    fn must_expose(&mut self) -> bool {
        match self.visibility {
            Visibility::Private => (self.is_inherited && self.is_still_inherited()) || self.is_exposed_elsewhere(),
            visibility => visibility == Visibility::Leaked,
        }
    }

    #[cold]
    fn is_still_inherited(&mut self) -> bool {
        if self.fork.as_ref().is_some_and(ForkShared::is_sole_holder) {
            // The parent has gone, as a daemon's does. Without sockets in it, the set is simply this process's.
            self.is_inherited = self.registrations.keys().any(|fd| self.registrations[fd].socket.is_some());
        }
        self.is_inherited
    }

    #[inline(always)]
    fn is_exposed_elsewhere(&self) -> bool {
        self.fork.as_ref().is_some_and(ForkShared::is_exposed)
    }

    pub(super) fn is_exposed(&self) -> bool {
        self.visibility == Visibility::Exposed
    }

    fn leak(&mut self) {
        if self.visibility == Visibility::Private {
            self.visibility = Visibility::Leaked;
        }
    }

    /// Whether another process holds the set, and so may come to use it.
    #[inline]
    pub(super) fn is_shared(&self) -> bool {
        self.fork.as_ref().is_some_and(|fork| fork.holders() > 1)
    }

    /// Whether a registration may become managed now.
    pub(super) fn may_manage(&mut self, fd: RawFd) -> bool {
        let is_unknown_to_relatives = self.is_shared() && self.registrations[fd as usize].scope == Scope::Process;
        if is_unknown_to_relatives {
            self.postponed.get_or_insert(0);
        }
        !is_unknown_to_relatives && !self.is_exposed() && !self.is_exposed_elsewhere()
    }

    #[inline]
    pub(super) fn member(&mut self, fd: RawFd, socket: &'static Socket) -> Option<&mut Registration> {
        self.registrations.get_mut(fd as usize).filter(|found| found.socket.is_some_and(|own| ptr::eq(own, socket)))
    }

    /// Runs `body` on a socket while the set is locked. This is the only way to: dropping a `Locked` reconciles its
    /// socket, which locks the set.
    #[inline(always)]
    pub(super) fn with_socket<T>(&mut self, mut locked: Locked, body: impl FnOnce(&mut Self, &mut Locked) -> T) -> T {
        let (result, socket) = (body(self, &mut locked), locked.socket());
        if locked.unlock() {
            self.reconcile_later(socket);
        }
        result
    }

    #[cold]
    pub(super) fn reconcile_later(&mut self, socket: &'static Socket) {
        // Without the memory, the socket is reconciled by its next call.
        let _ = self.dirty.push(socket);
    }

    fn for_each_member(&mut self, wanted: impl Fn(&Socket) -> bool, body: impl Fn(&mut Self, RawFd, &mut Locked)) {
        for fd in self.registrations.keys() {
            if let Some(socket) = self.registrations[fd].socket.filter(|socket| wanted(socket)) {
                self.with_socket(socket.lock(), |state, locked| body(state, fd as RawFd, locked));
            }
        }
    }

    pub fn needs_record(&self) -> bool {
        self.numbers > 0 && self.fork.is_none() && !self.is_exposed()
    }

    /// Counts the child of a `fork` that is about to happen as a holder.
    pub fn share(&mut self, allocator: Option<&mut Allocator>) {
        if self.needs_record() {
            self.fork = allocator.and_then(Allocator::for_set);
            self.identity = clock::now() << 22 ^ platform::identity() ^ ptr::from_ref(self) as u64 | 1;
            if self.fork.is_none() {
                self.leak();
            }
        }
        self.fork.as_mut().map(ForkShared::add_child);
    }

    /// Mirrors its registrations for that child, once their sockets have records.
    pub fn mirror_all(&mut self) {
        if self.is_inherited || self.is_exposed() {
            return;
        }
        let is_awake = |socket: &Socket| !socket.is_dormant();
        self.for_each_member(is_awake, |state, fd, locked| {
            let registration = &mut state.registrations[fd as usize];
            let Some(mirror) = locked.mirror().filter(|_| registration.scope != Scope::Returned) else { return };
            let key = (state.identity, fd);
            if (registration.scope == Scope::Mirrored && mirror.find(key).is_some())
                || mirror.insert(key, registration.image())
            {
                registration.scope = Scope::Mirrored;
            } else {
                state.leak();
            }
        });
    }

    pub fn after_fork(&mut self, outcome: Outcome) {
        match outcome {
            Outcome::Parent => {}
            Outcome::Failed => _ = self.fork.as_ref().map(ForkShared::remove_child),
            Outcome::Child => {
                (self.is_inherited, self.sleepers) = (self.numbers > 0, 0);
                self.fork.as_mut().map(ForkShared::list_child);
                self.doorbells.iter().for_each(|(doorbell, _)| _ = doorbell.keep());
            }
        }
    }

    pub fn depart(&mut self) {
        self.fork.as_mut().map(ForkShared::depart);
    }
}
