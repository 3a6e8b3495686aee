//! Waking a fiber or a thread from any thread.

use std::sync::Arc;
use std::thread::{self, Thread};

use crate::id::FiberId;
use crate::inbox::Inbox;
use crate::running::current_id;
use crate::scheduler;

/// Ends a [`park`](crate::park()), from any thread.
pub enum Waker {
    /// A fiber of the scheduler that has this inbox.
    Fiber(Arc<Inbox>, FiberId),
    /// A plain thread.
    Thread(Thread),
}

impl Waker {
    /// The waker of the calling fiber or thread.
    pub fn current() -> Self {
        let on_fiber = current_id().and_then(|id| scheduler::with(|own| Self::Fiber(own.inbox().clone(), id)));
        on_fiber.unwrap_or_else(|| Self::Thread(thread::current()))
    }

    /// Ends its present park, or does nothing.
    pub fn wake(self) {
        match self {
            Self::Thread(thread) => thread.unpark(),
            Self::Fiber(inbox, id) => {
                let local = scheduler::with(|own| Arc::ptr_eq(own.inbox(), &inbox).then(|| own.wake(id)));
                if local.flatten().is_none() {
                    inbox.wake(id);
                }
            }
        }
    }
}
