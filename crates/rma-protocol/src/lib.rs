//! What an exporter and its peers share.

pub mod beacon;
pub mod board;
pub mod landing;
pub mod link;
#[cfg(test)]
mod models;
pub mod offer;
pub mod overflow;
pub mod pulse;
pub mod record;
pub mod region_view;
mod seqlock;

// The unit tests are loom's models. `tollfree`'s tests run the protocol on real atomics.
#[cfg(test)]
use loom::sync::atomic;
#[cfg(not(test))]
use std::sync::atomic;
