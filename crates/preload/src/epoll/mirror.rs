//! A connection's registrations, as the processes that share its epoll sets through `fork` all see them.
//!
//! The kernel has only a tag for a managed registration, and a child's copy of the rest goes stale as soon as its parent
//! changes it. So a registration that has been through a `fork` is kept in the connection's family record too, under
//! that record's lock. Whichever process gives it back to the kernel takes it from there, and only the first one does.

use std::os::fd::RawFd;

use super::seats::MOST_SETS;
use super::{Registration, State};
use crate::conn::Held;

/// What the program has made of a registration.
#[derive(Clone, Copy)]
pub(super) struct Wanted {
    pub events: u32,
    pub data: u64,
    pub deleted: bool,
    pub spent: bool,
    /// The kernel's registration is not the program's own.
    pub replaced: bool,
}

#[derive(Clone, Copy)]
struct Entry {
    set: u64,
    fd: RawFd,
    /// `None` once the kernel has it back, or it is gone.
    wanted: Option<Wanted>,
}

#[derive(Default)]
pub struct Mirror([Option<Entry>; MOST_SETS]);

impl Mirror {
    fn find(&mut self, set: u64, fd: RawFd) -> Option<&mut Entry> {
        self.0.iter_mut().flatten().find(|entry| (entry.set, entry.fd) == (set, fd))
    }
}

impl Registration {
    fn wanted(&self) -> Wanted {
        let replaced = self.watch.is_some() || self.parked;
        Wanted { events: self.events, data: self.data, deleted: self.deleted, spent: self.spent, replaced }
    }
}

impl State {
    /// Call this for each registration before a `fork`.
    pub(super) fn start_mirroring(&mut self, fd: RawFd, held: &mut Held) {
        let registration = &mut self.registrations[fd as usize];
        let Some(mirror) = held.mirror() else { return };
        if registration.mirrored && mirror.find(self.identity, fd).is_some() {
            return;
        }
        // An entry that is missing means the same as one that wants nothing, so such a place can be used again.
        let is_free = |place: &&mut Option<Entry>| place.is_none_or(|entry| entry.wanted.is_none());
        mirror.0.iter_mut().for_each(|place| _ = place.take_if(|old| (old.set, old.fd) == (self.identity, fd)));
        match mirror.0.iter_mut().find(is_free) {
            Some(place) => {
                *place = Some(Entry { set: self.identity, fd, wanted: Some(registration.wanted()) });
                registration.mirrored = true;
            }
            None => self.unshareable = true,
        }
    }

    /// Call this after changing a registration.
    #[inline]
    pub(super) fn update_mirror(&mut self, fd: RawFd, held: &mut Held) {
        let registration = &mut self.registrations[fd as usize];
        if registration.mirrored && !self.inherited {
            match held.mirror() {
                Some(mirror) => {
                    if let Some(Entry { wanted: Some(wanted), .. }) = mirror.find(self.identity, fd) {
                        *wanted = registration.wanted();
                    }
                }
                // The other holders have gone.
                None => registration.mirrored = false,
            }
        }
    }

    /// The registration as it is now, or `None` if a relative has given it back to the kernel.
    pub(super) fn wanted(&self, fd: RawFd, held: &mut Held) -> Option<Wanted> {
        let registration = &self.registrations[fd as usize];
        match held.mirror().filter(|_| registration.mirrored) {
            Some(mirror) => mirror.find(self.identity, fd)?.wanted,
            None => Some(registration.wanted()),
        }
    }

    /// Tells the relatives that a registration is the kernel's alone, or gone.
    pub(super) fn stop_mirroring(&self, fd: RawFd, held: &mut Held) {
        if let Some(entry) = held.mirror().and_then(|mirror| mirror.find(self.identity, fd)) {
            entry.wanted = None;
        }
    }
}
