//! Standing between the kernel and the program's signal handlers.
//!
//! The kernel runs a handler only between two system calls, or by interrupting one that waits. To match that, each
//! handler is installed behind a trampoline. In a critical section, the trampoline blocks the signal and queues it again, and the
//! kernel delivers it, with its own mask and stack, when the section ends. A real-time signal is held by the thread
//! instead. Outside a section, the trampoline counts the handler, so that a wait knows to fail with `EINTR` or to restart.
//!
//! The trampoline ends by jumping to the handler if it can, so that an unwinder finds the kernel's frame directly above.
//! A front end may [take part](intercept), to put off or move what has interrupted its own code.
//!
//! A fault cannot wait. One in an access to the program's buffers makes that [access fail](arch::recover), and any other
//! goes straight to the program's handler. From `catch_faults` on, the trampoline also stands for the default action of
//! `SIGSEGV` and `SIGBUS`. The kernel still has the program's mask and flags, and `sigaction` shows the program's action.

use core::ffi::{c_int, c_void};
use core::mem;
use core::sync::atomic::Ordering::{Acquire, Relaxed, Release};
use core::sync::atomic::{AtomicBool, AtomicPtr, AtomicU64, AtomicUsize};

use libc::{
    SA_RESETHAND, SA_RESTART, SA_SIGINFO, SIG_DFL, SIG_IGN, SIGBUS, SIGFPE, SIGILL, SIGSEGV, SIGSYS, SIGTRAP,
    siginfo_t, ucontext_t,
};
use tollfree_sys::arch::{self, Handler, SA_RESTORER, syscall};
use tollfree_sys::signals::{bit, change_mask};
use tollfree_sys::{Result, probe};

pub use crate::action::Action;
use crate::held::{FIRST_REAL_TIME, Held};
use crate::{platform, thread};

// A handler's flags are kept in the top bits of its address, so that one load gives both.
const RESTARTS: usize = 1 << 63;
const WANTS_INFO: usize = 1 << 62;
const ONCE: usize = 1 << 61;
const ADDRESS: usize = ONCE - 1;

/// The program's real-time signals. The two below them are libc's own.
pub const REAL_TIME: u64 = u64::MAX << (FIRST_REAL_TIME + 1);

static HANDLERS: [AtomicUsize; 65] = [const { AtomicUsize::new(0) }; 65];
/// Whether handlers need the trampoline even though promotion is switched off. It publishes nothing, so it is relaxed.
static ALWAYS_WRAP: AtomicBool = AtomicBool::new(false);
/// Whether [`catch_faults`] has run. Relaxed: it is set under [`CHANGER`], and before the kernel is told.
static CATCHES_FAULTS: AtomicBool = AtomicBool::new(false);
/// A lock on the actions of `SIGSEGV` and `SIGBUS`. It holds its owner's process, so that a forked child can break it.
static CHANGER: AtomicU64 = AtomicU64::new(0);

/// The front end's [`Interceptor`], or null. Relaxed: it is code, and is set before any of the code that needs it can run.
static INTERCEPTOR: AtomicPtr<()> = AtomicPtr::new(core::ptr::null_mut());

fn trampoline_address() -> usize {
    tollfree_sys::detour!(trampoline, route);
    trampoline as *const () as usize
}

/// Whether the trampoline must stay in the kernel for this signal, whatever becomes of the program's handler.
fn is_caught(signal: c_int) -> bool {
    matches!(signal, SIGSEGV | SIGBUS) && CATCHES_FAULTS.load(Relaxed)
}

/// Whether the instruction that was running has raised this signal.
fn is_fault(info: &siginfo_t) -> bool {
    let is_notice = info.si_signo == SIGBUS && info.si_code == libc::BUS_MCEERR_AO;
    matches!(info.si_signo, SIGSEGV | SIGBUS | SIGFPE | SIGILL | SIGTRAP | SIGSYS) && info.si_code > 0 && !is_notice
}

fn handler(word: usize) -> Option<Handler> {
    // SAFETY: the program installed this address as a handler, unless it is `SIG_DFL`, which is zero.
    unsafe { mem::transmute(word & ADDRESS) }
}

/// A signal that the kernel has just delivered, and for which the program has a handler.
pub struct Arrival {
    word: usize,
    info: *mut siginfo_t,
    /// Its number.
    pub signal: c_int,
    /// What it has interrupted.
    pub context: *mut ucontext_t,
    /// Whether that has raised it, so that it cannot wait.
    pub is_fault: bool,
}

/// What a front end makes of a signal.
pub enum Verdict {
    /// It has [put it off](Arrival::put_off).
    PutOff,
    /// The handler is to run.
    Deliver,
    /// The handler is to see this address as that of the next instruction. Unless it changes that, the thread goes on as it was.
    DeliverAt(usize),
}

