//! What processes related by `fork` share about a socket or an epoll set that they all hold.
//!
//! Each `fork` maps one **arena** of anonymous shared memory, with a record for everything that has none yet. The peer
//! cannot see it, and it vanishes with its last holder.

use core::cell::UnsafeCell;
use core::sync::atomic::Ordering::{AcqRel, Acquire, Relaxed, Release, SeqCst};
use core::sync::atomic::{AtomicBool, AtomicI32, AtomicU32, AtomicU64, AtomicUsize, compiler_fence};
use core::{mem, ptr};

use rustix::process::{Pid, getpid, test_kill_process};
use tollfree_shm::channel::FILE_SIZE;
use tollfree_shm::mapping::Mapping;
use tollfree_socket::{Phase, Shared};
use tollfree_sys::{Errno, page_size};

use crate::epoll::mirror::Mirror;
use crate::lock::Lock;
use crate::platform::{self, Platform};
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

/// The counts change without the mutex. They publish nothing, so each access is relaxed unless it says otherwise.
#[repr(C, align(64))]
struct Record {
    /// Robust, so that a holder who is killed does not block the rest.
    mutex: UnsafeCell<libc::pthread_mutex_t>,
    /// A socket's is too high after a holder is killed or a `fork` fails. That costs speed, and nothing else.
    holders: AtomicU32,
    /// The processes that may yet touch the record, which includes any that have begun an `exit` or an `exec`.
    present: AtomicU32,
    /// For an epoll set: it must show the kernel's view, because a second process uses it.
    exposed: AtomicBool,
    /// Whether the mutex's owner may be changing the connection, as one that only closes its copy is not.
    changing: AtomicBool,
    user: AtomicU64,
    contents: UnsafeCell<(Shared, Mirror)>,
}

/// One holder's reference to a record. The references in it last only until [`release`](Self::release).
pub struct ForkShared {
    record: &'static Record,
    /// Memory for the bytes that a promoter leaves unread. Only a socket that was not promoted yet has any.
    spare: *mut u8,
    /// Only an epoll set has any.
    children: &'static [AtomicI32],
    arena: &'static Arena,
    platform: &'static Platform,
    /// Whether this process is counted in the record's `holders`, and in its `present`.
    is_holder: bool,
    is_present: bool,
    /// This process's place among the `children`, and the pid there.
    listed: Option<(usize, i32)>,
}

// SAFETY: the record's cells are used only under its mutex, and the spare belongs to no thread.
unsafe impl Send for ForkShared {}

/// Hands out the records of a new arena. Each field is the next free place of its kind, and how many are left.
pub struct Allocator {
    arena: &'static Arena,
    records: (*mut Record, usize),
    children: (*mut Children, usize),
    spares: (*mut [u8; FILE_SIZE], usize),
}

fn take<T>((next, left): &mut (*mut T, usize)) -> Option<*mut T> {
    *left = left.checked_sub(1)?;
    Some(mem::replace(next, next.wrapping_add(1)))
}

impl Allocator {
    /// Makes room for exactly this many sockets and sets. `spares` of the sockets are not promoted yet.
    pub fn new(sockets: usize, sets: usize, spares: usize) -> Option<Self> {
        let children = ((sockets + sets) * size_of::<Record>()).next_multiple_of(page_size());
        let split = (children + sets * size_of::<Children>()).next_multiple_of(page_size());
        let (memory, mut arenas) = (Mapping::inherited(split + spares * FILE_SIZE).ok()?, ARENAS.lock());
        // Acquire: pairs with `ForkShared::release`.
        let free = arenas.all().iter().copied().find(|arena| arena.users.load(Acquire) == 0);
        let (start, arena) = (memory.as_ptr(), free.or_else(|| arenas.take(|_| Arena::default()))?);
        // SAFETY: nobody else uses a free slot.
        unsafe { *arena.memory.get() = Some(memory) };
        arena.users.store(sockets + sets + 1, Relaxed);
        let (children, spares) =
            ((start.wrapping_add(children).cast(), sets), (start.wrapping_add(split).cast(), spares));
        Some(Self { arena, records: (start.cast(), sockets + sets), children, spares })
    }

