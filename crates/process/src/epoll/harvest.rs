//! Turning the kernel's tagged events, and the hot rings, into the program's events.

use core::mem;

use libc::{EPOLL_CTL_MOD, epoll_event};
use tollfree_shm::hot_set::Scan;
use tollfree_shm::sleep::{self, SleepToken};
use tollfree_socket::Guard;
use tollfree_sys::clock::Nanos;
use tollfree_sys::events::{ALL, ALWAYS, IN, OUT, RDHUP, READABLE};
use tollfree_sys::{RawFd, probe};

use super::mirror::Arming;
use super::registration::{Due, EDGE, Server, Tag};
use super::set::State;
use crate::socket::slot::Locked;

/// The doorbell is watched by edge, so it need be drained only well before it fills.
const MOST_WAKEUPS: u8 = 64;

impl State {
    /// Has the next wait examine a managed registration.
    #[inline]
    pub(super) fn heat(&mut self, fd: RawFd) {
        let due = &mut self.registrations[fd as usize].due;
        *due = Due::Look.max(*due);
        self.registrations.heat(fd as usize);
    }

    #[inline]
    pub(super) fn is_any_ready(&self) -> bool {
        self.registrations.ready().next().is_some()
    }

    /// Leaves the set in the care of the threads that sleep in it: whatever is or becomes ready will wake one.
    #[inline(always)]
    pub(super) fn wake_sleepers(&mut self) {
        if self.sleepers > 0 {
            self.announce_and_kick();
        }
    }

    #[inline(never)]
    fn announce_and_kick(&mut self) {
        self.registrations.announce(SleepToken::ALWAYS);
        sleep::fence();
        for fd in self.registrations.ready().filter(|&fd| self.registrations[fd].is_managed()) {
            let Some(mut locked) = self.registrations[fd].socket.map(|socket| socket.lock()) else { continue };
            let is_kicked = self.kick(fd as RawFd, &mut locked);
            // The sleeper reconciles it.
            let _ = locked.unlock();
            if is_kicked {
                return;
            }
        }
    }

    /// Takes the tagged events out of what the kernel returned. Returns how many are left for the program.
    pub(super) fn take_tagged(&mut self, events: &mut [epoll_event]) -> usize {
        let mut kept = 0;
        for index in 0..events.len() {
            let event = events[index];
            if let Some(tag) = Tag::decode(event.u64) {
                self.take_in(tag, event.events);
            } else {
                events[kept] = event;
                kept += 1;
            }
        }
        kept
    }

    fn take_in(&mut self, Tag { fd, is_doorbell }: Tag, events: u32) {
        let Some(registration) = self.registrations.get_mut(fd as usize).filter(|found| found.is_managed()) else {
            return;
        };
        registration.warnings |= events & if is_doorbell { ALWAYS } else { IN | RDHUP | ALWAYS };
        if !is_doorbell && events & (registration.wanted.events | ALWAYS) & ALL != 0 {
            registration.due = Due::Edge;
        }
        // Only a kick asks whether the doorbell is writable.
        if let Some(socket) = registration.socket.filter(|_| is_doorbell && events & OUT != 0) {
            self.with_socket(socket.lock(), |state, locked| {
                locked.holder().doorbell().map(|doorbell| state.watch_doorbell(EPOLL_CTL_MOD, doorbell, fd, IN))
            });
        }
        self.heat(fd);
    }

    /// Adds the rings' events to `out`, and returns how many. Idle registrations age once in each wait.
    #[inline(always)]
    pub(super) fn harvest(&mut self, out: &mut [epoll_event], now: Nanos, ages: bool) -> usize {
        let (mut scan, mut count) = (Scan::new(now, ages), 0);
        while let Some(fd) = self.registrations.next_ready(&mut scan) {
            // SAFETY: the place is this call's to write. The list ends early at one that cannot be written.
            let place = out.get_mut(count).and_then(|place| unsafe { probe::is_writable(place, 1) }.then_some(place));
            let Some(place) = place else {
                self.registrations.stop(scan);
                self.rings_first = true;
                break;
            };
            let Some(socket) = self.registrations[fd].socket else { continue };
            let batch_size = count.max(self.batch_size) + 1;
            count += usize::from(self.with_socket(
                socket.lock().for_call(),
                #[inline(always)]
                |state, locked| state.examine(fd, locked, batch_size, place),
            ));
        }
        self.batch_size = count;
        count
    }

    /// Asks a connection for its events. Returns whether it wrote any to `out`.
    #[inline(always)]
    fn examine(&mut self, fd: usize, locked: &mut Locked, batch_size: usize, out: &mut epoll_event) -> bool {
        let connection = &mut locked.connection();
        if self.registrations.take_wakeups(fd, MOST_WAKEUPS) {
            connection.drain_doorbell();
        }
        let registration = &mut self.registrations[fd];
        let (due, wanted) = (mem::take(&mut registration.due), registration.wanted);
        let Server::Library(pinned) = &mut registration.server else { return false };
        let tail = pinned.watch().tail();
        connection.refresh(pinned);
        let (watch, is_armed) = (pinned.watch(), wanted.arming == Arming::Armed);
        let events =
            connection.poll(if is_armed { wanted.events & ALL } else { 0 }, mem::take(&mut registration.warnings) != 0);
        let is_edge = due == Due::Edge || (watch.tail() != tail && wanted.events & READABLE != 0);
        // A connection without rings is about to get the kernel's registration back, which will report it.
        let has_rings = connection.has_rings();
        let fires = events != 0 && is_armed && has_rings && (is_edge || wanted.events & EDGE == 0);
        if fires {
            connection.trust_liveness(self.answered, batch_size);
            if events & READABLE != 0 {
                watch.prefetch_bytes();
            }
            registration.fire();
            *out = epoll_event { events, u64: wanted.data };
        }
        *locked.holder().dirty() |= !has_rings;
        self.update_mirror(fd as RawFd, locked);
        fires
    }
}
