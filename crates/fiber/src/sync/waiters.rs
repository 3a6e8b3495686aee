//! The queue of waiting fibers and threads inside each primitive.
//!
//! A waiter has been served exactly when its entry is gone. Serving and giving up both happen under the primitive's
//! lock, so a wake that races a cancellation is never lost.

use std::collections::BTreeMap;
use std::sync::{Mutex, MutexGuard};

use crate::deadline::{deadline, interrupted};
use crate::interrupt::Interrupt;
use crate::lock;
use crate::park::park;
use crate::waker::Waker;

/// Whether a cancellation or a deadline ends a wait.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum WaitKind {
    Interruptible,
    Uninterruptible,
}

/// A waiter's key in the queue: a rank, and then the order of arrival.
pub struct QueueEntry((u64, u64));

pub struct Waiters {
    /// Each waiter, and how much it needs.
    queue: BTreeMap<(u64, u64), (Waker, usize)>,
    next: u64,
}

impl Waiters {
    pub const fn new() -> Self {
        Self { queue: BTreeMap::new(), next: 0 }
    }

    pub fn join(&mut self, need: usize) -> QueueEntry {
        self.insert(0, need)
    }

    /// Joins behind all of the same rank or a lower one.
    pub fn join_ranked(&mut self, rank: u64) -> QueueEntry {
        self.insert(rank, 1)
    }

    fn insert(&mut self, rank: u64, need: usize) -> QueueEntry {
        self.next += 1;
        self.queue.insert((rank, self.next), (Waker::current(), need));
        QueueEntry((rank, self.next))
    }

    pub fn first_need(&self) -> Option<usize> {
        self.queue.first_key_value().map(|(_, &(_, need))| need)
    }

    pub fn wake_one(&mut self) {
        if let Some((_, (waker, _))) = self.queue.pop_first() {
            waker.wake();
        }
    }

    pub fn wake_all(&mut self) {
        self.wake_up_to(u64::MAX);
    }

    pub fn wake_up_to(&mut self, rank: u64) {
        while self.queue.first_key_value().is_some_and(|(&(first, _), _)| first <= rank) {
            self.wake_one();
        }
    }
}

impl QueueEntry {
    /// Waits to be served, and returns with `state` locked. The caller must have unlocked it.
    pub fn wait<S>(
        self,
        state: &Mutex<S>,
        waiters: impl Fn(&mut S) -> &mut Waiters,
        kind: WaitKind,
    ) -> (MutexGuard<'_, S>, Result<(), Interrupt>) {
        let interruptible = kind == WaitKind::Interruptible;
        loop {
            let mut guard = lock(state);
            let queue = &mut waiters(&mut guard).queue;
            if !queue.contains_key(&self.0) {
                return (guard, Ok(()));
            }
            if interruptible && let Err(interrupt) = interrupted() {
                queue.remove(&self.0);
                return (guard, Err(interrupt));
            }
            drop(guard);
            park(if interruptible { deadline() } else { None });
        }
    }
}
