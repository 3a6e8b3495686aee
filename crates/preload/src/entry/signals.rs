//! Every way to install a signal handler. Redirection needs each one even where libc is not patched.

use std::ffi::c_int;

use libc::sighandler_t as Handler;

use crate::signals::{set_action, set_handler};

entries! {
    #[patched]
    fn sigaction(number: c_int, new: *const libc::sigaction, old: *mut libc::sigaction) -> c_int =>
        set_action(sigaction::real, number, new, old);
    fn __sigaction(number: c_int, new: *const libc::sigaction, old: *mut libc::sigaction) -> c_int =>
        sigaction(number, new, old);
    fn signal(number: c_int, handler: Handler) -> Handler => set_handler(sigaction::real, number, || real!());
    fn bsd_signal(number: c_int, handler: Handler) -> Handler => set_handler(sigaction::real, number, || real!());
    fn ssignal(number: c_int, handler: Handler) -> Handler => set_handler(sigaction::real, number, || real!());
    fn sysv_signal(number: c_int, handler: Handler) -> Handler => set_handler(sigaction::real, number, || real!());
    fn __sysv_signal(number: c_int, handler: Handler) -> Handler => set_handler(sigaction::real, number, || real!());
    fn sigset(number: c_int, handler: Handler) -> Handler => set_handler(sigaction::real, number, || real!());
    fn siginterrupt(number: c_int, interrupt: c_int) -> c_int =>
        set_handler(sigaction::real, number, || real!() as Handler) as c_int;
}
