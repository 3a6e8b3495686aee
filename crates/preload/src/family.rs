//! What processes related by `fork` share about a socket or an epoll set that they all hold.
//!
//! Each `fork` maps one **batch** of anonymous shared memory, with a record for everything that has none yet. The peer
//! cannot see it, and it vanishes with its last holder.
//!
//! One process at a time is a connection's **user**. A process that only closes its copy never becomes one, which
//! suits accept-fork-close servers and background saves. When a second process uses a promoted connection, the rings
//! are sealed and either may drain them.

use std::cell::UnsafeCell;
use std::sync::atomic::Ordering::{AcqRel, Acquire, Relaxed, Release, SeqCst};
use std::sync::atomic::{AtomicBool, AtomicI32, AtomicU32, AtomicU64, AtomicUsize, compiler_fence};
use std::{mem, ptr};

use rustix::io::Errno;
use rustix::process::{Pid, getpid, test_kill_process};
use tollfree_mem::region::{PAGE, Region};
use tollfree_observe::Reason;
use tollfree_socket::phase::Phase;
use tollfree_socket::{End, REGION_SIZE};

use crate::conn::Held;
use crate::epoll::Mirror;
use crate::registry::Registry;
use crate::{hidden, process};

/// This process's hold on a batch. It has no lock, so that letting go of a record never waits for a `fork`.
#[derive(Default)]
pub struct Batch {
    /// The records in use here, plus one while the memory is mapped. Zero means that the slot is free.
    users: AtomicUsize,
    memory: UnsafeCell<Option<Region>>,
}

/// The pids of an epoll set's forked holders, as many as fit. Whoever clears one takes it off the count of holders.
type Children = [AtomicI32; PAGE / size_of::<AtomicI32>()];

/// The counts change without the mutex. They publish nothing, so each access is relaxed unless it says otherwise.
#[repr(C, align(64))]
struct Record {
    /// Robust, so that a holder who is killed does not block the rest.
    mutex: UnsafeCell<libc::pthread_mutex_t>,
    /// A connection's is too high after a holder is killed or a `fork` fails. That costs speed, and nothing else.
    holders: AtomicU32,
    /// Those that may yet touch the record, which includes any that have begun an `exit` or an `exec`.
    present: AtomicU32,
    /// For an epoll set: it must show the kernel's view, because a second process uses it.
    exposed: AtomicBool,
    /// Whether the mutex's owner may be changing the end, as one that only closes its copy is not.
    changing: AtomicBool,
    user: AtomicU64,
    end: UnsafeCell<End>,
    registrations: UnsafeCell<Mirror>,
}

/// One holder's reference to a record.
#[derive(Clone, Copy)]
pub struct Kin {
    record: &'static Record,
    /// Memory for the bytes that a promoter leaves unread. Only an end that was not linked yet needs any.
    spare: *mut u8,
    /// Only an epoll set has any.
    children: &'static [AtomicI32],
    batch: &'static Batch,
    /// Whether this process is counted among the holders.
    counted: bool,
    present: bool,
    /// This process's place among the `children`, and the pid there.
    listed: Option<(usize, i32)>,
}

/// Hands out the records of a new batch.
pub struct Founder {
    batch: &'static Batch,
    records: *mut Record,
    children: *const Children,
    spares: *mut u8,
}

impl Founder {
    pub fn new(registry: &mut Registry, records: usize, sets: usize, spares: usize) -> Option<Self> {
        let children = (records * size_of::<Record>()).next_multiple_of(PAGE);
        let split = children + sets * size_of::<Children>();
        let region = Region::inherited(split + spares * REGION_SIZE).ok()?;
        // Acquire: pairs with `Kin::release`.
        let free = registry.batches.all().iter().copied().find(|batch| batch.users.load(Acquire) == 0);
        let (start, batch) = (region.as_ptr(), free.or_else(|| registry.batches.take(|_| Batch::default()))?);
        // SAFETY: nobody else uses a free slot.
        unsafe { *batch.memory.get() = Some(region) };
        batch.users.store(records + 1, Relaxed);
        Some(Self {
            batch,
            records: start.cast(),
            children: start.wrapping_add(children).cast(),
            spares: start.wrapping_add(split),
        })
    }

