//! Shared regions, the byte ring and the waiting policy.
//!
//! Nothing here sleeps, allocates or panics on what a peer wrote. Each type says what to wait for, and the caller
//! waits.
//!
//! The mapped sockets use [`region`], [`ring`], [`sleep`] and [`wait`]. The library's exports add the rest: an
//! [`offer`] hands a peer a [`link`], which carries [`record`]s, and a [`beacon`]; redirections go on a [`board`], which
//! a send follows to its [`landing`].

pub mod arch;
pub mod beacon;
pub mod board;
pub mod bulk;
pub mod clock;
pub mod landing;
pub mod link;
pub mod offer;
pub mod overflow;
pub mod pulse;
pub mod quota;
pub mod record;
pub mod region;
pub mod ring;
pub mod sleep;
pub mod text;
pub mod users;
pub mod wait;
pub mod window;

#[cfg(test)]
mod models;

// The unit tests are loom's models. Tests on real atomics are in `tests/`.
#[cfg(test)]
use loom::sync::atomic;
#[cfg(not(test))]
use std::sync::atomic;

/// Gives a value its own pair of cache lines, which is what the processor's prefetcher moves together.
#[derive(Debug, Default)]
#[repr(C, align(128))]
pub struct Line<T>(pub T);

impl<T> std::ops::Deref for Line<T> {
    type Target = T;

    fn deref(&self) -> &T {
        &self.0
    }
}
