//! A model of the locks on ranges of one socket's bytes, as `fcntl` sets and finds them.

use std::ops::Range;

use tollfree_sys::{Errno, Result};

/// Whose a lock is.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Owner {
    /// A POSIX lock goes when its process closes the socket or dies.
    Process(usize),
    /// All holders share one open file description, so they never conflict over its locks.
    Description,
}

#[derive(Clone, Debug)]
pub struct Lock {
    pub owner: Owner,
    pub range: Range<u64>,
    pub is_exclusive: bool,
}

#[derive(Default)]
pub struct Locks(Vec<Lock>);

impl Locks {
    /// The first lock that is in the way of this one.
    pub fn conflict(&self, wanted: &Lock) -> Option<Lock> {
        let overlaps = |held: &Lock| held.range.start < wanted.range.end && wanted.range.start < held.range.end;
        let excludes = |held: &Lock| held.owner != wanted.owner && (held.is_exclusive || wanted.is_exclusive);
        self.0.iter().find(|held| overlaps(held) && excludes(held)).cloned()
    }

    /// Sets a lock, which merges with its owner's neighbouring ones of the same type.
    pub fn lock(&mut self, mut lock: Lock) -> Result<()> {
        if self.conflict(&lock).is_some() {
            return Err(Errno::AGAIN);
        }
        self.unlock(lock.owner, &lock.range);
        self.0.retain(|held| {
            let touches = held.range.end == lock.range.start || held.range.start == lock.range.end;
            let merges = touches && (held.owner, held.is_exclusive) == (lock.owner, lock.is_exclusive);
            if merges {
                lock.range = held.range.start.min(lock.range.start)..held.range.end.max(lock.range.end);
            }
            !merges
        });
        self.0.push(lock);
        Ok(())
    }

    /// Where the last of the description's locks that overlap a range ends.
    pub fn last_end(&self, range: &Range<u64>) -> Option<u64> {
        let overlapping = self.0.iter().filter(|held| held.range.start < range.end && range.start < held.range.end);
        overlapping.filter(|held| held.owner == Owner::Description).map(|held| held.range.end).max()
    }

    pub fn unlock(&mut self, owner: Owner, range: &Range<u64>) {
        let mut tails = Vec::new();
        for held in self.0.iter_mut().filter(|held| held.owner == owner) {
            if held.range.start < range.end && range.start < held.range.end {
                tails.push(Lock { range: range.end..held.range.end, ..held.clone() });
                held.range.end = range.start;
            }
        }
        self.0.extend(tails);
        self.0.retain(|held| !held.range.is_empty());
    }
}
