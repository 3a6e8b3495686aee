//! A connection that is being made.

use std::sync::OnceLock;

use crate::error::SessionError;
use crate::status::Waker;

/// A request for a session.
pub struct Dial {
    outcome: OnceLock<std::result::Result<u32, SessionError>>,
    waker: Waker,
}

impl Dial {
    pub(crate) fn new(waker: Waker) -> Self {
        Self { outcome: OnceLock::new(), waker }
    }

    pub(crate) fn resolve(&self, outcome: std::result::Result<u32, SessionError>) {
        self.outcome.get_or_init(|| outcome);
        (self.waker)();
    }

    /// The session's number, or why there is none, once that is known.
    pub fn outcome(&self) -> Option<std::result::Result<u32, SessionError>> {
        self.outcome.get().copied()
    }
}