    /// Makes the next record.
    ///
    /// # Safety
    ///
    /// Call it once for each record given to `new`: with no end once for each set, and with a `Counting` end once for
    /// each spare.
    pub unsafe fn enrol(&mut self, end: Option<End>) -> Kin {
        // SAFETY: the record is within the batch, and zeroed. The batch outlasts every `Kin` that is not released.
        let record = unsafe {
            let (record, mut attributes) = (&*self.records, mem::zeroed());
            libc::pthread_mutexattr_init(&mut attributes);
            libc::pthread_mutexattr_setpshared(&mut attributes, libc::PTHREAD_PROCESS_SHARED);
            libc::pthread_mutexattr_setrobust(&mut attributes, libc::PTHREAD_MUTEX_ROBUST);
            libc::pthread_mutex_init(record.mutex.get(), &attributes);
            record.end.get().write(end.unwrap_or_default());
            record.registrations.get().write(Mirror::default());
            record
        };
        record.holders.store(1, Relaxed);
        record.present.store(1, Relaxed);
        record.user.store(process::identity(), Relaxed);
        self.records = self.records.wrapping_add(1);
        let mut spare = ptr::null_mut();
        if end.is_some_and(|end| end.phase() == Phase::Counting) {
            (spare, self.spares) = (self.spares, self.spares.wrapping_add(REGION_SIZE));
        }
        let mut children: &[AtomicI32] = &[];
        if end.is_none() {
            // SAFETY: the list is within the batch, and zeroed.
            (children, self.children) = (unsafe { &*self.children }, self.children.wrapping_add(1));
        }
        Kin { record, spare, children, batch: self.batch, counted: true, present: true, listed: None }
    }
}

impl Kin {
    pub fn holders(self) -> u32 {
        // Acquire: pairs with `depart`, so that a holder which has left is seen to have exposed its set.
        self.record.holders.load(Acquire)
    }

    pub fn is_sole_holder(self) -> bool {
        self.counted && self.holders() == 1
    }

