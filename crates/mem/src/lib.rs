//! Shared regions, the byte ring and the waiting policy.
//!
//! Nothing here sleeps, allocates or panics on what a peer wrote. Each type says what to wait for, and the caller
//! waits.
//!
//! The mapped sockets use [`region`], [`ring`], [`sleep`] and [`wait`]. The library's exports add the rest: an
//! [`offer`] hands a peer a [`link`], which carries [`record`]s, and a [`beacon`]; redirections go on a [`board`], which
//! a send follows to its [`landing`].

pub mod beacon;
pub mod board;
pub mod landing;
pub mod link;
pub mod offer;
pub mod overflow;
pub mod pulse;
pub mod record;
pub mod sleep;
pub mod wait;

#[cfg(test)]
mod models;

// The unit tests are loom's models. Tests on real atomics are in `tests/`.
#[cfg(test)]
use loom::sync::atomic;
#[cfg(not(test))]
use std::sync::atomic;

pub use tollfree_shm::{bulk, ring, window};
pub use tollfree_sys::{CachePadded as Line, arch, clock, quota, text, unix as users};

/// Mappings.
pub mod region {
    pub use tollfree_shm::mapping::Mapping as Region;
    pub use tollfree_sys::arch::MAX_PAGE_SIZE as PAGE;
}
