//! This process's place on the network: its settings, its one fabric, and its names as other hosts see them.
//!
//! `stubs/network.rs` takes its place without the feature `fabric`.

pub mod directory;
pub mod members;
pub mod names;
pub mod poller;
pub mod process;
pub mod settings;
