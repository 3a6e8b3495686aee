//! Standing between the kernel and the program's signal handlers.
//!
//! The kernel runs a handler only between two system calls, or by interrupting one that waits. To match that, each
//! handler is installed behind a trampoline. In a critical section, the trampoline blocks the signal and queues it again, and the
//! kernel delivers it, with its own mask and stack, when the section ends. Outside one, the trampoline counts the
//! handler, so that a wait knows to fail with `EINTR` or to restart.
//!
//! The signals that a fault raises cannot wait, and are left alone.

use core::ffi::{c_int, c_void};
use core::mem;
use core::sync::atomic::Ordering::{Acquire, Relaxed, Release};
use core::sync::atomic::{AtomicBool, AtomicUsize};

use libc::{SA_RESETHAND, SA_RESTART, SA_SIGINFO, SIG_DFL, SIG_IGN, siginfo_t};
use tollfree_sys::arch::syscall;

use crate::platform;
use crate::thread::{self, change_mask};

type Handler = unsafe extern "C-unwind" fn(c_int, *mut siginfo_t, *mut c_void);

// A handler's flags are kept in the top bits of its address, so that one load gives both.
const RESTARTS: usize = 1 << 63;
const WANTS_INFO: usize = 1 << 62;
const ONCE: usize = 1 << 61;
const ADDRESS: usize = ONCE - 1;

static HANDLERS: [AtomicUsize; 65] = [const { AtomicUsize::new(0) }; 65];
/// Whether handlers need the trampoline even though promotion is switched off. It publishes nothing, so it is relaxed.
static ALWAYS_WRAP: AtomicBool = AtomicBool::new(false);

fn slot(signal: c_int) -> Option<&'static AtomicUsize> {
    let fault = [libc::SIGSEGV, libc::SIGBUS, libc::SIGFPE, libc::SIGILL, libc::SIGTRAP, libc::SIGSYS, libc::SIGABRT];
    HANDLERS.get(signal as usize).filter(|_| !fault.contains(&signal))
}

fn trampoline_address() -> usize {
    trampoline as Handler as usize
}

unsafe extern "C-unwind" fn trampoline(signal: c_int, info: *mut siginfo_t, context: *mut c_void) {
    // Acquire: pairs with `wrap`.
    let (thread, word) = (thread::current(), slot(signal).map_or(0, |slot| slot.load(Acquire)));
    // SAFETY: the kernel passes a context, whose mask it restores on return. Its first word holds all 64 signals.
    let mask = (!context.is_null())
        .then(|| unsafe { &mut *(&raw mut (*context.cast::<libc::ucontext_t>()).uc_sigmask).cast::<u64>() });
    if let Some(mask) = mask {
        if !thread.is_critical() {
            // If a section has only just ended, its signals are released by this handler's return.
            if thread.deferred.load(Relaxed) != 0 {
                *mask &= !thread.deferred.swap(0, Relaxed);
            }
        // SAFETY: the kernel has passed `info`.
        } else if unsafe { queue_again(signal, info, word & ONCE != 0) } {
            *mask |= bit(signal);
            thread.deferred.fetch_or(bit(signal), Relaxed);
            return;
        }
    }
    thread.last_signal.store(signal, Relaxed);
    thread.handled.fetch_add(1, Relaxed);
    thread.interrupting.fetch_add((word & RESTARTS == 0).into(), Relaxed);
    // A handler must not park, whatever the fiber that it interrupted has asked for.
    let has_fibers = thread.has_fibers.take();
    // If it has come just before a `vfork`, its calls find that this is no child, and forget the note.
    let vforked = thread.vforked.get();
    // SAFETY: the program installed this address as a handler. One that takes fewer arguments ignores the rest.
    unsafe {
        if let Some(handler) = mem::transmute::<usize, Option<Handler>>(word & ADDRESS) {
            handler(signal, info, context);
        }
    }
    thread.has_fibers.set(has_fibers);
    thread.vforked.set(vforked);
}

fn bit(signal: c_int) -> u64 {
    1 << (signal - 1)
}

