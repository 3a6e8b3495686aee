//! The process's settings, and the page through which an operator changes them.

#![allow(unsafe_code)] // It reads the auxiliary vector, and lets go of the page in a forked child.

use std::env;
use std::ffi::{CStr, OsStr};
use std::os::unix::ffi::{OsStrExt, OsStringExt};
use std::sync::LazyLock;
use std::sync::atomic::AtomicI32;
use std::sync::atomic::Ordering::Relaxed;

use tollfree_observe::{Sockets, own};
use tollfree_socket::settings::Settings;
use tollfree_sys::fork::{self, Handlers, Outcome, Stage};

/// The page's descriptor, if this crate made it. Relaxed: it orders nothing.
static PAGE_FILE: AtomicI32 = AtomicI32::new(-1);

/// What the environment says. It is read once, and from then on its `spin` holds for every wait.
pub fn settings() -> &'static Settings<'static> {
    static SETTINGS: LazyLock<Settings<'static>> = LazyLock::new(|| {
        // A setuid program's environment is its caller's.
        // SAFETY: it only reads the auxiliary vector.
        let trusted = unsafe { libc::getauxval(libc::AT_SECURE) } == 0;
        let variable = |name: &CStr| {
            Some(&*env::var_os(OsStr::from_bytes(name.to_bytes())).filter(|_| trusted)?.into_vec().leak())
        };
        let settings = Settings::from_variables(variable).unwrap_or_else(|invalid| {
            eprintln!("tollfree: sockets stay in the kernel: {invalid}");
            let mut settings = Settings::DEFAULT;
            settings.off = true;
            settings
        });
        own::set_initial_spin(settings.spin);
        settings
    });
    &SETTINGS
}

/// The page of counters and switches, which is made now if need be. A process that cannot make it goes without.
pub fn counters_page() -> Option<&'static Sockets> {
    own::page().or_else(|| {
        settings();
        fork::register_with_libc(Stage::Counters, &Handlers { before: || (), after: after_fork });
        if !own::has_tried() {
            own::create().into_iter().for_each(|file| PAGE_FILE.store(file.into_raw(), Relaxed));
            own::heed_lasting_switches(settings().rendezvous.path());
        }
        own::page()
    })
}

unsafe fn after_fork(outcome: Outcome) {
    if outcome == Outcome::Child {
        // SAFETY: the descriptor is this crate's, or -1. Streams let go of their rows before they next use them.
        unsafe {
            let _ = tollfree_sys::fd::close(PAGE_FILE.swap(-1, Relaxed));
            own::after_fork();
        }
    }
}
