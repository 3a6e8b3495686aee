//! How many more items an interrupted caller may take from each queue. [`budget`](crate::budget) has the rules.

use std::collections::BTreeMap;
use std::time::Instant;

use crate::interrupt::Interrupt;

/// How many items an interrupted caller can always take from each queue.
pub const MIN_ALLOWANCE: usize = 8;

/// What an allowance is for.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub enum Source {
    /// A queue, by its address.
    Queue(usize),
    /// A file, by its device and inode.
    File(u64),
}

/// What one fiber or thread may still take.
pub struct Allowances {
    /// The deadline under which it last took an item in time.
    pub met: Option<Instant>,
    /// The latest deadline that it has been found to be past.
    missed: Option<Instant>,
    left: BTreeMap<Source, usize>,
}

impl Allowances {
    pub const fn new() -> Self {
        Self { met: None, missed: None, left: BTreeMap::new() }
    }

    pub fn spend(
        &mut self,
        state: Result<(), Interrupt>,
        deadline: Option<Instant>,
        source: Source,
        backlog: impl FnOnce() -> usize,
    ) -> Result<(), Interrupt> {
        let Err(interrupt) = state else {
            self.met = deadline;
            return Ok(());
        };
        let is_late = interrupt == Interrupt::Deadline;
        if is_late && deadline > self.missed {
            self.missed = deadline;
            self.left.clear();
        }
        let ran_over = is_late && deadline == self.met;
        let left = self.left.entry(source).or_insert_with(|| MIN_ALLOWANCE.max(if ran_over { 0 } else { backlog() }));
        if *left == 0 {
            // The caller has been told. If it asks again it is polling, and gets what has arrived by then.
            self.left.remove(&source);
            return Err(interrupt);
        }
        *left -= 1;
        Ok(())
    }
}
