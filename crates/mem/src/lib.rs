//! Shared regions, the byte ring and the waiting policy.
//!
//! Nothing here sleeps, allocates or panics on what a peer wrote. Each type says what to wait for, and the caller
//! waits.
//!
//! The mapped sockets use [`region`], [`ring`], [`sleep`] and [`wait`].

pub mod sleep;
pub mod wait;

use std::sync::atomic;

pub use tollfree_shm::{bulk, ring, window};
pub use tollfree_sys::{CachePadded as Line, arch, clock, quota, text, unix as users};

/// Mappings.
pub mod region {
    pub use tollfree_shm::mapping::Mapping as Region;
    pub use tollfree_sys::arch::MAX_PAGE_SIZE as PAGE;
}
