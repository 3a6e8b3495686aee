//! Counters, switches and event rings that another process can reach.
//!
//! A process keeps each [`Page`] of them in a memfd that it holds open. A reader finds that file under `/proc/PID/fd`, so
//! the kernel decides who may look, the process takes no part, and nothing outlives it.
//!
//! A page holds only atomics, and all zeros is its starting state. Unless said otherwise every access is relaxed: a
//! counter orders nothing, and a reader may see a row in mid-change.

#![no_std]

#[cfg(feature = "std")]
extern crate std;

#[cfg(feature = "std")]
mod find;
#[cfg(feature = "std")]
pub mod group;
pub mod off;
pub mod own;
mod page;
mod reason;
pub mod recorder;
#[cfg(feature = "std")]
mod snapshot;
mod sockets;
#[cfg(feature = "std")]
pub mod spelling;
pub mod tap;
pub mod trace;
mod unpatched;

#[cfg(feature = "std")]
pub use find::Found;
pub use page::{Layout, Page};
pub use reason::Reason;
#[cfg(feature = "std")]
pub use snapshot::{Connection, Counts, Snapshot};
pub use sockets::{Counter, Record, Sockets, Sums, Switches};
pub use unpatched::Unpatched;
