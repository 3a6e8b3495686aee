//! Every way to install a signal handler. Redirection needs each one even where libc is not patched.

use std::ffi::c_int;
use std::ptr::{self, null, null_mut};

use libc::sighandler_t as Handler;
use tollfree_process::signals::{self, Action};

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
}

fn read(action: &libc::sigaction) -> Action {
    Action { handler: action.sa_sigaction, flags: action.sa_flags }
}

/// Returns whether the action has changed.
unsafe fn wrap(number: c_int, action: &mut libc::sigaction) -> bool {
    let wrapped = signals::wrap(number, read(action));
    wrapped.map(|new| (action.sa_sigaction, action.sa_flags) = (new.handler, new.flags)).is_some()
}

unsafe fn set_action(number: c_int, new: *const libc::sigaction, old: *mut libc::sigaction) -> c_int {
    let (unwrap, mut new) = (signals::unwrapper(number), new.as_ref().copied());
    new.as_mut().map(|action| wrap(number, action));
    let result = sigaction::real(number, new.as_ref().map_or(null(), ptr::from_ref), old);
    if let Some(old) = old.as_mut().filter(|_| result == 0) {
        Action { handler: old.sa_sigaction, flags: old.sa_flags } = unwrap(read(old));
    }
    result
}

/// Runs one of libc's older ways to set a handler, which returns the previous one.
unsafe fn set_handler(number: c_int, set: impl FnOnce() -> Handler) -> Handler {
    let (unwrap, handler, mut installed) = (signals::unwrapper(number), set(), std::mem::zeroed());
    // The next `sigaction` may be another library's, which keeps a handler of its own in the kernel.
    if handler != libc::SIG_ERR && sigaction::real(number, null(), &mut installed) == 0 && wrap(number, &mut installed)
    {
        sigaction::real(number, &installed, null_mut());
    }
    unwrap(Action { handler, flags: 0 }).handler
}
