//! Which version of a file each `Last-Modified` date has stood for.
//!
//! Two versions share a date if they were written in one second, or by a tool that sets the date. The file cannot say
//! so afterwards, so the server notes each version that it loads. The table has a fixed size and forgets nothing: a
//! slot that two names or dates fall into only says that it does not know.

use std::hash::{BuildHasher, RandomState};
use std::path::Path;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::time::SystemTime;

const SLOTS: usize = 1 << 16;
/// A slot is one of these two, or else has a key for the name and the date above a mark for the version.
const EMPTY: u64 = 0;
const COLLISION: u64 = 1;
/// The mark of a date that has stood for several versions.
const SEVERAL: u32 = 0;

/// Every access is relaxed, because a slot publishes no other memory.
pub struct Dates {
    hasher: RandomState,
    slots: Box<[AtomicU64]>,
}

/// What a date has stood for, beside the version at hand.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Meaning {
    OnlyThisVersion,
    AnotherVersion,
    Unknown,
}

/// Hashes of a document's name and of its version.
#[derive(Clone, Copy)]
pub(super) struct Identity {
    name: u64,
    mark: u32,
}

impl Dates {
    pub(super) fn new() -> Self {
        Self { hasher: RandomState::new(), slots: (0..SLOTS).map(|_| AtomicU64::new(EMPTY)).collect() }
    }

    /// Notes that the version with this tag is about to be served under this name and date.
    pub(super) fn note(&self, name: &Path, tag: &str, date: SystemTime) -> Identity {
        let identity = Identity { name: self.hasher.hash_one(name), mark: self.hasher.hash_one(tag) as u32 | 1 };
        let (slot, key) = self.find(identity, date);
        let entry = key | u64::from(identity.mark);
        let update = |old| match old {
            EMPTY => Some(entry),
            _ if old == entry => None,
            _ if old >> 32 == key >> 32 => Some(key | u64::from(SEVERAL)),
            _ => Some(COLLISION),
        };
        let _ = slot.fetch_update(Relaxed, Relaxed, update);
        identity
    }

    pub(super) fn meaning(&self, date: SystemTime, identity: Identity) -> Meaning {
        let (slot, key) = self.find(identity, date);
        match slot.load(Relaxed) {
            entry if entry >> 32 != key >> 32 => Meaning::Unknown,
            entry if entry as u32 == identity.mark => Meaning::OnlyThisVersion,
            _ => Meaning::AnotherVersion,
        }
    }

    /// The slot, and a key whose upper half is never zero and whose lower half always is.
    fn find(&self, identity: Identity, date: SystemTime) -> (&AtomicU64, u64) {
        let hash = self.hasher.hash_one((identity.name, date));
        (&self.slots[hash as usize % SLOTS], (hash >> 32 | 1) << 32)
    }
}
