//! One piece of work for a worker thread, and its way back to its client.

#![allow(unsafe_code)] // A job borrows from the stack of a parked fiber.

use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, Mutex};

use tollfree_fiber::{FiberId, Inbox, lock};

/// Work that must not panic.
pub type Work<'a> = dyn FnMut() + Send + 'a;

pub struct Job {
    pub work: *mut Work<'static>,
    pub fiber: FiberId,
    pub returns: Arc<Returns>,
}

// SAFETY: the work is `Send`.
unsafe impl Send for Job {}

impl Job {
    pub fn run(self) {
        // SAFETY: the fiber that lent the work is parked until it is listed as done.
        unsafe { (*self.work)() };
        let mut done = lock(&self.returns.done);
        done.fibers.push(self.fiber);
        // Relaxed: only a hint. The lock orders the list, and the work before them.
        self.returns.any.store(true, Ordering::Relaxed);
        if done.wanted.is_some_and(|wanted| wanted <= done.fibers.len()) {
            done.wanted = None;
            drop(done);
            self.returns.inbox.notify();
        }
    }
}

#[derive(Default)]
pub struct Done {
    pub fibers: Vec<FiberId>,
    /// The client sleeps until there are this many.
    pub wanted: Option<usize>,
}

pub struct Returns {
    pub done: Mutex<Done>,
    pub any: AtomicBool,
    pub inbox: Arc<Inbox>,
}
