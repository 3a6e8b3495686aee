//! Standing between the kernel and the program's signal handlers.
//!
//! The kernel runs a handler only between two system calls, or by interrupting one that waits. To match that, each
//! handler is installed behind a trampoline. In a section, the trampoline blocks the signal and queues it again, and the
//! kernel delivers it, with its own mask and stack, when the section ends. Outside one, the trampoline counts the
//! handler, so that a wait knows to fail with `EINTR` or to restart.
//!
//! The signals that a fault raises cannot wait, and are left alone.

use std::ffi::{c_int, c_void};
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};
use std::sync::atomic::{AtomicBool, AtomicUsize};
use std::{mem, ptr};

use libc::{SA_RESETHAND, SA_RESTART, SA_SIGINFO, SIG_DFL, SIG_IGN, sighandler_t, siginfo_t};
use tollfree_mem::arch::syscall;

use crate::redirect;
use crate::thread::{self, Thread};

type Handler = unsafe extern "C-unwind" fn(c_int, *mut siginfo_t, *mut c_void);
/// libc's `sigaction`.
pub type Install = unsafe fn(c_int, *const libc::sigaction, *mut libc::sigaction) -> c_int;

// A handler's flags are kept in the top bits of its address, so that one load gives both.
const RESTARTS: usize = 1 << 63;
const WANTS_INFO: usize = 1 << 62;
const ONCE: usize = 1 << 61;
const ADDRESS: usize = ONCE - 1;

static HANDLERS: [AtomicUsize; 65] = [const { AtomicUsize::new(0) }; 65];
/// Whether handlers need the trampoline even though promotion is switched off. It publishes nothing, so it is relaxed.
static INSISTING: AtomicBool = AtomicBool::new(false);

fn slot(signal: c_int) -> Option<&'static AtomicUsize> {
    let fault = [libc::SIGSEGV, libc::SIGBUS, libc::SIGFPE, libc::SIGILL, libc::SIGTRAP, libc::SIGSYS, libc::SIGABRT];
    HANDLERS.get(signal as usize).filter(|_| !fault.contains(&signal))
}

fn trampoline_address() -> sighandler_t {
    trampoline as Handler as sighandler_t
}

unsafe extern "C-unwind" fn trampoline(signal: c_int, info: *mut siginfo_t, context: *mut c_void) {
    // Acquire: pairs with `disguise`.
    let (thread, word) = (thread::current(), slot(signal).map_or(0, |slot| slot.load(Acquire)));
    // SAFETY: the kernel passes a context, whose mask it restores on return. Its first word holds all 64 signals.
    let mask = (!context.is_null())
        .then(|| unsafe { &mut *(&raw mut (*context.cast::<libc::ucontext_t>()).uc_sigmask).cast::<u64>() });
    if let Some(mask) = mask {
        if !thread.is_inside() {
            // If a section has only just ended, its signals are released by this handler's return.
            if thread.has_deferred() {
                *mask &= !thread.deferred.swap(0, Relaxed);
            }
        } else if queue_again(signal, info, word & ONCE != 0) {
            *mask |= bit(signal);
            thread.deferred.fetch_or(bit(signal), Relaxed);
            return;
        }
    }
    thread.latest.store(signal, Relaxed);
    thread.handlers.fetch_add(1, Relaxed);
    thread.interruptions.fetch_add((word & RESTARTS == 0).into(), Relaxed);
    // A handler must not park, whatever the fiber that it interrupted has asked for.
    let hooks = thread.hooks.take();
    // If it has come just before a `vfork`, its calls find that this is no child, and forget the note.
    let vforked = thread.vforked.get();
    // SAFETY: the program installed this address as a handler. One that takes fewer arguments ignores the rest.
    unsafe {
        if let Some(handler) = mem::transmute::<usize, Option<Handler>>(word & ADDRESS) {
            handler(signal, info, context);
        }
    }
    thread.hooks.set(hooks);
    thread.vforked.set(vforked);
}

fn bit(signal: c_int) -> u64 {
    1 << (signal - 1)
}

fn change_mask(how: c_int, signals: u64) {
    // SAFETY: the kernel reads one word.
    let _ = unsafe { syscall(libc::SYS_rt_sigprocmask, [how as usize, &raw const signals as usize, 0, 8]) };
}

fn queue_again(signal: c_int, info: *mut siginfo_t, once: bool) -> bool {
    // With `SA_NODEFER` it is not blocked yet.
    change_mask(libc::SIG_BLOCK, bit(signal));
    let (process, thread) = (rustix::process::getpid().as_raw_pid(), rustix::thread::gettid().as_raw_pid());
    // SAFETY: `info` is the kernel's own, and `action` has the size and layout of the kernel's `sigaction`.
    unsafe {
        let arguments = [process as usize, thread as usize, signal as usize, info as usize];
        let queued = syscall(libc::SYS_rt_tgsigqueueinfo, arguments).is_ok();
        let mut action = [0usize; 4];
        // The kernel has just reset this handler, although it has not run.
        if queued && once && syscall(libc::SYS_rt_sigaction, [signal as usize, 0, &raw mut action as usize, 8]).is_ok()
        {
            action[0] = trampoline_address();
            let _ = syscall(libc::SYS_rt_sigaction, [signal as usize, &raw const action as usize, 0, 8]);
        }
        queued
    }
}

