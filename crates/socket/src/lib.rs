//! One connection: discovery, promotion, send, receive, readiness and hand-over.
//!
//! The program keeps its real socket throughout. Beside it, a busy connection gains a [channel](tollfree_shm::channel).
//! Start with [`state`] for a connection's life, [`order`] for the order of its bytes, and [`send`] and [`recv`] for
//! one call. [`gateway`] has what differs between hosts.
//!
//! A front end keeps a [`Shared`] and a [`Holder`] for each socket under a lock, and uses them as a [`Connection`]. It
//! supplies the process around them as an [`Env`], and the calling thread as a [`Caller`]. Nothing here uses the heap or
//! libc, so it can run inside any program, in a signal handler, or in a `vfork` child.

#![no_std]

#[cfg(test)]
extern crate std;

mod ancillary;
mod budget;
pub mod buffers;
mod bypass;
mod call;
pub mod carrier;
mod connection;
mod demote;
mod discovery;
pub mod doorbell;
mod env;
pub mod export;
mod fill;
mod forecast;
pub mod gateway;
mod gather;
pub mod handshake;
mod hello;
mod holders;
mod internal_fds;
pub mod kind;
pub mod layout;
mod liveness;
pub mod locker;
pub mod marks;
#[cfg(all(test, loom))]
mod models;
pub mod options;
pub mod order;
mod promote;
mod readiness;
pub mod recv;
pub mod relay;
mod remote;
pub mod rendezvous;
mod resend;
mod sampling;
pub mod send;
pub mod settings;
mod sharing;
pub mod stamps;
pub mod state;
mod stranger;
mod trim;
mod wake;

pub use call::{Caller, Guard, InFlight, POLL_INTERVAL, RECHECK_INTERVAL, Report, Signals, ThreadState, WaitRequest};
pub use connection::{Connection, Holder, Pinned};
pub use discovery::diag::Queues;
pub use env::Env;
pub use liveness::LIVENESS_TTL;
pub use resend::RESEND_TIMEOUT;
pub use sharing::Family;
pub use state::{Direction, Phase, Role, Shared};
pub use trim::TRIM_AFTER;
