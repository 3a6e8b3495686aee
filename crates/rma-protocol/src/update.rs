//! Atomic operations on a region's words.

#![allow(unsafe_code)] // It takes a word of shared memory as an atomic.

use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::SeqCst;

use tollfree_shm::window::Window;

/// An atomic change to a little-endian word of a region.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Update {
    /// Adds this, and wraps on overflow.
    Add(u64),
    /// Keeps only these bits.
    And(u64),
    /// Sets these bits.
    Or(u64),
    /// Flips these bits.
    Xor(u64),
    /// Stores this.
    Swap(u64),
    /// Stores the second if the word equals the first.
    CompareSwap(u64, u64),
}

/// An update's number and operands, as they travel.
pub fn encode(update: Update) -> [u64; 3] {
    match update {
        Update::Add(operand) => [1, operand, 0],
        Update::And(operand) => [2, operand, 0],
        Update::Or(operand) => [3, operand, 0],
        Update::Xor(operand) => [4, operand, 0],
        Update::Swap(operand) => [5, operand, 0],
        Update::CompareSwap(expected, operand) => [6, operand, expected],
    }
}

/// The reverse of [`encode`].
pub fn decode([number, operand, expected]: [u64; 3]) -> Option<Update> {
    let plain = [Update::Add, Update::And, Update::Or, Update::Xor, Update::Swap];
    match number {
        1..=5 => Some(plain[number as usize - 1](operand)),
        6 => Some(Update::CompareSwap(expected, operand)),
        _ => None,
    }
}

/// Applies `update` to the word at `offset`, and returns what that held. `None` if no aligned word lies there.
#[inline]
pub fn apply(update: Update, bytes: Window<'_>, offset: usize) -> Option<u64> {
    const { assert!(cfg!(target_endian = "little")) };
    let place = bytes.part(offset, 8)?.as_ptr().cast::<u64>();
    // SAFETY: the word is aligned, and inside a writable window, which only references to atomics may cover.
    let word = place.is_aligned().then(|| unsafe { AtomicU64::from_ptr(place) })?;
    // SeqCst: pairs with other updates, with the release fence before a send, and with the acquire fence after a read.
    Some(match update {
        Update::Add(operand) => word.fetch_add(operand, SeqCst),
        Update::And(operand) => word.fetch_and(operand, SeqCst),
        Update::Or(operand) => word.fetch_or(operand, SeqCst),
        Update::Xor(operand) => word.fetch_xor(operand, SeqCst),
        Update::Swap(operand) => word.swap(operand, SeqCst),
        Update::CompareSwap(expected, new) => {
            word.compare_exchange(expected, new, SeqCst, SeqCst).unwrap_or_else(|found| found)
        }
    })
}
