//! A socket's registrations, as the processes that share its epoll sets through `fork` all see them.
//!
//! The kernel has only a tag for a managed registration, and a child's copy of the rest goes stale as soon as its parent
//! changes it. So a registration that has been through a `fork` is kept in the socket's fork-shared record too, under
//! that record's lock. Whichever process gives it back to the kernel takes it from there, and only the first one does.

use libc::{EPOLL_CTL_ADD, EPOLL_CTL_DEL, EPOLL_CTL_MOD};
use tollfree_sys::{Errno, RawFd, Result};

use crate::socket::watchers::MOST_SETS;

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
