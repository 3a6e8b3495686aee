//! Whether the caller may park, and the ways in which it does.

use std::cell::Cell;
use std::ffi::{c_int, c_void};

use libc::{pollfd, timespec};
use tollfree_fiber::host::as_job;
use tollfree_process::thread;
use tollfree_socket::WaitRequest;
use tollfree_sys::Result;
use tollfree_sys::clock::Nanos;
use tollfree_sys::errno::checked;

use crate::abi::{Hooks, sets};

/// A time-out of nothing.
pub const AT_ONCE: timespec = timespec { tv_sec: 0, tv_nsec: 0 };

/// All zeros is a thread that has never redirected a call.
pub struct Context {
    hooks: Cell<Option<&'static Hooks>>,
    /// The wrapper that is running was called from inside libc, so its call is not redirected.
    is_in_libc: Cell<bool>,
    /// How many reads and writes its fibers have begun since one of them last parked for a ring.
    pub streak: Cell<u8>,
    /// The address of the mutex that the last tries have failed on, and their number.
    pub failed_tries: Cell<(usize, u8)>,
    /// How many of its fibers are parked on the futex of a mutex or a semaphore, and how many under a lock of stdio's.
    pub on_futexes: Cell<u32>,
    pub under_stdio: Cell<u32>,
    /// How many are parked for one of libc's own locks, and so may hold others, and the address of the last of those to be met.
    pub behind_stdio: Cell<u32>,
    pub stuck_lock: Cell<usize>,
    /// How many read-write locks it holds, and in how many calls of `pthread_once` it is.
    pub rwlocks: Cell<u32>,
    pub in_once: Cell<u32>,
}

// SAFETY: zeros are valid in each field, and cells cannot be lent to another thread.
tollfree_sys::thread_block! {
    unsafe "tollfree_redirection": pub fn context() -> Context
}

/// Gives this thread its runtime's hooks.
pub fn set_hooks(hooks: &'static Hooks) {
    // A handler's calls must not park, and only the trampoline tells them from the fiber's.
    tollfree_process::signals::wrap_always();
    context().hooks.set(Some(hooks));
    thread::current().has_fibers.set(true);
}

/// Whether this thread has ever redirected a call. Everything else here is out of line behind this.
#[inline(always)]
pub fn is_possible() -> bool {
    thread::current().has_fibers.get()
}

/// The hooks, if the caller is a fiber that has redirected any of these sets.
#[inline(always)]
pub fn hooks(wanted: u32) -> Option<&'static Hooks> {
    #[cold]
    fn ask(wanted: u32) -> Option<&'static Hooks> {
        context().hooks.get().filter(|hooks| !context().is_in_libc.get() && (hooks.sets)() & wanted != 0)
    }
    if is_possible() { ask(wanted) } else { None }
}

/// Like [`hooks`], where the caller is free to park.
pub fn hooks_for(set: u32) -> Option<&'static Hooks> {
    hooks(set).filter(|_| thread::current().may_use_table())
}

/// The hooks, whatever the caller has redirected, where it is free to park.
#[inline(always)]
pub fn attached() -> Option<&'static Hooks> {
    context().hooks.get().filter(|_| is_possible() && thread::current().may_use_table())
}

/// Like [`attached`], if the caller is a fiber.
pub fn attached_fiber() -> Option<&'static Hooks> {
    attached().filter(|hooks| !context().is_in_libc.get() && (hooks.fibers.current)() >= 0)
}

/// The hooks, if a wait for a condition variable or a semaphore is to park.
///
/// While a sibling is parked on a futex, every fiber's is. The kernel might otherwise give that sibling the one wake-up
/// that the blocked thread needs.
pub fn hooks_for_locks() -> Option<&'static Hooks> {
    hooks_for(sets::LOCKS).or_else(|| attached_fiber().filter(|_| context().on_futexes.get() > 0))
}

/// Runs `wait` with the caller counted in `count`, until it returns or an exception leaves it.
pub fn counted_in<T>(count: &Cell<u32>, wait: impl FnOnce() -> T) -> T {
    struct Counted<'a>(&'a Cell<u32>);
    impl Drop for Counted<'_> {
        fn drop(&mut self) {
            self.0.set(self.0.get() - 1);
        }
    }
    count.set(count.get() + 1);
    let _counted = Counted(count);
    wait()
}

/// Whether a fiber is to park for a lock that does not name its holder. `held` counts those of the kind that this thread has.
///
/// If it has none, the holder is another thread. A fiber that has not asked to park for those may hold a lock that would
/// block its siblings.
pub unsafe fn parks_for(lock: *const c_void, held: &Cell<u32>) -> bool {
    (held.get() > 0 || hooks_for(sets::LOCKS).is_some()) && !is_allocators(lock)
}

