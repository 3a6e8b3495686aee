//! What processes related by `fork` share about a socket or an epoll set that they all hold.
//!
//! Each `fork` maps one **arena** of anonymous shared memory, with a record for everything that has none yet. The peer
//! cannot see it, and it vanishes with its last holder. A record is all atomics, so no holder ever has to wait for another.

use core::cell::UnsafeCell;
use core::mem;
use core::sync::atomic::Ordering::{AcqRel, Acquire, Relaxed, Release, SeqCst};
use core::sync::atomic::{AtomicBool, AtomicI32, AtomicU32, AtomicUsize};

use rustix::process::{Pid, getpid, test_kill_process};
use tollfree_shm::mapping::Mapping;
use tollfree_socket::Family;
use tollfree_sys::{Errno, page_size};

use crate::epoll::mirror::SharedMirror;
use crate::lock::Lock;
use crate::slab::Slab;

/// Only a `fork` takes this lock, and lets go of it before the process is copied.
static ARENAS: Lock<Slab<Arena>> = Lock::new(Slab::new());

/// This process's hold on an arena. It has no lock, so that letting go of a record never waits for a `fork`.
#[derive(Default)]
struct Arena {
    /// The records in use here, plus one while the memory is mapped. Zero means that the slot is free.
    users: AtomicUsize,
    memory: UnsafeCell<Option<Mapping>>,
}

// SAFETY: `memory` is written only by whoever finds the slot free, and by its last user.
unsafe impl Sync for Arena {}

/// The pids of an epoll set's forked holders, as many as fit. Whoever clears one takes it off the count of holders.
type Children = [AtomicI32; 1024];

/// Each access is relaxed unless it says otherwise.
#[repr(C, align(64))]
struct Record {
    /// A socket's count of holders is too high after one is killed or a `fork` fails. That costs speed, and nothing else.
    family: Family,
    /// The processes that may yet touch the record, which includes any that have begun an `exit` or an `exec`.
    present: AtomicU32,
    /// For an epoll set: it must show the kernel's view, because a second process uses it.
    exposed: AtomicBool,
    mirror: SharedMirror,
}

/// One holder's reference to a record. The references in it last only until [`release`](Self::release).
pub struct ForkShared {
    record: &'static Record,
    /// Only an epoll set has any.
    children: &'static [AtomicI32],
    arena: &'static Arena,
    /// Whether this process is counted in the record's `holders`, and in its `present`.
    is_holder: bool,
    is_present: bool,
    /// This process's place among the `children`, and the pid there.
    listed: Option<(usize, i32)>,
}

/// Hands out the records of a new arena. Each field is the next free place of its kind, and how many are left.
pub struct Allocator {
    arena: &'static Arena,
    records: (*mut Record, usize),
    children: (*mut Children, usize),
}

fn take<T>((next, left): &mut (*mut T, usize)) -> Option<*mut T> {
    *left = left.checked_sub(1)?;
    Some(mem::replace(next, next.wrapping_add(1)))
}

impl Allocator {
    /// Makes room for exactly this many sockets and sets.
    pub fn new(sockets: usize, sets: usize) -> Option<Self> {
        let children = ((sockets + sets) * size_of::<Record>()).next_multiple_of(page_size());
        let (memory, mut arenas) = (Mapping::inherited(children + sets * size_of::<Children>()).ok()?, ARENAS.lock());
        // Acquire: pairs with `ForkShared::release`.
        let free = arenas.all().iter().copied().find(|arena| arena.users.load(Acquire) == 0);
        let (start, arena) = (memory.as_ptr(), free.or_else(|| arenas.take(|_| Arena::default()))?);
        // SAFETY: nobody else uses a free slot.
        unsafe { *arena.memory.get() = Some(memory) };
        arena.users.store(sockets + sets + 1, Relaxed);
        let children = (start.wrapping_add(children).cast(), sets);
        Some(Self { arena, records: (start.cast(), sockets + sets), children })
    }

    pub fn for_socket(&mut self) -> Option<ForkShared> {
        // SAFETY: the place is within the arena, and zeros are a valid record. The arena counts a user for each.
        let record = unsafe { &*take(&mut self.records)? };
        record.family.holders.store(1, Relaxed);
        record.present.store(1, Relaxed);
        Some(ForkShared { record, children: &[], arena: self.arena, is_holder: true, is_present: true, listed: None })
    }

