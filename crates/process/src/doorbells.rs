//! This process's [doorbells](tollfree_socket::doorbell), which its connections share.
//!
//! Only one waiter at a time can sleep on a doorbell, so threads that talk to the same peer would slow each other down.
//! The threads of a process therefore fall into a few groups, and each pair of groups has a doorbell of its own.

use core::cell::Cell;
use core::sync::atomic::AtomicU32;
use core::sync::atomic::Ordering::Relaxed;

use tollfree_shm::array::Array;
use tollfree_socket::doorbell::{Doorbell, Name, Party};
use tollfree_sys::RawFd;
use tollfree_sys::fd::Owned;

use crate::lock::Lock;
use crate::slab::Slab;
use crate::table::{self, Entry};
use crate::{internal_fds, platform, thread};

const GROUPS: u32 = 4;

/// A `fork` holds this lock until it is over.
pub static DOORBELLS: Lock<Doorbells> = Lock::new(Doorbells { slots: Slab::new(), open: Array::new() });

pub struct Doorbells {
    slots: Slab<Doorbell>,
    open: Array<(&'static Doorbell, Name, Owned)>,
}

// SAFETY: zero is a valid number, and a cell cannot be lent to another thread.
tollfree_sys::thread_block! {
    unsafe "tollfree_group": fn group() -> Cell<u32>
}

/// The calling thread, as one end of a doorbell. A runtime of fibers needs one for each connection.
pub fn party() -> Party {
    // Relaxed: it orders nothing.
    static THREADS: AtomicU32 = AtomicU32::new(0);
    if group().get() == 0 {
        group().set(THREADS.fetch_add(1, Relaxed) % GROUPS + 1);
    }
    Party { process: platform::identity(), group: if thread::current().has_fibers.get() { 0 } else { group().get() } }
}

/// Makes a doorbell of an internal descriptor.
pub fn add(fd: Owned, name: Name) -> Option<&'static Doorbell> {
    let Doorbells { slots, open } = &mut *DOORBELLS.lock();
    let Some(doorbell) = open.reserve(open.len() + 1).ok().and_then(|()| slots.take(|_| Doorbell::default())) else {
        internal_fds::close(fd);
        return None;
    };
    table::replace(fd.raw(), Entry::VACANT.internal());
    doorbell.reset(fd.raw(), &name);
    open.push((doorbell, name, fd)).ok().map(|()| doorbell)
}

/// Finds one that connections may share, and counts a user of it.
pub fn find(is_wanted: &dyn Fn(&Name) -> bool) -> Option<(&'static Doorbell, Name)> {
    let doorbells = DOORBELLS.lock();
    let mut shared = doorbells.open.iter().filter(|(doorbell, ..)| doorbell.is_live() && !doorbell.is_private());
    shared.find(|(doorbell, name, _)| is_wanted(name) && doorbell.keep()).map(|&(doorbell, name, _)| (doorbell, name))
}

/// The doorbell that has this number, with a user counted.
pub fn by_number(fd: RawFd) -> Option<&'static Doorbell> {
    DOORBELLS.lock().open.iter().map(|&(doorbell, ..)| doorbell).find(|it| it.fd() == fd && it.keep())
}

/// Stops counting a user. A `vfork` child leaves the closing to its parent's next turn.
pub fn release(doorbell: &Doorbell) {
    if doorbell.release() && !thread::current().is_vfork_child() {
        DOORBELLS.lock().close_unused();
    }
}

impl Doorbells {
    fn close_unused(&mut self) {
        while let Some(index) = self.open.iter().position(|(doorbell, ..)| !doorbell.is_used()) {
            let last = self.open.len() - 1;
            self.open.swap(index, last);
            if let Some((doorbell, _, fd)) = self.open.pop() {
                internal_fds::close(fd);
                self.slots.give_back(doorbell);
            }
        }
    }

    /// Call this in a forked child. `count_users` must count those that the child still has.
    pub fn after_fork(&mut self, count_users: impl FnOnce()) {
        self.open.iter().for_each(|(doorbell, ..)| doorbell.after_fork());
        count_users();
        self.open.iter().for_each(|(doorbell, ..)| _ = doorbell.release());
        self.close_unused();
    }
}