/// Sees each signal before the program's handler does.
pub type Interceptor = unsafe fn(&Arrival) -> Verdict;

/// Has a front end take part in every signal from now on.
pub fn intercept(interceptor: Interceptor) {
    INTERCEPTOR.store(interceptor as *mut (), Relaxed);
}

/// The trampoline's body. It returns the handler to jump to.
unsafe extern "C-unwind" fn route(signal: c_int, info: *mut siginfo_t, context: *mut c_void) -> Handler {
    extern "C-unwind" fn nothing(_: c_int, _: *mut siginfo_t, _: *mut c_void) {}
    let (thread, Some(slot)) = (thread::current(), HANDLERS.get(signal as usize)) else { return nothing };
    // Acquire, here and below: pairs with `wrap`.
    let mut word = slot.load(Acquire);
    // A handler that was installed unseen may pass a signal on with neither.
    let is_described = !info.is_null() && !context.is_null();
    // SAFETY: `info` and the context are the kernel's, and the handler is the program's for this signal. In a critical
    // section only this library's code runs.
    unsafe {
        let (is_fault, mut shown) = (is_described && is_fault(&*info), None);
        let recover = || arch::recover(&mut *context.cast(), (*info).si_addr().addr(), thread.is_critical());
        if is_fault && is_caught(signal) && recover() {
            return nothing;
        }
        if is_described && word & ADDRESS != SIG_DFL {
            let arrival = Arrival { word, info, signal, context: context.cast(), is_fault };
            let interceptor = mem::transmute::<*mut (), Option<Interceptor>>(INTERCEPTOR.load(Relaxed));
            match interceptor.map_or(Verdict::Deliver, |interceptor| interceptor(&arrival)) {
                Verdict::PutOff => return nothing,
                _ if !is_fault && arrival.defer() => return nothing,
                Verdict::DeliverAt(address) => shown = Some(address as i64),
                Verdict::Deliver => {}
            }
        }
        if is_caught(signal) && word & ONCE != 0 && !thread.is_vfork_child() {
            word = slot.fetch_and(!ADDRESS, Acquire);
        }
        let Some(handler) = handler(word) else {
            if is_described && is_caught(signal) {
                take_default_action(&mut *info, context.cast());
            }
            return nothing;
        };
        if !is_fault {
            thread.count_handler(signal, word & RESTARTS != 0);
        }
        if shown.is_none() && (is_fault || !thread.has_notes()) {
            return handler;
        }
        let next = || arch::next_instruction(&mut *context.cast());
        let real = shown.map(|shown| mem::replace(next(), shown));
        thread.run_handler(&mut || handler(signal, info, context));
        real.filter(|_| Some(*next()) == shown).inspect(|&real| *next() = real);
        nothing
    }
}

/// A signal that has been put off.
pub struct PutOff {
    /// The signals that must be blocked until its time has come, as by the context's mask.
    pub blocked: u64,
    /// The mask that its handler would have had.
    pub handlers_mask: u64,
}

impl Arrival {
    /// Whether the call that it interrupts is to start again.
    pub fn restarts(&self) -> bool {
        self.word & RESTARTS != 0
    }

    /// Counts its handler as having run, so that a wait in progress ends.
    pub fn count(&self) {
        thread::current().count_handler(self.signal, self.restarts());
    }

    /// Gives it back to the kernel or, if it is a real-time signal and `may_hold`, has the thread hold it. Every signal
    /// is then blocked until the trampoline returns. `None` means that there is no room, and it must be delivered now.
    pub fn put_off(&self, may_hold: bool) -> Option<PutOff> {
        let Self { word, info, signal, context, .. } = *self;
        let handlers_mask = change_mask(libc::SIG_BLOCK, u64::MAX);
        // SAFETY: `route` made this of what the kernel gave, and of the program's handler.
        let blocked = unsafe {
            let hold = || handler(word).is_some_and(|handler| Held::push(&thread::current().held, handler, info));
            if may_hold && signal >= FIRST_REAL_TIME && hold() {
                bit(signal) | REAL_TIME & !*arch::mask_of(context)
            } else if queue_again(signal, info) {
                // The kernel has just reset such a handler, although it has not run.
                if let Some(action) = (word & ONCE != 0).then(|| Action::of(signal)).flatten() {
                    Action { handler: trampoline_address(), ..action }.install(signal);
                }
                bit(signal)
            } else {
                change_mask(libc::SIG_SETMASK, handlers_mask);
                return None;
            }
        };
        Some(PutOff { blocked, handlers_mask })
    }

