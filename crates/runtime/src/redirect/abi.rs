//! What passes between the preloaded library and a program's runtime of fibers, which may have been built apart.
//!
//! The library exports one function, [`SYMBOL`], that returns its [`Services`]. The runtime answers with its [`Hooks`].
//! These types, and the shared memory behind a [`WaitRequest`], are that symbol's version: changing any needs a new name.
//!
//! A result here is a count, or an error number negated. A deadline is on the monotonic clock.

use std::ffi::{CStr, c_uint, c_void};
use std::os::fd::RawFd;
use std::sync::atomic::AtomicU32;

use libc::{iovec, pollfd, pthread_mutex_t, sockaddr, socklen_t};
use tollfree_fiber::host::{Host, Job};
use tollfree_socket::WaitRequest;
use tollfree_sys::clock::Nanos;

/// The name of an `extern "C" fn() -> &'static Services`.
pub const SYMBOL: &CStr = c"tollfree_host_v4";

/// The name of an `extern "C" fn(&'static Host)`, by which a client tells the C API whose fibers its thread runs.
pub const HOST_SYMBOL: &CStr = c"tollfree_fibers_v1";

/// The sets of calls that can be redirected, as bits.
pub mod sets {
    /// Calls on sockets.
    pub const SOCKETS: u32 = 1;
    /// `poll`, `select` and epoll.
    pub const WAITS: u32 = 2;
    /// Sleeps.
    pub const SLEEPS: u32 = 4;
    /// Calls on everything else that has a descriptor.
    pub const FILES: u32 = 8;
    /// Name look-ups.
    pub const NAMES: u32 = 16;
    /// stdio's reads and writes.
    pub const STDIO: u32 = 32;
    /// Waits for child processes.
    pub const CHILDREN: u32 = 64;
    /// Condition variables, semaphores, and mutexes that another thread holds.
    pub const LOCKS: u32 = 128;
}

/// What the library does for a runtime.
#[repr(C)]
pub struct Services {
    /// Gives it this thread's hooks. Returns false if libc's names do not lead to the library.
    pub attach: extern "C" fn(&'static Hooks) -> bool,
    /// Has it hand a descriptor over to the kernel and forget it, because the runtime is taking it over.
    pub release: unsafe extern "C" fn(RawFd),
}

/// Which way a [transfer](Hooks::transfer) goes, and on what.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[repr(C)]
pub enum Transfer {
    /// From a stream socket.
    Receive,
    /// To a stream socket, raising no signal. It may take only a part.
    Send,
    /// From any other socket.
    ReceiveDatagram,
    /// To any other socket.
    SendDatagram,
    /// From a regular file.
    Read,
    /// To a regular file.
    Write,
}

/// What is happening to a pthread mutex.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[repr(C)]
pub enum MutexStep {
    /// The caller is about to lock it, and first waits for any sibling that holds it.
    Lock,
    /// The caller is about to try.
    TryLock,
    /// The caller has locked it.
    Locked,
    /// The caller is about to unlock it.
    Unlock,
}

/// What a runtime does for the library. All but the first three may park the calling fiber, and leave `errno` as it was.
///
/// Reaching the deadline gives `EAGAIN`. A fiber that is cancelled, or past a deadline of its own, gets that error.
#[repr(C)]
pub struct Hooks {
    /// The sets that the caller has redirected. It is zero if the caller must not park.
    pub sets: extern "C" fn() -> u32,
    /// Comes before closing the descriptors from the first to the last. It sends the calls that are queued, takes in the
    /// wake-ups that have come, and makes the calls that are parked on those descriptors fail with `EBADF`.
    pub before_close: extern "C" fn(c_uint, c_uint),
    /// A count that changes when this thread closes the descriptor.
    pub closes: extern "C" fn(RawFd) -> u32,
    /// Keeps siblings apart at a pthread mutex. Returns false if a sibling holds it, and libc must not be asked. The
    /// last argument is how many nanoseconds to wait for that sibling, or `u64::MAX`.
    pub mutex: unsafe extern "C" fn(MutexStep, *mut pthread_mutex_t, u64) -> bool,
    /// Makes one call in the batch. A socket has a deadline, and a file an offset, which is `u64::MAX` for its own.
    /// The descriptor is not -1, and the list is one that `Vectors::new` accepts and that has some bytes.
    pub transfer: unsafe extern "C" fn(Transfer, RawFd, *const iovec, usize, u64) -> isize,
    /// Accepts from a blocking listener. The new descriptor is close-on-exec.
    pub accept: unsafe extern "C" fn(RawFd, *mut sockaddr, *mut socklen_t, Nanos) -> isize,
    /// Waits until one of the entries may be ready.
    pub ready: unsafe extern "C" fn(*const pollfd, usize, Nanos) -> isize,
    /// Waits for a promoted connection.
    pub wait: extern "C" fn(&mut WaitRequest<'_>) -> isize,
    /// Runs a function on a worker thread, to its end.
    pub work: unsafe extern "C" fn(Job, *mut c_void),
    /// Waits on a futex while it has this value. The flag says that processes share it. It may return early, and does at
    /// the deadline.
    pub futex: unsafe extern "C" fn(*const AtomicU32, u32, bool, Nanos) -> isize,
    /// Runs a function on the calling fiber, out of reach of its cancellation and its deadline.
    pub shielded: unsafe extern "C" fn(Job, *mut c_void),
    /// Whether the caller has called `exit`, after which its siblings must not run.
    pub is_exiting: extern "C" fn() -> bool,
    /// The runtime's fibers.
    pub fibers: &'static Host,
}
