//! Transfers that are started now and waited for later.

use std::io::{Error, Result};

/// A transfer that was started. It owns the buffer until it is over.
///
/// On one host the processor is the only engine that can copy without a system call, so the transfer is over by the
/// time that it has been started. A program must not count on that.
#[must_use = "only waiting tells whether the transfer succeeded"]
#[derive(Debug)]
pub struct Completion<B> {
    outcome: Result<()>,
    buffer: B,
}

impl<B> Completion<B> {
    pub(super) fn done(outcome: Result<()>, buffer: B) -> Self {
        Self { outcome, buffer }
    }

    /// Whether [`wait`](Self::wait) would return at once.
    pub fn is_done(&self) -> bool {
        true
    }

    /// Waits for the outcome. It can be called again, as after a deadline.
    pub fn wait(&mut self) -> Result<()> {
        self.outcome.as_ref().copied().map_err(|error| match error.raw_os_error() {
            Some(number) => Error::from_raw_os_error(number),
            None => Error::new(error.kind(), error.to_string()),
        })
    }

    /// Gives the buffer back, whatever the outcome. A transfer that is not over is called off first.
    pub fn into_buffer(self) -> B {
        self.buffer
    }
}
