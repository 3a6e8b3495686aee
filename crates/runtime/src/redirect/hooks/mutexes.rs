//! pthread mutexes between the fibers of one client.
//!
//! glibc takes a thread for a mutex's owner. If a fiber parks while it holds one, a sibling that asks for it would block
//! the client for good, or be let in if the mutex is recursive. Here that sibling parks until the mutex is unlocked. A
//! mutex that another thread holds is left to libc.
//!
//! Allocators lock mutexes too. So nothing here allocates for a plain mutex that no sibling holds.

use std::cell::{Cell, RefCell};
use std::collections::{BTreeMap, VecDeque};
use std::sync::atomic::AtomicI32;
use std::sync::atomic::Ordering::Relaxed;
use std::time::{Duration, Instant};

use tollfree_fiber::{self as fiber, FiberId};

use crate::redirect::abi::MutexStep;

/// A mutex can be unlocked unseen, inside `pthread_cond_wait` or by another thread. So the first waiter looks this often.
const LOOK_INTERVAL: Duration = Duration::from_millis(100);

/// The start of glibc's `pthread_mutex_t`, whose layout static initialisers have fixed for good. Relaxed: only values that
/// this thread has stored are acted on.
#[repr(C)]
pub struct Mutex {
    _lock: AtomicI32,
    count: AtomicI32,
    owner: AtomicI32,
    _users: AtomicI32,
    kind: AtomicI32,
}

/// By each mutex's address.
#[derive(Default)]
struct Table {
    /// Kept only for the kinds that [know their owner](Mutex::knows_owner).
    holders: BTreeMap<usize, FiberId>,
    waiters: BTreeMap<usize, VecDeque<FiberId>>,
}

thread_local! {
    /// It is boxed because `dlopen` has little thread-local storage to give.
    static TABLE: RefCell<Option<Box<Table>>> = const { RefCell::new(None) };
    static WAITERS: Cell<usize> = const { Cell::new(0) };
    static THREAD: i32 = rustix::thread::gettid().as_raw_pid();
}

/// `None` if the table's own allocation has led here.
fn with_table<T>(f: impl FnOnce(&mut Table) -> Option<T>) -> Option<T> {
    TABLE.try_with(|table| f(table.try_borrow_mut().ok()?.get_or_insert_default())).ok()?
}

impl Mutex {
    fn address(&self) -> usize {
        std::ptr::from_ref(self).addr()
    }

    /// Whether libc answers its owner at once: by letting it in again, or with `EDEADLK`.
    fn knows_owner(&self) -> bool {
        matches!(self.kind.load(Relaxed) & 3, libc::PTHREAD_MUTEX_RECURSIVE | libc::PTHREAD_MUTEX_ERRORCHECK)
    }

    fn is_held_here(&self) -> bool {
        THREAD.with(|&thread| self.owner.load(Relaxed) == thread)
    }

    fn is_held_by_sibling(&self, caller: FiberId) -> bool {
        let holder = || with_table(|table| table.holders.get(&self.address()).copied());
        self.is_held_here() && (!self.knows_owner() || holder().is_some_and(|holder| holder != caller))
    }

    fn first_waiter(&self) -> Option<FiberId> {
        if WAITERS.get() == 0 { None } else { with_table(|table| table.waiters.get(&self.address())?.front().copied()) }
    }

    /// See [`Hooks::mutex`](crate::redirect::abi::Hooks::mutex).
    pub fn step(&self, step: MutexStep, timeout: u64) -> bool {
        let Some(caller) = fiber::current_id() else { return true };
        match step {
            MutexStep::Lock => {
                // A fiber that unlocks and locks again in a loop must not pass the queue for ever.
                let must_queue = || !self.is_held_here() && self.first_waiter().is_some() && fiber::redirected() != 0;
                if self.is_held_by_sibling(caller) || must_queue() {
                    self.wait(caller, (timeout != u64::MAX).then(|| Instant::now() + Duration::from_nanos(timeout)));
                    return timeout == u64::MAX || !self.is_held_by_sibling(caller);
                }
            }
            MutexStep::TryLock => return !self.is_held_by_sibling(caller),
            MutexStep::Locked if self.knows_owner() => {
                _ = with_table(|table| table.holders.insert(self.address(), caller))
            }
            MutexStep::Locked => {}
            MutexStep::Unlock => {
                if self.knows_owner() && self.is_held_here() && self.count.load(Relaxed) <= 1 {
                    with_table(|table| table.holders.remove(&self.address()));
                }
                self.first_waiter().into_iter().for_each(fiber::wake);
            }
        }
        true
    }

    /// Like `pthread_mutex_lock`, this is deaf to cancellation.
    #[cold]
    fn wait(&self, caller: FiberId, until: Option<Instant>) {
        let join = |table: &mut Table| {
            table.waiters.entry(self.address()).or_default().push_back(caller);
            Some(())
        };
        if with_table(join).is_none() {
            return;
        }
        WAITERS.set(WAITERS.get() + 1);
        loop {
            let is_first = self.first_waiter() == Some(caller);
            if is_first && !self.is_held_by_sibling(caller) || until.is_some_and(|until| until <= Instant::now()) {
                break;
            }
            fiber::park(fiber::earlier(until, is_first.then(|| Instant::now() + LOOK_INTERVAL)));
        }
        with_table(|table| {
            let queue = table.waiters.get_mut(&self.address())?;
            queue.retain(|&waiter| waiter != caller);
            // The next is first now, and starts looking.
            queue.front().copied().map(fiber::wake).or_else(|| table.waiters.remove(&self.address()).map(drop))
        });
        WAITERS.set(WAITERS.get() - 1);
    }
}
