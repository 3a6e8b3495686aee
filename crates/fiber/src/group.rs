//! The schedulers of one group. An idle scheduler stays until all are idle, since a parallel loop may yet need it.

use std::cell::Cell;
use std::sync::atomic::{AtomicUsize, Ordering};
use std::sync::{Arc, OnceLock};

use crate::inbox::Inbox;

/// What the schedulers of a group share.
pub struct SchedulerGroup {
    inboxes: Box<[OnceLock<Arc<Inbox>>]>,
    /// How many members have fibers, and how many [`Hold`]s there are. An idle member gets work only from a fiber that
    /// waits for it, or under a hold, so the count never rises from zero.
    busy: AtomicUsize,
}

impl SchedulerGroup {
    /// A group of `size` schedulers.
    pub fn new(size: usize) -> Arc<Self> {
        Arc::new(Self { inboxes: (0..size).map(|_| OnceLock::new()).collect(), busy: AtomicUsize::new(size) })
    }

    /// Adds the scheduler with this inbox. All must be added before any [joins](crate::Scheduler::join_group).
    pub fn add_member(self: &Arc<Self>, index: usize, inbox: &Arc<Inbox>) -> Member {
        self.inboxes[index].get_or_init(|| inbox.clone());
        Member { group: self.clone(), index, is_idle: Cell::new(false), expects_wakeup: Cell::new(false) }
    }

    /// Keeps the members from ending, unless they have begun to. All must have been added.
    pub fn hold(self: &Arc<Self>) -> Option<Hold> {
        // Relaxed, here and below: the count guards no data. Whoever takes it to zero posts to all, and each inbox's
        // lock orders that decrement before the member's next load.
        let raised = self.busy.fetch_update(Ordering::Relaxed, Ordering::Relaxed, |busy| (busy > 0).then(|| busy + 1));
        raised.ok().map(|_| Hold(self.clone()))
    }

    /// How many members it has.
    pub fn size(&self) -> usize {
        self.inboxes.len()
    }

    pub(crate) fn inbox(&self, index: usize) -> &Arc<Inbox> {
        self.inboxes[index].get().expect("the group is complete")
    }

    fn release(&self) {
        if self.busy.fetch_sub(1, Ordering::Relaxed) == 1 {
            (0..self.size()).for_each(|index| self.inbox(index).post(Box::new(|| {})));
        }
    }
}

/// Keeps a group's members running until it is dropped.
pub struct Hold(pub(crate) Arc<SchedulerGroup>);

impl Drop for Hold {
    fn drop(&mut self) {
        self.0.release();
    }
}

/// One scheduler's membership of its group.
pub struct Member {
    group: Arc<SchedulerGroup>,
    pub(crate) index: usize,
    is_idle: Cell<bool>,
    /// The scheduler has just run its part of a loop, so the end of that loop or the start of the next may be near.
    pub(crate) expects_wakeup: Cell<bool>,
}

impl Member {
    pub(crate) fn group_size(&self) -> usize {
        self.group.size()
    }

    pub(crate) fn is_group_complete(&self) -> bool {
        self.group.inboxes.iter().all(|inbox| inbox.get().is_some())
    }

    pub(crate) fn inbox(&self, index: usize) -> &Inbox {
        self.group.inbox(index)
    }

    /// Records that this member has no fibers. Returns whether another member has any.
    pub(crate) fn set_idle(&self) -> bool {
        if !self.is_idle.replace(true) {
            self.group.release();
        }
        // Relaxed: as in `hold`.
        self.group.busy.load(Ordering::Relaxed) > 0
    }

    /// Records that this member has been given a fiber, under a hold or by a fiber that will wait for it.
    pub(crate) fn set_busy(&self) {
        if self.is_idle.replace(false) {
            // Relaxed: the loop's lock orders this before the end of the waiting fiber, and so before its own
            // scheduler goes idle.
            self.group.busy.fetch_add(1, Ordering::Relaxed);
        }
    }
}
