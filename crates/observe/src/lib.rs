//! Counters that another process can read.
//!
//! A process keeps its counters in a memfd that it holds open. A reader finds that file under `/proc/PID/fd`, so the
//! kernel decides who may look, the process takes no part, and nothing outlives it.

mod layout;
mod page;
mod reason;
mod snapshot;

pub use layout::{Counter, Record};
pub use page::Page;
pub use reason::Reason;
pub use snapshot::{Connection, Counts, Snapshot};
