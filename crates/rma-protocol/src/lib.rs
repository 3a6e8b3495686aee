//! What an exporter and its peers share: the protocol beneath regions, streams and calls.
//!
//! An [`offer`] hands a peer a [`link`], which carries [`record`]s, and the exporter's [`liveness`] word. An importer
//! also gets a region's file, which it maps as a [`region_view`]. The file starts with the [`posted`] receives, which a
//! [`put`] follows to where its bytes belong.
//!
//! A peer is another process on this host, or the fabric acting for one on another host. Nothing here sleeps, or panics
//! on what a peer wrote. Each type says what to wait for, and the caller waits.

pub mod hang_up;
pub mod link;
pub mod liveness;
#[cfg(test)]
mod models;
pub mod offer;
pub mod overflow;
pub mod posted;
pub mod put;
pub mod record;
pub mod region_view;
mod seqlock;
pub mod update;

// The unit tests are loom's models. `tollfree`'s tests run the protocol on real atomics.
#[cfg(test)]
use loom::sync::atomic;
#[cfg(not(test))]
use std::sync::atomic;
