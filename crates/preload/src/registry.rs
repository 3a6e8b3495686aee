//! Where connections, epoll sets and other records live.
//!
//! A slot is reused but never unmapped, so a stale reference to one is always safe to lock. Whoever locks it then
//! checks that it is still the one that was meant.

use std::ptr;

use tollfree_mem::region::Region;

use crate::array::Array;
use crate::conn::Conn;
use crate::epoll::Set;
use crate::family::Batch;
use crate::lock::Lock;
use crate::poll::Scratch;

pub static REGISTRY: Lock<Registry> =
    Lock::new(Registry { conns: Slab::new(), sets: Slab::new(), batches: Slab::new(), scratch: Slab::new() });

pub struct Registry {
    pub conns: Slab<Conn>,
    pub sets: Slab<Set>,
    pub batches: Slab<Batch>,
    pub scratch: Slab<Scratch>,
}

pub struct Slab<T: 'static> {
    all: Array<&'static T>,
    free: Array<&'static T>,
    /// The unused rest of the newest chunk.
    fresh: (*mut T, usize),
}

impl<T> Slab<T> {
    const CHUNK: usize = 64 << 10;

    const fn new() -> Self {
        Self { all: Array::new(), free: Array::new(), fresh: (ptr::null_mut(), 0) }
    }

    /// A slot that was given back, or else one made from its index. `None` means that there is no memory.
    pub fn take(&mut self, make: impl FnOnce(usize) -> T) -> Option<&'static T> {
        if let Some(slot) = self.free.pop() {
            return Some(slot);
        }
        let index = self.all.len();
        self.all.reserve(index + 1).and(self.free.reserve(index + 1)).ok()?;
        if self.fresh.1 == 0 {
            let chunk = std::mem::ManuallyDrop::new(Region::private(Self::CHUNK).ok()?);
            self.fresh = (chunk.as_ptr().cast(), Self::CHUNK / size_of::<T>());
        }
        let place = self.fresh.0;
        self.fresh = (place.wrapping_add(1), self.fresh.1 - 1);
        // SAFETY: the place is aligned, unused, and never unmapped.
        let slot = unsafe {
            place.write(make(index));
            &*place
        };
        self.all.push(slot).ok().map(|()| slot)
    }

    pub fn give_back(&mut self, slot: &'static T) {
        // `take` reserved the room.
        let _ = self.free.push(slot);
    }

    /// Every slot, in use or not.
    pub fn all(&self) -> &[&'static T] {
        &self.all
    }
}
