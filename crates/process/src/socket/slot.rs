//! A socket's slot: its lock, its numbers, and the work that is put off until it is unlocked.

use core::mem::{ManuallyDrop, offset_of};
use core::ptr;
use core::sync::atomic::Ordering::Relaxed;
use core::sync::atomic::{AtomicBool, AtomicU64};

use tollfree_observe::{own, trace};
use tollfree_shm::array::Array;
use tollfree_shm::relatives::Relatives;
use tollfree_socket::doorbell::{Doorbell, Name, Party};
use tollfree_socket::handshake::InternalFds;
use tollfree_socket::settings::Settings;
use tollfree_socket::{Connection, Env, Guard, Holder, Phase, Role, Shared};
use tollfree_sys::fd::{CLOSED, Owned};
use tollfree_sys::{Kernel, RawFd, Result};

use super::names::Names;
use super::watchers::Watchers;
use crate::epoll::mirror::Mirror;
use crate::fork_shared::ForkShared;
use crate::lock::{self, Lock};
use crate::slab::Slab;
use crate::table::{self, Entry, Target};
use crate::{counters, doorbells, internal_fds, platform, thread};

/// A `fork` holds this lock until it is over.
pub static SOCKETS: Lock<Slab<Socket>> = Lock::new(Slab::new());
/// Whether a `fork` is under way. Relaxed: it is read under a socket's lock, which the `fork` takes after setting it.
pub static FORKING: AtomicBool = AtomicBool::new(false);

/// How many sockets there have been. Relaxed: it orders nothing.
pub(super) static MADE: AtomicU64 = AtomicU64::new(0);

pub struct Socket {
    index: usize,
    pub(super) is_dormant: AtomicBool,
    pub(super) state: Lock<State>,
}

// SAFETY: only epoll sets have a tag too, and theirs is 2.
unsafe impl Target for Socket {
    const TAG: usize = 1;
}

/// How far this process has come with a slot.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Usage {
    Free,
    /// The program has made no call on it yet.
    Unused,
    Used,
    /// Its numbers name a relay's substitute.
    Substituted,
}

/// When a socket last became [dormant](super::dormancy).
#[derive(Clone, Copy)]
pub(super) struct Dormancy {
    pub relatives: Relatives,
    pub forks: u32,
    pub generation: u32,
}

pub(super) struct State {
    pub usage: Usage,
    /// How many of the program's numbers name the socket. The slot outlasts them while a call is in flight.
    pub numbers: u32,
    /// After the last `close`, the copy that keeps the socket open for calls that wait on it.
    pub kept_open: Option<Owned>,
    /// What it shares with relatives since a `fork`, and a copy of the mirror in that while it is this process's turn.
    pub fork: Option<ForkShared>,
    pub mirror: Option<Mirror>,
    /// How many sockets there had been before it.
    pub serial: u64,
    /// It has stopped counting as a holder, as before an `exec`.
    pub has_left: bool,
    /// A `fork` holds its lock.
    pub is_held: bool,
    pub dormancy: Option<Dormancy>,
    /// Once it is substituted, one item.
    pub names: Array<Names>,
    pub holder: Holder,
    pub shared: Shared,
    pub watchers: Watchers<Socket>,
}

impl State {
    /// # Safety
    ///
    /// The number must be the program's, or `CLOSED`.
    unsafe fn new(fd: RawFd, usage: Usage, shared: Shared) -> Self {
        // SAFETY: the caller answers for it, and `drop_number` changes it before the program's `close`.
        let (holder, numbers) = (unsafe { Holder::new(fd) }, u32::from(usage != Usage::Free));
        let (kept_open, fork, mirror, has_left, is_held, dormancy, names) = Default::default();
        let serial = MADE.fetch_add(numbers.into(), Relaxed);
        Self {
            usage,
            numbers,
            kept_open,
            fork,
            mirror,
            serial,
            has_left,
            is_held,
            dormancy,
            names,
            holder,
            shared,
            watchers: Watchers::NONE,
        }
    }
}

