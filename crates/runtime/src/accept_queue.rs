//! Spreading a listener's connections over a group's clients.
//!
//! A new connection makes the listener ready in every client's epoll set, and the client that is already awake would
//! win each time. So the fibers that have found a listener empty form a queue, and the others let the client at its
//! head go first. They wait for that client only briefly, since one of its fibers may be computing.

use std::collections::{HashMap, VecDeque};
use std::os::fd::BorrowedFd;
use std::sync::{Arc, Mutex};
use std::time::{Duration, Instant};

use tollfree_fiber::{self as fiber, FiberId, Inbox, Waker, lock};

/// How long a fiber lets another client go first.
const MAX_DEFERRAL: Duration = Duration::from_millis(1);

/// A group's queues, by the listener's inode, which its duplicates share.
#[derive(Default)]
pub struct AcceptQueues(Mutex<HashMap<u64, VecDeque<Acceptor>>>);

struct Acceptor {
    client: Arc<Inbox>,
    fiber: FiberId,
    is_deferring: bool,
}

/// The calling fiber's entry in a queue, until it is dropped.
pub struct AcceptEntry<'a> {
    queues: &'a AcceptQueues,
    inode: u64,
    client: &'a Arc<Inbox>,
    fiber: FiberId,
}

impl<'a> AcceptEntry<'a> {
    /// Adds the calling fiber, whose client has the inbox `client`, to the listener's queue.
    pub fn join(queues: &'a AcceptQueues, client: &'a Arc<Inbox>, listener: BorrowedFd<'_>) -> Option<Self> {
        let fiber = fiber::current_id()?;
        let inode = rustix::fs::fstat(listener).ok()?.st_ino;
        lock(&queues.0).entry(inode).or_default().push_back(Acceptor {
            client: client.clone(),
            fiber,
            is_deferring: false,
        });
        Some(Self { queues, inode, client, fiber })
    }

    fn is_own(&self, acceptor: &Acceptor) -> bool {
        acceptor.fiber == self.fiber && Arc::ptr_eq(&acceptor.client, self.client)
    }

    /// Parks while another client is at the head.
    pub fn defer(&self) {
        let until = Instant::now() + MAX_DEFERRAL;
        loop {
            let mut queues = lock(&self.queues.0);
            let queue = queues.entry(self.inode).or_default();
            let is_behind = queue.front().is_some_and(|head| !Arc::ptr_eq(&head.client, self.client));
            let defers = is_behind && Instant::now() < until;
            queue.iter_mut().filter(|acceptor| self.is_own(acceptor)).for_each(|own| own.is_deferring = defers);
            drop(queues);
            if !defers {
                return;
            }
            fiber::park(Some(until));
        }
    }
}

impl Drop for AcceptEntry<'_> {
    fn drop(&mut self) {
        let mut queues = lock(&self.queues.0);
        let queue = queues.entry(self.inode).or_default();
        queue.retain(|acceptor| !self.is_own(acceptor));
        let Some(head) = queue.front() else { return drop(queues.remove(&self.inode)) };
        for next in queue.iter().filter(|next| next.is_deferring && Arc::ptr_eq(&next.client, &head.client)) {
            Waker::Fiber(next.client.clone(), next.fiber).wake();
        }
    }
}
