//! Every way to install a signal handler, or to leave one without returning. Redirection needs the first kind even
//! where libc is not patched.

use std::ffi::{c_int, c_void};
use std::mem;
use std::ptr::{self, null, null_mut};

use libc::sighandler_t as Handler;
use tollfree_process::signals::{self, Action};
use tollfree_sys::detour;

use crate::cleanup::{self, has_interrupted_call};
use crate::next::{EntryPoint, Next, Reach};

entries! {
    #[patched]
    fn sigaction(number: c_int, new: *const libc::sigaction, old: *mut libc::sigaction) -> c_int =>
        set_action(number, new, old);
    fn __sigaction(number: c_int, new: *const libc::sigaction, old: *mut libc::sigaction) -> c_int =>
        sigaction(number, new, old);
    fn signal(number: c_int, handler: Handler) -> Handler => set_handler(number, || real!());
    fn bsd_signal(number: c_int, handler: Handler) -> Handler => set_handler(number, || real!());
    fn ssignal(number: c_int, handler: Handler) -> Handler => set_handler(number, || real!());
    fn sysv_signal(number: c_int, handler: Handler) -> Handler => set_handler(number, || real!());
    fn __sysv_signal(number: c_int, handler: Handler) -> Handler => set_handler(number, || real!());
    fn sigset(number: c_int, handler: Handler) -> Handler => set_handler(number, || real!());
    fn siginterrupt(number: c_int, interrupt: c_int) -> c_int =>
        set_handler(number, || real!() as Handler) as c_int;

    fn longjmp(buffer: *const c_void, value: c_int) -> (), else before_jump(buffer);
    fn _longjmp(buffer: *const c_void, value: c_int) -> (), else before_jump(buffer);
    fn siglongjmp(buffer: *const c_void, value: c_int) -> (), else before_jump(buffer);
    fn __longjmp_chk(buffer: *const c_void, value: c_int) -> (), else before_jump(buffer);
    fn setcontext(next: *const c_void) -> c_int, when has_interrupted_call() => cleanup::suspend(|| real!());
}

static SWAPCONTEXT: Next = Next::new("swapcontext\0");
// A saved context may be resumed more than once, by when a wrapper's frame would have been overwritten.
detour!(
    #[unsafe(no_mangle)]
    swapcontext,
    prepare_swap
);

/// The entry points that `entries!` cannot define.
pub const DETOURS: &[EntryPoint] = &[EntryPoint::new(&SWAPCONTEXT, Reach::Exported, null())];

extern "C" fn prepare_swap() -> *mut c_void {
    type Swap = unsafe extern "C-unwind" fn(*mut c_void, *const c_void) -> c_int;
    unsafe extern "C-unwind" fn suspending(save: *mut c_void, next: *const c_void) -> c_int {
        cleanup::suspend(|| mem::transmute::<*mut c_void, Swap>(SWAPCONTEXT.address())(save, next))
    }
    if has_interrupted_call() { suspending as *mut c_void } else { SWAPCONTEXT.address() }
}

#[inline(always)]
unsafe fn before_jump(buffer: *const c_void) {
    if has_interrupted_call() {
        cleanup::before_jump(buffer);
    }
}

fn read(action: &libc::sigaction) -> Action {
    let restorer = action.sa_restorer.map_or(0, |restorer| restorer as usize);
    Action { handler: action.sa_sigaction, flags: (action.sa_flags as u32).into(), restorer, mask: 0 }
}

/// Changes all but the mask, which the trampoline leaves alone.
fn write(action: &mut libc::sigaction, new: Action) {
    (action.sa_sigaction, action.sa_flags) = (new.handler, new.flags as c_int);
    action.sa_restorer = action.sa_restorer.filter(|_| new.restorer != 0);
}

/// Returns whether the action has changed.
unsafe fn wrap(number: c_int, action: &mut libc::sigaction) -> bool {
    signals::wrap(number, read(action)).map(|new| write(action, new)).is_some()
}

unsafe fn set_action(number: c_int, new: *const libc::sigaction, old: *mut libc::sigaction) -> c_int {
    let (mut new, mut previous) = (new.as_ref().copied(), mem::zeroed());
    let result = signals::changing(number, || {
        let unwrap = signals::unwrapper(number);
        new.as_mut().map(|action| wrap(number, action));
        let result = sigaction::real(number, new.as_ref().map_or(null(), ptr::from_ref), &mut previous);
        let unwrapped = unwrap(read(&previous));
        write(&mut previous, unwrapped);
        result
    });
    if result == 0 && !old.is_null() {
        old.write(previous);
    }
    result
}

/// Runs one of libc's older ways to set a handler, which returns the previous one.
unsafe fn set_handler(number: c_int, set: impl FnOnce() -> Handler) -> Handler {
    let (unwrap, handler, mut installed) = (signals::unwrapper(number), set(), mem::zeroed());
    // The next `sigaction` may be another library's, which keeps a handler of its own in the kernel.
    signals::changing(number, || {
        if handler != libc::SIG_ERR
            && sigaction::real(number, null(), &mut installed) == 0
            && wrap(number, &mut installed)
        {
            sigaction::real(number, &installed, null_mut());
        }
    });
    unwrap(Action { handler, ..Action::default() }).handler
}
