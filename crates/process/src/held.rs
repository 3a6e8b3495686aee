//! Real-time signals that have arrived in a critical section.
//!
//! Such a signal cannot go back to the kernel: it would queue behind later ones of its number, or find no room under
//! `RLIMIT_SIGPENDING`. So the thread holds it, and calls its handler when the section ends, with the mask, the stack and
//! the arguments that the kernel would have given.

use core::cell::Cell;
use core::ffi::c_int;
use core::mem;
use core::ptr::null_mut;

use libc::{SA_NODEFER, SA_ONSTACK, SA_RESTART, SIG_SETMASK, SS_DISABLE, SS_ONSTACK, siginfo_t, stack_t};
use tollfree_sys::arch::{self, Handler, syscall};
use tollfree_sys::signals::{bit, change_mask};

use crate::action::Action;

/// The kernel's first real-time signal.
pub const FIRST_REAL_TIME: c_int = 32;

/// The first that is held blocks the rest, so more than one is held only if the kernel has delivered them together.
/// Each place takes static thread-local storage, of which `dlopen` has little to give.
const MOST: usize = 2;

const SS_AUTODISARM: c_int = c_int::MIN;

/// The part of a `siginfo_t` that the kernel uses. The rest is zeros.
type Info = [u64; 6];

/// All zeros is an empty list. It is changed only while every signal is blocked.
#[derive(Clone, Copy, Default)]
pub struct Held([Signal; MOST]);

#[derive(Clone, Copy, Default)]
struct Signal {
    /// `None` in a place that is empty.
    handler: Option<Handler>,
    info: Info,
}

impl Signal {
    fn number(self) -> c_int {
        self.info[0] as c_int
    }
}

impl Held {
    pub fn is_empty(list: &Cell<Self>) -> bool {
        // SAFETY: no reference outlives this line, and a handler that interrupts it only fills empty places.
        unsafe { (*list.as_ptr()).0[0].handler.is_none() }
    }

    /// Adds a signal, if there is room.
    ///
    /// # Safety
    ///
    /// The handler must be the program's for the signal that the kernel has described in `info`.
    pub unsafe fn push(list: &Cell<Self>, handler: Handler, info: *const siginfo_t) -> bool {
        // SAFETY: no other reference to the list is alive, and the caller answers for `info`.
        unsafe {
            let place = (*list.as_ptr()).0.iter_mut().find(|place| place.handler.is_none());
            place.map(|place| *place = Signal { handler: Some(handler), info: info.cast::<Info>().read() }).is_some()
        }
    }

    /// Calls the handlers in order, each through `around`, which is told the signal and whether it restarts calls. Every
    /// signal must be blocked, and `mask` is the program's own. Returns that mask as the handlers have left it.
    pub fn deliver(self, mut mask: u64, around: impl Fn(c_int, bool, &mut dyn FnMut())) -> u64 {
        for (index, signal) in self.0.iter().enumerate() {
            let Some(handler) = signal.handler else { break };
            let (number, action) = (signal.number(), Action::of(signal.number()).unwrap_or_default());
            // Nothing may overtake those that are still to run.
            let later = self.0[index + 1..].iter().filter(|later| later.handler.is_some());
            let later = later.fold(0, |bits, later| bits | bit(later.number()));
            let own = if action.has(SA_NODEFER) { 0 } else { bit(number) };
            change_mask(SIG_SETMASK, mask | action.mask | own | later);
            around(number, action.has(SA_RESTART), &mut || mask = call(handler, signal.info, action, mask));
        }
        mask
    }
}

fn call(handler: Handler, described: Info, action: Action, mask: u64) -> u64 {
    let disabled = stack_t { ss_sp: null_mut(), ss_flags: SS_DISABLE, ss_size: 0 };
    // SAFETY: the kernel reads at most one description, of the program's stack or of none, and writes one.
    let exchange = |new: *const stack_t| unsafe {
        let mut old = disabled;
        let _ = syscall(libc::SYS_sigaltstack, [new as usize, &raw mut old as usize]);
        old
    };
    let stack = exchange(null_mut());
    let switches = action.has(SA_ONSTACK) && stack.ss_flags & (SS_DISABLE | SS_ONSTACK) == 0;
    let disarms = stack.ss_flags & SS_AUTODISARM != 0;
    if disarms {
        exchange(&disabled);
    }
    let top = if switches { stack.ss_sp.addr() + stack.ss_size } else { 0 };
    // SAFETY: zeros are a valid `siginfo_t`, which starts with an `Info`. `push`'s caller answers for the handler, and the
    // kernel has said that the stack is not in use.
    let mask = unsafe {
        let mut info: siginfo_t = mem::zeroed();
        (&raw mut info).cast::<Info>().write(described);
        arch::call_handler(handler, &mut info, mask, stack, top)
    };
    if disarms {
        exchange(&stack);
    }
    mask
}
