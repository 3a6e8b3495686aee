//! Notifications that call a function, on a thread of their own.

use std::io::Result;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::Arc;
use std::thread::{self, JoinHandle};

use tollfree_fiber::sync::{Condvar, Mutex};
use tollfree_rma_protocol::link::Want;

use crate::debug::opaque_debug;
use crate::event::{Event, Notification};
use crate::inbox::Inbox;
use crate::peer_table::PeerTable;
use crate::region::Region;
use crate::threads;

/// A function that is called for each of a region's notifications or events, until this is dropped.
///
/// Dropping it waits for a call in progress. Later notifications stay with the region.
#[must_use = "dropping a handler removes it"]
pub struct Handler {
    gate: Arc<Gate>,
    peers: Arc<PeerTable<Inbox>>,
    thread: Option<JoinHandle<()>>,
}

/// Keeps a [`Handler`] from being called, until this is dropped.
#[must_use = "dropping a mask lifts it"]
#[derive(Debug)]
pub struct Mask<'a>(&'a Handler);

struct Gate {
    state: Mutex<State>,
    changed: Condvar,
}

#[derive(Default)]
struct State {
    masks: usize,
    running: bool,
    removed: bool,
}

impl Gate {
    fn change(&self, change: impl FnOnce(&mut State)) {
        change(&mut self.state.lock());
        self.changed.notify_all();
    }

    /// Waits until a call may be made, and has an argument. `None` once the handler is removed.
    fn next<T>(&self, region: &Region, take: fn(&Region) -> Option<T>) -> Option<T> {
        let peers = &*region.shared.peers;
        loop {
            let mut state = self.state.lock();
            while state.masks > 0 && !state.removed {
                // Nothing can cancel this thread, and it has no deadline.
                state = self.changed.wait(state).0;
            }
            if state.removed {
                return None;
            }
            drop(state);
            // Taking one and saying so are a single step, so that a mask never strands a notification here.
            let taken = peers.wait_set.wait(peers, Want::Bytes, || match &mut *self.state.lock() {
                State { masks: 0, removed: false, running } => {
                    let taken = take(region)?;
                    *running = true;
                    Some(Some(taken))
                }
                _ => Some(None),
            });
            if let Ok(Some(taken)) = taken {
                return Some(taken);
            }
        }
    }
}

impl Region {
    /// Has `handler` called with the region and each notification, or each lost importer, one at a time.
    ///
    /// It runs on a thread of its own. If it panics, that call ends and the next is still made.
    pub fn handle(&self, handler: impl FnMut(&Region, Result<Notification>) + Send + 'static) -> Result<Handler> {
        self.start_handler(Self::take_notification, handler)
    }

    /// As [`handle`](Self::handle), for each [`Event`].
    ///
    /// # Errors
    ///
    /// `InvalidInput` before [`watch_importers`](Self::watch_importers).
    pub fn handle_events(&self, handler: impl FnMut(&Region, Event) + Send + 'static) -> Result<Handler> {
        self.watched_peers()?;
        self.start_handler(Self::take_event, handler)
    }

    fn start_handler<T: 'static>(
        &self,
        take: fn(&Region) -> Option<T>,
        mut handler: impl FnMut(&Region, T) + Send + 'static,
    ) -> Result<Handler> {
        self.shared.peers.wait_set.creator.check()?;
        let gate = Arc::new(Gate { state: Mutex::new(State::default()), changed: Condvar::new() });
        let (far, region) = (gate.clone(), Region { shared: self.shared.clone(), is_owner: false });
        let thread = threads::spawn("tollfree-handler", move || {
            while let Some(taken) = far.next(&region, take) {
                // The panic hook has reported it.
                let _ = catch_unwind(AssertUnwindSafe(|| handler(&region, taken)));
                far.change(|state| state.running = false);
            }
        })?;
        Ok(Handler { gate, peers: self.shared.peers.clone(), thread: Some(thread) })
    }
}

impl Handler {
    /// Holds notifications back, after waiting for a call in progress unless this is that call. Masks nest.
    ///
    /// None is lost: they queue, and when an importer's queue is full, it waits.
    pub fn mask(&self) -> Result<Mask<'_>> {
        self.peers.wait_set.creator.check()?;
        let inside = self.thread.as_ref().is_some_and(|thread| thread.thread().id() == thread::current().id());
        self.gate.state.lock().masks += 1;
        let mask = Mask(self);
        let (mut state, mut waited) = (self.gate.state.lock(), Ok(()));
        while state.running && !inside && waited.is_ok() {
            (state, waited) = self.gate.changed.wait(state);
        }
        drop(state);
        waited.map(|()| mask)
    }
}

impl Drop for Mask<'_> {
    fn drop(&mut self) {
        if self.0.peers.wait_set.creator.is_current() {
            self.0.gate.change(|state| state.masks -= 1);
        }
    }
}

impl Drop for Handler {
    fn drop(&mut self) {
        let thread = self.thread.take();
        if !self.peers.is_creator() {
            // A forked child does not have the thread.
            return std::mem::forget(thread);
        }
        self.gate.change(|state| state.removed = true);
        self.peers.wait_set.wake_all();
        threads::join(thread);
    }
}

opaque_debug!(Handler);
