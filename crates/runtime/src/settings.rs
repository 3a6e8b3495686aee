//! The process's settings, and the one rule for when a wait may spin.

#![allow(unsafe_code)] // `getauxval`.

use std::env;
use std::ffi::{CStr, OsStr};
use std::os::unix::ffi::{OsStrExt, OsStringExt};
use std::sync::{LazyLock, OnceLock};

use tollfree_mem::quota;
use tollfree_mem::wait::Peer;
use tollfree_socket::settings::Settings;

static SPIN_SWITCH: OnceLock<fn() -> bool> = OnceLock::new();

/// What the environment says. It is read once.
pub fn settings() -> &'static Settings<'static> {
    static SETTINGS: LazyLock<Settings<'static>> = LazyLock::new(|| {
        // A setuid program's environment is its caller's.
        // SAFETY: it only reads the auxiliary vector.
        let trusted = unsafe { libc::getauxval(libc::AT_SECURE) } == 0;
        let variable = |name: &CStr| {
            Some(&*env::var_os(OsStr::from_bytes(name.to_bytes())).filter(|_| trusted)?.into_vec().leak())
        };
        Settings::from_variables(variable).unwrap_or_else(|invalid| {
            eprintln!("tollfree: sockets stay in the kernel: {invalid}");
            let mut settings = Settings::DEFAULT;
            settings.off = true;
            settings
        })
    });
    &SETTINGS
}

/// Has [`may_spin`] follow the operator's switch, once the process has one, in place of the environment.
pub fn follow_spin_switch(switch: fn() -> bool) {
    SPIN_SWITCH.get_or_init(|| switch);
}

/// Whether a wait for this peer may spin or yield before it sleeps. Yielding to a peer on this CPU costs no quota.
#[inline]
pub fn may_spin(peer: Peer) -> bool {
    SPIN_SWITCH.get().map_or_else(|| settings().spin, |switch| switch()) && (peer == Peer::Here || !quota::is_small())
}
