//! `epoll_ctl` on a descriptor that is in the table.

use std::ffi::c_int;
use std::os::fd::RawFd;

use libc::{EPOLL_CTL_ADD, EPOLL_CTL_DEL, EPOLL_CTL_MOD, epoll_event};
use rustix::io::{Errno, Result};
use tollfree_observe::Reason;
use tollfree_socket::phase::Phase;

use super::{Registration, Set, State};
use crate::conn::{Conn, Held};
use crate::hand_back;
use crate::table::{self, Entry};
use crate::thread::section;

const EXCLUSIVE: u32 = libc::EPOLLEXCLUSIVE as u32;

/// What is left to do after looking at the set.
enum Rest {
    Nothing(Result<usize>),
    /// The call is the kernel's alone.
    Direct,
    /// So it is, once the descriptor has been handed back.
    HandBack,
}

/// `direct` is the program's own call.
#[inline(always)]
pub fn control(
    epoll: RawFd,
    operation: c_int,
    fd: RawFd,
    event: Option<epoll_event>,
    direct: impl FnOnce() -> Result<usize>,
) -> Result<usize> {
    let event = event.or((operation == EPOLL_CTL_DEL).then_some(epoll_event { events: 0, u64: 0 }));
    let quickly = section(
        #[inline(always)]
        |_| Set::hold(epoll)?.1.change_quickly(operation, fd, event?),
    );
    quickly.unwrap_or_else(|| control_fully(epoll, operation, fd, event, direct))
}

#[inline(never)]
fn control_fully(
    epoll: RawFd,
    operation: c_int,
    fd: RawFd,
    event: Option<epoll_event>,
    direct: impl FnOnce() -> Result<usize>,
) -> Result<usize> {
    let rest = section(|_| {
        let Some((set, mut state)) = Set::hold(epoll) else { return Rest::HandBack };
        let rest = match (table::get(fd), event) {
            (Entry::Hidden(_), _) => Rest::Nothing(Err(Errno::BADF)),
            (Entry::Set(_), _) => Rest::HandBack,
            (Entry::Conn(_), Some(event)) => Conn::hold_number(fd).map_or(Rest::Direct, |held| {
                let rest = state.with_connection(held, |state, held| state.change(set, operation, fd, held, event));
                state.wake_sleepers();
                rest
            }),
            _ => Rest::Direct,
        };
        if !matches!(rest, Rest::Nothing(_)) {
            state.checked = 0;
        }
        set.release(state);
        rest
    });
    match rest {
        Rest::Nothing(result) => result,
        Rest::HandBack if operation == EPOLL_CTL_ADD => hand_back::one(fd, Reason::Nested).and_then(|()| direct()),
        _ => direct(),
    }
}

impl Registration {
    /// Does to a managed registration what the kernel would. The caller deals with `EPOLLEXCLUSIVE`.
    #[inline(always)]
    fn change(&mut self, operation: c_int, event: epoll_event) -> Result<usize> {
        match (operation, self.deleted) {
            (EPOLL_CTL_DEL, false) => self.deleted = true,
            (EPOLL_CTL_ADD, true) | (EPOLL_CTL_MOD, false) => {
                (self.events, self.data) = (event.events, event.u64);
                (self.deleted, self.spent, self.edge) = (false, false, true);
            }
            (EPOLL_CTL_ADD, false) => return Err(Errno::EXIST),
            (EPOLL_CTL_MOD | EPOLL_CTL_DEL, true) => return Err(Errno::NOENT),
            _ => return Err(Errno::INVAL),
        }
        Ok(0)
    }
}

impl State {
    /// Changes a managed registration without locking its connection, or else does nothing.
    ///
    /// If the connection is leaving meanwhile, whoever settles it needs this set's lock, and so restores the new events.
    #[inline(always)]
    fn change_quickly(&mut self, operation: c_int, fd: RawFd, event: epoll_event) -> Option<Result<usize>> {
        let Entry::Conn(conn) = table::get(fd) else { return None };
        let plain = self.sleepers == 0 && !self.exposed && event.events & EXCLUSIVE == 0;
        let registration =
            self.member(fd, conn).filter(|found| plain && found.watch.is_some() && found.awaited && !found.mirrored)?;
        let result = registration.change(operation, event);
        if result.is_ok() && !registration.deleted {
            self.heat(fd);
        }
        Some(result)
    }

