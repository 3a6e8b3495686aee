//! The addresses of this process's job, as far as it has learnt them.

use std::net::SocketAddr;
use std::sync::OnceLock;

/// Node 0's, from the first attempt to join.
pub static ROOT: OnceLock<SocketAddr> = OnceLock::new();
/// Every node's, once all have joined.
pub static JOINED: OnceLock<Vec<SocketAddr>> = OnceLock::new();

/// Whether this process knows `address` as that of a node of its own job.
pub fn has_node_at(address: SocketAddr) -> bool {
    ROOT.get() == Some(&address) || JOINED.get().is_some_and(|all| all.contains(&address))
}
