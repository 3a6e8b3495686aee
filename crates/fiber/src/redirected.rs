//! Which of libc's calls park the running fiber.

use crate::running::running;
use crate::unwinding::is_unwinding;

/// The sets of libc's calls that are to park the caller, as bits. A panic's report is written under locks, so an
/// unwinding fiber has none.
#[inline]
pub fn redirected() -> u32 {
    running().filter(|fiber| !is_unwinding(fiber)).map_or(0, |fiber| fiber.redirected.get().into())
}

/// Sets what [`redirected`] says of the calling fiber, and returns what it was.
#[inline]
pub fn replace_redirected(sets: u32) -> u32 {
    running().map_or(0, |fiber| fiber.redirected.replace(sets as u8).into())
}
