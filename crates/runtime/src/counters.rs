//! What a group has done, counted by each client and readable from any thread.

use std::fmt;
use std::sync::atomic::{AtomicU64, Ordering};
use std::sync::{Arc, Mutex};

use tollfree_fiber::lock;
use tollfree_sys::CachePadded;

/// A group's counts, summed over its clients. They can be read while it runs, and afterwards.
#[derive(Clone)]
pub struct Counters(Arc<Mutex<Vec<ClientCounts>>>);

impl Counters {
    pub(crate) fn new() -> Self {
        Self(Arc::default())
    }

    /// How many calls its fibers have made that could wait: those of `net` and `fs` that move data, open, connect or
    /// accept.
    pub fn calls(&self) -> u64 {
        self.sum(|counts| &counts.calls)
    }

    /// How many times the kernel was entered to make those calls and to wait.
    pub fn crossings(&self) -> u64 {
        self.sum(|counts| &counts.syscalls)
    }

    fn sum(&self, pick: impl Fn(&Counts) -> &AtomicU64) -> u64 {
        // Relaxed: a count orders nothing.
        lock(&self.0).iter().map(|counts| pick(&counts.0).load(Ordering::Relaxed)).sum()
    }

    pub(crate) fn add_client(&self) -> ClientCounts {
        let counts = ClientCounts(Arc::default());
        lock(&self.0).push(counts.clone());
        counts
    }
}

impl fmt::Debug for Counters {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Counters").field("calls", &self.calls()).field("crossings", &self.crossings()).finish()
    }
}

#[derive(Default)]
struct Counts {
    calls: AtomicU64,
    syscalls: AtomicU64,
}

/// One client's counts. Only that client writes them.
#[derive(Clone)]
pub(crate) struct ClientCounts(Arc<CachePadded<Counts>>);

impl ClientCounts {
    #[inline]
    pub fn calls(&self) -> u64 {
        // Relaxed: the caller is the one writer.
        self.0.calls.load(Ordering::Relaxed)
    }

    #[inline]
    pub fn syscalls(&self) -> u64 {
        // Relaxed: as above.
        self.0.syscalls.load(Ordering::Relaxed)
    }

    #[inline(always)]
    pub fn count_call(&self) {
        bump(&self.0.calls);
    }

    #[inline(always)]
    pub fn count_syscall(&self) {
        bump(&self.0.syscalls);
    }
}

#[inline(always)]
fn bump(count: &AtomicU64) {
    // Relaxed: a count orders nothing, and with one writer it needs no locked instruction.
    count.store(count.load(Ordering::Relaxed) + 1, Ordering::Relaxed);
}
