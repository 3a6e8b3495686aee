//! A peer's write to shared memory.

use std::os::fd::AsFd;

use arbitrary::Arbitrary;
use rustix::io::{pread, pwrite};

/// A change to one 32-bit word. Small changes to a true value get furthest.
#[derive(Clone, Copy, Debug, Arbitrary)]
pub enum Scribble {
    Set(u32),
    Add(i8),
    Flip(u8),
}

impl Scribble {
    /// Changes the word at `offset` of a file that the code under test has mapped.
    pub fn apply(self, file: impl AsFd, offset: usize) {
        let mut word = [0; 4];
        assert_eq!(pread(&file, &mut word, offset as u64), Ok(4));
        let word = match (self, u32::from_ne_bytes(word)) {
            (Self::Set(new), _) => new,
            (Self::Add(change), old) => old.wrapping_add_signed(change.into()),
            (Self::Flip(bit), old) => old ^ 1 << (bit % 32),
        };
        assert_eq!(pwrite(&file, &word.to_ne_bytes(), offset as u64), Ok(4));
    }
}
