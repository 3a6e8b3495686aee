//! A registration's moves between the kernel and this library.

use core::{mem, ptr};

use libc::{EPOLL_CTL_ADD, EPOLL_CTL_DEL, EPOLL_CTL_MOD, epoll_event};
use tollfree_shm::hot_set::Member;
use tollfree_socket::layout::flags;
use tollfree_socket::stamps::Stamp;
use tollfree_socket::{Guard, Phase};
use tollfree_sys::arch::syscall;
use tollfree_sys::events::{ALL, READABLE};
use tollfree_sys::{Errno, RawFd, Result};

use super::mirror::{Arming, Image, Wanted};
use super::registration::{Due, EDGE, ONE_SHOT, Registration, Scope, Server, Tag, Wakeup};
use super::set::{Set, State};
use crate::socket::slot::{Locked, Socket};
use crate::socket::watchers::Watcher;

impl Watcher<Socket> for Set {
    fn realign(&'static self, fd: RawFd, socket: &'static Socket) {
        let mut state = self.state.lock();
        if state.member(fd, socket).is_some() {
            let mut locked = socket.lock();
            state.align(self, fd, &mut locked);
            // The caller looks at the dirty flag again itself.
            let _ = locked.unlock();
            state.wake_sleepers();
        }
    }

    fn repeat_edge(&'static self, fd: RawFd, socket: &'static Socket) -> bool {
        let mut state = self.state.lock();
        let waits =
            |found: &&mut Registration| found.is_managed() && found.is_waiting() && found.wanted.events & EDGE != 0;
        let Some(registration) = state.member(fd, socket).filter(waits) else { return false };
        registration.due = Due::Edge;
        state.heat(fd);
        state.wake_sleepers();
        true
    }
}

impl State {
    /// The kernel's `epoll_ctl`.
    #[inline(always)]
    pub(super) fn ctl(&self, operation: i32, fd: RawFd, events: u32, data: u64) -> Result<usize> {
        ctl(self.fd, operation, fd, events, data)
    }

    /// Records a registration that the kernel is about to get.
    pub(super) fn insert(&mut self, set: &'static Set, fd: RawFd, locked: &mut Locked, event: epoll_event) {
        let wanted = Wanted { events: event.events, data: event.u64, arming: Arming::Armed };
        self.registrations
            .replace(fd as usize, Registration { socket: Some(locked.socket()), wanted, ..Registration::default() });
        locked.watchers().insert(set, fd);
        locked.connection().count_kernel_watcher(1);
    }

    /// Forgets a registration, and leaves the kernel as it is.
    pub(super) fn remove(&mut self, set: &'static Set, fd: RawFd, locked: &mut Locked) {
        locked.watchers().remove(set);
        self.detach_doorbell(fd, locked);
        match self.registrations.replace(fd as usize, Registration::default()).server {
            Server::Library(pinned) => locked.connection().unpin(pinned),
            _ if self.is_inherited => {}
            _ => locked.connection().count_kernel_watcher(-1),
        }
    }

    /// Like `remove`, for a registration that the relatives must forget too.
    pub(super) fn remove_for_all(&mut self, set: &'static Set, fd: RawFd, locked: &mut Locked) {
        if let Some(mirror) = locked.mirror() {
            mirror.remove((self.identity, fd));
        }
        self.remove(set, fd, locked);
    }

    /// The registration as it is now, or `None` if a relative has given it back to the kernel.
    pub(super) fn current(&self, fd: RawFd, locked: &mut Locked) -> Option<Image> {
        let registration = &self.registrations[fd as usize];
        match locked.mirror().filter(|_| registration.scope == Scope::Mirrored) {
            Some(mirror) => *mirror.find((self.identity, fd))?,
            None if registration.scope == Scope::Returned => None,
            None => Some(registration.image()),
        }
    }

