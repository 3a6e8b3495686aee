//! Transfers that are started now and waited for later.

use std::fmt;
use std::io::{Error, Result};

use crate::remote::import::{PendingTransfer, Started};

/// A transfer that was started. It owns the buffer until it is over.
///
/// On one host the processor is the only engine that can copy without a system call, so the transfer is over by the
/// time that it has been started. A program must not count on that.
///
/// Dropping it is as [`into_buffer`](Self::into_buffer).
#[must_use = "only waiting tells whether the transfer succeeded"]
pub struct Completion<B>(State<B>);

enum State<B> {
    Over(Result<()>, B),
    Pending(PendingTransfer<B>),
}

impl<B> Completion<B> {
    pub(crate) fn done(outcome: Result<()>, buffer: B) -> Self {
        Self(State::Over(outcome, buffer))
    }

    pub(crate) fn started(started: Started<B>) -> Self {
        match started {
            Ok(pending) => Self(State::Pending(pending)),
            Err((error, buffer)) => Self::done(Err(error), buffer),
        }
    }

    /// Whether [`wait`](Self::wait) would return at once.
    pub fn is_done(&self) -> bool {
        match &self.0 {
            State::Over(..) => true,
            State::Pending(pending) => pending.is_done(),
        }
    }

    /// Waits for the outcome. It can be called again, as after a deadline.
    pub fn wait(&mut self) -> Result<()> {
        match &self.0 {
            State::Over(outcome, _) => outcome.as_ref().copied().map_err(|error| match error.raw_os_error() {
                Some(number) => Error::from_raw_os_error(number),
                None => Error::new(error.kind(), error.to_string()),
            }),
            State::Pending(pending) => pending.wait(),
        }
    }

    /// Gives the buffer back, whatever the outcome. A send that is not over goes on from a copy, and a fetch is called
    /// off. If the network has part of a long buffer, this waits for that part, or for the host to be given up.
    pub fn into_buffer(self) -> B {
        match self.0 {
            State::Over(_, buffer) => buffer,
            State::Pending(pending) => pending.into_buffer(),
        }
    }
}

impl<B> fmt::Debug for Completion<B> {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        out.debug_struct("Completion").field("is_done", &self.is_done()).finish_non_exhaustive()
    }
}