    fn change(&mut self, set: &'static Set, operation: c_int, fd: RawFd, held: &mut Held, event: epoll_event) -> Rest {
        if self.member(fd, held.conn()).is_some() && !matches!(held.stream().phase(), Phase::Counting | Phase::Linked) {
            self.align(set, fd, held);
        }
        if self.member(fd, held.conn()).is_some() && self.wanted(fd, held).is_none() {
            // A relative has given it back to the kernel.
            self.remove(set, fd, held);
        }
        let Some(registration) = self.member(fd, held.conn()) else {
            return if operation == EPOLL_CTL_ADD { self.add(set, fd, held, event) } else { Rest::Direct };
        };
        if registration.parked {
            let result = match operation {
                EPOLL_CTL_ADD => Err(Errno::EXIST),
                EPOLL_CTL_DEL => Ok(0),
                EPOLL_CTL_MOD => self.call(EPOLL_CTL_ADD, fd, event.events, event.u64),
                _ => Err(Errno::INVAL),
            };
            self.checked = 0;
            return Rest::Nothing(result.inspect(|_| self.remove_for_all(set, fd, held)));
        }
        if registration.watch.is_none() {
            return Rest::Nothing(self.change_in_kernel(set, operation, fd, held, event));
        }
        match (operation, registration.deleted) {
            (EPOLL_CTL_ADD, true) if event.events & EXCLUSIVE != 0 => return Rest::HandBack,
            (EPOLL_CTL_MOD, _) if event.events & EXCLUSIVE != 0 => return Rest::Nothing(Err(Errno::INVAL)),
            _ => {}
        }
        let result = registration.change(operation, event);
        if result.is_ok() && !registration.deleted {
            self.arm(fd, held);
        }
        self.update_mirror(fd, held);
        Rest::Nothing(result)
    }

    fn add(&mut self, set: &'static Set, fd: RawFd, held: &mut Held, event: epoll_event) -> Rest {
        let linked = match held.stream().phase() {
            Phase::Kernel | Phase::Relayed => return Rest::Direct,
            phase => phase == Phase::Linked,
        };
        if self.exposed || event.events & EXCLUSIVE != 0 || !held.seats.has_room(set) || self.make_place(fd).is_err() {
            return Rest::HandBack;
        }
        self.insert(set, fd, held, event);
        self.checked = 0;
        // Until the peer is invited to the ring, the kernel's own registration will do.
        let must_manage = linked && (self.may_manage(fd) || held.stream().has_invited());
        let added = match must_manage {
            true => self.manage(set, fd, held, EPOLL_CTL_ADD).map(|()| 0),
            false => self.call(EPOLL_CTL_ADD, fd, event.events, event.u64),
        };
        if added.is_err() {
            self.remove(set, fd, held);
        }
        if must_manage && added.is_err() { Rest::HandBack } else { Rest::Nothing(added) }
    }

    /// Makes the place for a number's registration, and room for it to be hot.
    fn make_place(&mut self, fd: RawFd) -> Result<()> {
        while self.registrations.len() <= fd as usize {
            self.registrations.push(Registration::default())?;
        }
        // A connection leaves its sets before its number is closed, unless that happened behind the wrappers' backs.
        if self.registrations[fd as usize].conn.is_some() {
            return Err(Errno::EXIST);
        }
        self.hot.reserve(self.registrations.len())
    }

    fn change_in_kernel(
        &mut self,
        set: &'static Set,
        operation: c_int,
        fd: RawFd,
        held: &mut Held,
        event: epoll_event,
    ) -> Result<usize> {
        self.checked = 0;
        if operation == EPOLL_CTL_MOD && self.waited && held.stream().is_linked() && event.events & EXCLUSIVE == 0 {
            let registration = &mut self.registrations[fd as usize];
            (registration.events, registration.data) = (event.events, event.u64);
            if self.manage(set, fd, held, EPOLL_CTL_MOD).is_ok() {
                return Ok(0);
            }
        }
        self.call(operation, fd, event.events, event.u64)?;
        match operation {
            EPOLL_CTL_DEL => self.remove_for_all(set, fd, held),
            _ => {
                let registration = &mut self.registrations[fd as usize];
                (registration.events, registration.data) = (event.events, event.u64);
                self.update_mirror(fd, held);
            }
        }
        Ok(0)
    }
}
