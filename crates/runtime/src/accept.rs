//! Accepting connections, and spreading them over a group's clients.
//!
//! A new connection makes the listener ready in every client's epoll set, and the client that is already awake would win
//! each time. So the fibers that have found a listener empty form a queue, and the others let the client at its head go
//! first. They wait for that client only briefly, since one of its fibers may be computing.

#![allow(unsafe_code)] // Calls hold raw pointers.

use std::cell::RefCell;
use std::collections::{HashMap, VecDeque};
use std::os::fd::{AsRawFd, BorrowedFd, RawFd};
use std::sync::{Arc, Mutex};
use std::time::{Duration, Instant};

use rustix::event::PollFlags;
use rustix::io::{Errno, Result};
use tollfree_fiber::{self as fiber, FiberId, Inbox, Waker};

use crate::call::{Waiting, attempt_on_fiber, blocking, wait_until_ready};
use crate::client::Client;
use crate::lock;
use crate::op::{self, Attempt, Op};
use crate::pending::should_stop;
use crate::pool::CallSet;

/// How long a fiber lets another client go first.
const MAX_DEFERRAL: Duration = Duration::from_millis(1);

thread_local! {
    /// The listeners on which a worker is accepting for one of this thread's fibers.
    static ACCEPTING: RefCell<Vec<RawFd>> = const { RefCell::new(Vec::new()) };
}

/// A group's queues, by the listener's inode, which its duplicates share.
#[derive(Default)]
pub struct AcceptQueues(Mutex<HashMap<u64, VecDeque<Acceptor>>>);

struct Acceptor {
    client: Arc<Inbox>,
    fiber: FiberId,
    is_deferring: bool,
}

/// The calling fiber's entry in a queue, until it is dropped.
struct AcceptEntry<'a> {
    queues: &'a AcceptQueues,
    inode: u64,
    client: &'a Arc<Inbox>,
    fiber: FiberId,
}

impl<'a> AcceptEntry<'a> {
    /// `None` in a group of one client.
    fn join(client: &'a Client, listener: BorrowedFd<'_>) -> Option<Self> {
        let (queues, fiber, client) =
            (client.accept_queues.as_deref()?, fiber::current_id()?, client.scheduler.inbox());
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
    fn defer(&self) {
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

/// Accepts on a fiber. `waiting` is [`Waiting::Redirected`] for a listener that blocks.
///
/// # Safety
///
/// `op` must accept from `listener`, and its pointers must be valid until this returns.
pub unsafe fn accept(
    client: &Client,
    listener: BorrowedFd<'_>,
    op: Op,
    waiting: Waiting,
    until: Option<Instant>,
) -> Result<usize> {
    fiber::interrupted()?;
    client.count_call(|| op.name());
    let (mut entry, mut has_waited) = (None, false);
    loop {
        // SAFETY: the caller's promise, here and below.
        let outcome = unsafe {
            if waiting == Waiting::Redirected && client.uring_for(Some(CallSet::Net)).is_none() {
                attempt_on_worker(listener.as_raw_fd(), op)
            } else {
                attempt_on_fiber(client, op, waiting, until)
            }
        };
        if !matches!(outcome, Err(Errno::AGAIN | Errno::INTR)) {
            return outcome;
        }
        fiber::interrupted()?;
        // SAFETY: as above. A listener that has been shut down does not block.
        if has_waited && let Some(outcome) = unsafe { op.after_shutdown() } {
            return outcome;
        }
        should_stop(until)?;
        if !std::mem::replace(&mut has_waited, true) {
            entry = AcceptEntry::join(client, listener);
        }
        // SAFETY: as above.
        unsafe { wait_until_ready(Some(client), op, waiting, until) }?;
        should_stop(until)?;
        entry.as_ref().inspect(|entry| entry.defer());
        should_stop(until)?;
    }
}

/// Without a ring, `accept` cannot be told not to wait. So a worker takes the risk of losing the race for a connection.
unsafe fn attempt_on_worker(listener: RawFd, op: Op) -> Result<usize> {
    // Siblings go to a worker one at a time, or all but one would block there, out of a cancellation's reach.
    if ACCEPTING.with_borrow(|all| all.contains(&listener)) {
        return Err(Errno::AGAIN);
    }
    // SAFETY: the caller's promise.
    unsafe { op::poll(listener, PollFlags::IN, Some(Duration::ZERO)) }?;
    ACCEPTING.with_borrow_mut(|all| all.push(listener));
    // SAFETY: the caller's promise.
    let accepted = blocking(move || unsafe { op.attempt(Attempt::Blocking) });
    ACCEPTING.with_borrow_mut(|all| all.retain(|&fd| fd != listener));
    accepted
}