    /// Puts it off if the thread is in a critical section. Returns whether it did.
    #[inline(never)]
    fn defer(&self) -> bool {
        // SAFETY: the context is the kernel's, which restores this mask on return.
        let (thread, mask) = (thread::current(), || unsafe { &mut *arch::mask_of(self.context) });
        // A section that has only just ended is about to deliver what it holds, and nothing may overtake that.
        if !thread.is_critical() && !thread.holds_signals() {
            // Its other signals are released by this handler's return.
            if thread.deferred.load(Relaxed) != 0 {
                *mask() &= !thread.deferred.swap(0, Relaxed);
            }
            return false;
        }
        // A trampoline that interrupted this one has blocked its signal only until this one returns.
        let block = |PutOff { blocked, .. }| *mask() |= blocked | thread.deferred.fetch_or(blocked, Relaxed);
        self.put_off(true).map(block).is_some()
    }
}

/// # Safety
///
/// `info` must be what the kernel has just given for this signal.
unsafe fn queue_again(signal: c_int, info: *mut siginfo_t) -> bool {
    let (process, thread) = (rustix::process::getpid().as_raw_pid(), rustix::thread::gettid().as_raw_pid());
    let arguments = [process as usize, thread as usize, signal as usize, info as usize];
    // SAFETY: the caller answers for `info`.
    unsafe { syscall(libc::SYS_rt_tgsigqueueinfo, arguments) }.is_ok()
}

/// Has the kernel end the process when the trampoline returns, so that a core dump shows the program where it was.
///
/// # Safety
///
/// Both must be what the kernel has just given.
#[cold]
#[inline(never)]
unsafe fn take_default_action(info: &mut siginfo_t, context: *mut ucontext_t) {
    let (signal, is_forced) = (info.si_signo, is_fault(info));
    // SAFETY: the caller answers for both, and the default action has no handler.
    unsafe {
        if is_forced && info.si_code != libc::SI_KERNEL && !platform::is_active() {
            // A seccomp filter may forbid the calls below. The instruction faults again, which is fatal while blocked.
            *arch::mask_of(context) |= bit(signal);
        // The kernel drops any other signal for which a namespace's first process has no handler.
        } else if is_forced || !rustix::process::getpid().is_init() {
            change_mask(libc::SIG_BLOCK, bit(signal));
            Action::default().install(signal);
            queue_again(signal, info);
        }
    }
}

/// Records the action that the program is installing. Returns the action to install in its place, if that differs.
pub unsafe fn wrap(signal: c_int, action: Action) -> Option<Action> {
    let (is_needed, is_caught) = (!platform::settings().off || ALWAYS_WRAP.load(Relaxed), is_caught(signal));
    // An ignored signal must stay so in the kernel, to be inherited by `exec`.
    let is_kernels = action.handler == SIG_IGN || (action.handler == SIG_DFL && !is_caught) || action.handler > ADDRESS;
    if !is_needed || is_kernels || thread::current().is_vfork_child() {
        return None;
    }
    let (slot, flag) = (HANDLERS.get(signal as usize)?, |wanted, bit| if action.has(wanted) { bit } else { 0 });
    // A program that saved an action by some unseen call is putting it back.
    let kept = match action.handler == trampoline_address() {
        true => slot.load(Relaxed) & (ADDRESS | WANTS_INFO | if is_caught { ONCE } else { 0 }),
        false => action.handler | flag(SA_SIGINFO, WANTS_INFO),
    };
    // Release: pairs with `route`.
    slot.store(kept | flag(SA_RESTART, RESTARTS) | flag(SA_RESETHAND, ONCE), Release);
    let mut wrapped = Action { handler: trampoline_address(), ..action }.with(SA_SIGINFO, true);
    if action.handler == SIG_DFL && !action.has(SA_RESTORER) {
        wrapped = Action { restorer: arch::restorer(), ..wrapped }.with(SA_RESTORER, true);
    }
    Some(wrapped.with(SA_RESETHAND, action.has(SA_RESETHAND) && !is_caught))
}

/// Call this before a signal's action is changed. The result turns the kernel's old action into the program's.
pub fn unwrapper(signal: c_int) -> impl Fn(Action) -> Action {
    // Relaxed: the program orders its own changes of an action.
    let before = HANDLERS.get(signal as usize).map_or(0, |slot| slot.load(Relaxed));
    move |mut action| {
        if action.restorer == arch::restorer() {
            action = Action { restorer: 0, ..action }.with(SA_RESTORER, false);
        }
        let is_wrapped = action.handler == trampoline_address();
        let was_reset = action.handler == SIG_DFL && before & ONCE != 0 && action.has(SA_RESETHAND);
        if is_wrapped {
            action = Action { handler: before & ADDRESS, ..action }.with(SA_RESETHAND, before & ONCE != 0);
        }
        if is_wrapped || was_reset { action.with(SA_SIGINFO, before & WANTS_INFO != 0) } else { action }
    }
}

