//! The hot list: the managed registrations whose rings each wait looks at.

use std::os::fd::RawFd;

use libc::{EPOLL_CTL_MOD, epoll_event};
use tollfree_mem::clock::{MILLI, Nanos};
use tollfree_mem::sleep::{self, Nap};
use tollfree_mem::wait::Peer;
use tollfree_socket::Watch;
use tollfree_socket::events::{ALL, ALWAYS, IN, OUT, RDHUP, READABLE};

use super::seats::{EDGE, ONE_SHOT, Tag};
use super::{Registration, State};
use crate::conn::Held;

/// A bell costs the two ends about as much as this many fruitless looks.
const IDLE_WAITS: u16 = 256;
/// A connection that takes its turn among thousands is idle for many waits, but not for this long.
const IDLE_TIME: Nanos = 30 * MILLI;
/// A bell costs about as much as announcing and retracting this many sleeps.
const IDLE_NAPS: u8 = 64;
/// The bell is watched by edge, so it need be emptied only well before it fills.
const MOST_RINGS: u8 = 64;
/// How many rings ahead of the one that it examines a wait starts fetching.
const LOOK_AHEAD: usize = 4;
/// How many peers to consider when choosing whether to spin.
const SAMPLE: usize = 8;

impl Registration {
    fn is_armed(&self) -> bool {
        self.watch.is_some() && !self.deleted && !self.spent
    }

    /// The ring, if the program is waiting to read from it.
    #[inline]
    fn awaited(&self) -> Option<&Watch> {
        self.watch.as_ref().filter(|_| self.is_armed() && self.events & READABLE != 0)
    }

    #[inline]
    fn has_news(&self) -> bool {
        self.dirty || self.awaited().is_some_and(Watch::poll)
    }

    /// Whether a bell for its next bytes will probably cost less than looking for them.
    fn should_cool(&self, now: Nanos) -> bool {
        let quiet = now.saturating_sub(self.active) > IDLE_TIME;
        self.naps >= IDLE_NAPS || quiet && (self.idle >= IDLE_WAITS || self.naps > 0) || self.watch.is_none()
    }

    fn announce(&mut self, nap: Nap) {
        if self.awaited().is_some_and(|watch| watch.announce(nap)) {
            self.rings = self.rings.saturating_add(1);
        }
    }
}

impl State {
    fn hot_registrations(&self) -> impl DoubleEndedIterator<Item = &Registration> {
        self.hot.iter().map(|&fd| &self.registrations[fd as usize])
    }

    /// Has the next wait examine a managed registration.
    #[inline]
    pub(super) fn heat(&mut self, fd: RawFd) {
        let registration = &mut self.registrations[fd as usize];
        (registration.dirty, registration.idle, registration.naps) = (true, 0, 0);
        if !std::mem::replace(&mut registration.hot, true) {
            // The room was reserved with the registration's place.
            let _ = self.hot.push(fd);
        }
    }

    #[inline]
    pub(super) fn has_news(&self) -> bool {
        self.hot_registrations().any(Registration::has_news)
    }

    /// The best that can be hoped of the peers that were busy last.
    pub(super) fn peer(&self, rung: bool) -> Peer {
        let recent = self.hot_registrations().rev().filter(|found| found.idle < IDLE_WAITS / 4 && found.naps < 4);
        recent
            .filter_map(Registration::awaited)
            .take(SAMPLE)
            .map(|watch| watch.peer(rung))
            .max()
            .unwrap_or(Peer::Absent)
    }

    /// Asks every hot peer for a bell. The caller must then look for news once more.
    pub(super) fn announce(&mut self, nap: Nap) {
        for &fd in self.hot.iter() {
            self.registrations[fd as usize].announce(nap);
        }
        sleep::settle();
    }

    pub(super) fn retract(&mut self, nap: Nap) {
        for &fd in self.hot.iter() {
            let registration = &mut self.registrations[fd as usize];
            if registration.watch.is_some_and(|watch| watch.retract(nap)) {
                registration.rings = registration.rings.saturating_sub(1);
                registration.naps = registration.naps.saturating_add(1);
            }
        }
    }

    /// Leaves the set in the care of the threads that sleep in it: whatever is or becomes ready will wake one.
    #[inline(always)]
    pub(super) fn wake_sleepers(&mut self) {
        if self.sleepers > 0 {
            self.hand_over();
        }
    }

    #[inline(never)]
    fn hand_over(&mut self) {
        self.announce(Nap::ALWAYS);
        for &fd in self.hot.iter() {
            let registration = &self.registrations[fd as usize];
            if let Some(conn) = registration.conn.filter(|_| registration.watch.is_some() && registration.has_news()) {
                let mut held = conn.lock();
                let kicked = self.kick(fd, &mut held);
                // The sleeper settles it.
                let _ = held.unlock();
                if kicked {
                    return;
                }
            }
        }
    }

