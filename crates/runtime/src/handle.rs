//! Reaching a running group from any thread: stopping it, spawning on its clients, and attaching to it.
//!
//! Spawning and attaching each take a counted reference to the group, a [`Hold`], which keeps it from ending meanwhile.

#![allow(unsafe_code)] // `attach` is where a thread accepts the rules of fibers.

use std::cell::RefCell;
use std::sync::{Arc, Mutex};
use std::{fmt, io, panic};

use slab::Slab;
use tollfree_fiber::sync::Counter;
use tollfree_fiber::{self as fiber, Hold, Inbox, RemoteHandle, has_scheduler, lock};

use crate::client::Client;
use crate::counters::{ClientCounts, Counters};
use crate::error::invalid;
use crate::running::Running;

thread_local! {
    static CURRENT: RefCell<Option<GroupHandle>> = const { RefCell::new(None) };
}

/// A handle to a [`Group`](crate::Group), for any fiber or thread.
#[derive(Clone)]
pub struct GroupHandle(Arc<Shared>);

struct Shared {
    state: Mutex<State>,
    /// Rises once the group has started, or never will.
    started: Counter,
    counters: Counters,
}

#[derive(Default)]
struct State {
    /// `None` before the start, and after the end.
    running: Option<Arc<Running>>,
    is_stopped: bool,
    inboxes: Slab<Arc<Inbox>>,
    /// How many rows attached threads have had, and those of them that are free.
    attached_threads: usize,
    spare_rows: Vec<(usize, ClientCounts)>,
}

/// The group's own handle. Dropping it tells the others that the group is over.
#[derive(Debug)]
pub(crate) struct Owner(pub GroupHandle);

impl Owner {
    pub fn new(counters: Counters) -> Self {
        Self(GroupHandle(Arc::new(Shared { state: Mutex::default(), started: Counter::new(), counters })))
    }
}

impl Drop for Owner {
    fn drop(&mut self) {
        let _running = lock(&self.0.0.state).running.take();
        let _ = self.0.0.started.add(1);
    }
}

/// A client's place in its group, which it gives up when this is dropped.
pub(crate) struct Place<'a> {
    handle: &'a GroupHandle,
    key: usize,
}

impl Drop for Place<'_> {
    fn drop(&mut self) {
        lock(&self.handle.0.state).inboxes.remove(self.key);
        CURRENT.take();
    }
}

impl GroupHandle {
    /// The group of the calling fiber.
    pub fn current() -> Option<Self> {
        fiber::on_fiber().then(|| CURRENT.with_borrow(Clone::clone))?
    }

    /// Cancels all of the group's fibers, present and future, and returns at once. [`run`](crate::Group::run) returns when
    /// they have ended. A [shielded](fiber::shielded) fiber can still clean up, and [`spawn`](fiber::spawn) others for that.
    pub fn stop(&self) {
        let mut state = lock(&self.0.state);
        state.is_stopped = true;
        state.inboxes.iter().for_each(|(_, inbox)| fiber::stop(inbox));
    }

    /// Starts a fiber on the client with this index. If the group has yet to be run, this waits for that.
    ///
    /// # Errors
    ///
    /// `InvalidInput` if there is no such client, and `BrokenPipe` once the group has ended.
    #[track_caller]
    pub fn spawn_on<T: Send + 'static>(
        &self,
        client: usize,
        f: impl FnOnce() -> T + Send + 'static,
    ) -> io::Result<RemoteHandle<T>> {
        let (running, hold) = self.hold()?;
        match running.schedulers.size() {
            size if client < size => Ok(fiber::spawn_remotely(hold, client, f)),
            size => Err(invalid(format!("there is no client {client}: the group has {size}"))),
        }
    }

    /// Makes the calling thread one more client, and runs `main` as its first fiber. The thread leaves again, and this
    /// returns, once its own fibers have ended. If the group has yet to be run, this waits for that.
    ///
    /// The thread shares the group's pools, settings and counters, and is stopped with it. The group does not end before
    /// it has left. It is not pinned, and takes no part in [`spawn_on`](Self::spawn_on) or in others' parallel loops.
    ///
    /// # Errors
    ///
    /// `InvalidInput` if the thread is a client already, and `BrokenPipe` once the group has ended.
    ///
    /// # Panics
    ///
    /// If `main` panics, the thread's other fibers still run to their end, and then the panic continues in the caller.
    ///
    /// # Safety
    ///
    /// As for [`Group::run`](crate::Group::run).
    pub unsafe fn attach<T>(&self, main: impl FnOnce() -> T) -> io::Result<T> {
        struct Row<'a>(&'a GroupHandle, (usize, ClientCounts));
        impl Drop for Row<'_> {
            fn drop(&mut self) {
                lock(&self.0.0.state).spare_rows.push(self.1.clone());
            }
        }
        if has_scheduler() || fiber::host::host().is_some() {
            return Err(invalid("this thread is a client already, and cannot attach to a group"));
        }
        crate::reactor::forget_inherited();
        let (running, _hold) = self.hold()?;
        let mut state = lock(&self.0.state);
        let (index, counts) = state.spare_rows.pop().unwrap_or_else(|| {
            state.attached_threads += 1;
            (running.schedulers.size() + state.attached_threads - 1, self.0.counters.add_client())
        });
        // Under the lock, since it may add a row to the page.
        let client = running.new_client(index, counts.clone());
        drop(state);
        let (_row, mut client) = (Row(self, (index, counts)), client?);
        running.follow_schedule(&mut client, index)?;
        let _place = self.enter(&client);
        let outcome = client.run(None, |is_able| is_able, || self.begin(&running, main))?;
        Ok(outcome.expect("it was able to start").unwrap_or_else(|panic| panic::resume_unwind(panic)))
    }

    fn hold(&self) -> io::Result<(Arc<Running>, Hold)> {
        let running = || lock(&self.0.state).running.clone();
        let running = match running() {
            None => fiber::concurrently(|| self.0.started.wait(1)).map(|()| running())?,
            running => running,
        };
        let held = running.and_then(|running| running.schedulers.hold().map(|hold| (running, hold)));
        held.ok_or_else(|| io::Error::new(io::ErrorKind::BrokenPipe, "the group has ended"))
    }

    /// Lets [`stop`](Self::stop) reach the calling thread's client.
    pub(crate) fn enter(&self, client: &Client) -> Place<'_> {
        CURRENT.set(Some(self.clone()));
        Place { handle: self, key: lock(&self.0.state).inboxes.insert(client.scheduler.inbox().clone()) }
    }

    /// Calls `main`, which is a client's first fiber. All clients have been able to start by then.
    pub(crate) fn begin<T>(&self, running: &Arc<Running>, main: impl FnOnce() -> T) -> T {
        let mut state = lock(&self.0.state);
        state.running = Some(running.clone());
        let is_stopped = state.is_stopped;
        drop(state);
        let _ = self.0.started.add(1);
        if is_stopped {
            fiber::stop_here();
        }
        main()
    }
}

impl fmt::Debug for GroupHandle {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("GroupHandle").finish_non_exhaustive()
    }
}