impl Socket {
    /// # Safety
    ///
    /// The program must just have got this number.
    pub unsafe fn new(fd: RawFd, role: Role) -> Option<&'static Self> {
        // SAFETY: the caller answers for the number.
        let state = |fd, usage| unsafe { State::new(fd, usage, Shared::new(role)) };
        let fresh = |index| Self { index, is_dormant: false.into(), state: Lock::new(state(CLOSED, Usage::Free)) };
        // No `fork` may find the slot free, and so pass over it, once it is taken.
        let mut sockets = SOCKETS.lock();
        let socket = sockets.take(fresh)?;
        let mut locked = socket.state.lock();
        socket.is_dormant.store(false, Relaxed);
        *locked = state(fd, Usage::Unused);
        Some(socket)
    }

    /// Locks it for bookkeeping, which does not count as [using](Locked::for_call) it.
    #[inline(always)]
    pub fn lock(&'static self) -> Locked {
        let mut state = self.state.lock();
        if self.is_dormant() {
            self.wake(&mut state);
        }
        Locked(ManuallyDrop::new(state))
    }

    /// Runs `body` under the lock that a killed `vfork` child has left, and leaves it locked.
    ///
    /// # Safety
    ///
    /// That child must have held the lock, and be gone.
    pub unsafe fn repair(&'static self, body: impl FnOnce(&mut Locked)) {
        // SAFETY: the caller answers for it.
        body(&mut ManuallyDrop::new(Locked(ManuallyDrop::new(unsafe { self.state.make_guard_unchecked() }))));
    }

    /// Locks the socket that a number names, if it names one.
    #[inline(always)]
    pub fn lock_number(fd: RawFd) -> Option<Locked> {
        loop {
            let entry = table::get(fd);
            let locked = entry.get::<Self>()?.lock();
            if table::get(fd) == entry {
                return Some(locked);
            }
            locked.unlock_closed();
        }
    }

    /// Brings its epoll registrations in line with it, and then frees what it no longer needs.
    #[cold]
    pub fn reconcile(&'static self) {
        // A `vfork` child would change only its own descriptors. The socket stays dirty until its parent's next call.
        if thread::current().is_vfork_child() {
            return;
        }
        let mut locked = self.lock();
        let is_current = loop {
            if FORKING.load(Relaxed) {
                let is_closed = locked.is_closed();
                *locked.holder().dirty() = true;
                let _ = locked.unlock();
                // The `fork` reconciles it afterwards, but a `close` cannot go on until it is out of its sets.
                if !is_closed {
                    return;
                }
                drop(SOCKETS.lock());
                locked = self.lock();
                continue;
            }
            let is_current = locked.is_closed() || locked.catch_up().is_ok();
            *locked.holder().dirty() = false;
            if !locked.0.watchers.is_empty() {
                let watchers = locked.0.watchers.list();
                let _ = locked.unlock();
                watchers.into_iter().flatten().for_each(|(set, fd)| set.realign(fd, self));
                locked = self.lock();
            }
            if !(is_current && *locked.holder().dirty() || FORKING.load(Relaxed)) {
                break is_current;
            }
        };
        if locked.is_finished() && locked.0.watchers.is_empty() {
            return locked.free();
        }
        if locked.may_unshare() {
            return locked.unshare();
        }
        if is_current && locked.has_leftovers() {
            let (phase, socket) = (locked.phase(), locked.socket());
            locked.holder().release(phase, socket);
            locked.connection().describe();
        }
        let _ = locked.unlock();
    }
}

// SAFETY: these are the real calls.
unsafe impl Kernel for Socket {}

impl InternalFds for Socket {
    fn keep_fd(&self, fd: Owned) -> Option<Owned> {
        // SAFETY: every socket is in a slab, whose slots are never unmapped.
        internal_fds::copy(fd.raw(), Entry::of(unsafe { &*ptr::from_ref(self) }))
    }

    fn close_fd(&self, fd: Owned) {
        internal_fds::close(fd);
    }

    fn with_room<T>(&self, body: impl FnOnce() -> T) -> T {
        internal_fds::with_room(body)
    }

    fn party(&self) -> Party {
        doorbells::party()
    }

    fn add_doorbell(&self, fd: Owned, name: Name) -> Option<&'static Doorbell> {
        doorbells::add(fd, name)
    }

    fn find_doorbell(&self, is_wanted: &dyn Fn(&Name) -> bool) -> Option<(&'static Doorbell, Name)> {
        doorbells::find(is_wanted)
    }

    fn drop_doorbell(&self, doorbell: &'static Doorbell) {
        doorbells::release(doorbell);
    }
}

