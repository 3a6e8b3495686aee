//! Imports from other hosts, and connections to them. `stubs/remote.rs` takes its place without the feature `fabric`.

mod circuit;
pub mod import;
pub mod loan;
pub mod node;
