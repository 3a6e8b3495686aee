//! `epoll_ctl`.

use core::ffi::c_int;

use libc::{EPOLL_CTL_ADD, EPOLL_CTL_DEL, EPOLL_CTL_MOD, epoll_event};
use tollfree_observe::Reason;
use tollfree_socket::{Direction, Guard, Phase};
use tollfree_sys::events::{ALL, READABLE};
use tollfree_sys::{Errno, RawFd, Result, probe};

use super::mirror::Arming;
use super::registration::{EXCLUSIVE, Registration, Scope, Server};
use super::set::{Set, State};
use crate::io::Direct;
use crate::socket::slot::{Locked, Socket};
use crate::{handover, table, thread};

/// What is left to do after looking at the set.
enum Rest {
    Nothing(Result<usize>),
    /// Call the kernel.
    Direct,
    /// Hand the descriptor over, and then call the kernel.
    HandOver,
}

/// `epoll_ctl`.
#[inline(always)]
pub unsafe fn epoll_ctl(
    epoll: RawFd,
    operation: c_int,
    fd: RawFd,
    event: *const epoll_event,
    direct: impl Direct,
) -> Result<usize> {
    if !thread::current().may_use_table() {
        return direct();
    }
    // SAFETY: the program lends the event, which a deletion ignores.
    let lent = || probe::is_readable(event, 1).then(|| unsafe { *event });
    let event = if operation == EPOLL_CTL_DEL { Some(epoll_event { events: 0, u64: 0 }) } else { lent() };
    let quickly = thread::critical(
        #[inline(always)]
        || Set::lock_number(epoll)?.1.change_quickly(operation, fd, event?),
    );
    quickly.unwrap_or_else(|| control(epoll, operation, fd, event, direct))
}

/// Each return that follows a system call is mispredicted, so the common ones are all made in this frame.
#[inline(never)]
fn control(
    epoll: RawFd,
    operation: c_int,
    fd: RawFd,
    event: Option<epoll_event>,
    direct: impl Direct,
) -> Result<usize> {
    let rest = thread::critical(
        #[inline(always)]
        || {
            let Some((set, mut state)) = Set::lock_number(epoll) else { return Rest::HandOver };
            let rest = match event.and_then(|event| Some((event, Socket::lock_number(fd)?.for_call()))) {
                Some((event, locked)) => {
                    let rest = state.with_socket(
                        locked,
                        #[inline(always)]
                        |state, locked| state.change(set, operation, fd, locked, event),
                    );
                    state.wake_sleepers();
                    rest
                }
                None if table::is_internal(fd) => Rest::Nothing(Err(Errno::BADF)),
                None if table::get(fd).get::<Set>().is_some() => Rest::HandOver,
                None => Rest::Direct,
            };
            if !matches!(rest, Rest::Nothing(_)) {
                state.checked = 0;
            }
            set.release(state);
            rest
        },
    );
    match rest {
        Rest::Nothing(result) => result,
        Rest::HandOver if operation == EPOLL_CTL_ADD => handover::one(fd, Reason::Nested).and_then(|()| direct()),
        _ => direct(),
    }
}

/// Lets a read of a promoted socket fail with `EAGAIN` as if its bytes had come a moment later: the socket's one epoll
/// set will report a new edge. Returns false if the read must go ahead.
pub fn postpone_read(fd: RawFd) -> bool {
    let postpone = || {
        let mut locked = Socket::lock_number(fd)?;
        let is_fit = locked.phase() == Phase::Promoted && locked.connection().timeout(Direction::In).is_none();
        let (socket, mut sets) = (locked.socket(), locked.watchers().list().into_iter().flatten());
        drop(locked);
        let (set, number) = sets.next().filter(|_| is_fit && sets.next().is_none())?;
        Some(set.repeat_edge(number, socket))
    };
    thread::try_critical(postpone) == Some(true)
}

impl State {
    /// Changes a managed registration without locking its socket, or else does nothing.
    ///
    /// If the connection drains meanwhile, whoever reconciles it needs this set's lock, and so restores the new events.
    #[inline(always)]
    fn change_quickly(&mut self, operation: c_int, fd: RawFd, event: epoll_event) -> Option<Result<usize>> {
        if self.sleepers > 0 || self.is_exposed() || event.events & EXCLUSIVE != 0 {
            return None;
        }
        let registration = self.member(fd, table::get(fd).get()?)?;
        if !registration.is_managed() || registration.noted & READABLE == 0 || registration.scope == Scope::Mirrored {
            return None;
        }
        let arming = registration.change(operation, event);
        if arming == Ok(Arming::Armed) {
            self.registrations.heat(fd as usize);
        }
        Some(arming.map(|_| 0))
    }

