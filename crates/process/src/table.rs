//! The descriptor table: what each number means to this library.
//!
//! An entry is set after the kernel has opened its number and cleared before the kernel closes it, so it never
//! describes someone else's file.
//!
//! The entries are in **leaves** of 4,096. The first leaf is static, so a low number is found with one load. The others
//! hang from a tree of two more levels, which covers every number. A node is mapped when it is first needed and never
//! unmapped, so a look-up takes no lock.

use core::sync::atomic::Ordering::{AcqRel, Acquire, Relaxed, SeqCst};
use core::sync::atomic::{AtomicPtr, AtomicU64, AtomicUsize};
use core::{iter, mem, ptr};

use tollfree_shm::mapping::Mapping;
use tollfree_sys::RawFd;

use crate::signals;

const LEAF: usize = 1 << 12;
/// How many leaves a branch has.
const BRANCH: usize = 1 << 10;
const BRANCHES: usize = (RawFd::MAX as usize + 1) / LEAF / BRANCH;
const WORD: usize = u64::BITS as usize;

struct Leaf {
    entries: [AtomicUsize; LEAF],
    /// A bit for each entry that may not be vacant, so that a scan can pass over the rest.
    used: [AtomicU64; LEAF / WORD],
    /// A bit for each socket that is [dormant](crate::socket::dormancy), and that an `exec` would close.
    dormant: [AtomicU64; LEAF / WORD],
}

type Branch = [Link<Leaf>; BRANCH];

static FIRST: Leaf = Leaf {
    entries: [const { AtomicUsize::new(0) }; LEAF],
    used: [const { AtomicU64::new(0) }; LEAF / WORD],
    dormant: [const { AtomicU64::new(0) }; LEAF / WORD],
};
static ROOT: [Link<Branch>; BRANCHES] = [const { Link(AtomicPtr::new(ptr::null_mut())) }; BRANCHES];
/// One more than the highest number ever entered.
static EXTENT: AtomicUsize = AtomicUsize::new(0);
/// The highest of the program's numbers ever entered. It orders nothing, so every access is relaxed.
static HIGHEST: AtomicUsize = AtomicUsize::new(0);

/// The way to a node, which is a [`Leaf`] or a [`Branch`]. All zeros is an empty one of either.
struct Link<T>(AtomicPtr<T>);

impl<T> Link<T> {
    #[inline(always)]
    fn get(&self) -> Option<&'static T> {
        // SAFETY: it is null, or a node that is never unmapped. Acquire: pairs with `get_or_map`.
        unsafe { self.0.load(Acquire).as_ref() }
    }

    fn get_or_map(&self) -> Option<&'static T> {
        if self.get().is_none() {
            let node = Mapping::private(size_of::<T>()).ok()?;
            // AcqRel: pairs with `get`. A thread that loses the race unmaps its own.
            if self.0.compare_exchange(ptr::null_mut(), node.as_ptr().cast(), AcqRel, Acquire).is_ok() {
                mem::forget(node);
            }
        }
        self.get()
    }
}

#[inline(always)]
fn leaf(number: usize) -> Option<&'static Leaf> {
    if number < LEAF { Some(&FIRST) } else { ROOT.get(number / LEAF / BRANCH)?.get()?[number / LEAF % BRANCH].get() }
}

#[inline(always)]
fn place(fd: RawFd) -> Option<&'static AtomicUsize> {
    let number = fd as u32 as usize;
    if number < LEAF { Some(&FIRST.entries[number]) } else { Some(&leaf(number)?.entries[number % LEAF]) }
}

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
    place(fd).is_some_and(|entry| entry.load(Relaxed) != 0)
}

/// Whether any number has ever been entered. From then on, a bad pointer can be [probed](tollfree_sys::probe).
#[inline]
pub fn has_been_used() -> bool {
    extent() > 0
}

/// One more than the highest number ever entered.
#[inline]
pub(crate) fn extent() -> usize {
    // Relaxed, here and below: a scan that misses a number being entered is one that came before it.
    EXTENT.load(Relaxed)
}

/// The highest of the program's numbers ever entered.
pub(crate) fn highest() -> usize {
    HIGHEST.load(Relaxed)
}

/// Whether a number is one of the library's own, which to the program does not exist.
pub fn is_internal(fd: RawFd) -> bool {
    get(fd).is_internal()
}

#[inline(always)]
pub(crate) fn get(fd: RawFd) -> Entry {
    // Acquire: pairs with `replace`, which follows the making of the target.
    place(fd).map_or(Entry::VACANT, |entry| Entry(entry.load(Acquire)))
}

/// Makes room for a number's entry. Returns false if there is no memory for that.
pub(crate) fn reserve(fd: RawFd) -> bool {
    let index = fd as u32 as usize / LEAF;
    index == 0 || ROOT.get(index / BRANCH).and_then(|link| link.get_or_map()?[index % BRANCH].get_or_map()).is_some()
}

/// Sets an entry, and returns the old one. Any but a vacant one must have been [reserved](reserve).
pub(crate) fn replace(fd: RawFd, new: Entry) -> Entry {
    let number = fd as u32 as usize;
    let Some(leaf) = leaf(number) else { return Entry::VACANT };
    if new != Entry::VACANT {
        if !has_been_used() {
            signals::catch_faults();
        }
        if extent() <= number {
            EXTENT.fetch_max(number + 1, Relaxed);
        }
        if highest() < number && !new.is_internal() {
            HIGHEST.fetch_max(number, Relaxed);
        }
    }
    let (entry, used, bit) = (&leaf.entries[number % LEAF], &leaf.used[number % LEAF / WORD], 1 << (number % WORD));
    // SeqCst: the swap pairs with `get`. All four pair with themselves in another call for this number: whichever clears
    // the bit last then sees the other's entry, and sets it again.
    let old = Entry(entry.swap(new.0, SeqCst));
    set_dormant(fd, false);
    if new == Entry::VACANT {
        used.fetch_and(!bit, SeqCst);
    }
    if entry.load(SeqCst) != 0 {
        used.fetch_or(bit, SeqCst);
    }
    old
}

