//! The gateway: one process on each host, which carries the rings of many TCP connections to other hosts in shared messages.
//!
//! ```text
//!   callers ---- requests ----> pairing ---- a channel at each host ----> circuits <---- updates ----> links ---- server
//!   (programs on this host)     (with `trial`: when it gains)             (a mirror each)             (one for each peer)
//! ```
//!
//! A **link** leads to one peer's gateway. A **circuit** is one connection's channel, and the [`Mirror`] that copies it over
//! a link. [`tollfree_socket::gateway`] has the protocol that keeps the bytes in order, and what a program does.
//!
//! One thread does everything, and never waits for a program or a peer. Only `server` knows of libfabric.
//!
//! [`Mirror`]: tollfree_socket::gateway::mirror::Mirror

// Without libfabric's headers, nothing but `status` can run.
#![cfg_attr(not(has_fabric), allow(dead_code))]

mod callers;
mod circuit;
mod config;
pub mod frame;
mod gateway;
mod inbound;
mod link;
mod pairing;
#[cfg(has_fabric)]
mod server;
pub mod status;
mod trial;
mod upkeep;

pub use config::{Config, Control, Notice};
pub use gateway::Gateway;
#[cfg(has_fabric)]
pub use server::serve;
pub use trial::{LONGEST_WRITE, QUORUM};

/// Fails, since this build has no libfabric.
#[cfg(not(has_fabric))]
pub fn serve(_: Config, _: &[u8], _: &mut impl Control) -> std::io::Result<()> {
    let message = "this build has no gateway, which needs libfabric: install the .deb, or build tollfree where libfabric's \
        headers are (on Debian: apt install libfabric-dev) and not as a static program";
    Err(std::io::Error::new(std::io::ErrorKind::Unsupported, message))
}
