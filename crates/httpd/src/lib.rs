//! A static HTTP/1.1 server, with four thread models around one request handler.
//!
//! ```text
//! models      who waits, and how: a fiber, a thread, a pool's worker or an event loop
//! connection  moves bytes between one socket and its session
//! http        bytes in, bytes out: parsing, conditions, ranges, responses
//! files       what a path names inside the folder, and a short-lived cache of that
//! reaper      time limits and graceful shutdown, for every model alike
//! progress    whether a client is slow or has stopped, from the queues that `sock_diag` shows
//! ```
//!
//! `docs/reference/serve.md` describes what a client sees.

// The fuzz target reaches inside.
#![cfg_attr(fuzzing, allow(missing_docs, clippy::new_without_default))]

mod clock;
mod config;
mod connection;
mod files;
mod http;
mod listen;
mod models;
mod progress;
mod reaper;
mod server;
mod socket;

pub use config::{Config, Model, Timeouts};
pub use server::{Server, Stopper};
#[cfg(fuzzing)]
pub use {
    files::Site,
    http::{Session, Step},
};
