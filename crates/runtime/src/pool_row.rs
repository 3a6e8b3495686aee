//! A worker pool's row in its group's page.

use std::io;
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;

use rustix::thread::{gettid, sched_setaffinity};
use tollfree_observe::Page;
use tollfree_observe::group::{self, Group};

use crate::pool::pin;

/// The settings of a pool of workers, as an operator may have changed them.
pub struct PoolRow {
    page: Arc<Page<Group>>,
    pool: usize,
}

impl PoolRow {
    /// The row with index `pool`.
    pub fn new(page: Arc<Page<Group>>, pool: usize) -> Self {
        Self { page, pool }
    }

    pub fn row(&self) -> &group::Pool {
        &self.page.pools[self.pool]
    }

    /// Gives the calling worker its CPUs and priority again, unless the page's count of changes is still `seen`.
    pub fn follow(&self, seen: &mut u32) {
        let changes = self.page.changes();
        if *seen == changes {
            return;
        }
        *seen = changes;
        let row = self.row();
        // Relaxed, here and below: `changes` has ordered the settings, and a refusal orders nothing.
        let cpus = row.cpus();
        let placed = if cpus.is_empty() { unpin() } else { pin(&cpus) };
        let niced = rustix::process::setpriority_process(Some(gettid()), row.nice.load(Relaxed));
        let refusal = placed.and(niced.map_err(io::Error::from)).err();
        row.refusal.store(refusal.map_or(0, |error| error.raw_os_error().unwrap_or(libc::EINVAL)), Relaxed);
    }
}

/// Gives the calling thread the CPUs of the process's main thread.
fn unpin() -> io::Result<()> {
    let cpus = rustix::thread::sched_getaffinity(Some(rustix::process::getpid()))?;
    Ok(sched_setaffinity(None, &cpus)?)
}
