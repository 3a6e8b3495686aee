//! Why a wait ends early.

use std::io;
use std::time::Instant;

use rustix::io::Errno;

/// Why a wait was cut short.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Interrupt {
    /// The fiber was cancelled.
    Cancelled,
    /// The deadline passed.
    Deadline,
}

impl From<Interrupt> for Errno {
    fn from(interrupt: Interrupt) -> Self {
        match interrupt {
            // Never EINTR, which `write_all` and its like would retry.
            Interrupt::Cancelled => Errno::CANCELED,
            Interrupt::Deadline => Errno::TIMEDOUT,
        }
    }
}

impl From<Interrupt> for io::Error {
    fn from(interrupt: Interrupt) -> Self {
        Errno::from(interrupt).into()
    }
}

/// Whether a call failed because its fiber was cancelled, or its group stopped.
pub fn is_cancellation(error: &io::Error) -> bool {
    Errno::from_io_error(error) == Some(Errno::CANCELED)
}

/// The earlier of two limits, where `None` is no limit.
#[inline(always)]
pub fn earlier(one: Option<Instant>, other: Option<Instant>) -> Option<Instant> {
    match (one, other) {
        (Some(one), Some(other)) => Some(one.min(other)),
        _ => one.or(other),
    }
}
