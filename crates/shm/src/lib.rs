//! Shared mappings, the ring, the two-way channel and the wait loop.
//!
//! A [`ring`] carries bytes one way. A [`channel`] is two of them in one [`mapping`], with a doorbell. Whoever finds a
//! ring empty or full goes through the one loop in [`wait`], which spins and then announces a [`sleep`]. A thread that
//! waits for many rings keeps them in a [`hot_set`].
//!
//! Nothing here uses the heap, or panics on what a peer wrote.

#![no_std]

#[cfg(test)]
extern crate std;

pub mod array;
pub mod boxed;
pub mod bulk;
pub mod channel;
pub mod hot_set;
pub mod mapping;
#[cfg(test)]
mod models;
pub mod policy;
pub mod relatives;
pub mod ring;
pub mod sleep;
pub mod wait;
pub mod window;

// The unit tests are loom's models. Tests on real atomics are in `tests/`.
#[cfg(not(any(test, loom)))]
pub use core::sync::atomic;
#[cfg(any(test, loom))]
pub use loom::sync::atomic;
