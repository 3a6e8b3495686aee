//! A group's checked settings, and the pools that its clients share.

use std::sync::Arc;
use std::{env, io};

use crate::accept_queue::AcceptQueues;
use crate::error::invalid;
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

impl Layout {
    /// Tells the workers to end.
    pub fn close_workers(&self) {
        for (shared, _) in &self.pools {
            if let SharedPool::Threads(threads, _) = shared {
                threads.close();
            }
        }
    }
}

pub fn may_try_uring() -> io::Result<bool> {
    let choice = env::var_os("TOLLFREE_BACKEND").unwrap_or_default();
    match choice.to_string_lossy().trim().to_ascii_lowercase().as_str() {
        "" | "auto" => Ok(true),
        "epoll" => Ok(false),
        _ => Err(invalid(format!("TOLLFREE_BACKEND is {choice:?}, but must be auto or epoll"))),
    }
}