/// Unblocks the signals that arrived in the section that has just ended.
#[cold]
pub fn release(thread: &Thread) {
    change_mask(libc::SIG_UNBLOCK, thread.deferred.swap(0, Relaxed));
}

/// Records the program's handler, and changes the action to name the trampoline.
fn disguise(slot: &AtomicUsize, action: &mut libc::sigaction) -> bool {
    let (handler, flags) = (action.sa_sigaction, action.sa_flags);
    let needless = [SIG_DFL, SIG_IGN].contains(&handler) || crate::process::settings().off && !INSISTING.load(Relaxed);
    if needless || handler > ADDRESS || thread::current().is_vfork_child() {
        return false;
    }
    let flag = |wanted: c_int, bit: usize| if flags & wanted != 0 { bit } else { 0 };
    // A program that saved an action without the wrappers is putting it back.
    let kept = if handler == trampoline_address() {
        slot.load(Relaxed) & (ADDRESS | WANTS_INFO)
    } else {
        handler | flag(SA_SIGINFO, WANTS_INFO)
    };
    // Release: pairs with `trampoline`.
    slot.store(kept | flag(SA_RESTART, RESTARTS) | flag(SA_RESETHAND, ONCE), Release);
    (action.sa_sigaction, action.sa_flags) = (trampoline_address(), flags | SA_SIGINFO);
    true
}

/// Puts every handler behind the trampoline even under `TOLLFREE_OFF`, because a handler's calls must not be redirected.
pub fn insist() {
    if crate::process::settings().off && !INSISTING.swap(true, Relaxed) {
        for signal in (1..HANDLERS.len() as c_int).filter(|&signal| slot(signal).is_some()) {
            // SAFETY: all zeros is a valid action. These calls come back to `set_action`, and only read and write it.
            unsafe {
                let mut action: libc::sigaction = mem::zeroed();
                let known = libc::sigaction(signal, ptr::null(), &mut action) == 0;
                if known && ![SIG_DFL, SIG_IGN].contains(&action.sa_sigaction) {
                    libc::sigaction(signal, &action, ptr::null_mut());
                }
            }
        }
    }
}

/// `sigaction`, with the trampoline put in and kept out of sight.
///
/// # Safety
///
/// The arguments must be valid for `sigaction`.
pub unsafe fn set_action(
    install: Install,
    signal: c_int,
    new: *const libc::sigaction,
    old: *mut libc::sigaction,
) -> c_int {
    // SAFETY: the caller answers for the pointers.
    unsafe {
        let Some(slot) = slot(signal) else { return install(signal, new, old) };
        let (before, mut action) = (slot.load(Relaxed), new.as_ref().copied());
        action.as_mut().map(|action| disguise(slot, action));
        let result = install(signal, action.as_ref().map_or(ptr::null(), ptr::from_ref), old);
        if let Some(old) = old.as_mut().filter(|_| result == 0) {
            let reset = old.sa_sigaction == SIG_DFL && before & ONCE != 0 && old.sa_flags & SA_RESETHAND != 0;
            if (reset || old.sa_sigaction == trampoline_address()) && before & WANTS_INFO == 0 {
                old.sa_flags &= !SA_SIGINFO;
            }
            if old.sa_sigaction == trampoline_address() {
                old.sa_sigaction = before & ADDRESS;
            }
        }
        result
    }
}

/// Runs one of libc's older ways to set a handler, which returns the previous one, and then puts the trampoline in.
pub fn set_handler(install: Install, signal: c_int, set: impl FnOnce() -> sighandler_t) -> sighandler_t {
    let Some(slot) = slot(signal) else { return set() };
    let (before, previous) = (slot.load(Relaxed), set());
    // SAFETY: all zeros is a valid action, and these calls only read and write it.
    unsafe {
        let mut action = mem::zeroed();
        if previous != libc::SIG_ERR && install(signal, ptr::null(), &mut action) == 0 && disguise(slot, &mut action) {
            install(signal, &action, ptr::null_mut());
        }
    }
    if previous == trampoline_address() { before & ADDRESS } else { previous }
}

/// The handlers that have run on this thread since a call began. None counts for a call that parks its fiber.
#[derive(Clone, Copy)]
pub struct Since {
    handlers: u32,
    interruptions: u32,
    /// The redirected set that the call belongs to.
    set: u32,
}

impl Since {
    #[inline]
    pub fn now(set: u32) -> Self {
        let thread = thread::current();
        Self { handlers: thread.handlers.load(Relaxed), interruptions: thread.interruptions.load(Relaxed), set }
    }

    #[inline]
    pub fn any(self) -> bool {
        Self::now(self.set).handlers != self.handlers && redirect::hooks(self.set).is_none()
    }

    /// Whether one would have ended a wait under this mask. One that the mask blocks counts as having come before it.
    pub fn any_outside(self, mask: *const libc::sigset_t) -> bool {
        // SAFETY: the mask is null or the program's.
        self.any()
            && (mask.is_null() || unsafe { libc::sigismember(mask, thread::current().latest.load(Relaxed)) } == 0)
    }

    /// Whether one of them lacked `SA_RESTART`.
    pub fn any_interrupting(self) -> bool {
        Self::now(self.set).interruptions != self.interruptions && redirect::hooks(self.set).is_none()
    }
}
