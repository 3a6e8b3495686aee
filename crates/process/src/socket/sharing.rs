//! A socket that more than one process holds: its record and locker at a `fork`, its turns, and its end.
//!
//! The connection decides how holders take turns. A process that only closes its copy never takes one, which suits
//! accept-fork-close servers and background saves.

use core::mem::{self, ManuallyDrop};
use core::sync::atomic::AtomicU64;
use core::sync::atomic::Ordering::Relaxed;

use rustix::process::{Resource, getrlimit};
use tollfree_observe::Reason;
use tollfree_socket::handshake::InternalFds;
use tollfree_socket::{Guard, Phase, locker};
use tollfree_sys::fd::Owned;
use tollfree_sys::{RawFd, Result, fd};

use super::names::Names;
use super::slot::{Locked, MADE, Socket, State, Usage};
use crate::fork_shared::{Allocator, ForkShared};
use crate::{internal_fds, table, thread, view};

/// Which sockets get a locker before a new process starts. The newest are the likeliest to be meant for it.
pub struct Lockers {
    first_serial: u64,
    /// How many more there may be.
    room: u64,
}

impl Lockers {
    /// For the `newest` sockets. Lockers, and the files in them, take at most an eighth of the limit on descriptors.
    pub fn new(sockets: &[&Socket], newest: u64) -> Self {
        // Relaxed: it orders nothing, and the limit is asked again only for a new socket.
        static ROOM: AtomicU64 = AtomicU64::new(0);
        static MADE_THEN: AtomicU64 = AtomicU64::new(0);
        let made = MADE.load(Relaxed);
        if MADE_THEN.swap(made, Relaxed) != made {
            ROOM.store((getrlimit(Resource::Nofile).current.unwrap_or(u64::MAX) / 8).min(256), Relaxed);
        }
        let taken = sockets.iter().filter(|socket| socket.state.lock().holder.locker().is_some()).count() as u64;
        Self { first_serial: made.saturating_sub(newest), room: ROOM.load(Relaxed).saturating_sub(taken) }
    }
}

impl State {
    fn needs_record(&self) -> bool {
        self.numbers > 0 && self.fork.is_none() && !self.shared.phase().is_final()
    }
}

impl Socket {
    /// Makes or frees its locker, if no other process holds it.
    pub fn choose_locker(&'static self, lockers: &mut Lockers) {
        let mut state = self.state.lock();
        let is_alone = !state.holder.has_token() && state.fork.as_ref().is_none_or(ForkShared::is_alone);
        let is_wanted = state.serial >= lockers.first_serial && !state.shared.phase().is_demoted();
        match state.holder.locker() {
            _ if state.numbers == 0 || !is_alone => {}
            None if is_wanted && lockers.room > 0 => {
                lockers.room -= 1;
                state.holder.replace_locker(locker::new().ok().and_then(|locker| self.keep_fd(locker)));
            }
            Some(_) if !is_wanted => {
                let mut locked = Locked(ManuallyDrop::new(state));
                // A holder that has gone may have left a channel in it.
                locked.take_turn();
                locked.holder().replace_locker(None).into_iter().for_each(internal_fds::close);
                let _ = locked.unlock();
                lockers.room += 1;
            }
            _ => {}
        }
    }

    /// Locks it until [`share`](Self::share). Returns whether it needs a record.
    pub fn lock_for_fork(&self) -> bool {
        ManuallyDrop::new(self.state.lock()).needs_record()
    }

