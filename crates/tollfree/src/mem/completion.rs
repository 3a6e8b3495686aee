//! Transfers that are started now and waited for later.

use std::io::Result;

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

    /// Waits for the outcome. The buffer comes back whatever it is.
    pub fn wait(self) -> (Result<()>, B) {
        (self.outcome, self.buffer)
    }
}
