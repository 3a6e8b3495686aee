//! `fork`.
//!
//! A `fork` holds the slabs, the epoll sets, the doorbells and the counters from before the kernel copies the process until
//! after. It holds few of the sockets. Reads and writes go on, but while a `fork` is under way they change nothing that the
//! child needs whole, since a child takes what it needs from the channel itself.

use core::mem::{self, ManuallyDrop};
use core::sync::atomic::Ordering::Relaxed;
use core::sync::atomic::{AtomicBool, AtomicUsize};

use tollfree_observe::{Reason, own};
use tollfree_socket::Guard;
use tollfree_sys::Result;
use tollfree_sys::fork::{self, Handlers, Outcome, Stage};

use crate::doorbells::DOORBELLS;
use crate::epoll::set::SETS;
use crate::fork_shared::Allocator;
use crate::io::Direct;
use crate::poll::SCRATCH;
use crate::socket::dormancy;
use crate::socket::slot::{FORKING, SOCKETS};
use crate::{counters, internal_fds, platform, thread};

/// How many of the newest sockets get a locker.
const LOCKERS_AT_FORK: u64 = 64;

/// How many of the slab's first sockets take part in the `fork` that is under way, and whether another thread may wake one
/// of the rest. Relaxed: the slab's lock orders them.
static AWAKE: AtomicUsize = AtomicUsize::new(0);
static HAS_THREADS: AtomicBool = AtomicBool::new(false);

pub(crate) const HANDLERS: Handlers = Handlers { before, after };

/// Any call that copies the process and returns twice. libc's locks should be held already: a thread that has one of those
/// may be about to call a wrapper.
pub unsafe fn fork(direct: impl Direct) -> Result<usize> {
    fork::before(Stage::INNER);
    let result = direct();
    let outcome = result.map_or(Outcome::Failed, |pid| if pid == 0 { Outcome::Child } else { Outcome::Parent });
    // SAFETY: the program's call has just forked.
    unsafe { fork::after(Stage::INNER, outcome) };
    result
}

fn before() {
    let thread = thread::current();
    if !platform::is_active() || !thread.may_use_table() {
        return;
    }
    // This section lasts until `after`.
    thread.enter();
    thread.forking.set(true);
    let (mut sockets, sets, scratch) = (SOCKETS.lock(), SETS.lock(), SCRATCH.lock());
    FORKING.store(true, Relaxed);
    AWAKE.store(dormancy::settle(&mut sockets, LOCKERS_AT_FORK, true), Relaxed);
    HAS_THREADS.store(!platform::is_single_threaded(), Relaxed);
    let awake = &sockets.all()[..AWAKE.load(Relaxed)];
    let new_sets = sets.all().iter().filter(|set| ManuallyDrop::new(set.state.lock()).needs_record()).count();
    let new_sockets = awake.iter().filter(|socket| socket.lock_for_fork()).count();
    let mut allocator = if new_sockets + new_sets > 0 { Allocator::new(new_sockets, new_sets) } else { None };
    // SAFETY: this thread has just locked each set and each socket.
    let is_shared = unsafe {
        let states = || sets.all().iter().map(|set| ManuallyDrop::new(set.state.make_guard_unchecked()));
        states().for_each(|mut state| state.share(allocator.as_mut()));
        let unshared = awake.iter().filter(|socket| !socket.share(allocator.as_mut())).count();
        states().for_each(|mut state| state.mirror_all());
        unshared == 0
    };
    for socket in awake {
        if !is_shared {
            // With no memory to count its holders in, it stays in the kernel. Sealed rings need no count.
            let mut locked = socket.lock();
            if !locked.is_closed() {
                locked.connection().share();
                locked.take_turn();
                locked.connection().demote(Reason::Memory);
            }
            let _ = locked.unlock();
        }
        socket.hold_for_fork();
    }
    if own::inherited().is_some() {
        // A server that became a daemon by forking needs a page again, so that its workers have switches to follow.
        counters::publish();
    }
    mem::forget((DOORBELLS.lock(), counters::FILE.lock(), sockets, sets, scratch));
}

unsafe fn after(outcome: Outcome) {
    let thread = thread::current();
    if !thread.forking.take() {
        return;
    }
    // SAFETY: `before` took these locks, and each set's. The caller answers for the outcome. In the child, only the
    // sockets have references into the page of counters.
    let count = unsafe {
        let (sockets, sets, _scratch, mut doorbells, mut file) = (
            SOCKETS.make_guard_unchecked(),
            SETS.make_guard_unchecked(),
            SCRATCH.make_guard_unchecked(),
            DOORBELLS.make_guard_unchecked(),
            counters::FILE.make_guard_unchecked(),
        );
        let (awake, dormant) = sockets.all().split_at(AWAKE.load(Relaxed));
        let release_sets = || sets.all().iter().for_each(|set| set.state.make_guard_unchecked().after_fork(outcome));
        if outcome == Outcome::Child {
            platform::take_identity();
            thread.after_fork();
            internal_fds::after_fork();
            if let Some(file) = file.take() {
                internal_fds::close(file);
            }
            own::after_fork();
            doorbells.after_fork(|| {
                awake.iter().for_each(|socket| socket.after_fork());
                if HAS_THREADS.load(Relaxed) {
                    dormant.iter().for_each(|socket| socket.after_missed_fork());
                }
                release_sets();
            });
        } else {
            awake.iter().for_each(|socket| socket.release_after_fork());
            release_sets();
        }
        FORKING.store(false, Relaxed);
        if outcome == Outcome::Child { 0 } else { awake.len() }
    };
    // Another thread's spawn may move a socket towards the front meanwhile.
    for index in (0..count).rev() {
        let socket = SOCKETS.lock().all()[index];
        if socket.is_dirty() {
            socket.reconcile();
        }
    }
    thread.leave();
}