/// # Safety
///
/// `info` must be what the kernel has just given for this signal.
unsafe fn queue_again(signal: c_int, info: *mut siginfo_t, once: bool) -> bool {
    // With `SA_NODEFER` it is not blocked yet.
    change_mask(libc::SIG_BLOCK, bit(signal));
    let (process, thread) = (rustix::process::getpid().as_raw_pid(), rustix::thread::gettid().as_raw_pid());
    let arguments = [process as usize, thread as usize, signal as usize, info as usize];
    // SAFETY: the caller answers for `info`.
    let queued = unsafe { syscall(libc::SYS_rt_tgsigqueueinfo, arguments) }.is_ok();
    if queued && once {
        // The kernel has just reset this handler, although it has not run.
        edit_action(signal, |action| Some(Action { handler: trampoline_address(), ..action }));
    }
    queued
}

/// The part of a signal's action that the trampoline changes.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Action {
    /// The handler's address, `SIG_DFL` or `SIG_IGN`.
    pub handler: usize,
    /// The `SA_` flags.
    pub flags: c_int,
}

/// Changes the action that the kernel has, if `edit` gives a new one.
fn edit_action(signal: c_int, edit: impl FnOnce(Action) -> Option<Action>) {
    let mut words = [0usize; 4];
    // SAFETY: the kernel's `sigaction` has four words, and starts with the handler and the flags. The only new handler is
    // the trampoline.
    unsafe {
        if syscall(libc::SYS_rt_sigaction, [signal as usize, 0, &raw mut words as usize, 8]).is_ok()
            && let Some(action) = edit(Action { handler: words[0], flags: words[1] as c_int })
        {
            (words[0], words[1]) = (action.handler, action.flags as u32 as usize);
            let _ = syscall(libc::SYS_rt_sigaction, [signal as usize, &raw const words as usize, 0, 8]);
        }
    }
}

/// Records the handler that the program is installing. Returns the action to install in its place, if that differs.
pub unsafe fn wrap(signal: c_int, Action { handler, flags }: Action) -> Option<Action> {
    let is_needed = !platform::settings().off || ALWAYS_WRAP.load(Relaxed);
    if !is_needed || [SIG_DFL, SIG_IGN].contains(&handler) || handler > ADDRESS || thread::current().is_vfork_child() {
        return None;
    }
    let (slot, flag) = (slot(signal)?, |wanted: c_int, bit: usize| if flags & wanted != 0 { bit } else { 0 });
    // A program that saved an action by some unseen call is putting it back.
    let is_restored = handler == trampoline_address();
    let kept =
        if is_restored { slot.load(Relaxed) & (ADDRESS | WANTS_INFO) } else { handler | flag(SA_SIGINFO, WANTS_INFO) };
    // Release: pairs with `trampoline`.
    slot.store(kept | flag(SA_RESTART, RESTARTS) | flag(SA_RESETHAND, ONCE), Release);
    Some(Action { handler: trampoline_address(), flags: flags | SA_SIGINFO })
}

/// Puts every handler behind the trampoline even under `TOLLFREE_OFF`, because a handler's calls must not park a fiber.
pub fn wrap_always() {
    if platform::settings().off && !ALWAYS_WRAP.swap(true, Relaxed) {
        // Signals 32 and 33 are libc's own.
        for signal in (1..32).chain(34..HANDLERS.len() as c_int) {
            // SAFETY: the program has given the kernel this handler.
            edit_action(signal, |action| unsafe { wrap(signal, action) });
        }
    }
}

/// Call this before a signal's action is changed. The result turns the kernel's old action into the program's.
pub fn unwrapper(signal: c_int) -> impl Fn(Action) -> Action {
    let before = slot(signal).map_or(0, |slot| slot.load(Relaxed));
    move |Action { handler, flags }| {
        let is_wrapped = handler == trampoline_address();
        let was_reset = handler == SIG_DFL && before & ONCE != 0 && flags & SA_RESETHAND != 0;
        let added = if (is_wrapped || was_reset) && before & WANTS_INFO == 0 { SA_SIGINFO } else { 0 };
        Action { handler: if is_wrapped { before & ADDRESS } else { handler }, flags: flags & !added }
    }
}
