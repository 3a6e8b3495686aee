//! Group commit: those who sync one open file at once share a sync.
//!
//! A sync covers only the writes before it began. So callers gather in a round while the last round's sync is under way.
//! The first of them to get the turn closes the round, and syncs for all of it.

use std::io;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Arc, Mutex, OnceLock};

use rustix::io::Errno;
use tollfree_fiber::sync::{Permit, Semaphore};
use tollfree_fiber::{self as fiber, lock};

use crate::client::others_ready;
use crate::io::is_interrupt;

pub struct SharedSync {
    gathering: Mutex<Option<Arc<Round>>>,
    turn: Semaphore,
}

#[derive(Default)]
struct Round {
    /// Relaxed: it changes only under the lock on `gathering`, which closing the round takes too.
    needs_metadata: AtomicBool,
    outcome: OnceLock<Result<(), Errno>>,
}

impl Default for SharedSync {
    fn default() -> Self {
        Self { gathering: Mutex::default(), turn: Semaphore::new(1) }
    }
}

impl SharedSync {
    /// Returns the outcome of a sync that began after this call did. `sync` is told whether to include the metadata.
    pub fn join(&self, needs_metadata: bool, sync: impl FnOnce(bool) -> io::Result<()>) -> io::Result<()> {
        fiber::interrupted()?;
        let mut gathering = lock(&self.gathering);
        let round = gathering.get_or_insert_default().clone();
        round.needs_metadata.fetch_or(needs_metadata, Relaxed);
        drop(gathering);
        let _turn = Permit::acquire(&self.turn)?;
        if let Some(&outcome) = round.outcome.get() {
            return Ok(outcome?);
        }
        if others_ready() {
            // Siblings whose writes ended in the same batch are about to ask.
            fiber::yield_now();
        }
        lock(&self.gathering).take_if(|gathering| Arc::ptr_eq(gathering, &round));
        let outcome = sync(round.needs_metadata.load(Relaxed));
        // After the caller's own interruption, the next of the round syncs.
        if !outcome.as_ref().is_err_and(is_interrupt) {
            let shared = outcome.as_ref().copied().map_err(|error| Errno::from_io_error(error).unwrap_or(Errno::IO));
            round.outcome.get_or_init(|| shared);
            // The kernel reports a failed write only once, and it may be that of somebody who is gathering.
            if shared.is_err() {
                lock(&self.gathering).take().inspect(|next| _ = next.outcome.set(shared));
            }
        }
        outcome
    }
}