impl Env for Socket {
    fn settings(&self) -> &Settings<'_> {
        platform::settings()
    }

    fn may_promote(&self) -> bool {
        !FORKING.load(Relaxed) && platform::sees_every_call()
    }

    fn may_use_gateway(&self) -> bool {
        !FORKING.load(Relaxed) && !thread::current().is_vfork_child()
    }

    #[inline(always)]
    fn is_lock_contended(&self) -> bool {
        lock::is_contended(&self.state)
    }

    #[inline(always)]
    fn is_diverted(&self) -> bool {
        own::switches().is_diverted()
    }

    fn trace(&self, kind: trace::Kind, subject: u32, detail: u32) {
        own::trace(&thread::current().trace_ring, kind, subject, detail);
    }
}

/// A socket that is locked. Dropping this unlocks it, and then [reconciles](Socket::reconcile) it if that is due, which
/// takes the locks of epoll sets.
pub struct Locked(pub(super) ManuallyDrop<lock::Guard<'static, State>>);

impl Guard for Locked {
    type Env = Socket;

    #[inline(always)]
    fn connection(&mut self) -> Connection<'_, Socket> {
        let (socket, (holder, shared)) = (self.socket(), self.parts());
        holder.connection(shared, socket)
    }

    #[inline(always)]
    fn catch_up(&mut self) -> Result<()> {
        if self.lacks_substitute() { self.substitute() } else { Ok(()) }
    }

    #[inline(always)]
    fn release(self) {
        let socket = self.socket();
        if self.unlock() {
            socket.reconcile();
        }
    }
}

