//! The addresses that are set aside for shared virtual memory.
//!
//! A page there may be absent until a fault fetches it. The kernel raises no such fault, and the fabric's engine must
//! not, since the fetch needs the engine.

use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::Relaxed;

/// How many ranges there are.
pub const RANGES: usize = 64;
/// The length of each.
pub const RANGE_SIZE: usize = 1 << 38;
/// Far from where the kernel and the sanitizers put anything.
const BASE: usize = 0x2000_0000_0000;

/// A bit for each range that is in use. Relaxed: whoever has an address in one got it after the bit was set.
pub static IN_USE: AtomicU64 = AtomicU64::new(0);

/// The first address of a range.
pub fn start_of(range: usize) -> usize {
    BASE + range * RANGE_SIZE
}

/// The range that is in use at `address`, if any.
#[inline]
pub fn range_at(address: usize) -> Option<usize> {
    let range = address.wrapping_sub(BASE) / RANGE_SIZE;
    (range < RANGES && IN_USE.load(Relaxed) & 1 << range != 0).then_some(range)
}
