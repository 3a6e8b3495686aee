//! The registration cache's counts.

use crate::network::process;

/// What this process's registration cache has done so far.
///
/// A transfer of 256 KiB or more to or from another host uses the program's own buffer, which must be registered with
/// the network first. Registrations are kept up to `TOLLFREE_MAX_REGISTERED`, and dropped when their memory is freed.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Registrations {
    hits: u64,
    misses: u64,
    evictions: u64,
    bytes: u64,
}

impl Registrations {
    /// Takes the counts. They are zero in a process that has not used the network.
    pub fn now() -> Self {
        let [hits, misses, evictions, bytes] = process::cache_counts();
        Self { hits, misses, evictions, bytes }
    }

    /// How many transfers found their buffer registered.
    pub fn hits(&self) -> u64 {
        self.hits
    }

    /// How many did not.
    pub fn misses(&self) -> u64 {
        self.misses
    }

    /// How many registrations were dropped to make room for another.
    pub fn evictions(&self) -> u64 {
        self.evictions
    }

    /// How many bytes are registered, in whole pages.
    pub fn bytes(&self) -> u64 {
        self.bytes
    }
}
