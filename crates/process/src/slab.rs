//! Where sockets, epoll sets and other records live.
//!
//! A slot is reused but never unmapped, so a stale reference to one is always safe to lock. Whoever locks it then
//! checks that it is still the one that was meant.

use core::mem::{ManuallyDrop, MaybeUninit};
use core::slice;

use tollfree_shm::array::Array;
use tollfree_shm::mapping::Mapping;

pub struct Slab<T: 'static> {
    all: Array<&'static T>,
    free: Array<&'static T>,
    /// The unused rest of the newest chunk.
    fresh: Option<&'static mut [MaybeUninit<T>]>,
}

impl<T> Slab<T> {
    const CHUNK: usize = 64 << 10;

    pub const fn new() -> Self {
        Self { all: Array::new(), free: Array::new(), fresh: None }
    }

    /// A slot that was given back, or else one made from its index. `None` means that there is no memory.
    pub fn take(&mut self, make: impl FnOnce(usize) -> T) -> Option<&'static T> {
        if let Some(slot) = self.free.pop() {
            return Some(slot);
        }
        let index = self.all.len();
        self.all.reserve(index + 1).and(self.free.reserve(index + 1)).ok()?;
        if self.fresh.as_ref().is_none_or(|fresh| fresh.is_empty()) {
            let chunk = ManuallyDrop::new(Mapping::private(Self::CHUNK).ok()?);
            // SAFETY: the chunk is aligned to a page, has no other user, and is never unmapped.
            self.fresh =
                Some(unsafe { slice::from_raw_parts_mut(chunk.as_ptr().cast(), Self::CHUNK / size_of::<T>()) });
        }
        let slot = &*self.fresh.as_mut()?.split_off_first_mut()?.write(make(index));
        self.all.push(slot).ok().map(|()| slot)
    }

    pub fn give_back(&mut self, slot: &'static T) {
        // `take` reserved the room.
        let _ = self.free.push(slot);
    }

    /// Moves those of the first `count` slots that are `wanted` to the front, and returns how many they are. None of them
    /// moves back.
    pub fn put_first(&mut self, count: usize, mut wanted: impl FnMut(&'static T) -> bool) -> usize {
        let mut kept = 0;
        for index in 0..count.min(self.all.len()) {
            if wanted(self.all[index]) {
                // A write would cost a copy of the page after each `fork`.
                if index != kept {
                    self.all.swap(index, kept);
                }
                kept += 1;
            }
        }
        kept
    }

    /// Every slot, in use or not.
    pub fn all(&self) -> &[&'static T] {
        &self.all
    }
}
