//! A socket that more than one process holds, through `fork` or a hand-over.
//!
//! One process at a time is a connection's **user**. A process that only closes its copy never becomes one, which
//! suits accept-fork-close servers and background saves. When a second process uses a promoted connection, the rings
//! are sealed and either may drain them.

use core::mem;

use tollfree_observe::Reason;
use tollfree_socket::{Guard, Phase, RESEND_TIMEOUT, Shared};
use tollfree_sys::{RawFd, Result, clock, fd};

use super::slot::{Locked, Socket, State, Usage};
use crate::fork_shared::{Allocator, ForkShared};
use crate::{internal_fds, table, thread};

impl State {
    fn needs_record(&self) -> bool {
        self.numbers > 0 && self.fork.is_none() && !self.shared.phase().is_final()
    }
}

impl Socket {
    /// Locks it until [`share`](Self::share). Returns its phase, if it needs a record.
    pub fn lock_for_fork(&self) -> Option<Phase> {
        let state = mem::ManuallyDrop::new(self.state.lock());
        state.needs_record().then_some(state.shared.phase())
    }

    /// Gives it a record if it needs one, counts the coming child as a holder, and unlocks it.
    ///
    /// # Safety
    ///
    /// This thread must have called `lock_for_fork`.
    pub unsafe fn share(&'static self, allocator: Option<&mut Allocator>) {
        // SAFETY: the caller answers for it.
        let mut state = unsafe { self.state.make_guard_unchecked() };
        if state.needs_record() {
            state.fork = allocator.and_then(|allocator| allocator.allocate(Some(state.shared)));
            // SAFETY: `unshare` takes the count away before it releases the record.
            let holders = state.fork.as_ref().map(|fork| unsafe { fork.holder_count() });
            state.holder.set_holder_count(holders);
        }
        if state.needs_record() {
            // There is no memory to share it in, so it cannot stay promoted.
            let mut locked = Locked::new(state);
            locked.connection().begin_handover(Reason::Memory);
            if locked.connection().finish_handover(clock::now() + RESEND_TIMEOUT).is_err() {
                locked.connection().give_up();
            }
            let _ = locked.unlock();
        } else if state.numbers > 0 && state.usage != Usage::Substituted {
            state.fork.as_mut().map(ForkShared::add_child);
        }
    }

    /// Resets what belonged to the parent's threads and counters.
    ///
    /// # Safety
    ///
    /// This must be the only thread of a child that has just been forked.
    pub unsafe fn after_fork(&'static self) {
        // SAFETY: whoever held the lock is gone, and the caller answers for the rest.
        let mut guard = unsafe { self.state.make_guard_unchecked() };
        let state = &mut *guard;
        // SAFETY: as above.
        unsafe { state.holder.after_fork(self) };
        state.watchers.after_fork();
        if state.usage != Usage::Free && state.numbers == 0 {
            // Only a call in one of the parent's other threads kept it open.
            if let Some(copy) = state.kept_open.take() {
                internal_fds::close(copy);
            }
            state.holder.connection(&mut Shared::default(), self).close_descriptors();
            (state.usage, state.fork) = (Usage::Free, None);
        } else if state.usage == Usage::Used {
            state.usage = Usage::Unused;
        }
    }

    /// Whether a call has left it to be reconciled.
    pub fn is_dirty(&self) -> bool {
        *self.state.lock().holder.dirty()
    }

    /// Stops counting this process as a holder, and saves what it has not read for those that remain.
    pub fn depart(&'static self, for_good: bool) {
        let mut state = self.state.lock();
        // A process that merely inherited the socket leaves without taking the record's lock.
        if state.fork.as_mut().is_some_and(|fork| !fork.depart() && fork.is_user()) {
            Locked::new(state).save_unread();
            state = self.state.lock();
        }
        state.fork.as_mut().filter(|_| for_good).map(ForkShared::detach);
    }
}

impl Locked {
    fn fork(&self) -> Option<&ForkShared> {
        self.0.fork.as_ref()
    }

    #[inline(never)]
    pub(super) fn lock_record(mut self) -> Self {
        if self.fork().is_some_and(ForkShared::lock) {
            self.adopt();
            self.connection().give_up();
        }
        self.fork().filter(|fork| fork.is_user()).map(ForkShared::begin_changing);
        self
    }

