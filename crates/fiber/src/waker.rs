//! Waking a fiber or a thread from any thread.

#![allow(unsafe_code)] // Another copy's waker is a raw pointer.

use std::ffi::c_void;
use std::sync::Arc;
use std::thread::{self, Thread};

use crate::host::{Host, host};
use crate::id::FiberId;
use crate::inbox::Inbox;
use crate::running::current_id;
use crate::scheduler;
use crate::signals::ThreadParker;

/// Ends a [`park`](crate::park()), from any thread.
pub enum Waker {
    /// A fiber of the scheduler that has this inbox.
    Fiber(Arc<Inbox>, FiberId),
    /// A plain thread.
    Thread(Thread),
    /// A plain thread whose waits end on a signal.
    Interruptible(Arc<ThreadParker>),
    /// A fiber of another copy of this crate.
    Hosted(Box<HostedWaker>),
}

/// What a [`Host`] wakes a fiber by.
pub struct HostedWaker {
    host: &'static Host,
    waker: *mut c_void,
    wakes: bool,
}

// SAFETY: a host takes its waker back on any thread.
unsafe impl Send for HostedWaker {}
// SAFETY: a shared one gives no access to the pointer.
unsafe impl Sync for HostedWaker {}

impl Drop for HostedWaker {
    fn drop(&mut self) {
        // SAFETY: it came from this host, and is given up once.
        unsafe { (self.host.wake)(self.waker, self.wakes) };
    }
}

impl Waker {
    /// The waker of the calling fiber or thread.
    pub fn current() -> Self {
        let on_fiber = current_id().and_then(|id| scheduler::with(|own| Self::Fiber(own.inbox().clone(), id)));
        on_fiber
            .or_else(|| host().map(Self::on_fiber_of))
            .or_else(|| ThreadParker::current().map(Self::Interruptible))
            .unwrap_or_else(|| Self::Thread(thread::current()))
    }

    /// The waker of the caller, which is one of this host's fibers.
    pub fn on_fiber_of(host: &'static Host) -> Self {
        Self::Hosted(Box::new(HostedWaker { host, waker: (host.waker)(), wakes: false }))
    }

    /// Ends its present park, or does nothing.
    pub fn wake(self) {
        match self {
            Self::Thread(thread) => thread.unpark(),
            Self::Interruptible(parker) => parker.unpark(),
            Self::Hosted(mut hosted) => hosted.wakes = true,
            Self::Fiber(inbox, id) => {
                let local = scheduler::with(|own| Arc::ptr_eq(own.inbox(), &inbox).then(|| own.wake(id)));
                if local.flatten().is_none() {
                    inbox.wake(id);
                }
            }
        }
    }
}