    pub fn holder_count(self) -> &'static AtomicU32 {
        &self.record.holders
    }

    /// Counts the child of a `fork` that is about to happen.
    pub fn add_child(&mut self) {
        self.join();
        self.record.holders.fetch_add(1, Relaxed);
        self.record.present.fetch_add(1, Relaxed);
    }

    fn join(&mut self) {
        if !mem::replace(&mut self.counted, true) {
            self.record.holders.fetch_add(1, Relaxed);
        }
    }

    /// Stops counting this process. Returns whether it was the last holder.
    pub fn depart(&mut self) -> bool {
        let still_counted = self.listed.take().is_none_or(|(place, pid)| self.unlist(place, pid));
        // Release: pairs with `holders`.
        mem::take(&mut self.counted) && still_counted && self.record.holders.fetch_sub(1, Release) == 1
    }

    /// Call this in a forked child, so that its relatives can find out if it is killed.
    pub fn list_child(&mut self) {
        let pid = getpid().as_raw_pid();
        let take = |child: &AtomicI32| child.compare_exchange(0, pid, Relaxed, Relaxed).is_ok();
        self.listed = self.children.iter().position(take).map(|place| (place, pid));
    }

    fn unlist(self, place: usize, pid: i32) -> bool {
        self.children[place].compare_exchange(pid, 0, Relaxed, Relaxed).is_ok()
    }

    /// Stops counting the listed children that have been killed, up to the first that lives.
    pub fn forget_killed(self) {
        for (place, child) in self.children.iter().enumerate() {
            let Some(pid) = Pid::from_raw(child.load(Relaxed)) else { continue };
            if test_kill_process(pid) != Err(Errno::SRCH) {
                return;
            }
            if self.unlist(place, pid.as_raw_pid()) {
                self.record.holders.fetch_sub(1, Relaxed);
            }
        }
    }

    /// Undoes [`add_child`](Self::add_child).
    pub fn remove_child(self) {
        self.record.holders.fetch_sub(1, Relaxed);
        self.record.present.fetch_sub(1, Relaxed);
    }

    /// Promises that this process will not touch the record again.
    pub fn vanish(&mut self) {
        if mem::take(&mut self.present) {
            self.record.present.fetch_sub(1, Relaxed);
        }
    }

    /// Whether this process is the only one left, so that the record has no more use.
    #[inline]
    pub fn is_alone(self) -> bool {
        self.present && self.record.present.load(Relaxed) == 1
    }

    pub fn is_user(self) -> bool {
        self.record.user.load(Relaxed) == process::identity()
    }

    /// Whether [`claim`](Self::claim) would have nothing to do.
    #[inline]
    pub fn is_active_user(self) -> bool {
        self.counted && self.is_user()
    }

    pub fn is_exposed(self) -> bool {
        self.record.exposed.load(Relaxed)
    }

    pub fn expose(self) {
        self.record.exposed.store(true, Relaxed);
    }

    pub fn end(self) -> *mut End {
        self.record.end.get()
    }

    pub fn registrations(self) -> *mut Mirror {
        self.record.registrations.get()
    }

    /// Locks the record of a connection that has one.
    #[inline(never)]
    pub fn lock(mut held: Held) -> Held {
        let Some(kin) = held.kin else { return held };
        // SAFETY: `enrol` made the mutex, and a section never takes it twice.
        if unsafe { libc::pthread_mutex_lock(kin.record.mutex.get()) } == libc::EOWNERDEAD {
            // SAFETY: this thread holds it now.
            unsafe { libc::pthread_mutex_consistent(kin.record.mutex.get()) };
            if kin.record.changing.load(Relaxed) {
                kin.adopt(&mut held);
                held.stream().distrust();
            }
        }
        if kin.is_user() {
            kin.begin_changing();
        }
        held
    }

    /// Notes that this process, which holds the lock, would leave the end in doubt if it were killed now.
    pub fn begin_changing(self) {
        self.record.changing.store(true, Relaxed);
        // SeqCst, here and in `unlock`: a kill is as a signal to this thread, so they keep the changes between the stores.
        compiler_fence(SeqCst);
    }

    pub fn unlock(self) {
        compiler_fence(SeqCst);
        self.record.changing.store(false, Relaxed);
        // SAFETY: `lock` took it.
        unsafe { libc::pthread_mutex_unlock(self.record.mutex.get()) };
    }

    /// Makes this process the user, or ends the promotion if another still is.
    pub fn claim(self, held: &mut Held) {
        self.begin_changing();
        // After an `exec` that failed, this process is a holder after all.
        if !self.counted && held.numbers > 0 && !held.substituted {
            held.kin.as_mut().map(Self::join);
        }
        if self.is_user() {
            return;
        }
        if held.stream().phase() == Phase::Linked && (self.holders() > 1 || !held.holder.has_link()) {
            self.adopt(held);
            if !held.stream().is_leaving() {
                held.stream().leave(Reason::Shared);
            }
        } else {
            self.record.user.store(process::identity(), Relaxed);
            held.holder.hears_bell = true;
            held.stream().start_counting_again();
        }
    }

    /// Maps a link that another holder made.
    pub fn adopt(self, held: &mut Held) {
        if !self.spare.is_null() && held.stream().phase() == Phase::Linked && !held.holder.has_link() {
            held.adopting = true;
            // SeqCst, both: they keep the link's stores between the flag's, for `State::forked`.
            compiler_fence(SeqCst);
            // SAFETY: the spare is this end's own, and the batch is released after the link.
            hidden::with_room(|| unsafe { held.stream().adopt(self.spare) });
            compiler_fence(SeqCst);
            held.adopting = false;
        }
    }

    /// Leaves what is unread to the holders that have no link.
    pub fn bequeath(self, held: &mut Held) {
        if !self.spare.is_null() {
            // SAFETY: the spare is this end's own.
            unsafe { held.stream().bequeath(self.spare) };
        }
    }

    /// Lets go of the record, which must not be used again.
    pub fn release(mut self) {
        self.vanish();
        // AcqRel: pairs with itself, so that every use of the memory comes before it is unmapped.
        if self.batch.users.fetch_sub(1, AcqRel) == 2 {
            // SAFETY: this was the last user, and the slot is not free yet.
            unsafe { *self.batch.memory.get() = None };
            // Release: pairs with `Founder::new`.
            self.batch.users.store(0, Release);
        }
    }
}