    /// Gives it a record if it needs one, counts the coming child as a holder, and unlocks it. Returns false if there is
    /// no memory for that, so that it cannot stay promoted.
    ///
    /// # Safety
    ///
    /// This thread must have called `lock_for_fork`.
    pub unsafe fn share(&'static self, allocator: Option<&mut Allocator>) -> bool {
        // SAFETY: the caller answers for it.
        let mut guard = unsafe { self.state.make_guard_unchecked() };
        let state = &mut *guard;
        if state.needs_record() {
            state.fork = allocator.and_then(Allocator::for_socket);
            // SAFETY: `unshare` takes the family away before it releases the record.
            state.holder.set_family(state.fork.as_ref().map(|fork| unsafe { fork.family() }));
        }
        if let Some(fork) = state.fork.as_mut().filter(|_| state.numbers > 0 && state.usage != Usage::Substituted) {
            fork.add_child();
            let mut connection = state.holder.connection(&mut state.shared, self);
            connection.share();
            connection.make_way();
        }
        !state.needs_record()
    }

    /// Locks it until the `fork` is over, if a call could meanwhile map a channel, of which the child would get half.
    pub fn hold_for_fork(&self) {
        let mut state = self.state.lock();
        state.is_held = state.holder.locker().is_some() && !state.holder.is_user();
        if state.is_held {
            mem::forget(state);
        }
    }

    /// Undoes `hold_for_fork` in the parent.
    ///
    /// # Safety
    ///
    /// This thread must have called that.
    pub unsafe fn release_after_fork(&self) {
        // SAFETY: only a `fork` writes the flag, and this one holds the lock if it is set.
        unsafe {
            if (*self.state.data_ptr()).is_held {
                self.state.make_guard_unchecked().is_held = false;
            }
        }
    }

    /// Resets what belonged to the parent's threads and counters.
    ///
    /// # Safety
    ///
    /// This must be the only thread of a child that has just been forked.
    pub unsafe fn after_fork(&'static self) {
        // SAFETY: whoever held the lock is gone, and the caller answers for the rest.
        unsafe { self.inherit(&mut self.state.make_guard_unchecked()) };
    }

    /// # Safety
    ///
    /// No call that is in flight on it may go on.
    pub(super) unsafe fn inherit(&'static self, state: &mut State) {
        // SAFETY: the caller answers for it.
        unsafe { state.holder.after_fork(&mut state.shared, self) };
        state.watchers.after_fork();
        (state.mirror, state.is_held) = (None, false);
        if state.usage != Usage::Free && state.numbers == 0 {
            // Only a call in one of the parent's other threads kept it open.
            [state.kept_open.take(), state.holder.replace_locker(None)]
                .into_iter()
                .flatten()
                .for_each(internal_fds::close);
            state.holder.close_channel_file(self);
            state.holder.forget_doorbell();
            state.holder.set_family(None);
            (state.usage, state.fork) = (Usage::Free, None);
        } else if state.usage == Usage::Used {
            state.usage = Usage::Unused;
        }
        state.holder.doorbell().inspect(|doorbell| _ = doorbell.keep());
    }

    /// Whether a call has left it to be reconciled.
    pub fn is_dirty(&self) -> bool {
        *self.state.lock().holder.dirty()
    }

    /// Stops counting this process as a holder. Unless that is `for_good`, it may still use the socket afterwards.
    pub fn depart(&'static self, for_good: bool) {
        if self.is_dormant() {
            return;
        }
        let mut locked = self.lock();
        locked.connection().leave_folder();
        if locked.holder().is_shared() && locked.0.usage != Usage::Substituted {
            let is_user = locked.holder().is_user();
            if is_user && !for_good {
                // An `exec` that closes the socket takes the mark off, and one that fails leaves it on.
                locked.take_turn();
            }
            if locked.leave() && for_good && is_user {
                locked.connection().before_close();
            }
            if is_user && !for_good && view::survives(locked.holder().socket()) {
                locked.connection().unmark();
            }
        }
        locked.0.fork.as_mut().filter(|_| for_good).map(ForkShared::detach);
        let _ = locked.unlock();
    }
}

impl Locked {
    /// Call this before using the connection in any way.
    pub fn take_turn(&mut self) {
        self.rejoin();
        let (socket, (holder, shared)) = (self.socket(), self.parts());
        holder.take_turn(shared, socket);
    }

