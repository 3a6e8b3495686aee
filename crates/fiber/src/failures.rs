//! Which failure a scope or a parallel loop reports, when several of its fibers fail.

use std::any::Any;
use std::{error, fmt, io, panic, thread};

use crate::deadline::interrupted;
use crate::interrupt::{Interrupt, is_cancellation};

/// What the waiters of a flag, a counter or a barrier are told when a producer has failed.
#[derive(Debug)]
pub struct Abandoned(pub String);

impl fmt::Display for Abandoned {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.0)
    }
}

impl error::Error for Abandoned {}

impl From<Abandoned> for io::Error {
    fn from(abandoned: Abandoned) -> Self {
        Self::new(io::ErrorKind::BrokenPipe, abandoned)
    }
}

pub(crate) fn is_abandonment(error: &io::Error) -> bool {
    error.get_ref().is_some_and(|inner| inner.is::<Abandoned>())
}

/// Whether an error only follows from a cancellation, or from a producer's failure.
pub fn is_effect(error: &io::Error) -> bool {
    is_cancellation(error) || is_abandonment(error)
}

/// A panic as an error.
pub(crate) fn from_panic(panic: &(dyn Any + Send)) -> io::Error {
    let text = panic.downcast_ref::<&str>().copied().or_else(|| panic.downcast_ref::<String>().map(String::as_str));
    io::Error::other(format!("a fiber has panicked: {}", text.unwrap_or("its payload is no text")))
}

/// Keeps every failure to the end, so that noting one runs no destructor of the program's, which might panic or wait.
#[derive(Default)]
pub(crate) struct Failures {
    panics: Vec<Box<dyn Any + Send>>,
    errors: Vec<io::Error>,
}

impl Failures {
    /// Returns the value, unless it is a failure.
    pub fn note<T>(&mut self, outcome: thread::Result<io::Result<T>>) -> Option<T> {
        match outcome {
            Ok(Ok(value)) => return Some(value),
            Ok(Err(error)) => self.errors.push(error),
            Err(panic) => self.panics.push(panic),
        }
        None
    }

    /// Continues the first panic, or returns the first error that is not merely the effect of another.
    pub fn report(self) -> io::Result<()> {
        // If the caller is cancelled, that is why producers failed. If not, a producer's failure is why fibers were.
        let is_cancelled = || interrupted() == Err(Interrupt::Cancelled);
        let remoteness = |error: &io::Error| is_effect(error).then(|| is_abandonment(error) == is_cancelled());
        let panic = self.panics.into_iter().next();
        let error = self.errors.into_iter().min_by_key(remoteness);
        match panic {
            Some(panic) => {
                drop(error);
                panic::resume_unwind(panic)
            }
            None => error.map_or(Ok(()), Err),
        }
    }
}
