//! Limits on waiting. They turn a hang into a failure, and are far too long to judge speed.

use std::sync::mpsc::{self, RecvTimeoutError, Sender};
use std::thread::{self, JoinHandle};
use std::time::{Duration, Instant};

const TIMEOUT: Duration = Duration::from_secs(120);

/// Acts if it is kept for too long.
pub struct Watchdog(Option<(Sender<()>, JoinHandle<()>)>);

impl Watchdog {
    /// `on_timeout` runs on another thread, and should break whatever the test may be blocked on.
    pub fn new(on_timeout: impl FnOnce() + Send + 'static) -> Self {
        let (sender, dropped) = mpsc::channel();
        let watcher = thread::spawn(move || {
            if dropped.recv_timeout(TIMEOUT) == Err(RecvTimeoutError::Timeout) {
                on_timeout();
            }
        });
        Self(Some((sender, watcher)))
    }

    /// Once this returns, `on_timeout` has either finished or will never run.
    pub fn cancel(&mut self) {
        if let Some((sender, watcher)) = self.0.take() {
            drop(sender);
            let _ = watcher.join();
        }
    }
}

impl Drop for Watchdog {
    fn drop(&mut self) {
        self.cancel();
    }
}

/// Waits for something that must happen.
#[track_caller]
pub fn eventually(what: &str, happened: impl FnMut() -> bool) {
    assert!(within(TIMEOUT, happened), "gave up waiting until {what}");
}

pub(super) fn within(limit: Duration, mut happened: impl FnMut() -> bool) -> bool {
    let start = Instant::now();
    while !happened() {
        if start.elapsed() > limit {
            return false;
        }
        thread::sleep(Duration::from_millis(5));
    }
    true
}
