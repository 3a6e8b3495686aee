//! Turns Ctrl-C into an error from the next wait, so that servers and files are released as on any other failure.
#![expect(unsafe_code, reason = "installs a signal handler")]

use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::time::{Duration, Instant};

use anyhow::{Result, ensure};

/// Both the store in `note` and the load in `check` are relaxed: the flag publishes nothing else.
static INTERRUPTED: AtomicBool = AtomicBool::new(false);

/// The longest sleep between two looks at the flag. Each look disturbs the run a little.
pub const CHECK_INTERVAL: Duration = Duration::from_millis(200);

pub fn install() {
    extern "C" fn note(_signal: libc::c_int) {
        INTERRUPTED.store(true, Relaxed);
    }
    for signal in [libc::SIGINT, libc::SIGTERM, libc::SIGHUP] {
        // SAFETY: the handler only stores to an atomic.
        unsafe { libc::signal(signal, note as *const () as libc::sighandler_t) };
    }
}

pub fn check() -> Result<()> {
    ensure!(!INTERRUPTED.load(Relaxed), "interrupted");
    Ok(())
}

/// Sleeps, unless interrupted.
pub fn pause(time: Duration) -> Result<()> {
    let end = Instant::now() + time;
    while let Some(left) = end.checked_duration_since(Instant::now()) {
        check()?;
        std::thread::sleep(left.min(CHECK_INTERVAL));
    }
    Ok(())
}

/// Polls until `done` says so, for at most half a minute.
pub fn wait_until(what: &str, mut done: impl FnMut() -> Result<bool>) -> Result<()> {
    let start = Instant::now();
    while !done()? {
        ensure!(start.elapsed() < Duration::from_secs(30), "timed out waiting for {what}");
        pause(Duration::from_millis(10))?;
    }
    Ok(())
}
