//! A registration's moves between the kernel and this library, and a connection's list of the sets that it is in.

use std::os::fd::RawFd;

use libc::{EPOLL_CTL_ADD, EPOLL_CTL_DEL, EPOLL_CTL_MOD, epoll_event};
use rustix::io::{Errno, Result};
use tollfree_mem::arch::syscall;
use tollfree_socket::events::{ALL, IN, OUT, READABLE};
use tollfree_socket::phase::Phase;

use super::mirror::Wanted;
use super::{Registration, Set, State};
use crate::conn::{Conn, Held};
use crate::table;

/// How many sets a connection can be in.
pub(super) const MOST_SETS: usize = 4;

pub const EDGE: u32 = libc::EPOLLET as u32;
pub const ONE_SHOT: u32 = libc::EPOLLONESHOT as u32;

/// The data of our own kernel registrations: a constant that is no pointer, whether it is the bell, and the number.
#[derive(Clone, Copy)]
pub struct Tag {
    pub fd: RawFd,
    pub bell: bool,
}

impl Tag {
    const MARK: u64 = 0xa5c3_701f_4ee0_0000;
    const BELL: u64 = table::SIZE as u64;

    fn encode(self) -> u64 {
        Self::MARK | self.fd as u64 | if self.bell { Self::BELL } else { 0 }
    }

    #[inline]
    pub fn decode(data: u64) -> Option<Self> {
        (data ^ Self::MARK < 2 * Self::BELL)
            .then_some(Self { fd: (data % Self::BELL) as RawFd, bell: data & Self::BELL != 0 })
    }
}

#[derive(Clone, Copy)]
struct Seat {
    set: &'static Set,
    fd: RawFd,
    managed: bool,
    /// It was made by the parent of this process.
    inherited: bool,
}

/// The registrations of one connection. One with more than fit here stays in the kernel.
#[derive(Clone, Copy, Default)]
pub struct Seats([Option<Seat>; MOST_SETS]);

impl Seats {
    fn iter(&self) -> impl Iterator<Item = Seat> {
        self.0.into_iter().flatten()
    }

    fn find(&mut self, set: &'static Set) -> Option<&mut Option<Seat>> {
        self.0.iter_mut().find(|seat| seat.is_some_and(|seat| std::ptr::eq(seat.set, set)))
    }

    fn set_managed(&mut self, set: &'static Set, managed: bool) {
        if let Some(Some(seat)) = self.find(set) {
            seat.managed = managed;
        }
    }

    pub fn is_empty(&self) -> bool {
        self.iter().next().is_none()
    }

    pub fn any_managed(&self) -> bool {
        self.iter().any(|seat| seat.managed)
    }

    pub fn any_inherited(&self) -> bool {
        self.iter().any(|seat| seat.inherited)
    }

    /// Call this in a forked child.
    pub fn forked(&mut self) {
        self.0.iter_mut().flatten().for_each(|seat| seat.inherited = true);
    }

    pub fn uses(&self, fd: RawFd) -> bool {
        self.iter().any(|seat| seat.fd == fd)
    }

    /// Whether a new registration in this set can be followed. A bell can be in a set only once.
    pub(super) fn has_room(&mut self, set: &'static Set) -> bool {
        self.find(set).is_none() && self.0.iter().any(Option::is_none)
    }
}

/// Brings each of a connection's registrations in line with its state.
pub fn reseat(conn: &'static Conn, seats: Seats) {
    for Seat { set, fd, .. } in seats.iter() {
        let mut state = set.state.lock();
        if state.member(fd, conn).is_some() {
            let mut held = conn.lock();
            state.align(set, fd, &mut held);
            // The caller looks for further news itself.
            let _ = held.unlock();
            state.wake_sleepers();
        }
    }
}

impl State {
    #[inline]
    pub(super) fn member(&mut self, fd: RawFd, conn: &'static Conn) -> Option<&mut Registration> {
        self.registrations.get_mut(fd as usize).filter(|found| found.conn.is_some_and(|own| std::ptr::eq(own, conn)))
    }

    pub(super) fn call(&self, operation: i32, fd: RawFd, events: u32, data: u64) -> Result<usize> {
        let event = epoll_event { events, u64: data };
        // SAFETY: the kernel only reads the event.
        unsafe {
            syscall(libc::SYS_epoll_ctl, [self.fd as usize, operation as usize, fd as usize, &raw const event as usize])
        }
    }

    /// Records a registration that the kernel is about to get, or has just got.
    pub(super) fn insert(&mut self, set: &'static Set, fd: RawFd, held: &mut Held, event: epoll_event) {
        self.registrations[fd as usize] = Registration {
            conn: Some(held.conn()),
            events: event.events,
            data: event.u64,
            hot: self.registrations[fd as usize].hot,
            ..Registration::default()
        };
        held.seats
            .0
            .iter_mut()
            .find(|seat| seat.is_none())
            .map(|seat| seat.insert(Seat { set, fd, managed: false, inherited: false }));
        held.stream().count_kernel_watcher(1);
    }

    /// Forgets a registration, and leaves the kernel as it is.
    pub(super) fn remove(&mut self, set: &'static Set, fd: RawFd, held: &mut Held) {
        let old = self.registrations[fd as usize];
        self.registrations[fd as usize] = Registration { hot: old.hot, ..Registration::default() };
        held.seats.find(set).map(Option::take);
        if old.watch.is_none() && !self.inherited {
            held.stream().count_kernel_watcher(-1);
        }
    }

    /// Like `remove`, for one that the relatives must forget too.
    pub(super) fn remove_for_all(&mut self, set: &'static Set, fd: RawFd, held: &mut Held) {
        self.stop_mirroring(fd, held);
        self.remove(set, fd, held);
    }

