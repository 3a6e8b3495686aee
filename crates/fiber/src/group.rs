//! The schedulers of one group. An idle scheduler stays until all are idle, since a parallel loop may yet need it.

use std::cell::Cell;
use std::sync::atomic::{AtomicUsize, Ordering};
use std::sync::{Arc, OnceLock};

use crate::inbox::Inbox;

/// What the schedulers of a group share.
pub struct SchedulerGroup {
    inboxes: Box<[OnceLock<Arc<Inbox>>]>,
    /// How many members have fibers. Only a fiber gives an idle member work, and that fiber waits for the work, so the
    /// count never rises from zero.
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
        self.group.inboxes.len()
    }

    pub(crate) fn is_group_complete(&self) -> bool {
        self.group.inboxes.iter().all(|inbox| inbox.get().is_some())
    }

    pub(crate) fn inbox(&self, index: usize) -> &Inbox {
        self.group.inboxes[index].get().expect("a scheduler joins only a complete group")
    }

    /// Records that this member has no fibers. Returns whether another member has any.
    pub(crate) fn set_idle(&self) -> bool {
        // Relaxed, here and below: the count guards no data. The last member to go idle posts to all, and each inbox's
        // lock orders its decrement before that member's next load.
        let was_idle = self.is_idle.replace(true);
        if !was_idle && self.group.busy.fetch_sub(1, Ordering::Relaxed) == 1 {
            (0..self.group_size()).for_each(|index| self.inbox(index).post(Box::new(|| {})));
        }
        self.group.busy.load(Ordering::Relaxed) > 0
    }

    /// Records that this member has been given a fiber, by a fiber that will wait for it.
    pub(crate) fn set_busy(&self) {
        if self.is_idle.replace(false) {
            // Relaxed: the loop's lock orders this before the end of the waiting fiber, and so before its own
            // scheduler goes idle.
            self.group.busy.fetch_add(1, Ordering::Relaxed);
        }
    }
}