    /// Call this after changing a registration.
    #[inline]
    pub(super) fn update_mirror(&mut self, fd: RawFd, locked: &mut Locked) {
        let registration = &mut self.registrations[fd as usize];
        if registration.scope == Scope::Mirrored && !self.is_inherited {
            match locked.mirror().map(|mirror| mirror.find((self.identity, fd))) {
                Some(Some(Some(image))) => *image = registration.image(),
                Some(_) => {}
                // The other holders have gone.
                None => registration.scope = Scope::Process,
            }
        }
    }

    /// Brings a registration in line with its connection's phase.
    pub(super) fn align(&mut self, set: &'static Set, fd: RawFd, locked: &mut Locked) {
        let (is_managed, wanted) =
            (self.registrations[fd as usize].is_managed(), self.registrations[fd as usize].wanted);
        let has_rings = locked.connection().has_rings();
        if locked.is_closed() {
            // The kernel keeps a registration for as long as anyone has the socket open.
            if is_managed && !self.is_inherited && locked.may_outlive_numbers() {
                self.restore(fd, locked);
            }
            self.remove(set, fd, locked);
        } else if self.is_inherited {
            // It is the parent's to change.
        } else if !has_rings && locked.phase() != Phase::Counting {
            if wanted.arming == Arming::Spent && !self.is_exposed() && self.current(fd, locked).is_some() {
                self.take_from_kernel(fd, locked);
            } else if locked.catch_up().is_ok() {
                self.restore(fd, locked);
                self.remove(set, fd, locked);
            }
        } else if is_managed && !has_rings {
            self.count_again(set, fd, locked);
        } else if is_managed {
            if let Wakeup::Doorbell(taken) = self.registrations[fd as usize].wakeup
                && !locked.holder().doorbell().is_some_and(|own| ptr::eq(own, taken))
            {
                self.detach_doorbell(fd, locked);
            }
            self.heat(fd);
        } else if has_rings && self.is_waited_on && wanted.events & ONE_SHOT == 0 {
            // Whether a one-shot registration has fired is not known until the program arms it again.
            let _ = self.manage(fd, locked, EPOLL_CTL_MOD);
        }
    }

    /// Gives a registration back to the kernel, but goes on following it, since its connection may be promoted afresh.
    fn count_again(&mut self, set: &'static Set, fd: RawFd, locked: &mut Locked) {
        let arming = self.registrations[fd as usize].wanted.arming;
        if self.current(fd, locked).is_none() || arming == Arming::Deleted {
            self.restore(fd, locked);
            return self.remove(set, fd, locked);
        }
        if arming == Arming::Spent {
            self.take_from_kernel(fd, locked);
        } else {
            self.put_back(self.fd, fd, self.registrations[fd as usize].wanted);
            self.stop_managing(fd, locked, Server::Kernel);
        }
        self.update_mirror(fd, locked);
    }

    /// Takes a registration over. `operation` says whether the kernel has one already.
    pub(super) fn manage(&mut self, fd: RawFd, locked: &mut Locked, operation: i32) -> Result<()> {
        if !self.may_manage(fd) {
            return Err(Errno::BUSY);
        }
        self.watch_socket(operation, fd)?;
        let registration = &mut self.registrations[fd as usize];
        (registration.server, registration.due) =
            (locked.connection().pin().map_or(Server::Kernel, Server::Library), Due::Edge);
        (registration.noted, registration.examined) = (0, Stamp::now());
        registration.watch().inspect(|watch| watch.own().declare(flags::LISTED));
        self.update_mirror(fd, locked);
        locked.connection().count_kernel_watcher(-1);
        self.attach_doorbell(fd, locked);
        self.arm(fd, locked);
        self.checked = 0;
        Ok(())
    }

    /// Acts on the new events of a managed registration.
    pub(super) fn arm(&mut self, fd: RawFd, locked: &mut Locked) {
        let registration = &mut self.registrations[fd as usize];
        registration.noted |= registration.wanted.events;
        if registration.wanted.events & READABLE != 0 {
            locked.connection().note_wait();
        }
        self.heat(fd);
    }

