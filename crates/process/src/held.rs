//! Real-time signals that have arrived in a critical section.
//!
//! Such a signal cannot go back to the kernel: it would queue behind later ones of its number, or find no room under
//! `RLIMIT_SIGPENDING`. So the thread holds it, and calls its handler when the section ends, with the mask, the stack and
//! the arguments that the kernel would have given.

use core::cell::Cell;
use core::ffi::c_int;
use core::mem;
use core::ptr::{NonNull, null_mut};

use libc::{SA_NODEFER, SA_ONSTACK, SA_RESTART, SIG_SETMASK, SS_DISABLE, SS_ONSTACK, siginfo_t, stack_t};
use tollfree_shm::mapping::Mapping;
use tollfree_sys::arch::{self, Handler, syscall};
use tollfree_sys::signals::{bit, change_mask};

use crate::action::Action;

/// The kernel's first real-time signal.
pub const FIRST_REAL_TIME: c_int = 32;

/// The first that is held blocks the rest, so more are held only if the kernel has delivered them together, each in a frame of
/// at least a kilobyte on the stack. They get a mapping, since `dlopen` has little thread-local storage to give.
type Rest = [Signal; 1 << 13];

const SS_AUTODISARM: c_int = c_int::MIN;

/// The part of a `siginfo_t` that the kernel uses. The rest is zeros.
type Info = [u64; 6];

/// All zeros is an empty list. It is changed only while every signal is blocked.
#[derive(Clone, Copy, Default)]
pub struct Held {
    first: Signal,
    rest: Option<NonNull<Rest>>,
}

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
        unsafe { (*list.as_ptr()).first.handler.is_none() }
    }

    /// Adds a signal, if there is room.
    ///
    /// # Safety
    ///
    /// The handler must be the program's for the signal that the kernel has described in `info`.
    pub unsafe fn push(list: &Cell<Self>, handler: Handler, info: *const siginfo_t) -> bool {
        // SAFETY: no other reference to the list or its mapping is alive, and the caller answers for `info`.
        unsafe {
            let Self { first, rest } = &mut *list.as_ptr();
            if first.handler.is_some() && rest.is_none() {
                let mapping = Mapping::private(size_of::<Rest>()).ok().map(mem::ManuallyDrop::new);
                *rest = mapping.and_then(|mapping| NonNull::new(mapping.as_ptr().cast()));
            }
            let mut places = [first].into_iter().chain(rest.iter_mut().flat_map(|rest| rest.as_mut()));
            let place = places.find(|place| place.handler.is_none());
            place.map(|place| *place = Signal { handler: Some(handler), info: info.cast::<Info>().read() }).is_some()
        }
    }

    /// Frees a list that has been taken from its thread.
    pub fn discard(self) {
        // SAFETY: `push` has mapped it, and nothing else refers to it.
        self.rest.map(|rest| unsafe { syscall(libc::SYS_munmap, [rest.addr().get(), size_of::<Rest>()]) });
    }

    fn get(&self, index: usize) -> Option<(Handler, Signal)> {
        // SAFETY: the mapping lasts until `discard`.
        let signal =
            index.checked_sub(1).map_or(Some(&self.first), |index| unsafe { self.rest?.as_ref() }.get(index))?;
        Some((signal.handler?, *signal))
    }

    /// Calls the handlers in order, each through `around`, which is told the signal and whether it restarts calls. Every
    /// signal must be blocked, and `mask` is the program's own. Returns that mask as the handlers have left it.
    pub fn deliver(self, mask: u64, around: impl Fn(c_int, bool, &mut dyn FnMut())) -> u64 {
        self.deliver_first((0..).map_while(|index| self.get(index)).count(), 0, mask, &around)
    }

    /// The signals wait on the stack, as the kernel's frames would, so a handler that jumps leaves no mapping behind. Nothing
    /// may overtake those that come `later`.
    fn deliver_first(
        &self,
        count: usize,
        later: u64,
        mask: u64,
        around: &impl Fn(c_int, bool, &mut dyn FnMut()),
    ) -> u64 {
        let Some((handler, signal)) = count.checked_sub(1).and_then(|last| self.get(last)) else {
            self.discard();
            return mask;
        };
        let number = signal.number();
        let mut mask = self.deliver_first(count - 1, later | bit(number), mask, around);
        let action = Action::of(number).unwrap_or_default();
        let own = if action.has(SA_NODEFER) { 0 } else { bit(number) };
        change_mask(SIG_SETMASK, mask | action.mask | own | later);
        around(number, action.has(SA_RESTART), &mut || mask = call(handler, signal.info, action, mask));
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
