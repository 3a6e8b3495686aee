//! The barrier: a counter of arrivals, where each waits for the end of its own round.

use std::io;

use crate::sync::counter::Counter;

/// Holds back a fixed number of parties until all have arrived, round after round.
#[derive(Debug)]
pub struct Barrier {
    parties: u64,
    arrivals: Counter,
}

impl Barrier {
    /// A barrier for this many.
    ///
    /// # Panics
    ///
    /// If `parties` is zero.
    pub const fn new(parties: usize) -> Self {
        assert!(parties > 0, "a barrier needs at least one party");
        Self { parties: parties as u64, arrivals: Counter::new() }
    }

    /// Waits for the rest of the round.
    ///
    /// # Errors
    ///
    /// A party that is cancelled or reaches its deadline here breaks the barrier, and so does one that fails inside
    /// [`guard`](Self::guard). That round's other waits then fail with `BrokenPipe`, as do all later ones.
    #[track_caller]
    pub fn wait(&self) -> io::Result<()> {
        let full = self.arrivals.raise(|arrivals| Ok(arrivals + 1))?.next_multiple_of(self.parties);
        let outcome = self.arrivals.reach(full, |now| format!("{} more at a barrier", full - now));
        // The last party may have come since this one gave up, and then the others have passed.
        outcome.or_else(|error| {
            let has_passed = self.arrivals.fail_below(full, || format!("a party has left the barrier: {error}"));
            if has_passed { Ok(()) } else { Err(error) }
        })
    }

    /// Calls `party`, and breaks the barrier if that returns an error or panics.
    pub fn guard<T>(&self, party: impl FnOnce() -> io::Result<T>) -> io::Result<T> {
        self.arrivals.guard(party)
    }
}
