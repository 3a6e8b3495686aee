//! The little-endian words of which this crate's messages are made.

use std::io::{Error, ErrorKind, Result};

/// The version of all that this crate sends, and of a publisher's region.
pub const VERSION: u64 = 1;

pub fn put(bytes: &mut Vec<u8>, words: &[u64]) {
    bytes.extend(words.iter().flat_map(|word| word.to_le_bytes()));
}

pub fn pack(words: &[u64]) -> Vec<u8> {
    let mut bytes = Vec::with_capacity(size_of_val(words));
    put(&mut bytes, words);
    bytes
}

/// Takes words off the front of `bytes`.
#[inline]
pub fn take<const N: usize>(bytes: &mut &[u8]) -> Result<[u64; N]> {
    let words = bytes.split_off(..8 * N).and_then(|front| front.as_chunks().0.first_chunk());
    words.map(|words: &[[u8; 8]; N]| words.map(u64::from_le_bytes)).ok_or_else(garbage)
}

#[cold]
pub fn garbage() -> Error {
    Error::new(ErrorKind::InvalidData, "a peer broke the protocol")
}
