//! A group's checked settings, and the pools that its clients share.

use std::sync::Arc;

use crate::accept_queue::AcceptQueues;
use crate::polled::Poller;
use crate::pool::{CallSet, Pool};
use crate::threads::Threads;
use crate::wait::Wait;

/// What the clients share of a pool.
pub enum SharedPool {
    Poller(Poller),
    Threads(Arc<Threads>, Pool),
}

/// A group's checked settings, as a client needs them.
pub struct Layout {
    pub stack_size: usize,
    pub try_uring: bool,
    pub inline_wait: Wait,
    pub pools: Vec<(SharedPool, Wait)>,
    /// For each set, its index in `pools`, unless it stays with the client.
    pub routes: [Option<usize>; CallSet::ALL.len()],
    pub accept_queues: Option<Arc<AcceptQueues>>,
}
