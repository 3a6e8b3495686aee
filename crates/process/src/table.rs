//! The descriptor table: what each number means to this library.
//!
//! An entry is set after the kernel has opened its number and cleared before the kernel closes it, so it never
//! describes someone else's file.

use core::ptr;
use core::sync::atomic::AtomicUsize;
use core::sync::atomic::Ordering::{AcqRel, Acquire, Relaxed};

use tollfree_sys::RawFd;

/// Sockets with higher numbers stay in the kernel: a process that has so many has no number left for a doorbell. The table
/// is resident only where it has been written, but all of it counts against the limit on locked memory.
pub(crate) const SIZE: usize = 1 << 16;

static ENTRIES: [AtomicUsize; SIZE] = [const { AtomicUsize::new(0) }; SIZE];
/// One more than the highest number ever entered.
static EXTENT: AtomicUsize = AtomicUsize::new(0);

/// What an entry can point at.
///
/// # Safety
///
/// The tag must be 1 or 2, and no other type's. The type must be aligned to 8 bytes.
pub(crate) unsafe trait Target: Sync + 'static {
    const TAG: usize;
}

/// A tagged pointer.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) struct Entry(usize);

impl Entry {
    pub const VACANT: Self = Self(0);
    const INTERNAL: usize = 4;
    const TAGS: usize = 7;

    pub fn of<T: Target>(target: &'static T) -> Self {
        Self(ptr::from_ref(target).expose_provenance() | T::TAG)
    }

    /// The entry for an internal descriptor that belongs to this entry's target, or to nothing.
    pub fn internal(self) -> Self {
        Self(self.0 | Self::INTERNAL)
    }

    pub fn is_internal(self) -> bool {
        self.0 & Self::INTERNAL != 0
    }

    #[inline(always)]
    pub fn get<T: Target>(self) -> Option<&'static T> {
        // SAFETY: only `of` gives this tag, for a `'static` reference to this type.
        (self.0 & Self::TAGS == T::TAG).then(|| unsafe { &*ptr::with_exposed_provenance(self.0 - T::TAG) })
    }

    /// What an internal descriptor belongs to.
    pub fn owner<T: Target>(self) -> Option<&'static T> {
        Self(self.0 ^ Self::INTERNAL).get()
    }
}

/// Whether a number is in the table. If not, a call on it can go straight to the kernel.
#[inline(always)]
pub fn contains(fd: RawFd) -> bool {
    // Relaxed: nothing is read through it.
    ENTRIES.get(fd as u32 as usize).is_some_and(|entry| entry.load(Relaxed) != 0)
}

/// Whether any number has ever been entered.
#[inline]
pub fn has_been_used() -> bool {
    // Relaxed, here and below: a scan that misses a number being entered is one that came before it.
    EXTENT.load(Relaxed) > 0
}

/// Whether a number is one of the library's own, which to the program does not exist.
pub fn is_internal(fd: RawFd) -> bool {
    get(fd).is_internal()
}

#[inline(always)]
pub(crate) fn get(fd: RawFd) -> Entry {
    // Acquire: pairs with `replace`, which follows the making of the target.
    ENTRIES.get(fd as u32 as usize).map_or(Entry::VACANT, |entry| Entry(entry.load(Acquire)))
}

/// Sets an entry, and returns the old one.
pub(crate) fn replace(fd: RawFd, new: Entry) -> Entry {
    let Some(entry) = ENTRIES.get(fd as usize) else { return Entry::VACANT };
    if EXTENT.load(Relaxed) <= fd as usize {
        EXTENT.fetch_max(fd as usize + 1, Relaxed);
    }
    // AcqRel: pairs with `get`, and with itself.
    Entry(entry.swap(new.0, AcqRel))
}

/// The entries from `first` up that are not vacant.
pub(crate) fn scan(first: usize) -> impl Iterator<Item = (RawFd, Entry)> + Clone {
    (first..EXTENT.load(Relaxed)).map(|fd| fd as RawFd).filter(|&fd| contains(fd)).map(|fd| (fd, get(fd)))
}

/// The numbers that name this target.
pub(crate) fn numbers_of<T: Target>(target: &'static T) -> impl Iterator<Item = RawFd> {
    scan(0).filter(move |&(_, found)| found == Entry::of(target)).map(|(fd, _)| fd)
}
