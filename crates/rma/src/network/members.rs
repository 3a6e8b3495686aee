//! The nodes of this process's job, as far as it has learnt of them.

use std::net::SocketAddr;
use std::sync::{Mutex, OnceLock};

use tollfree_fabric::{Claim, SessionError};
use tollfree_fiber::lock;

use crate::rank::{self, MAX_NUMBERS, Rank};

/// Node 0's address, from the first attempt to join.
pub static ROOT: OnceLock<SocketAddr> = OnceLock::new();
/// Every node's, once all have joined.
pub static JOINED: OnceLock<Vec<SocketAddr>> = OnceLock::new();
/// The last node that the handshake turned away while it was joining, and why.
pub static REFUSED: Mutex<Option<(usize, &str)>> = Mutex::new(None);

pub const OTHER_SECRET: &str = "it has another TOLLFREE_SECRET";

/// Whether this process knows `address` as that of a node of its own job.
pub fn has_node_at(address: SocketAddr) -> bool {
    ROOT.get() == Some(&address) || JOINED.get().is_some_and(|all| all.contains(&address))
}

pub fn own_claim() -> Claim {
    let is_joining = ROOT.get().is_some() && JOINED.get().is_none() && !rank::is_spawned();
    Rank::own().map_or_else(Claim::default, |rank| Claim { job: rank.key, node: rank.node as u32, is_joining })
}

/// The node of this job that a peer claims to be.
pub fn node_of(claim: Claim) -> Option<usize> {
    Rank::own().filter(|rank| rank.key == claim.job).map(|_| claim.node as usize).filter(|&node| node < MAX_NUMBERS)
}

pub fn on_refusal(claim: Claim, cause: SessionError) {
    if claim.is_joining {
        let why = if cause == SessionError::Job { "it has another TOLLFREE_JOB" } else { OTHER_SECRET };
        *lock(&REFUSED) = Some((claim.node as usize, why));
    }
}
