//! Counters, switches and event rings that another process can reach.
//!
//! A process keeps each [`Page`] of them in a memfd that it holds open. A reader finds that file under `/proc/PID/fd`, so
//! the kernel decides who may look, the process takes no part, and nothing outlives it.
//!
//! A page holds only atomics, and all zeros is its starting state. Unless said otherwise every access is relaxed: a
//! counter orders nothing, and a reader may see a row in mid-change.

pub mod group;
mod page;
mod reason;
mod snapshot;
mod sockets;
pub mod spelling;
pub mod trace;
mod unpatched;

pub use page::{Found, Layout, Page};
pub use reason::Reason;
pub use snapshot::{Connection, Counts, Snapshot};
pub use sockets::{Counter, Record, Sockets, Switches};
pub use unpatched::Unpatched;