    /// After an `exec` that failed, this process is a holder after all.
    pub fn rejoin(&mut self) {
        let is_holder = !self.is_closed() && self.0.usage != Usage::Substituted && !thread::current().is_vfork_child();
        if is_holder && self.0.fork.as_mut().is_some_and(ForkShared::join) | self.0.has_left {
            if mem::take(&mut self.0.has_left) {
                self.connection().pin_if_passed_over();
            }
            self.connection().rejoin();
        }
    }

    /// Stops counting this process as a holder. Returns whether it was the last.
    fn leave(&mut self) -> bool {
        self.0.has_left = true;
        self.connection().prepare_to_leave();
        let is_last_relative = self.0.fork.as_mut().is_none_or(ForkShared::depart);
        let is_last = self.connection().leave(is_last_relative);
        if !is_last {
            self.connection().end_turn();
        }
        is_last
    }

    pub(super) fn before_last_close(&mut self) {
        if self.0.usage != Usage::Substituted && self.leave() {
            let (socket, (holder, shared)) = (self.socket(), self.parts());
            holder.take_last_turn(shared, socket);
            self.connection().before_close();
        }
    }

    /// Whether it can do without its record. Only the record has the truth about an inherited registration, or about
    /// one whose rings a relative has sealed.
    pub(super) fn may_unshare(&self) -> bool {
        let is_alone = self.0.fork.as_ref().is_some_and(ForkShared::is_alone);
        let is_settled = !self.0.shared.phase().has_rings() || self.0.holder.has_turn();
        is_alone && is_settled && self.0.holder.is_user() && !self.0.has_left && !self.0.watchers.any_inherited()
    }

    /// Does that, and unlocks.
    pub(super) fn unshare(mut self) {
        self.put_mirror_back();
        let fork = self.0.fork.take();
        self.holder().set_family(None);
        if !self.is_closed() {
            self.connection().stop_sharing();
        }
        let _ = self.unlock();
        fork.into_iter().for_each(ForkShared::release);
    }

    pub(super) fn put_mirror_back(&mut self) {
        if self.0.mirror.is_some() {
            self.0.mirror.take().zip(self.0.fork.as_ref()).inspect(|(copy, fork)| fork.mirror().put_back(copy));
        }
    }

    /// Puts the relay's substitute in place of each of this process's copies of the socket.
    #[cold]
    pub(super) fn substitute(&mut self) -> Result<()> {
        let substitute = self.connection().substitute()?;
        self.put_in_place(&substitute, table::numbers_of(self.socket()))
    }

    /// Puts a substitute in place of those of these numbers that name the socket.
    pub fn put_in_place(&mut self, substitute: &Owned, numbers: impl Iterator<Item = RawFd>) -> Result<()> {
        let own = self.holder().socket();
        if !thread::current().is_vfork_child() {
            let _ = self.0.names.push(Names::of(own));
            self.leave();
            self.0.usage = Usage::Substituted;
            self.holder().replace_locker(None).into_iter().for_each(internal_fds::close);
        }
        *self.holder().dirty() = true;
        for number in numbers.chain([own]) {
            if self.connection().is_socket(number) {
                // SAFETY: the number is the program's, and names the socket that the substitute stands for.
                unsafe { fd::replace(number, substitute) }?;
            }
        }
        Ok(())
    }

    /// What the socket said of itself, if its numbers name a substitute now.
    pub fn names(&self) -> Option<&Names> {
        self.0.names.first()
    }

    /// Makes a new slot stand for a substitute that came through `exec`.
    pub fn inherit_names(&mut self, names: Names) {
        self.connection().demote(Reason::Relayed);
        let _ = self.0.names.push(names);
    }

    /// Whether it has yet to fetch a relay's substitute.
    #[inline(always)]
    pub fn lacks_substitute(&mut self) -> bool {
        self.phase() == Phase::Relayed && self.0.usage != Usage::Substituted
    }

    /// Whether the program has other numbers for it.
    pub fn has_copies(&self) -> bool {
        self.0.numbers > 1
    }
}
