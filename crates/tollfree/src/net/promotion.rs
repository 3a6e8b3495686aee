//! What all of this process's mapped sockets share: the settings, the switches and the counters.

use std::env;
use std::ffi::{CStr, OsStr};
use std::os::fd::OwnedFd;
use std::os::unix::ffi::{OsStrExt, OsStringExt};
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::{LazyLock, Mutex, PoisonError};

use slab::Slab;
use tollfree_observe::{Page, Record, Sockets, Switches};
use tollfree_stream::settings::Settings;

static WANTED: AtomicBool = AtomicBool::new(true);

/// Sets whether the streams that are connected or accepted from now on may move to shared memory. By default they may.
///
/// A busy stream moves there if its peer is on this host and is either a stream of this crate or a program under
/// `tollfree run`. The variables that `tollfree run` reads apply here too, and `TOLLFREE_OFF=1` overrides this.
pub fn set_promotion(allowed: bool) {
    // Relaxed, here and below: it orders nothing.
    WANTED.store(allowed, Relaxed);
}

pub(crate) fn is_allowed() -> bool {
    WANTED.load(Relaxed) && !settings().off
}

pub(crate) fn settings() -> &'static Settings<'static> {
    static SETTINGS: LazyLock<Settings<'static>> = LazyLock::new(|| {
        // A setuid program's environment is its caller's.
        let trusted = rustix::process::getuid() == rustix::process::geteuid()
            && rustix::process::getgid() == rustix::process::getegid();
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

/// A process that cannot make the page goes without.
static PAGE: LazyLock<Option<(&'static Sockets, OwnedFd)>> = LazyLock::new(|| {
    let (page, file) = Page::<Sockets>::create().ok()?;
    page.switches.set_spin(settings().spin);
    Some((page.leak(), file))
});
static ROWS: Mutex<Slab<()>> = Mutex::new(Slab::new());

#[inline]
pub(crate) fn page() -> Option<&'static Sockets> {
    PAGE.as_ref().map(|&(page, _)| page)
}

#[inline]
pub(crate) fn switches() -> &'static Switches {
    static UNREACHABLE: Switches = Switches::new();
    page().map_or(&UNREACHABLE, |page| &page.switches)
}

/// A connection's row of counters, until it is dropped.
pub(crate) struct Row(usize);

impl Row {
    pub fn new() -> Self {
        Self(ROWS.lock().unwrap_or_else(PoisonError::into_inner).insert(()))
    }

    pub fn record(&self) -> Option<&'static Record> {
        page()?.record(self.0)
    }
}

impl Drop for Row {
    fn drop(&mut self) {
        let mut rows = ROWS.lock().unwrap_or_else(PoisonError::into_inner);
        page().zip(self.record()).map(|(page, record)| page.retire(record));
        rows.remove(self.0);
    }
}
