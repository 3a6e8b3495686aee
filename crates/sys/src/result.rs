//! A system call's result as one word.

use rustix::io::{Errno, Result};

/// The kernel's form of a result: a count, or an error number negated.
#[inline]
pub fn encode(result: Result<usize>) -> isize {
    result.map_or_else(|error| -(error.raw_os_error() as isize), |count| count as isize)
}

/// The inverse of [`encode`].
#[inline]
pub fn decode(word: isize) -> Result<usize> {
    if (-4095..0).contains(&word) { Err(Errno::from_raw_os_error(-word as i32)) } else { Ok(word as usize) }
}