    pub(super) fn align(&mut self, set: &'static Set, fd: RawFd, held: &mut Held) {
        let registration = self.registrations[fd as usize];
        let (managed, linked) = (registration.watch.is_some(), held.stream().is_linked());
        if held.numbers == 0 {
            // The kernel keeps a registration for as long as anyone has the socket open.
            if managed && !self.inherited && (held.kin.is_some() || held.guests > 0) {
                self.restore(fd, held);
            }
            self.remove(set, fd, held);
        } else if self.inherited {
            // It is the parent's to change.
        } else if !linked && held.stream().phase() != Phase::Counting {
            if registration.spent && !registration.deleted && !self.exposed && self.wanted(fd, held).is_some() {
                self.park(set, fd, held);
            } else if held.catch_up().is_ok() {
                self.restore(fd, held);
                self.remove(set, fd, held);
            }
        } else if managed {
            self.heat(fd);
        } else if linked && self.waited && registration.events & ONE_SHOT == 0 {
            // Whether a one-shot registration has fired is not known until the program arms it again.
            let _ = self.manage(set, fd, held, EPOLL_CTL_MOD);
        }
    }

    /// Takes a registration over. `operation` says whether the kernel has one already.
    pub(super) fn manage(&mut self, set: &'static Set, fd: RawFd, held: &mut Held, operation: i32) -> Result<()> {
        if !self.may_manage(fd) {
            return Err(Errno::BUSY);
        }
        let bell = held.holder.bell();
        if let Some(bell) = bell {
            self.watch_bell(EPOLL_CTL_ADD, bell, fd, IN).or_else(|_| self.watch_bell(EPOLL_CTL_MOD, bell, fd, IN))?;
        }
        if let Err(error) = self.watch_socket(operation, fd) {
            bell.map(|bell| self.call(EPOLL_CTL_DEL, bell, 0, 0));
            return Err(error);
        }
        let registration = &mut self.registrations[fd as usize];
        (registration.watch, registration.edge) = (held.stream().watch(), true);
        self.update_mirror(fd, held);
        held.stream().count_kernel_watcher(-1);
        held.seats.set_managed(set, true);
        // Nobody knows how often it has rung for sets that are gone.
        held.stream().silence_bell();
        self.arm(fd, held);
        self.checked = 0;
        Ok(())
    }

    /// Acts on the new events of a managed registration.
    pub(super) fn arm(&mut self, fd: RawFd, held: &mut Held) {
        let registration = &mut self.registrations[fd as usize];
        if registration.events & READABLE != 0 {
            registration.awaited = true;
            held.stream().note_wait();
        }
        self.heat(fd);
    }

    fn watch_socket(&self, operation: i32, fd: RawFd) -> Result<usize> {
        self.call(operation, fd, ALL | EDGE, Tag { fd, bell: false }.encode())
    }

    pub(super) fn watch_bell(&self, operation: i32, bell: RawFd, fd: RawFd, events: u32) -> Result<usize> {
        self.call(operation, bell, events | EDGE, Tag { fd, bell: true }.encode())
    }

    /// Makes the kernel wake a sleeper. Changing a registration of something that is writable does that. Returns false if
    /// a relative has given this one back to the kernel, which then reports it unasked.
    pub(super) fn kick(&self, fd: RawFd, held: &mut Held) -> bool {
        if self.wanted(fd, held).is_none() {
            return false;
        }
        if held.holder.bell().is_none_or(|bell| self.watch_bell(EPOLL_CTL_MOD, bell, fd, IN | OUT).is_err()) {
            let _ = self.watch_socket(EPOLL_CTL_MOD, fd);
        }
        true
    }

    /// Does what [`align`](Self::align) would for a connection that has been handed back, in a `vfork` child. Its numbers
    /// may no longer be its parent's, and `number` is its own for the set.
    pub(super) fn restore_in_vfork_child(&mut self, set: &'static Set, number: RawFd, fd: RawFd, held: &mut Held) {
        let phase = held.stream().phase();
        if phase == Phase::Relayed || phase == Phase::Kernel && held.stream().is_socket(fd) {
            let parents = std::mem::replace(&mut self.fd, number);
            self.restore(fd, held);
            self.remove(set, fd, held);
            self.fd = parents;
        }
    }

    fn park(&mut self, set: &'static Set, fd: RawFd, held: &mut Held) {
        if !self.registrations[fd as usize].parked {
            held.holder.bell().map(|bell| self.call(EPOLL_CTL_DEL, bell, 0, 0));
            let _ = self.call(EPOLL_CTL_DEL, fd, 0, 0);
            let registration = &mut self.registrations[fd as usize];
            (registration.parked, registration.watch) = (true, None);
            held.seats.set_managed(set, false);
        }
    }

    /// Gives the kernel the program's own registration back, unless a relative has done so and may have changed it since.
    fn restore(&mut self, fd: RawFd, held: &mut Held) {
        let Some(Wanted { events, data, deleted, spent, replaced }) = self.wanted(fd, held) else { return };
        if !replaced && held.stream().phase() != Phase::Relayed {
            return;
        }
        self.checked = 0;
        held.holder.bell().map(|bell| self.call(EPOLL_CTL_DEL, bell, 0, 0));
        let events = if spent { events & !ALL } else { events };
        if deleted {
            let _ = self.call(EPOLL_CTL_DEL, fd, 0, 0);
        } else if self.call(EPOLL_CTL_MOD, fd, events, data) == Err(Errno::NOENT) {
            // It was parked, or the number names a relay's substitute now.
            let _ = self.call(EPOLL_CTL_ADD, fd, events, data);
        }
        // This comes last, so that another holder starts again if this one is killed on the way.
        self.stop_mirroring(fd, held);
    }
}
