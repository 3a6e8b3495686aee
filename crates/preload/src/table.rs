//! The descriptor table: what each number means to this library.
//!
//! An entry is set after the kernel has opened its number and cleared before the kernel closes it, so it never
//! describes someone else's file.

use std::os::fd::RawFd;
use std::ptr;
use std::sync::atomic::AtomicUsize;
use std::sync::atomic::Ordering::{AcqRel, Acquire, Relaxed};

use crate::conn::Conn;
use crate::epoll::Set;

/// Sockets with higher numbers stay in the kernel: a process that has so many has no number left for a bell. The table is
/// resident only where it has been written, but all of it counts against the limit on locked memory.
pub const SIZE: usize = 1 << 16;

static ENTRIES: [AtomicUsize; SIZE] = [const { AtomicUsize::new(0) }; SIZE];
/// One more than the highest number ever entered.
static EXTENT: AtomicUsize = AtomicUsize::new(0);

#[derive(Clone, Copy)]
pub enum Entry {
    Vacant,
    Conn(&'static Conn),
    Set(&'static Set),
    /// One of ours, which belongs to a connection or else to the counters.
    Hidden(Option<&'static Conn>),
}

impl Entry {
    const KIND: usize = 3;

    fn encode(self) -> usize {
        match self {
            Self::Vacant => 0,
            Self::Conn(conn) => ptr::from_ref(conn) as usize | 1,
            Self::Set(set) => ptr::from_ref(set) as usize | 2,
            Self::Hidden(owner) => owner.map_or(0, |conn| ptr::from_ref(conn) as usize) | 3,
        }
    }

    #[inline]
    fn decode(word: usize) -> Self {
        let address = word & !Self::KIND;
        // SAFETY: the word came from `encode`, and slots are never unmapped.
        unsafe {
            match word & Self::KIND {
                1 => Self::Conn(&*(address as *const Conn)),
                2 => Self::Set(&*(address as *const Set)),
                3 => Self::Hidden((address as *const Conn).as_ref()),
                _ => Self::Vacant,
            }
        }
    }
}

impl PartialEq for Entry {
    #[inline]
    fn eq(&self, other: &Self) -> bool {
        self.encode() == other.encode()
    }
}

#[inline(always)]
pub fn is_vacant(fd: RawFd) -> bool {
    // Relaxed: nothing is read through it.
    ENTRIES.get(fd as usize).is_none_or(|entry| entry.load(Relaxed) == 0)
}

#[inline]
pub fn get(fd: RawFd) -> Entry {
    // Acquire: pairs with `replace`, which follows the making of the slot.
    ENTRIES.get(fd as usize).map_or(Entry::Vacant, |entry| Entry::decode(entry.load(Acquire)))
}

/// Whether any number has ever been entered.
#[inline]
pub fn has_been_used() -> bool {
    EXTENT.load(Relaxed) > 0
}

pub fn is_hidden(fd: RawFd) -> bool {
    matches!(get(fd), Entry::Hidden(_))
}

/// Sets an entry, and returns the old one.
pub fn replace(fd: RawFd, new: Entry) -> Entry {
    let Some(entry) = ENTRIES.get(fd as usize) else { return Entry::Vacant };
    // Relaxed: a scan that misses a number being entered is one that came before it.
    if EXTENT.load(Relaxed) <= fd as usize {
        EXTENT.fetch_max(fd as usize + 1, Relaxed);
    }
    // AcqRel: pairs with `get`, and with itself.
    Entry::decode(entry.swap(new.encode(), AcqRel))
}

/// The entries from `first` up that are not vacant.
pub fn scan(first: usize) -> impl Iterator<Item = (RawFd, Entry)> + Clone {
    (first..EXTENT.load(Relaxed)).map(|fd| fd as RawFd).filter(|&fd| !is_vacant(fd)).map(|fd| (fd, get(fd)))
}

/// The numbers that have this entry.
pub fn numbers_of(entry: Entry) -> impl Iterator<Item = RawFd> {
    scan(0).filter(move |&(_, found)| found == entry).map(|(fd, _)| fd)
}
