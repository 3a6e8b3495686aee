//! Turning the kernel's tagged events, and the hot rings, into the program's events.

use core::mem;

use libc::epoll_event;
use tollfree_shm::hot_set::{Member, Scan};
use tollfree_shm::sleep::{self, SleepToken};
use tollfree_socket::Guard;
use tollfree_socket::kind::Kind;
use tollfree_socket::stamps::Stamp;
use tollfree_sys::clock::Nanos;
use tollfree_sys::events::{ALL, ALWAYS, IN, RDHUP, READABLE, WRITABLE};
use tollfree_sys::{RawFd, probe};

use super::mirror::Arming;
use super::registration::{Due, EDGE, Server, Tag, Wakeup};
use super::set::State;
use crate::socket::slot::Locked;

impl State {
    /// Has the next wait examine a managed registration.
    #[inline]
    pub(super) fn heat(&mut self, fd: RawFd) {
        let due = &mut self.registrations[fd as usize].due;
        *due = Due::Look.max(*due);
        self.registrations.heat(fd as usize);
    }

    /// Does that for each whose connection has asked for it.
    #[cold]
    pub(super) fn recheck(&mut self, now: Nanos) {
        self.rechecked_at = now;
        while let Some(fd) = self.rechecked.pop() {
            let registration = &mut self.registrations[fd as usize];
            registration.is_rechecked = false;
            if registration.is_managed() {
                registration.due = Due::Edge;
                self.heat(fd);
            }
        }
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
        if is_doorbell {
            return self.answer_doorbell(fd, events);
        }
        let Some(registration) = self.registrations.get_mut(fd as usize).filter(|found| found.is_managed()) else {
            return;
        };
        registration.warnings |= events & (IN | RDHUP | ALWAYS);
        if events & (registration.wanted.events | ALWAYS) & ALL != 0 {
            registration.due = Due::Edge;
        }
        self.heat(fd);
    }

    /// Lists the hot registrations that are ready, oldest first. Idle ones age once in each wait. Returns whether a writer
    /// says that something which only the kernel shows came before.
    #[inline(always)]
    pub(super) fn scan(&mut self, now: Nanos, mut ages: bool) -> bool {
        let mut is_first = true;
        loop {
            let (mut scan, start, mut follows_kernel, mut is_overtaken) =
                (Scan::new(now, ages), Stamp::now(), false, false);
            self.ready.truncate(0);
            while let Some(fd) = self.registrations.next_ready(&mut scan) {
                let registration = &self.registrations[fd];
                let written =
                    registration.watch().and_then(|watch| registration.examined.next_write(watch, start.soon()));
                follows_kernel |= written.is_some_and(Stamp::follows_kernel);
                is_overtaken |= written.is_some_and(|written| written.after(start) > 0);
                let place = written.unwrap_or(registration.examined).after(start.soon()) as u32;
                // `add` has made the room.
                let _ = self.ready.push(u64::from(place) << 32 | fd as u64);
            }
            // A write that came during the scan may follow one to a ring that it had passed.
            if !(is_overtaken && mem::take(&mut is_first)) {
                if self.ready.len() > 1 {
                    self.ready.sort_unstable();
                }
                self.scanned = Stamp::now();
                return follows_kernel;
            }
            ages = false;
        }
    }

    /// Adds the events of those to `out`, and returns how many.
    #[inline(always)]
    pub(super) fn harvest(&mut self, out: &mut [epoll_event]) -> usize {
        let mut count = 0;
        for index in 0..self.ready.len() {
            let fd = self.ready[index] as u32 as usize;
            // SAFETY: the place is this call's to write. The list ends early at one that cannot be written.
            let place = out.get_mut(count).and_then(|place| unsafe { probe::is_writable(place, 1) }.then_some(place));
            let Some(place) = place else {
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
        if self.registrations[fd].is_managed() && !matches!(self.registrations[fd].wakeup, Wakeup::Doorbell(_)) {
            self.attach_doorbell(fd as RawFd, locked);
        }
        let (connection, registration) = (&mut locked.connection(), &mut self.registrations[fd]);
        registration.examined = self.scanned;
        let (due, wanted) = (mem::take(&mut registration.due), registration.wanted);
        let Server::Library(pinned) = &mut registration.server else { return false };
        let before = pinned.watch().state();
        connection.refresh(pinned);
        let (watch, is_armed) = (pinned.watch(), wanted.arming == Arming::Armed);
        let events =
            connection.poll(if is_armed { wanted.events & ALL } else { 0 }, mem::take(&mut registration.warnings) != 0);
        let follows_head =
            wanted.events & EDGE != 0 && wanted.events & WRITABLE != 0 && connection.kind() == Kind::Unix;
        let head = (follows_head && is_armed).then(|| watch.own().ring.head_hint());
        let has_read = mem::replace(&mut registration.head, head).zip(head).is_some_and(|(old, new)| old != new);
        // What a gateway says may let the program see events that the kernel has reported already.
        let has_news = watch.tail() != before.tail() || (watch.state().differs_from(before) && connection.is_remote());
        let is_edge = due == Due::Edge || has_read || (has_news && wanted.events & READABLE != 0);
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
        if connection.needs_recheck() && !mem::replace(&mut registration.is_rechecked, true) {
            let _ = self.rechecked.push(fd as RawFd);
        }
        *locked.holder().dirty() |= !has_rings;
        self.update_mirror(fd as RawFd, locked);
        fires
    }
}
