//! The counter that only rises, on which flags and barriers are built too.

use std::panic::{self, AssertUnwindSafe, Location};
use std::sync::Mutex;
use std::{fmt, io};

use crate::budget::{admit, cooperate};
use crate::failures::{Abandoned, is_abandonment};
use crate::lock;
use crate::sequential::is_sequential;
use crate::sync::waiters::{WaitKind, Waiters};

/// A count that starts at zero and only rises.
///
/// It can be waited for but not read, so what a program learns from it does not depend on timing. What was done before
/// an [`add`](Self::add) is visible after each wait that needed it.
pub struct Counter(Mutex<State>);

struct State {
    value: u64,
    /// Why the value will never change again.
    failure: Option<String>,
    /// Ranked by the value that each waits for.
    waiters: Waiters,
}

impl State {
    fn check(&self) -> io::Result<()> {
        self.failure.clone().map_or(Ok(()), |why| Err(Abandoned(why).into()))
    }

    fn fail(&mut self, why: String) {
        self.failure.get_or_insert(why);
        self.waiters.wake_all();
    }
}

impl Counter {
    /// A counter at zero.
    pub const fn new() -> Self {
        Self(Mutex::new(State { value: 0, failure: None, waiters: Waiters::new() }))
    }

    /// Raises it.
    ///
    /// # Errors
    ///
    /// `BrokenPipe` if a producer has failed, and `InvalidInput` if the value would pass `u64::MAX`. Then nothing
    /// changes.
    pub fn add(&self, amount: u64) -> io::Result<()> {
        self.raise(|value| value.checked_add(amount).ok_or_else(|| overflow(value, amount))).map(drop)
    }

    /// Waits until it is at least `value`.
    ///
    /// # Errors
    ///
    /// If it is not there yet, this fails with `BrokenPipe` once a [producer](Self::guard) has failed, and when the
    /// fiber is cancelled or its deadline passes. A loop of waits that never have to wait ends soon after those two as
    /// well.
    #[track_caller]
    pub fn wait(&self, value: u64) -> io::Result<()> {
        self.reach(value, |now| format!("a counter to reach {value}, which is at {now},"))
    }

    /// Calls `producer`, on which waiters depend. If that returns an error or panics, the counter stays where it is for
    /// good, and each wait for more fails with a text that gives the cause.
    pub fn guard<T>(&self, producer: impl FnOnce() -> io::Result<T>) -> io::Result<T> {
        match panic::catch_unwind(AssertUnwindSafe(producer)) {
            Ok(outcome) => outcome.inspect_err(|error| self.fail_because(error)),
            Err(panic) => {
                self.fail("a producer has panicked".into());
                panic::resume_unwind(panic)
            }
        }
    }

    fn fail_because(&self, error: &io::Error) {
        // Along a chain of producers, each passes on the first one's text.
        self.fail(if is_abandonment(error) { error.to_string() } else { format!("a producer has failed: {error}") });
    }

    pub(super) fn fail(&self, why: String) {
        lock(&self.0).fail(why);
    }

    /// Marks the counter as failed, unless it has reached `value`. Returns whether it has.
    pub(super) fn fail_below(&self, value: u64, why: impl FnOnce() -> String) -> bool {
        let mut state = lock(&self.0);
        if state.value < value {
            state.fail(why());
        }
        state.value >= value
    }

    /// Replaces the value by what `next` makes of it, under the lock. Returns the new value.
    pub(super) fn raise(&self, next: impl FnOnce(u64) -> io::Result<u64>) -> io::Result<u64> {
        let mut state = lock(&self.0);
        state.check()?;
        let value = next(state.value)?;
        state.value = value;
        state.waiters.wake_up_to(value);
        Ok(value)
    }

    /// Waits for `value`. Given the present value, `what` describes the wait for a report of a deadlock.
    #[track_caller]
    pub(super) fn reach(&self, value: u64, what: impl FnOnce(u64) -> String) -> io::Result<()> {
        cooperate();
        let mut state = lock(&self.0);
        if state.value >= value {
            return Ok(admit(self, || usize::try_from(state.value - value).unwrap_or(usize::MAX).saturating_add(1))?);
        }
        state.check()?;
        if is_sequential() {
            let what = what(state.value);
            let place = Location::caller();
            let text = format!("the wait for {what} would block a sequential run, at {place}");
            return Err(io::Error::new(io::ErrorKind::Deadlock, text));
        }
        let entry = state.waiters.join_ranked(value);
        drop(state);
        let (state, outcome) = entry.wait(&self.0, |state| &mut state.waiters, WaitKind::Interruptible);
        outcome?;
        if state.value >= value { Ok(()) } else { state.check() }
    }
}

fn overflow(value: u64, amount: u64) -> io::Error {
    io::Error::new(io::ErrorKind::InvalidInput, format!("adding {amount} to a counter at {value} would overflow it"))
}

impl Default for Counter {
    fn default() -> Self {
        Self::new()
    }
}

impl fmt::Debug for Counter {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let value = lock(&self.0).value;
        f.debug_struct("Counter").field("value", &value).finish()
    }
}