    /// Takes the tagged events out of what the kernel returned. Returns how many are left for the program.
    pub(super) fn sift(&mut self, events: &mut [epoll_event]) -> usize {
        let mut kept = 0;
        for index in 0..events.len() {
            let event = events[index];
            match Tag::decode(event.u64) {
                Some(tag) => self.take_in(tag, event.events),
                None => {
                    events[kept] = event;
                    kept += 1;
                }
            }
        }
        kept
    }

    fn take_in(&mut self, tag: Tag, events: u32) {
        let found = self.registrations.get_mut(tag.fd as usize).filter(|found| found.watch.is_some());
        let Some(registration @ &mut Registration { conn: Some(conn), .. }) = found else { return };
        if tag.bell {
            registration.suspicious |= events & ALWAYS != 0;
        } else {
            registration.suspicious |= events & (IN | RDHUP | ALWAYS) != 0;
            registration.edge |= events & (registration.events | ALWAYS) & ALL != 0;
        }
        self.heat(tag.fd);
        if tag.bell && events & OUT != 0 {
            // That was a kick.
            self.with_connection(conn.lock(), |state, held| {
                held.holder.bell().map(|bell| state.watch_bell(EPOLL_CTL_MOD, bell, tag.fd, IN))
            });
        }
    }

    /// Adds the rings' events to `out`, and returns how many. Idle registrations `age` once in each wait.
    pub(super) fn harvest(&mut self, out: &mut [epoll_event], now: Nanos, age: bool) -> usize {
        let (mut count, mut cooled, total) = (0, false, self.hot.len());
        for position in 0..total {
            let fd = self.hot[position];
            if let Some(&later) = self.hot.get(position + LOOK_AHEAD)
                && let Some(watch) = &self.registrations[later as usize].watch
            {
                watch.fetch_tail();
            }
            let registration = &mut self.registrations[fd as usize];
            if registration.has_news() {
                if count == out.len() {
                    // Those that were left out come first next time.
                    self.hot.rotate_left(position);
                    self.rings_first = true;
                    break;
                }
                registration.active = now;
                if let Some(event) = self.examine(fd, count.max(self.batch) + 1) {
                    out[count] = event;
                    count += 1;
                }
            } else if age {
                registration.idle = registration.idle.saturating_add(1);
                if registration.should_cool(now) {
                    registration.announce(Nap::ALWAYS);
                    sleep::settle();
                    registration.hot = registration.has_news();
                    cooled = true;
                }
            }
        }
        self.batch = count;
        if cooled {
            self.hot.retain(|fd| self.registrations[fd as usize].hot);
        }
        count
    }

    /// Asks a connection for its events. `company` is about how many the program has to deal with before this one's reply.
    fn examine(&mut self, fd: RawFd, company: usize) -> Option<epoll_event> {
        let registration = &mut self.registrations[fd as usize];
        (registration.dirty, registration.idle, registration.naps) = (false, 0, 0);
        let (conn, before) = registration.conn.zip(registration.watch)?;
        self.with_connection(
            conn.hold(),
            #[inline(always)]
            |state, held| state.take_event(fd, held, before, company),
        )
    }

    /// `before` is the ring as the registration last saw it.
    #[inline(always)]
    fn take_event(&mut self, fd: RawFd, held: &mut Held, before: Watch, company: usize) -> Option<epoll_event> {
        let registration = &mut self.registrations[fd as usize];
        let mut stream = held.stream();
        if registration.rings >= MOST_RINGS {
            stream.silence_bell();
            registration.rings = 0;
        }
        let watch = stream.watch();
        let interest = if registration.is_armed() { registration.events & ALL } else { 0 };
        let events = stream.poll(interest, std::mem::take(&mut registration.suspicious));
        let arrived = watch.is_some_and(|watch| watch.has_grown_since(&before)) && interest & READABLE != 0;
        let edge = std::mem::take(&mut registration.edge) || arrived;
        registration.watch = watch.or(Some(before.renewed()));

        // A connection that is no longer linked is about to get the kernel's registration back, which will report it.
        let wanted = registration.is_armed() && (edge || registration.events & EDGE == 0) && stream.is_linked();
        let event = (wanted && events != 0).then(|| {
            stream.vouch(self.answered, company);
            if let Some(watch) = watch.filter(|_| events & READABLE != 0) {
                watch.fetch_bytes();
            }
            registration.spent = registration.events & ONE_SHOT != 0;
            registration.dirty = registration.events & (EDGE | ONE_SHOT) == 0;
            epoll_event { events, u64: registration.data }
        });
        held.holder.news |= !held.stream().is_linked();
        self.update_mirror(fd, held);
        event
    }
}