    /// Makes the record of a socket in this state, or with `None` of a set.
    pub fn allocate(&mut self, shared: Option<Shared>) -> Option<ForkShared> {
        let needs_spare = shared.is_some_and(|shared| shared.phase() == Phase::Counting);
        let spare = if needs_spare { take(&mut self.spares)?.cast() } else { ptr::null_mut() };
        let (platform, arena) = (platform::get()?, self.arena);
        // SAFETY: each place is within the arena, zeroed and given out once. The arena counts a user for each record.
        let (record, children) = unsafe {
            let children: &[AtomicI32] = if shared.is_none() { &*take(&mut self.children)? } else { &[] };
            let record = take(&mut self.records)?;
            (&raw mut (*record).contents).write(UnsafeCell::new((shared.unwrap_or_default(), Mirror::default())));
            (platform.init_robust)((*record).mutex.get());
            (&*record, children)
        };
        record.holders.store(1, Relaxed);
        record.present.store(1, Relaxed);
        record.user.store(platform::identity(), Relaxed);
        Some(ForkShared { record, spare, children, arena, platform, is_holder: true, is_present: true, listed: None })
    }
}

impl ForkShared {
    pub fn holders(&self) -> u32 {
        // Acquire: pairs with `depart`, so that a holder which has left is seen to have exposed its set.
        self.record.holders.load(Acquire)
    }

    pub fn is_sole_holder(&self) -> bool {
        self.is_holder && self.holders() == 1
    }

    /// # Safety
    ///
    /// The result must not be used after `release`.
    pub unsafe fn holder_count(&self) -> &'static AtomicU32 {
        &self.record.holders
    }

    /// Counts the child of a `fork` that is about to happen.
    pub fn add_child(&mut self) {
        self.join();
        self.record.holders.fetch_add(1, Relaxed);
        self.record.present.fetch_add(1, Relaxed);
    }

    /// Undoes [`add_child`](Self::add_child).
    pub fn remove_child(&self) {
        self.record.holders.fetch_sub(1, Relaxed);
        self.record.present.fetch_sub(1, Relaxed);
    }

    /// Counts this process as a holder, if it is not counted.
    pub fn join(&mut self) {
        self.record.holders.fetch_add((!mem::replace(&mut self.is_holder, true)).into(), Relaxed);
    }

    /// Stops counting this process. Returns whether it was the last holder.
    pub fn depart(&mut self) -> bool {
        let is_still_counted = self.listed.take().is_none_or(|(place, pid)| self.unlist(place, pid));
        // Release: pairs with `holders`.
        mem::take(&mut self.is_holder) && is_still_counted && self.record.holders.fetch_sub(1, Release) == 1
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
            self.record.holders.fetch_sub(self.unlist(place, pid.as_raw_pid()).into(), Relaxed);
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

    pub fn is_user(&self) -> bool {
        self.record.user.load(Relaxed) == platform::identity()
    }

    #[inline]
    pub fn is_holder_and_user(&self) -> bool {
        self.is_holder && self.is_user()
    }

    pub fn become_user(&self) {
        self.record.user.store(platform::identity(), Relaxed);
    }

    pub fn is_exposed(&self) -> bool {
        self.record.exposed.load(Relaxed)
    }

    pub fn expose(&self) {
        self.record.exposed.store(true, Relaxed);
    }

    /// The connection's state and its epoll registrations, which may be used while the record is locked.
    pub fn contents(&self) -> *mut (Shared, Mirror) {
        self.record.contents.get()
    }

    pub fn spare(&self) -> Option<*mut u8> {
        Some(self.spare).filter(|spare| !spare.is_null())
    }

    /// Returns whether a holder was killed while it was changing the connection.
    pub fn lock(&self) -> bool {
        // SAFETY: `allocate` made the mutex.
        let has_owner_died = unsafe { (self.platform.lock_robust)(self.record.mutex.get()) };
        has_owner_died && self.record.changing.load(Relaxed)
    }

    /// Notes that this process, which holds the lock, would leave the connection in doubt if it were killed now.
    pub fn begin_changing(&self) {
        self.record.changing.store(true, Relaxed);
        // SeqCst, here and in `unlock`: a kill is as a signal to this thread, so they keep the changes between the stores.
        compiler_fence(SeqCst);
    }

    /// # Safety
    ///
    /// This thread must have locked it, and use its contents no more.
    pub unsafe fn unlock(&self) {
        compiler_fence(SeqCst);
        self.record.changing.store(false, Relaxed);
        // SAFETY: the caller answers for it.
        unsafe { (self.platform.unlock_robust)(self.record.mutex.get()) };
    }

    /// Lets go of the record, which must not be locked.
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
