//! A fair counting semaphore, on which the locks are built too.

use std::ops::Deref;
use std::sync::Mutex;
use std::{fmt, io};

use crate::budget::{admit, cooperate};
use crate::interrupt::Interrupt;
use crate::lock;
use crate::sync::waiters::{WaitKind, Waiters};

/// A count of permits, handed out in the order in which they were asked for.
pub struct Semaphore(Mutex<State>);

struct State {
    permits: usize,
    waiters: Waiters,
}

impl State {
    fn try_take(&mut self, count: usize) -> bool {
        let free = self.permits >= count && self.waiters.first_need().is_none();
        if free {
            self.permits -= count;
        }
        free
    }
}

impl Semaphore {
    /// A semaphore that starts with `permits`.
    pub const fn new(permits: usize) -> Self {
        Self(Mutex::new(State { permits, waiters: Waiters::new() }))
    }

    /// Takes a permit, waiting for one unless the fiber is cancelled or its deadline passes.
    pub fn acquire(&self) -> io::Result<()> {
        Ok(self.take(1, WaitKind::Interruptible)?)
    }

    /// Takes a permit if one is free now.
    pub fn try_acquire(&self) -> bool {
        self.try_take(1)
    }

    /// Adds a permit.
    pub fn release(&self) {
        self.give(1);
    }

    pub(super) fn try_take(&self, count: usize) -> bool {
        lock(&self.0).try_take(count)
    }

    /// Only waits for one permit are interruptible, so a waiter that gives up has held back nobody.
    pub(super) fn take(&self, count: usize, kind: WaitKind) -> Result<(), Interrupt> {
        cooperate();
        let mut state = lock(&self.0);
        if kind == WaitKind::Interruptible && state.permits >= count {
            admit(self, || state.permits)?;
        }
        if state.try_take(count) {
            return Ok(());
        }
        let entry = state.waiters.join(count);
        drop(state);
        entry.wait(&self.0, |state| &mut state.waiters, kind).1
    }

    pub(super) fn give(&self, count: usize) {
        let mut state = lock(&self.0);
        state.permits = state.permits.saturating_add(count);
        while let Some(need) = state.waiters.first_need().filter(|&need| need <= state.permits) {
            state.permits -= need;
            state.waiters.wake_one();
        }
    }
}

impl fmt::Debug for Semaphore {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let permits = lock(&self.0).permits;
        f.debug_struct("Semaphore").field("permits", &permits).finish()
    }
}

/// One of a [`Semaphore`]'s permits, which goes back when this is dropped. `S` is a reference, an `Rc` or an `Arc`.
#[derive(Debug)]
#[must_use = "dropping the permit releases it"]
pub struct Permit<S: Deref<Target = Semaphore>>(S);

impl<S: Deref<Target = Semaphore>> Permit<S> {
    /// Waits for a permit, as [`Semaphore::acquire`] does.
    pub fn acquire(semaphore: S) -> io::Result<Self> {
        semaphore.acquire().map(|()| Self(semaphore))
    }

    /// A permit, if one is free now.
    pub fn try_acquire(semaphore: S) -> Option<Self> {
        semaphore.try_acquire().then(|| Self(semaphore))
    }
}

impl<S: Deref<Target = Semaphore>> Drop for Permit<S> {
    fn drop(&mut self) {
        self.0.release();
    }
}
