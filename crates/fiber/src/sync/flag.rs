//! The flag that is set once.

use std::io;
use std::sync::OnceLock;

use crate::budget::cooperate;
use crate::sync::counter::Counter;

/// A value that is set once and waited for. Like a [`Counter`], it cannot be tested without waiting.
#[derive(Debug)]
pub struct Flag<T = ()> {
    /// Filled under the counter's lock, as that goes to 1.
    value: OnceLock<T>,
    counter: Counter,
}

impl<T> Flag<T> {
    /// A flag that is not set.
    pub const fn new() -> Self {
        Self { value: OnceLock::new(), counter: Counter::new() }
    }

    /// Sets it.
    ///
    /// # Errors
    ///
    /// `AlreadyExists` if it is set, and `BrokenPipe` if its producer has failed.
    pub fn set(&self, value: T) -> io::Result<()> {
        // A value that is refused is dropped here, outside the lock.
        let mut value = Some(value);
        let fill = |count| {
            if count > 0 {
                return Err(io::Error::new(io::ErrorKind::AlreadyExists, "the flag is set already"));
            }
            self.value.get_or_init(|| value.take().expect("this is called once"));
            Ok(1)
        };
        self.counter.raise(fill).map(drop)
    }

    /// Waits until it is set.
    ///
    /// # Errors
    ///
    /// If it is not set yet, this fails with `BrokenPipe` once its [producer](Self::guard) has failed, and when the
    /// fiber is cancelled or its deadline passes.
    #[track_caller]
    pub fn wait(&self) -> io::Result<&T> {
        if self.value.get().is_none() {
            self.counter.reach(1, |_| "a flag that is not set".into())?;
        } else {
            cooperate();
        }
        Ok(self.value.get().expect("the flag has been set"))
    }

    /// Calls `producer`, which is to set the flag. If that ends in any way without having done so, the flag can never
    /// be set, and each wait fails with a text that gives the cause.
    pub fn guard<R>(&self, producer: impl FnOnce() -> io::Result<R>) -> io::Result<R> {
        let result = self.counter.guard(producer)?;
        self.counter.fail_below(1, || "a producer has ended without setting its flag".into());
        Ok(result)
    }
}

impl<T> Default for Flag<T> {
    fn default() -> Self {
        Self::new()
    }
}
