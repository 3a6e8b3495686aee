//! What holds for the whole process: what its runtime supplies, whether it promotes at all, and who it is.

use core::ptr;
use core::sync::atomic::Ordering::{Acquire, Relaxed, Release};
use core::sync::atomic::{AtomicBool, AtomicI32, AtomicPtr, AtomicU64};

use tollfree_socket::settings::Settings;
use tollfree_sys::clock;

/// What the program's runtime supplies.
#[derive(Debug)]
pub struct Platform {
    /// What the user chose.
    pub settings: Settings<'static>,
    /// Comes before the first socket, epoll set or thread, in a critical section.
    pub before_first_use: fn(),
    /// Comes before the program installs a seccomp filter.
    pub before_filter: fn(),
    /// Whether every call on a socket is sure to come to this crate. It is asked before each step of a promotion.
    pub sees_every_call: fn() -> bool,
    /// Comes before descriptors from the first to the last are closed, on a thread that [has fibers](crate::thread::Thread).
    pub before_close: fn(u32, u32),
}

// Release and acquire: these pair with each other.
static PLATFORM: AtomicPtr<Platform> = AtomicPtr::new(ptr::null_mut());
// The rest order nothing, so every access is relaxed.
static ACTIVE: AtomicBool = AtomicBool::new(false);
static PID: AtomicI32 = AtomicI32::new(0);
static IDENTITY: AtomicU64 = AtomicU64::new(0);
static SINGLE_THREADED: AtomicPtr<AtomicBool> = AtomicPtr::new((&raw const NEVER_KNOWN).cast_mut());
static NEVER_KNOWN: AtomicBool = AtomicBool::new(false);

/// Supplies the platform.
pub fn install(platform: &'static Platform) {
    PLATFORM.store(ptr::from_ref(platform).cast_mut(), Release);
}

pub(crate) fn get() -> Option<&'static Platform> {
    // SAFETY: it is null, or came from a `'static` reference.
    unsafe { PLATFORM.load(Acquire).as_ref() }
}

pub(crate) fn settings() -> &'static Settings<'static> {
    get().map_or(&Settings::DEFAULT, |platform| &platform.settings)
}

/// Has locks use plain stores while `flag` is set. The runtime must clear it before it starts a second thread.
pub unsafe fn trust_single_threaded(flag: &'static AtomicBool) {
    SINGLE_THREADED.store(ptr::from_ref(flag).cast_mut(), Relaxed);
}

/// Notes that a thread is about to start without the runtime's knowledge.
pub(crate) fn distrust_single_threaded() {
    SINGLE_THREADED.store((&raw const NEVER_KNOWN).cast_mut(), Relaxed);
}

/// Whether this is known to be the process's only thread.
#[inline(always)]
pub fn is_single_threaded() -> bool {
    // SAFETY: it came from a `'static` reference.
    unsafe { &*SINGLE_THREADED.load(Relaxed) }.load(Relaxed)
}

/// Whether new sockets are entered in the table.
pub fn is_active() -> bool {
    ACTIVE.load(Relaxed)
}

pub(crate) fn set_active(active: bool) {
    ACTIVE.store(active, Relaxed);
}

pub(crate) fn sees_every_call() -> bool {
    get().is_some_and(|platform| (platform.sees_every_call)())
}

/// Notes that this is a new process.
pub(crate) fn take_identity() {
    let pid = rustix::process::getpid().as_raw_pid();
    PID.store(pid, Relaxed);
    IDENTITY.store(clock::now() << 22 | pid as u64, Relaxed);
}

/// Tells this process from its relatives, even those in other pid namespaces.
pub(crate) fn identity() -> u64 {
    IDENTITY.load(Relaxed)
}

pub(crate) fn is_own_pid() -> bool {
    rustix::process::getpid().as_raw_pid() == PID.load(Relaxed)
}
