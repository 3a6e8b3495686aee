//! The schedulers of one group. One with no fibers rests until none has any, since a parallel loop may yet need it.

use std::cell::Cell;
use std::sync::atomic::{AtomicUsize, Ordering};
use std::sync::{Arc, OnceLock};

use crate::inbox::Inbox;

/// What the schedulers of a group share.
pub struct SchedulerGroup {
    inboxes: Box<[OnceLock<Arc<Inbox>>]>,
    /// How many are not resting. Only a fiber gives a resting one work, and waits for it, so this never rises from zero.
    busy: AtomicUsize,
}

impl SchedulerGroup {
    /// A crew of this many.
    pub fn new(size: usize) -> Arc<Self> {
        Arc::new(Self { inboxes: (0..size).map(|_| OnceLock::new()).collect(), busy: AtomicUsize::new(size) })
    }

    /// Gives a place to the scheduler with this inbox. Every place must be taken before any [`Member`] is used.
    pub fn add_member(self: &Arc<Self>, index: usize, inbox: &Arc<Inbox>) -> Member {
        self.inboxes[index].get_or_init(|| inbox.clone());
        Member { group: self.clone(), index, is_idle: Cell::new(false), expects_wakeup: Cell::new(false) }
    }
}

/// One scheduler's place in its crew.
pub struct Member {
    group: Arc<SchedulerGroup>,
    pub(crate) index: usize,
    is_idle: Cell<bool>,
    /// It has just done its part of a loop, so the end of that loop or the start of the next may be near.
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

    /// Notes that it has no fibers, and says whether another member has.
    pub(crate) fn set_idle(&self) -> bool {
        // Relaxed, here and below: the count guards no data. The last to rest posts to the others, and the inbox's lock
        // then orders its change before their next look.
        if !self.is_idle.replace(true) && self.group.busy.fetch_sub(1, Ordering::Relaxed) == 1 {
            (0..self.group_size()).for_each(|index| self.inbox(index).post(Box::new(|| {})));
        }
        self.group.busy.load(Ordering::Relaxed) > 0
    }

    /// Notes that it has been given a fiber, by one that will wait for it.
    pub(crate) fn set_busy(&self) {
        if self.is_idle.replace(false) {
            // Relaxed: the loop's lock orders this before the giver's end, and so before the giver's own rest.
            self.group.busy.fetch_add(1, Ordering::Relaxed);
        }
    }
}
