//! Reports a client that one fiber has held for seconds.
//!
//! Under redirection that is easy to bring about unawares: a library parks while it holds a lock, and a sibling then
//! blocks the thread on that lock. Nothing on that thread can notice, so another thread watches it.

use std::sync::Arc;
use std::sync::mpsc::{self, RecvTimeoutError, Sender};
use std::thread;
use std::time::Duration;

use tollfree_observe::Page;
use tollfree_observe::group::Group;

/// How many seconds make a stall.
const STALL: u32 = 5;

/// Starts the watching thread, which ends when the result is dropped.
pub(crate) fn watch(page: Arc<Page<Group>>, index: usize) -> Sender<()> {
    let (stop, dropped) = mpsc::channel();
    let _ = thread::Builder::new().name("tollfree-stalls".into()).spawn(move || {
        let mut seen = 0;
        let mut seconds = 0;
        while dropped.recv_timeout(Duration::from_secs(1)) == Err(RecvTimeoutError::Timeout) {
            let Some(row) = page.clients().get(index) else { return };
            let round = row.rounds.get();
            // The count is odd while fibers have their turns.
            seconds = if round == seen && round % 2 == 1 { seconds + 1 } else { 0 };
            seen = round;
            if seconds == STALL {
                let name = page.name.get();
                let thread = row.thread.get();
                eprintln!(
                    "tollfree: client {index} of group {name:?} (thread {thread}) has stalled: one fiber has held it for \
                    {STALL} s. It may be waiting for a lock that a parked sibling holds, or in a call that is not redirected."
                );
            }
        }
    });
    stop
}
