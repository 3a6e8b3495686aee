//! One writer's frames, which any number of readers see where they lie.
//!
//! ```text
//!   the writer's host                                 another host
//!   Publisher -> region -> Subscriber
//!                  |  '--> Subscriber
//!                  '--> forwarder ==== frames ====> relay -> mirror -> Subscriber
//!                  '--- cursor thread <== cursors ====================' (each has one)
//! ```
//!
//! The frames are in a region that only the writer can write (`layout`). Each reader has a link to the writer, whose
//! word says how far it has got and whether it is looking at a frame. The link's end tells either side that the other
//! has gone.
//!
//! On another host, the first reader's process runs a **relay**, which publishes each frame again in a **mirror** with
//! the same numbers. If that process goes, the next reader starts another. The relay holds nobody back: each reader
//! reports to the writer itself, which therefore still has every frame that a new relay needs.
//!
//! A relay's process may also be stopped. So a mirror has a **pulse**, and readers who find that still move to the mirror of
//! the next **generation**, which one of them starts.

#![allow(unsafe_code)] // It hands out slices of shared memory.

pub mod layout;
pub mod publisher;
mod reader;
mod relay;
pub mod subscriber;
mod writer;