/// Puts the action that the kernel has behind the trampoline, if it needs that.
fn wrap_installed(signal: c_int) {
    // SAFETY: the program has given the kernel this action.
    unsafe {
        if let Some(wrapped) = Action::of(signal).map(unwrapper(signal)).and_then(|action| wrap(signal, action)) {
            wrapped.install(signal);
        }
    }
}

/// Puts every handler behind the trampoline even under `TOLLFREE_OFF`, because a handler's calls must not park a fiber.
pub fn wrap_always() {
    if platform::settings().off && !ALWAYS_WRAP.swap(true, Relaxed) {
        (1..FIRST_REAL_TIME).chain(FIRST_REAL_TIME + 2..HANDLERS.len() as c_int).for_each(wrap_installed);
    }
}

/// The signals that the program has ever had a handler for, as a mask.
pub fn ever_handled() -> u64 {
    // Relaxed: the program orders its own changes of an action.
    (1..HANDLERS.len()).filter(|&signal| HANDLERS[signal].load(Relaxed) != 0).map(|signal| bit(signal as c_int)).sum()
}

/// Gives the kernel the program's own actions, for a front end that is about to stop seeing calls.
pub fn unwrap_all() {
    for signal in 1..HANDLERS.len() as c_int {
        if let Some(action) = Action::of(signal).filter(|action| action.handler == trampoline_address()) {
            // SAFETY: the program installed it.
            unsafe { unwrapper(signal)(action).install(signal) };
        }
    }
}

/// Has bad pointers fail from now on, instead of raising a signal.
#[cold]
pub(crate) fn catch_faults() {
    locked(|| {
        if !CATCHES_FAULTS.swap(true, Relaxed) {
            [SIGSEGV, SIGBUS].into_iter().for_each(wrap_installed);
        }
    });
}

fn locked<T>(body: impl FnOnce() -> T) -> T {
    thread::critical(|| {
        let own = platform::identity();
        // Acquire and release: they pair with each other, as a lock's do.
        while own != 0 && CHANGER.swap(own, Acquire) == own {
            rustix::thread::sched_yield();
        }
        let result = body();
        CHANGER.store(0, Release);
        result
    })
}

/// Runs the program's change of a signal's action, which `catch_faults` on another thread could otherwise undo.
pub fn changing<T>(signal: c_int, change: impl FnOnce() -> T) -> T {
    let may_race = matches!(signal, SIGSEGV | SIGBUS) && platform::is_active() && thread::current().may_use_table();
    if may_race { locked(change) } else { change() }
}

/// `rt_sigaction`. `kernel` is the program's own call, with this new action.
pub unsafe fn rt_sigaction(
    signal: c_int,
    new: *const Action,
    old: *mut Action,
    kernel: impl Fn(*const Action) -> Result<usize>,
) -> Result<usize> {
    // SAFETY: the program lends both. The new action is probed first, and the kernel has just written the old one.
    changing(signal, || unsafe {
        let unwrap = unwrapper(signal);
        let wrapped = probe::is_readable(new, 1).then(|| wrap(signal, new.read_unaligned())).flatten();
        let result = kernel(wrapped.as_ref().map_or(new, |wrapped| wrapped))?;
        if !old.is_null() {
            old.write_unaligned(unwrap(old.read_unaligned()));
        }
        Ok(result)
    })
}

#[cfg(test)]
mod tests {
    use tollfree_shm::bulk::Stores;
    use tollfree_shm::mapping::Mapping;

    use super::*;

    #[test]
    fn a_copy_of_any_size_fails_exactly_if_it_reaches_a_bad_page() {
        const GOOD: usize = 1 << 17;
        let [source, target] = [2 * GOOD, GOOD].map(|size| Mapping::private(size).unwrap());
        let end = source.as_ptr().wrapping_add(GOOD);
        catch_faults();
        // SAFETY: both mappings are this test's own, and each copy lies within them.
        unsafe {
            syscall(libc::SYS_mprotect, [end.addr(), GOOD, libc::PROT_NONE as usize]).unwrap();
            for size in (1..300).chain([4096, 5000, 70_000]) {
                for (stores, bad) in [Stores::Cached, Stores::Streaming]
                    .into_iter()
                    .flat_map(|stores| [0, 1, size / 2, size].map(|bad| (stores, bad)))
                {
                    let from = end.add(bad).sub(size);
                    assert_eq!(thread::critical(|| stores.copy(from, target.as_ptr(), size)), bad == 0);
                    assert_eq!(thread::critical(|| arch::try_copy(target.as_ptr(), from, size)), bad == 0);
                    assert_eq!([probe::is_readable(from, size), probe::is_writable(from, size)], [bad == 0; 2]);
                }
            }
        }
    }
}
