//! A socket's list of the epoll sets that it is in.

use core::ptr;

use tollfree_sys::RawFd;

/// How many sets a socket can be in. One that is added to more stays in the kernel.
pub const MOST_SETS: usize = 4;

/// An epoll set, as its sockets see it.
pub trait Watcher<S>: Sync {
    /// Brings the registration of this socket under this number in line with the socket's state.
    fn realign(&'static self, fd: RawFd, socket: &'static S);

    /// Has the next wait report that registration as if more bytes had come. Returns false unless it waits for such an edge.
    fn repeat_edge(&'static self, fd: RawFd, socket: &'static S) -> bool;
}

struct Item<S: 'static> {
    set: &'static dyn Watcher<S>,
    fd: RawFd,
    /// It was made by the parent of this process.
    is_inherited: bool,
}

pub struct Watchers<S: 'static>([Option<Item<S>>; MOST_SETS]);

impl<S> Watchers<S> {
    pub const NONE: Self = Self([const { None }; MOST_SETS]);

    fn position(&self, set: &dyn Watcher<S>) -> Option<usize> {
        self.0.iter().position(|item| item.as_ref().is_some_and(|item| ptr::addr_eq(item.set, set)))
    }

    /// Each set, with the socket's number in it.
    pub fn list(&self) -> [Option<(&'static dyn Watcher<S>, RawFd)>; MOST_SETS] {
        self.0.each_ref().map(|item| item.as_ref().map(|item| (item.set, item.fd)))
    }

    /// Whether a new registration in this set can be followed. A doorbell can be in a set only once.
    pub fn has_room(&self, set: &dyn Watcher<S>) -> bool {
        self.position(set).is_none() && self.0.iter().any(Option::is_none)
    }

    pub fn insert(&mut self, set: &'static dyn Watcher<S>, fd: RawFd) {
        if let Some(free) = self.0.iter_mut().find(|item| item.is_none()) {
            *free = Some(Item { set, fd, is_inherited: false });
        }
    }

    pub fn remove(&mut self, set: &dyn Watcher<S>) {
        self.position(set).inspect(|&at| self.0[at] = None);
    }

    pub fn is_empty(&self) -> bool {
        self.0.iter().all(Option::is_none)
    }

    pub fn uses(&self, fd: RawFd) -> bool {
        self.0.iter().flatten().any(|item| item.fd == fd)
    }

    pub fn any_inherited(&self) -> bool {
        self.0.iter().flatten().any(|item| item.is_inherited)
    }

    pub fn after_fork(&mut self) {
        self.0.iter_mut().flatten().for_each(|item| item.is_inherited = true);
    }
}