    /// Makes this process the user, or ends the promotion if another still is.
    pub(super) fn claim(&mut self) {
        let is_holder = !self.is_closed() && self.0.usage != Usage::Substituted;
        let Some(fork) = &mut self.0.fork else { return };
        fork.begin_changing();
        if is_holder {
            // After an `exec` that failed, this process is a holder after all.
            fork.join();
        }
        if fork.is_user() {
            return;
        }
        let has_rival = fork.holders() > 1;
        if self.phase().has_rings() && (has_rival || !self.holder().has_channel()) {
            self.adopt();
            if !self.phase().is_demoted() {
                self.connection().demote(Reason::Shared);
            }
        } else {
            self.fork().map(ForkShared::become_user);
            self.connection().take_doorbell();
            self.connection().start_counting_again();
        }
    }

    /// Maps a channel that another holder made.
    fn adopt(&mut self) {
        if let Some(spare) = self.fork().and_then(ForkShared::spare).filter(|_| self.connection().lacks_channel()) {
            // SAFETY: the spare is this connection's own, and `unshare` waits until the channel is not in it.
            internal_fds::with_room(|| unsafe { self.connection().adopt(spare) });
        }
    }

    pub(super) fn save_unread(&mut self) {
        // SAFETY: the spare is this connection's own.
        self.fork().and_then(ForkShared::spare).inspect(|&spare| unsafe { self.connection().save_unread(spare) });
    }

    pub(super) fn before_last_close(&mut self) {
        let is_last = self.0.fork.as_mut().is_none_or(ForkShared::depart);
        if is_last {
            self.adopt();
        } else if self.fork().is_some_and(ForkShared::is_user) {
            self.save_unread();
        }
        // A relative that has begun an `exit` or an `exec` is no holder, but may still write.
        if self.fork().is_none_or(ForkShared::is_alone) {
            self.connection().declare_count_final();
        }
        if is_last {
            self.connection().before_close();
        }
    }

    /// Whether the connection can move back out of its record, whose lock is the slower one. Only the record has the
    /// truth about an inherited registration, and a connection that has adopted a channel is demoted.
    pub(super) fn may_unshare(&mut self) -> bool {
        let is_only_user = self.fork().is_some_and(|fork| fork.is_alone() && fork.is_user());
        is_only_user && !self.phase().is_demoted() && !self.0.watchers.any_inherited()
    }

    /// Does that, and unlocks.
    pub(super) fn unshare(mut self) {
        let fork = self.0.fork.take();
        if let Some(fork) = &fork {
            // SAFETY: the record is still locked, and is not used afterwards.
            unsafe {
                self.0.shared = (*fork.contents()).0;
                fork.unlock();
            }
            self.holder().set_holder_count(None);
        }
        let _ = self.unlock();
        if let Some(shared) = fork {
            shared.release();
        }
    }

    /// Puts the relay's substitute in place of each of this process's copies of the socket.
    #[cold]
    pub(super) fn substitute(&mut self) -> Result<()> {
        let substitute = self.connection().substitute()?;
        for number in table::numbers_of(self.socket()).chain([self.holder().socket()]) {
            if self.connection().is_socket(number) {
                // SAFETY: the number is the program's, and names the socket that the substitute stands for.
                unsafe { fd::replace(number, &substitute) }?;
            }
        }
        if !thread::current().is_vfork_child() {
            self.0.usage = Usage::Substituted;
            self.0.fork.as_mut().map(ForkShared::depart);
        }
        *self.holder().dirty() = true;
        Ok(())
    }
}

/// Hands the sockets among these numbers over to the kernel. It asks every peer before it waits for any, so that the wait
/// does not grow with their number. Call it in a critical section.
pub fn hand_over(numbers: impl Iterator<Item = RawFd> + Clone, reason: Reason) -> Result<()> {
    numbers.clone().for_each(|fd| _ = with_socket(fd, |locked| locked.connection().begin_handover(reason)));
    let deadline = clock::now() + RESEND_TIMEOUT;
    let finish = |locked: &mut Locked| locked.connection().finish_handover(deadline).and_then(|()| locked.catch_up());
    numbers.filter_map(|fd| with_socket(fd, finish)).fold(Ok(()), Result::and)
}

/// Runs `body` on the socket that a number names. In a `vfork` child, the table may be wrong about that.
fn with_socket<T>(fd: RawFd, body: impl FnOnce(&mut Locked) -> T) -> Option<T> {
    let mut locked = Socket::lock_number(fd)?;
    locked.fork().map(ForkShared::begin_changing);
    locked.adopt();
    if !thread::current().is_vfork_child() {
        return Some(body(&mut locked));
    }
    if locked.phase() != Phase::Counting && !locked.connection().is_socket(fd) {
        return None;
    }
    let parents = locked.holder().socket();
    // SAFETY: the first number is the child's own for this socket, and the second is what the parent had.
    let result = unsafe {
        locked.holder().set_socket(fd);
        let result = body(&mut locked);
        locked.holder().set_socket(parents);
        result
    };
    locked.connection().describe();
    Some(result)
}