    fn watch_socket(&self, operation: i32, fd: RawFd) -> Result<usize> {
        self.ctl(operation, fd, ALL | EDGE, Tag { fd, is_doorbell: false }.encode())
    }

    /// Makes the kernel wake a sleeper. Returns false if a relative has given this registration back to the kernel, which
    /// then reports it unasked.
    pub(super) fn kick(&self, fd: RawFd, locked: &mut Locked) -> bool {
        if self.current(fd, locked).is_none() {
            return false;
        }
        if !self.kick_by_doorbell() {
            let _ = self.watch_socket(EPOLL_CTL_MOD, fd);
        }
        true
    }

    /// Gives the kernel the registration of a connection that has been handed over, in a `vfork` child. Its numbers may no
    /// longer be its parent's, and `number` is its own for the set. It may be killed, so it leaves the rest to its parent.
    pub(super) fn restore_in_vfork_child(&mut self, number: RawFd, fd: RawFd, locked: &mut Locked) {
        if locked.phase() == Phase::Relayed || (locked.phase() == Phase::Kernel && locked.connection().is_socket(fd)) {
            self.restore_through(number, fd, locked);
            self.registrations[fd as usize].scope = Scope::Returned;
            *locked.holder().dirty() = true;
        }
    }

    fn take_from_kernel(&mut self, fd: RawFd, locked: &mut Locked) {
        if self.registrations[fd as usize].is_managed() {
            let _ = self.ctl(EPOLL_CTL_DEL, fd, 0, 0);
            self.stop_managing(fd, locked, Server::Nobody);
        }
    }

    fn stop_managing(&mut self, fd: RawFd, locked: &mut Locked, server: Server) {
        self.detach_doorbell(fd, locked);
        let registration = &mut self.registrations[fd as usize];
        (registration.due, registration.head) = (Due::Nothing, None);
        if let Server::Library(pinned) = mem::replace(&mut registration.server, server) {
            locked.connection().unpin(pinned);
            locked.connection().count_kernel_watcher(1);
        }
    }

    /// Gives the kernel the program's own registration back, unless a relative has done so and may have changed it since.
    fn restore(&mut self, fd: RawFd, locked: &mut Locked) {
        self.restore_through(self.fd, fd, locked);
    }

    fn restore_through(&mut self, set: RawFd, fd: RawFd, locked: &mut Locked) {
        let Some(Image { wanted, is_replaced }) = self.current(fd, locked) else { return };
        if is_replaced || locked.phase() == Phase::Relayed {
            self.put_back(set, fd, wanted);
            // This comes last, so that another holder starts again if this one is killed on the way.
            if let Some(mirror) = locked.mirror() {
                mirror.remove((self.identity, fd));
            }
        }
    }

    fn put_back(&mut self, set: RawFd, fd: RawFd, Wanted { events, data, arming }: Wanted) {
        self.checked = 0;
        let events = if arming == Arming::Spent { events & !ALL } else { events };
        if arming == Arming::Deleted {
            let _ = ctl(set, EPOLL_CTL_DEL, fd, 0, 0);
        } else if ctl(set, EPOLL_CTL_MOD, fd, events, data) == Err(Errno::NOENT) {
            // The kernel did not have it, or the number names a relay's substitute now.
            let _ = ctl(set, EPOLL_CTL_ADD, fd, events, data);
        }
    }
}

#[inline(always)]
fn ctl(set: RawFd, operation: i32, fd: RawFd, events: u32, data: u64) -> Result<usize> {
    let event = epoll_event { events, u64: data };
    // SAFETY: the kernel only reads the event.
    unsafe { syscall(libc::SYS_epoll_ctl, [set as usize, operation as usize, fd as usize, &raw const event as usize]) }
}