/// Whether a lock lies in the library that defines `malloc`, inside which no fiber may park.
pub unsafe fn is_allocators(lock: *const c_void) -> bool {
    let object_of = |address| describe(address).map(|found| found.dli_fbase);
    // SAFETY: it has no precondition.
    let program = unsafe { libc::getauxval(libc::AT_PHDR) } as *const c_void;
    let allocator = object_of(libc::malloc as *const c_void);
    allocator != object_of(program) && allocator == object_of(lock)
}

/// `dladdr`.
pub unsafe fn describe(address: *const c_void) -> Option<libc::Dl_info> {
    // SAFETY: null pointers are valid in it, and the address is only compared.
    unsafe {
        let mut found = std::mem::zeroed();
        (libc::dladdr(address, &mut found) != 0).then_some(found)
    }
}

/// Runs `wait`, which may park, and gives the thread its `errno` back.
pub fn keeping_errno<T>(wait: impl FnOnce() -> T) -> T {
    // SAFETY: the thread's `errno` lasts as long as the thread, which a fiber never leaves.
    unsafe {
        let (errno, outcome) = (*libc::__errno_location(), wait());
        *libc::__errno_location() = errno;
        outcome
    }
}

/// Runs `wait` out of reach of the fiber's cancellation and deadline.
pub fn shielded<T>(hooks: &Hooks, wait: impl FnOnce() -> T) -> T {
    let (mut wait, mut outcome) = (Some(wait), None);
    // SAFETY: the hook calls the job before it returns, on this fiber.
    as_job(&mut || outcome = wait.take().map(|wait| wait()), |job, argument| unsafe {
        (hooks.shielded)(job, argument)
    });
    outcome.expect("the hook has called it")
}

/// Runs a wrapper that libc has called. libc may hold its locks, so a fiber must not park.
pub fn within_libc<T>(wrapper: impl FnOnce() -> T) -> T {
    // A `vfork` child may never return to undo it, and redirects nothing anyway.
    if thread::current().is_vfork_child() {
        return wrapper();
    }
    let before = context().is_in_libc.replace(true);
    let result = wrapper();
    context().is_in_libc.set(before);
    result
}

/// See [`Hooks::before_close`].
pub fn before_close(first: u32, last: u32) {
    context().hooks.get().inspect(|hooks| (hooks.before_close)(first, last));
}

/// Parks until a promoted connection may have something to read.
pub fn park(request: &mut WaitRequest<'_>) -> Result<()> {
    context().streak.set(0);
    context().hooks.get().map_or(Ok(()), |hooks| tollfree_sys::decode((hooks.wait)(request)).map(drop))
}

/// Runs a libc call on a worker, if this set is redirected, and brings its `errno` back. The call, and its result,
/// must be fit for another thread.
pub unsafe fn on_worker<T>(set: u32, call: impl FnOnce() -> T) -> Option<T> {
    let (hooks, mut call, mut outcome) = (hooks_for(set)?, Some(call), None);
    // SAFETY: each thread uses its own `errno`. The job holds only the program's arguments, which any thread may use.
    unsafe {
        let mut errno = *libc::__errno_location();
        let mut job = || {
            *libc::__errno_location() = errno;
            outcome = call.take().map(|call| call());
            errno = *libc::__errno_location();
        };
        as_job(&mut job, |job, argument| (hooks.work)(job, argument));
        *libc::__errno_location() = errno;
    }
    outcome
}

/// Like [`on_worker`], for a call that may raise `SIGPIPE`. The signal goes to the caller's thread, under its mask.
pub unsafe fn on_worker_with_sigpipe<T>(set: u32, call: impl FnOnce() -> T) -> Option<T> {
    let (outcome, raised) = on_worker(set, || tollfree_runtime::io::without_sigpipe(call))?;
    if raised {
        // SAFETY: it takes no pointer.
        let _ = counted(|| unsafe { libc::raise(libc::SIGPIPE) });
    }
    Some(outcome)
}

/// Parks until one of the entries may be ready. The deadline gives `AGAIN`.
pub fn ready(hooks: &Hooks, entries: &[pollfd], deadline: Nanos) -> Result<usize> {
    // SAFETY: the entries are ours.
    tollfree_sys::decode(unsafe { (hooks.ready)(entries.as_ptr(), entries.len(), deadline) })
}

/// A call whose result is a count or -1.
pub fn counted(call: impl FnOnce() -> c_int) -> Result<usize> {
    checked(|| call() as isize)
}
