//! Every way to install a signal handler. Redirection needs each one even where libc is not patched.

use std::ffi::c_int;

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

unsafe fn set_action(number: c_int, new: *const libc::sigaction, old: *mut libc::sigaction) -> c_int {
    let read = |action: &libc::sigaction| Action { handler: action.sa_sigaction, flags: action.sa_flags };
    let write =
        |action: &mut libc::sigaction, new: Action| (action.sa_sigaction, action.sa_flags) = (new.handler, new.flags);
    let (unwrap, mut new) = (signals::unwrapper(number), new.as_ref().copied());
    if let Some(action) = &mut new {
        signals::wrap(number, read(action)).inspect(|&wrapped| write(action, wrapped));
    }
    let result = sigaction::real(number, new.as_ref().map_or(std::ptr::null(), std::ptr::from_ref), old);
    if let Some(old) = old.as_mut().filter(|_| result == 0) {
        write(old, unwrap(read(old)));
    }
    result
}

/// Runs one of libc's older ways to set a handler, which returns the previous one.
fn set_handler(number: c_int, set: impl FnOnce() -> Handler) -> Handler {
    let (unwrap, handler) = (signals::unwrapper(number), set());
    if handler != libc::SIG_ERR {
        signals::wrap_installed(number);
    }
    unwrap(Action { handler, flags: 0 }).handler
}
