//! A socket's registrations, as the processes that share its epoll sets through `fork` all see them.
//!
//! The kernel has only a tag for a managed registration, and a child's copy of the rest goes stale as soon as its parent
//! changes it. So a registration that has been through a `fork` is kept in the socket's fork-shared record too.
//! Whichever process gives it back to the kernel takes it from there, and only the first one does.

use core::sync::atomic::AtomicU64;
use core::sync::atomic::Ordering::{Acquire, Relaxed, Release};

use libc::{EPOLL_CTL_ADD, EPOLL_CTL_DEL, EPOLL_CTL_MOD};
use tollfree_sys::clock::{self, MICRO, MILLI, Nanos};
use tollfree_sys::{Errno, RawFd, Result};

use crate::platform;
use crate::socket::watchers::MOST_SETS;

/// A holder needs a mirror for one system call at most. One that has had it for this long is stopped or dead.
const LONGEST_TURN: Nanos = 10 * MILLI;

/// Whether a registration reports events.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum Arming {
    #[default]
    Armed,
    /// It is one-shot, and has fired.
    Spent,
    /// The program has deleted it. The kernel's part stays, so that adding it again is free.
    Deleted,
}

impl Arming {
    /// The state after an `epoll_ctl`, or the error that the kernel would give.
    #[inline(always)]
    pub fn after(self, operation: i32) -> Result<Self> {
        match (operation, self == Self::Deleted) {
            (EPOLL_CTL_DEL, false) => Ok(Self::Deleted),
            (EPOLL_CTL_ADD, true) | (EPOLL_CTL_MOD, false) => Ok(Self::Armed),
            (EPOLL_CTL_ADD, false) => Err(Errno::EXIST),
            (EPOLL_CTL_MOD | EPOLL_CTL_DEL, true) => Err(Errno::NOENT),
            _ => Err(Errno::INVAL),
        }
    }
}

/// What the program has made of a registration.
#[derive(Clone, Copy, Default)]
pub struct Wanted {
    pub events: u32,
    pub data: u64,
    pub arming: Arming,
}

/// One registration in a mirror.
#[derive(Clone, Copy)]
pub struct Image {
    pub wanted: Wanted,
    /// The kernel's registration is not the program's own.
    pub is_replaced: bool,
}

/// A set's identity, and the socket's number in it.
pub type Key = (u64, RawFd);

/// A key stays without an image once the kernel has its registration back, or that is gone.
#[derive(Default)]
pub struct Mirror([Option<(Key, Option<Image>)>; MOST_SETS]);

impl Mirror {
    pub fn find(&mut self, key: Key) -> Option<&mut Option<Image>> {
        self.0.iter_mut().flatten().find(|(own, _)| *own == key).map(|(_, image)| image)
    }

    /// Returns false if there is no room.
    pub fn insert(&mut self, key: Key, image: Image) -> bool {
        self.0.iter_mut().for_each(|place| _ = place.take_if(|(own, _)| *own == key));
        let free = self.0.iter_mut().find(|place| place.is_none_or(|(_, image)| image.is_none()));
        free.map(|place| place.insert((key, Some(image)))).is_some()
    }

    pub fn remove(&mut self, key: Key) {
        self.find(key).map(Option::take);
    }
}

/// A mirror in shared memory. All zeros is an empty one.
pub struct SharedMirror {
    /// The identity of the process whose turn it is, or zero.
    turn: AtomicU64,
    /// The turn orders them, so each access is relaxed.
    places: [[AtomicU64; 4]; MOST_SETS],
}

impl SharedMirror {
    /// Takes a turn, and a copy.
    pub fn take(&self) -> Mirror {
        let mut deadline = None;
        // Acquire: pairs with `put_back`.
        while self.turn.compare_exchange(0, platform::identity(), Acquire, Relaxed).is_err() {
            if clock::now() > *deadline.get_or_insert_with(|| clock::now() + LONGEST_TURN) {
                self.turn.store(platform::identity(), Relaxed);
                break;
            }
            let _ = rustix::thread::nanosleep(&clock::timespec(20 * MICRO));
        }
        Mirror(self.places.each_ref().map(|words| {
            let [set, numbers, data, state] = words.each_ref().map(|word| word.load(Relaxed));
            let arming = [Arming::Armed, Arming::Spent, Arming::Deleted].get(state as usize >> 2).copied()?;
            let wanted = Wanted { events: numbers as u32, data, arming };
            let image = (state & 1 != 0).then_some(Image { wanted, is_replaced: state & 2 != 0 });
            (set != 0).then_some(((set, (numbers >> 32) as RawFd), image))
        }))
    }

    /// Stores the copy, and ends the turn.
    pub fn put_back(&self, mirror: &Mirror) {
        for (words, place) in self.places.iter().zip(&mirror.0) {
            let ((set, fd), image) = place.unwrap_or_default();
            let Wanted { events, data, arming } = image.map(|image| image.wanted).unwrap_or_default();
            let state = image.map_or(0, |image| 1 | u64::from(image.is_replaced) << 1 | (arming as u64) << 2);
            let values = [set, (fd as u64) << 32 | u64::from(events), data, state];
            words.iter().zip(values).for_each(|(word, value)| word.store(value, Relaxed));
        }
        // Release: pairs with `take`.
        let _ = self.turn.compare_exchange(platform::identity(), 0, Release, Relaxed);
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_key_is_remembered_after_its_image_until_its_place_is_needed() {
        let (mut mirror, image) = (Mirror::default(), Image { wanted: Wanted::default(), is_replaced: true });
        assert!((0..MOST_SETS as u64).all(|set| mirror.insert((set, 3), image)));
        assert!(mirror.insert((0, 3), image) && !mirror.insert((9, 3), image));
        mirror.remove((1, 3));
        assert!(matches!(mirror.find((1, 3)), Some(None)));
        assert!(mirror.insert((9, 3), image) && mirror.find((1, 3)).is_none());
    }
}