    #[inline(always)]
    fn change(
        &mut self,
        set: &'static Set,
        operation: c_int,
        fd: RawFd,
        locked: &mut Locked,
        event: epoll_event,
    ) -> Rest {
        if self.member(fd, locked.socket()).is_some() && !locked.phase().has_rings() {
            self.align(set, fd, locked);
        }
        if self.member(fd, locked.socket()).is_some() && self.current(fd, locked).is_none() {
            // A relative has given it back to the kernel.
            self.remove(set, fd, locked);
        }
        let Some(registration) = self.member(fd, locked.socket()) else {
            return if operation == EPOLL_CTL_ADD { self.add(set, fd, locked, event) } else { Rest::Direct };
        };
        let is_exclusive = event.events & EXCLUSIVE != 0;
        Rest::Nothing(match registration.server {
            Server::Kernel => self.change_in_kernel(set, operation, fd, locked, event),
            Server::Nobody => {
                let arming = Arming::Spent.after(operation);
                self.checked = 0;
                if arming.is_ok() {
                    self.remove_for_all(set, fd, locked);
                }
                if arming == Ok(Arming::Armed) {
                    return match self.add(set, fd, locked, event) {
                        Rest::Nothing(added) => Rest::Nothing(added),
                        _ => Rest::Nothing(self.ctl(EPOLL_CTL_ADD, fd, event.events, event.u64)),
                    };
                }
                arming.map(|_| 0)
            }
            _ if is_exclusive && operation == EPOLL_CTL_ADD && registration.wanted.arming == Arming::Deleted => {
                return Rest::HandOver;
            }
            _ if is_exclusive && operation == EPOLL_CTL_MOD => Err(Errno::INVAL),
            Server::Library(_) => {
                let arming = registration.change(operation, event);
                if arming == Ok(Arming::Armed) {
                    self.arm(fd, locked);
                }
                self.update_mirror(fd, locked);
                arming.map(|_| 0)
            }
        })
    }

    #[inline(always)]
    fn add(&mut self, set: &'static Set, fd: RawFd, locked: &mut Locked, event: epoll_event) -> Rest {
        if locked.phase().is_final() {
            return Rest::Direct;
        }
        let may_follow = !self.is_exposed() && event.events & EXCLUSIVE == 0 && locked.watchers().has_room(set);
        // A socket leaves its sets before its number is closed, unless that happened unseen.
        if !may_follow
            || self.registrations.reserve(fd as usize).and(self.ready.reserve(fd as usize + 1)).is_err()
            || self.registrations[fd as usize].socket.is_some()
        {
            return Rest::HandOver;
        }
        self.insert(set, fd, locked, event);
        self.checked = 0;
        // The peer is not invited to the ring now, so the kernel's own registration will do if that is empty.
        let must_manage = locked.phase().has_rings() && (self.may_manage(fd) || locked.connection().needs_record());
        let added = match must_manage {
            true => self.manage(fd, locked, EPOLL_CTL_ADD).map(|()| 0),
            false => self.ctl(EPOLL_CTL_ADD, fd, event.events, event.u64),
        };
        if added.is_err() {
            self.remove(set, fd, locked);
        }
        if must_manage && added.is_err() { Rest::HandOver } else { Rest::Nothing(added) }
    }

    #[inline(always)]
    fn change_in_kernel(
        &mut self,
        set: &'static Set,
        operation: c_int,
        fd: RawFd,
        locked: &mut Locked,
        event: epoll_event,
    ) -> Result<usize> {
        self.checked = 0;
        let changes_nothing = operation == EPOLL_CTL_MOD && self.is_unchanged(fd, event);
        let record = |state: &mut Self| {
            let wanted = &mut state.registrations[fd as usize].wanted;
            (wanted.events, wanted.data) = (event.events, event.u64);
        };
        if operation == EPOLL_CTL_MOD
            && self.is_waited_on
            && locked.connection().has_rings()
            && event.events & EXCLUSIVE == 0
        {
            record(self);
            if self.manage(fd, locked, EPOLL_CTL_MOD).is_ok() {
                return Ok(0);
            }
        }
        if changes_nothing {
            return Ok(0);
        }
        self.ctl(operation, fd, event.events, event.u64)?;
        if operation == EPOLL_CTL_DEL {
            self.remove_for_all(set, fd, locked);
        } else {
            record(self);
            self.update_mirror(fd, locked);
        }
        Ok(0)
    }

    /// Whether the kernel's registration is the same already, as event loops often ask. A level-triggered one with no
    /// flags has nothing to re-arm. Another holder of the set could have changed it.
    #[inline(always)]
    fn is_unchanged(&self, fd: RawFd, event: epoll_event) -> bool {
        let Registration { wanted, scope, .. } = &self.registrations[fd as usize];
        let is_same = (wanted.events, wanted.data) == (event.events, event.u64) && event.events & !ALL == 0;
        is_same && *scope == Scope::Process && !self.is_shared() && !self.is_exposed()
    }
}