    pub fn for_set(&mut self) -> Option<ForkShared> {
        // SAFETY: as above.
        Some(ForkShared { children: unsafe { &*take(&mut self.children)? }, ..self.for_socket()? })
    }
}

impl ForkShared {
    pub fn holders(&self) -> u32 {
        // Acquire: pairs with `depart`, so that a holder which has left is seen to have exposed its set.
        self.record.family.holders.load(Acquire)
    }

    pub fn is_sole_holder(&self) -> bool {
        self.is_holder && self.holders() == 1
    }

    /// # Safety
    ///
    /// The result must not be used after `release`.
    pub unsafe fn family(&self) -> &'static Family {
        &self.record.family
    }

    /// Counts the child of a `fork` that is about to happen.
    pub fn add_child(&mut self) {
        self.join();
        self.record.family.holders.fetch_add(1, Relaxed);
        self.record.present.fetch_add(1, Relaxed);
    }

    /// Undoes [`add_child`](Self::add_child).
    pub fn remove_child(&self) {
        self.record.family.holders.fetch_sub(1, Relaxed);
        self.record.present.fetch_sub(1, Relaxed);
    }

    /// Counts this process as a holder. Returns whether it was not counted.
    pub fn join(&mut self) -> bool {
        let is_new = !mem::replace(&mut self.is_holder, true);
        self.record.family.holders.fetch_add(is_new.into(), SeqCst);
        is_new
    }

    /// Stops counting this process. Returns whether it was the last holder.
    pub fn depart(&mut self) -> bool {
        let is_still_counted = self.listed.take().is_none_or(|(place, pid)| self.unlist(place, pid));
        // SeqCst, here and in `join`: pairs with `holders`, and as `Family` says.
        mem::take(&mut self.is_holder) && is_still_counted && self.record.family.holders.fetch_sub(1, SeqCst) == 1
    }

    /// Call this in a descendant that [`add_child`](Self::add_child) has not counted.
    pub fn forget_counts(&mut self) {
        (self.is_holder, self.is_present) = (false, false);
    }

    /// Call this in a forked child, so that its relatives can find out if it is killed.
    pub fn list_child(&mut self) {
        let pid = getpid().as_raw_pid();
        let take = |child: &AtomicI32| child.compare_exchange(0, pid, Relaxed, Relaxed).is_ok();
        self.listed = self.children.iter().position(take).map(|place| (place, pid));
    }

    fn unlist(&self, place: usize, pid: i32) -> bool {
        self.children[place].compare_exchange(pid, 0, Relaxed, Relaxed).is_ok()
    }

    /// Stops counting the listed children that have been killed, up to the first that lives.
    pub fn forget_killed(&self) {
        for (place, child) in self.children.iter().enumerate() {
            let Some(pid) = Pid::from_raw(child.load(Relaxed)) else { continue };
            if test_kill_process(pid) != Err(Errno::SRCH) {
                return;
            }
            self.record.family.holders.fetch_sub(self.unlist(place, pid.as_raw_pid()).into(), Relaxed);
        }
    }

    /// Tells the relatives that this process will not touch the record again.
    pub fn detach(&mut self) {
        self.record.present.fetch_sub(mem::take(&mut self.is_present).into(), Relaxed);
    }

    /// Whether this process is the only one left, so that the record has no more use.
    #[inline]
    pub fn is_alone(&self) -> bool {
        self.is_present && self.record.present.load(Relaxed) == 1
    }

    pub fn is_exposed(&self) -> bool {
        self.record.exposed.load(Relaxed)
    }

    pub fn expose(&self) {
        self.record.exposed.store(true, Relaxed);
    }

    pub fn mirror(&self) -> &SharedMirror {
        &self.record.mirror
    }

    /// Lets go of the record.
    pub fn release(mut self) {
        self.detach();
        // AcqRel: pairs with itself, so that every use of the memory comes before it is unmapped.
        if self.arena.users.fetch_sub(1, AcqRel) == 2 {
            // SAFETY: this was the last user, and the slot is not free yet.
            unsafe { *self.arena.memory.get() = None };
            // Release: pairs with `Allocator::new`.
            self.arena.users.store(0, Release);
        }
    }
}
