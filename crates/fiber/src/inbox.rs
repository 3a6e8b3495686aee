//! How other threads wake a scheduler's fibers.

use std::mem;
use std::sync::{Arc, Mutex};
use std::thread::{self, Thread};

use crate::fiber::FiberId;
use crate::parker::Parker;
use crate::sync::lock;
use crate::{current_id, scheduler};

/// The part of a scheduler that other threads may touch.
pub struct Inbox {
    woken: Mutex<Vec<FiberId>>,
    pub(crate) parker: Parker,
    ring: Box<dyn Fn() + Send + Sync>,
}

impl Inbox {
    pub(crate) fn new(ring: Box<dyn Fn() + Send + Sync>) -> Self {
        Self { woken: Mutex::default(), parker: Parker::default(), ring }
    }

    /// Ends the scheduler's present sleep, or prevents its next one.
    pub fn notify(&self) {
        if self.parker.notify() {
            (self.ring)();
        }
    }

    pub(crate) fn take_woken(&self) -> Vec<FiberId> {
        mem::take(&mut lock(&self.woken))
    }
}

/// Ends a [`park`](crate::park), from any thread.
pub(crate) enum Waker {
    Fiber(Arc<Inbox>, FiberId),
    Thread(Thread),
}

impl Waker {
    /// The waker of the calling fiber or thread.
    pub fn current() -> Self {
        let on_fiber = current_id().and_then(|id| scheduler::with(|own| Self::Fiber(own.inbox().clone(), id)));
        on_fiber.unwrap_or_else(|| Self::Thread(thread::current()))
    }

    pub fn wake(self) {
        match self {
            Self::Thread(thread) => thread.unpark(),
            Self::Fiber(inbox, id) => {
                let local = scheduler::with(|own| Arc::ptr_eq(own.inbox(), &inbox).then(|| own.wake(id)));
                if local.flatten().is_none() {
                    lock(&inbox.woken).push(id);
                    inbox.notify();
                }
            }
        }
    }
}
