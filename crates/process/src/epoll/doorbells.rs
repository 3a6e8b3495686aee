//! The doorbells that a set has taken, each for as long as any of its registrations needs it.

use core::ptr;

use libc::{EPOLL_CTL_ADD, EPOLL_CTL_DEL, EPOLL_CTL_MOD};
use tollfree_socket::Guard;
use tollfree_socket::doorbell::{Doorbell, Taken};
use tollfree_sys::events::{HUP, IN, OUT};
use tollfree_sys::{Linux, RawFd, Result};

use super::registration::{EDGE, Tag, Wakeup};
use super::set::State;
use crate::doorbells;
use crate::socket::slot::Locked;

impl State {
    fn watch_doorbell(&self, operation: i32, doorbell: &Doorbell, events: u32) -> Result<usize> {
        self.ctl(operation, doorbell.fd(), events | EDGE, Tag { fd: doorbell.fd(), is_doorbell: true }.encode())
    }

    /// Lets the peer of a managed registration use the ring again, and gives it the doorbell if that can be had.
    #[inline(never)]
    pub(super) fn attach_doorbell(&mut self, fd: RawFd, locked: &mut Locked) {
        self.detach_doorbell(fd, locked);
        let Some(doorbell) = locked.connection().live_doorbell() else { return };
        match doorbell.take(ptr::from_ref(self).addr()) {
            Some(Taken::Now) => {
                let room = self.doorbells.reserve(self.doorbells.len() + 1);
                if room.and_then(|()| self.watch_doorbell(EPOLL_CTL_ADD, doorbell, IN)).is_err() {
                    return doorbell.give_back();
                }
                doorbell.keep();
                let _ = self.doorbells.push((doorbell, 1));
            }
            Some(Taken::Already) => {
                self.doorbells.iter_mut().filter(|it| ptr::eq(it.0, doorbell)).for_each(|it| it.1 += 1)
            }
            None => return,
        }
        self.registrations[fd as usize].wakeup = Wakeup::Doorbell(doorbell);
    }

    /// Undoes whatever was to wake a sleeper for a registration.
    pub(super) fn detach_doorbell(&mut self, fd: RawFd, locked: &mut Locked) {
        let doorbell = match core::mem::take(&mut self.registrations[fd as usize].wakeup) {
            Wakeup::Doorbell(doorbell) => doorbell,
            Wakeup::Kernel if !self.is_inherited => return locked.connection().count_kernel_watcher(-1),
            _ => return,
        };
        self.doorbells.iter_mut().filter(|it| ptr::eq(it.0, doorbell)).for_each(|it| it.1 -= 1);
        if self.doorbells.iter().any(|&(_, registrations)| registrations == 0) {
            self.doorbells.retain(|&(_, registrations)| registrations > 0);
            if !self.is_inherited {
                let _ = self.ctl(EPOLL_CTL_DEL, doorbell.fd(), 0, 0);
            }
            doorbell.give_back();
            doorbells::release(doorbell);
        }
    }

    /// Makes the kernel wake a sleeper. Changing a registration of something that is writable does that.
    pub(super) fn kick_by_doorbell(&self) -> bool {
        self.doorbells.iter().any(|(doorbell, _)| self.watch_doorbell(EPOLL_CTL_MOD, doorbell, IN | OUT).is_ok())
    }

    /// Takes in what the kernel has reported of the doorbell with this number.
    pub(super) fn answer_doorbell(&mut self, number: RawFd, events: u32) {
        let Some(&(doorbell, _)) = self.doorbells.iter().find(|(doorbell, _)| doorbell.fd() == number) else { return };
        if events & OUT != 0 {
            let _ = self.watch_doorbell(EPOLL_CTL_MOD, doorbell, IN);
        }
        let heat = |key: u32| {
            if self.registrations.get_mut(key as usize).is_some_and(|found| found.is_managed()) {
                self.heat(key as RawFd);
            }
        };
        if events == OUT || (doorbell.is_live() && doorbell.drain(&Linux, heat) && events & HUP == 0) {
            return;
        }
        for fd in self.registrations.keys() {
            if matches!(self.registrations[fd].wakeup, Wakeup::Doorbell(own) if ptr::eq(own, doorbell)) {
                self.registrations[fd].warnings |= events & HUP;
                self.heat(fd as RawFd);
            }
        }
    }
}
