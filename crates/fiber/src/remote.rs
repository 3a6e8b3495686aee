//! Starting, joining and cancelling fibers from other threads.

#![allow(unsafe_code)] // A fiber is started between turns.

use std::panic::{self, AssertUnwindSafe, Location};
use std::sync::{Arc, Mutex};
use std::{fmt, io, thread};

use crate::cancel::{cancel, cancel_roots, shielded};
use crate::group::{Hold, Member};
use crate::id::FiberId;
use crate::inbox::Inbox;
use crate::join::{id_of, spawn_at};
use crate::local::drop_locals;
use crate::sync::channel::{Receiver, await_value, channel, has_value};
use crate::{lock, scheduler};

/// The right to join or cancel a fiber from any fiber or thread. Dropping it lets the fiber run on.
pub struct RemoteHandle<T> {
    inbox: Arc<Inbox>,
    /// Only the fiber's own thread uses it. It is `None` before the fiber's start and after its end.
    fiber: Arc<Mutex<Option<FiberId>>>,
    result: Receiver<thread::Result<T>>,
}

/// Has the member with this index start a fiber.
#[track_caller]
pub fn spawn_remotely<T: Send + 'static>(
    hold: Hold,
    index: usize,
    f: impl FnOnce() -> T + Send + 'static,
) -> RemoteHandle<T> {
    let (at, (report, result)) = (Location::caller(), channel(1));
    let handle = RemoteHandle { inbox: hold.0.inbox(index).clone(), fiber: Arc::default(), result };
    let fiber = handle.fiber.clone();
    handle.inbox.post(Box::new(move || {
        let (own_id, own_report) = (fiber.clone(), report.clone());
        let body = move || {
            let outcome = panic::catch_unwind(AssertUnwindSafe(f));
            drop_locals();
            *lock(&own_id) = None;
            let _ = own_report.try_send(outcome);
        };
        // SAFETY: the closure and its result borrow nothing.
        match unsafe { spawn_at(at, body) } {
            Ok(started) => {
                *lock(&fiber) = id_of(&started);
                scheduler::with(|own| own.member().map(Member::set_busy));
            }
            Err(error) => _ = report.try_send(Err(Box::new(error))),
        }
        drop(hold);
    }));
    handle
}

/// Cancels the program's fibers on this thread, and those that they go on to start.
pub fn stop_here() {
    scheduler::with(|own| own.is_stopped.set(true));
    cancel_roots();
}

/// Has the scheduler with this inbox call [`stop_here`].
pub fn stop(inbox: &Inbox) {
    inbox.post(Box::new(stop_here));
}

/// Waits until a join would not. It is no method, because those are part of `tollfree`'s API.
pub fn watch_remote_end<T>(handle: &RemoteHandle<T>) -> io::Result<()> {
    await_value(&handle.result)
}

impl<T> RemoteHandle<T> {
    /// Waits for the fiber to end, and returns its result or its panic. No cancellation or deadline ends this wait.
    ///
    /// If its client had no room for a stack, the panic's payload is that [`io::Error`].
    pub fn join(self) -> thread::Result<T> {
        shielded(|| self.result.recv()).expect("the fiber's client sends a result")
    }

    /// Asks the fiber to stop, as [`JoinHandle::cancel`](crate::JoinHandle::cancel) does.
    pub fn cancel(&self) {
        // Tasks run in order, so the fiber has been started by then.
        let fiber = self.fiber.clone();
        self.inbox.post(Box::new(move || lock(&fiber).iter().copied().for_each(cancel)));
    }

    /// Whether the fiber has ended.
    pub fn is_finished(&self) -> bool {
        has_value(&self.result)
    }
}

impl<T> fmt::Debug for RemoteHandle<T> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("RemoteHandle").field("finished", &self.is_finished()).finish()
    }
}