/// Lets [`scan_all`] skip a number, or ends that.
pub(crate) fn set_dormant(fd: RawFd, is_dormant: bool) {
    let number = fd as u32 as usize;
    let Some((word, bit)) = leaf(number).map(|it| (&it.dormant[number % LEAF / WORD], 1 << (number % WORD))) else {
        return;
    };
    // Relaxed: the socket's lock orders the changes, and a scan that misses one came before it.
    if is_dormant {
        word.fetch_or(bit, Relaxed);
    } else if word.load(Relaxed) & bit != 0 {
        word.fetch_and(!bit, Relaxed);
    }
}

/// The lowest number from this one up whose entry may not be vacant. `skipped` masks the dormant bits.
fn next_used(mut number: usize, skipped: u64) -> Option<usize> {
    // Relaxed: as in `extent`.
    let bits = |leaf: &Leaf, at: usize| leaf.used[at].load(Relaxed) & !(leaf.dormant[at].load(Relaxed) & skipped);
    while number < extent() {
        let step = match leaf(number) {
            Some(leaf) => match bits(leaf, number % LEAF / WORD) >> (number % WORD) {
                0 => WORD,
                bits => return Some(number + bits.trailing_zeros() as usize),
            },
            None if ROOT.get(number / LEAF / BRANCH)?.get().is_some() => LEAF,
            None => LEAF * BRANCH,
        };
        number = (number + 1).next_multiple_of(step);
    }
    None
}

/// The entries from `first` up that are not vacant.
pub(crate) fn scan(first: usize) -> impl Iterator<Item = (RawFd, Entry)> + Clone {
    scan_from(first, 0)
}

/// All of those. If it `skips`, it leaves out the sockets that are dormant and that an `exec` would close.
pub(crate) fn scan_all(skips: bool) -> impl Iterator<Item = (RawFd, Entry)> + Clone {
    scan_from(0, if skips { u64::MAX } else { 0 })
}

fn scan_from(mut next: usize, skipped: u64) -> impl Iterator<Item = (RawFd, Entry)> + Clone {
    let numbers = iter::from_fn(move || next_used(next, skipped).inspect(|found| next = found + 1));
    numbers.map(|number| (number as RawFd, get(number as RawFd))).filter(|&(_, entry)| entry != Entry::VACANT)
}

/// The numbers that name this target.
pub(crate) fn numbers_of<T: Target>(target: &'static T) -> impl Iterator<Item = RawFd> {
    scan(0).filter(move |&(_, found)| found == Entry::of(target)).map(|(fd, _)| fd)
}

#[cfg(test)]
mod tests {
    extern crate std;

    use std::vec::Vec;

    use super::*;

    const MARKED: Entry = Entry(8 | Entry::INTERNAL);

    /// The tests share the table, so each keeps to numbers of its own.
    fn found(first: RawFd, last: RawFd) -> Vec<RawFd> {
        scan(first as usize).map(|(fd, _)| fd).take_while(|&fd| fd <= last).collect()
    }

    #[test]
    fn numbers_on_each_side_of_every_border_are_found_and_scanned_in_order() {
        let numbers = [4031, 4032, 4095, 4096, 65_535, 65_536, 1 << 20, (1 << 22) - 1, 1 << 22, 1 << 29];
        for fd in numbers {
            assert!(!contains(fd) && reserve(fd) && replace(fd, MARKED) == Entry::VACANT);
            assert!(contains(fd) && get(fd) == MARKED && !contains(fd + 2));
        }
        assert_eq!(found(4000, 1 << 29), numbers);
        assert_eq!(found(65_536, 1 << 29), numbers[5..]);
        for (index, fd) in numbers.into_iter().enumerate() {
            assert!(replace(fd, Entry::VACANT) == MARKED && !contains(fd));
            assert_eq!(found(4000, 1 << 29), numbers[index + 1..]);
        }
    }

    #[test]
    fn the_highest_number_has_an_entry_and_a_negative_one_has_none() {
        assert!(reserve(RawFd::MAX) && replace(RawFd::MAX, MARKED) == Entry::VACANT);
        assert_eq!(found(RawFd::MAX - 1, RawFd::MAX), [RawFd::MAX]);
        for fd in [-1, RawFd::MIN] {
            assert!(!reserve(fd) && replace(fd, MARKED) == Entry::VACANT && !contains(fd));
        }
    }

    #[test]
    fn only_a_reservation_maps_a_leaf() {
        let fd = 3 << 28;
        assert!(!contains(fd) && replace(fd, Entry::VACANT) == Entry::VACANT && leaf(fd as usize).is_none());
        assert!(reserve(fd) && leaf(fd as usize).is_some() && leaf(fd as usize + LEAF).is_none());
    }

    #[test]
    fn threads_that_race_to_map_a_leaf_lose_no_entry() {
        let first = 1 << 30;
        let own = |thread| (0..50).map(move |leaf| first + leaf * LEAF as RawFd + thread);
        std::thread::scope(|scope| {
            for thread in 0..4 {
                scope.spawn(move || own(thread).for_each(|fd| assert!(reserve(fd) && replace(fd, MARKED) != MARKED)));
            }
        });
        assert_eq!(found(first, first + (1 << 20)).len(), 200);
    }
}
