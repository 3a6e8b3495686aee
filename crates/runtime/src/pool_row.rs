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

    /// Gives the calling worker its CPUs and priority again, if anything has changed since it `saw` the page.
    pub fn follow(&self, saw: &mut u32) {
        let (changes, row) = (self.page.changes(), self.row());
        if std::mem::replace(saw, changes) == changes {
            return;
        }
        let cpus = row.cpus();
        let placed = if cpus.is_empty() { unpin() } else { pin(&cpus) };
        let niced = rustix::process::setpriority_process(Some(gettid()), row.nice.load(Relaxed));
        let refusal = placed.and(niced.map_err(io::Error::from)).err();
        row.refusal.store(refusal.map_or(0, |error| error.raw_os_error().unwrap_or(libc::EINVAL)), Relaxed);
    }
}

/// Gives the calling thread the CPUs of the process's first.
fn unpin() -> io::Result<()> {
    let cpus = rustix::thread::sched_getaffinity(Some(rustix::process::getpid()))?;
    Ok(sched_setaffinity(None, &cpus)?)
}
