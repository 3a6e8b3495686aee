//! How to store a long run of bytes that another CPU will read.
//!
//! An ordinary store must first take its cache line away from the reader. Between cores that share a cache that is
//! quick. Between those that do not, it is a third as fast as a **streaming** store, which goes straight to memory. A
//! process cannot tell which case it is in, least of all in a virtual machine, so a [`Chooser`] times both.

use tollfree_sys::arch;
use tollfree_sys::clock::{self, Nanos};

/// A copy of this many bytes is worth timing.
pub const LONG: usize = 16 << 10;
/// One copy in this many tries the stores that are not in favour.
const TRIAL: u8 = 64;

/// A way to write memory.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Stores {
    /// Through the cache.
    Cached,
    /// Past it.
    Streaming,
}

impl Stores {
    /// Copies bytes, and returns false if the source is bad. Either way, they are ordered before a later release store.
    ///
    /// # Safety
    ///
    /// As for [`arch::try_copy_streaming`].
    #[inline(always)]
    #[must_use]
    #[allow(unsafe_code)] // It copies between raw pointers.
    pub unsafe fn copy(self, from: *const u8, to: *mut u8, size: usize) -> bool {
        // SAFETY: the caller answers for it.
        unsafe {
            match self {
                Self::Cached => arch::try_copy(from, to, size),
                Self::Streaming => arch::try_copy_streaming(from, to, size),
            }
        }
    }
}

/// One writer's experience of long copies. All zeros is a new one.
#[derive(Clone, Copy, Debug, Default)]
pub struct Chooser {
    /// Nanoseconds for [`LONG`] bytes, by kind of store. Zero until it has been tried.
    costs: [u32; 2],
    copies: u8,
}

impl Chooser {
    /// Chooses the stores for the next long copy.
    pub fn choose(&mut self) -> Stores {
        self.copies = (self.copies + 1) % TRIAL;
        let [cached, streaming] = self.costs.map(u64::from);
        // Streaming must win clearly, because it sends the reader to memory too.
        let favoured = streaming > 0 && 2 * cached > 3 * streaming;
        if favoured != (self.copies == 0) { Stores::Streaming } else { Stores::Cached }
    }

    /// Records what a copy took. A cost falls at once but rises slowly, since an interrupt can make any one copy slow.
    pub fn learn(&mut self, stores: Stores, size: usize, took: Nanos) {
        if size >= LONG {
            let sample = u32::try_from(took.saturating_mul(LONG as Nanos) / size as Nanos).unwrap_or(u32::MAX).max(1);
            let cost = &mut self.costs[stores as usize];
            *cost = if *cost == 0 { sample } else { sample.min(cost.saturating_add(*cost / 8 + 1)) };
        }
    }

    /// Runs a copy of up to `size` bytes, which says how many it copied, with the stores that suit it.
    #[inline]
    pub fn run(&mut self, size: usize, copy: impl FnOnce(Stores) -> Option<usize>) -> Option<usize> {
        if size < LONG {
            return copy(Stores::Cached);
        }
        let (stores, start) = (self.choose(), clock::now());
        copy(stores).inspect(|&copied| self.learn(stores, copied, clock::now() - start))
    }
}