impl Locked {
    #[inline(always)]
    pub fn socket(&self) -> &'static Socket {
        // SAFETY: a `Lock<State>` exists only as that field of a `Socket`.
        unsafe { &*ptr::from_ref(lock::Guard::mutex(&self.0)).byte_sub(offset_of!(Socket, state)).cast() }
    }

    #[inline(always)]
    pub fn parts(&mut self) -> (&mut Holder, &mut Shared) {
        let state = &mut **self.0;
        (&mut state.holder, &mut state.shared)
    }

    /// Its epoll registrations as all its holders see them, if it has been through a `fork`.
    pub fn mirror(&mut self) -> Option<&mut Mirror> {
        let State { fork, mirror, .. } = &mut **self.0;
        fork.as_ref().map(|fork| mirror.get_or_insert_with(|| fork.mirror().take()))
    }

    #[inline(always)]
    pub fn phase(&mut self) -> Phase {
        self.parts().1.phase()
    }

    #[inline(always)]
    pub fn holder(&mut self) -> &mut Holder {
        &mut self.0.holder
    }

    pub fn watchers(&mut self) -> &mut Watchers<Socket> {
        &mut self.0.watchers
    }

    /// Whether the program has closed its last number.
    pub fn is_closed(&self) -> bool {
        self.0.numbers == 0
    }

    /// Whether the kernel's socket may stay open after that.
    pub fn may_outlive_numbers(&self) -> bool {
        self.0.holder.is_shared() || self.0.holder.has_waiters()
    }

    /// Notes that the program is making a call on it, and catches up with what other holders have done to it.
    #[inline(always)]
    pub fn for_call(self) -> Self {
        let is_routine = self.0.holder.has_turn() && self.0.shared.phase() != Phase::Relayed;
        if is_routine && self.0.usage == Usage::Used { self } else { self.for_first_call() }
    }

    #[inline(never)]
    fn for_first_call(mut self) -> Self {
        if self.0.usage == Usage::Free {
            return self;
        }
        if self.0.usage != Usage::Used && self.holder().record().is_none() && !FORKING.load(Relaxed) {
            *self.holder().record() = counters::record(self.socket().index);
            self.connection().describe();
            if self.0.usage == Usage::Unused {
                self.0.usage = Usage::Used;
            }
        }
        self.take_turn();
        self.connection().follow_others();
        let _ = self.catch_up();
        self
    }

    /// Counts a copy of one of its numbers.
    pub fn add_number(&mut self) {
        self.0.numbers += 1;
    }

    /// Whether closing this number would leave an epoll registration that the kernel keeps but nobody can change.
    pub fn would_strand_registration(&self, fd: RawFd) -> bool {
        self.0.numbers > 1 && self.0.watchers.uses(fd)
    }

    /// Forgets a number that has left the table. It `is_open` unless it was closed unseen.
    pub fn drop_number(&mut self, fd: RawFd, is_open: bool) {
        self.0.numbers = self.0.numbers.saturating_sub(1);
        *self.holder().dirty() = true;
        // SAFETY: each number here is the program's, `kept_open`, or `CLOSED`.
        let set_socket = |locked: &mut Self, fd| unsafe { locked.holder().set_socket(fd) };
        if !self.is_closed() {
            if let Some(other) = table::numbers_of(self.socket()).next().filter(|_| self.0.holder.socket() == fd) {
                set_socket(self, other);
            }
            return;
        }
        set_socket(self, if is_open { fd } else { CLOSED });
        if is_open && self.holder().has_waiters() {
            // The kernel keeps a socket open for the calls that are blocked on it.
            self.0.kept_open = internal_fds::copy(fd, Entry::of(self.socket()));
            if let Some(copy) = self.0.kept_open.as_ref().map(Owned::raw) {
                return set_socket(self, copy);
            }
        }
        self.before_last_close();
        set_socket(self, CLOSED);
    }

    fn has_leftovers(&self) -> bool {
        self.0.holder.has_leftovers(self.0.shared.phase())
    }

    fn is_finished(&self) -> bool {
        self.is_closed() && self.0.usage != Usage::Free && !self.0.holder.has_calls()
    }

    fn free(mut self) {
        // The socket is closed before the doorbell, so that the peer hears of a reset from the kernel first.
        if let Some(copy) = self.0.kept_open.take() {
            self.before_last_close();
            internal_fds::close(copy);
        }
        let socket = self.socket();
        self.holder().release_all(socket);
        self.0.names = Array::new();
        self.holder().record().take().map(counters::retire);
        self.0.usage = Usage::Free;
        self.unshare();
        SOCKETS.lock().give_back(socket);
    }

    /// Unlocks without reconciling, for a caller that has a set locked. Returns whether reconciling is due.
    #[inline(always)]
    #[must_use]
    pub fn unlock(self) -> bool {
        // SAFETY: it is not used again.
        unsafe { ManuallyDrop::new(self).unlock_in_place() }
    }

    /// Unlocks a socket that has just been closed. Whoever closed it reconciles it: the caller may have a set locked.
    #[cold]
    #[inline(never)]
    fn unlock_closed(self) {
        let _ = self.unlock();
    }

    /// # Safety
    ///
    /// `self` must not be used again.
    #[inline(always)]
    unsafe fn unlock_in_place(&mut self) -> bool {
        #[inline(never)]
        fn unlock_slowly(state: lock::Guard<'static, State>) -> bool {
            let mut locked = ManuallyDrop::new(Locked(ManuallyDrop::new(state)));
            let is_due =
                *locked.holder().dirty() || locked.has_leftovers() || locked.may_unshare() || locked.is_finished();
            locked.put_mirror_back();
            // SAFETY: it is not used again.
            unsafe { ManuallyDrop::drop(&mut locked.0) };
            is_due
        }
        // SAFETY: the caller answers for it.
        let mut state = unsafe { ManuallyDrop::take(&mut self.0) };
        let phase = state.shared.phase();
        let is_steady = phase == Phase::Promoted || (phase == Phase::Counting && !state.holder.has_channel());
        let is_plain = state.fork.is_none() && state.numbers > 0 && is_steady;
        if !is_plain {
            return unlock_slowly(state);
        }
        let (is_due, lock) = (*state.holder.dirty(), lock::Guard::mutex(&ManuallyDrop::new(state)));
        // SAFETY: the guard has been given up. Its destructor would be a call.
        unsafe { lock_api::RawMutex::unlock(lock.raw()) };
        is_due
    }
}

impl Drop for Locked {
    #[inline(always)]
    fn drop(&mut self) {
        let socket = self.socket();
        // SAFETY: it is not used again.
        if unsafe { self.unlock_in_place() } {
            socket.reconcile();
        }
    }
}
