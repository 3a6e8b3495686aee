//! Which of libc's calls park the running fiber.

use crate::running::with_running;
use crate::unwinding::is_unwinding;

/// The sets of libc's calls that are to park the caller, as bits. A panic's report is written under locks, so an
/// unwinding fiber has none.
#[inline]
pub fn redirected() -> u32 {
    with_running(|fiber| if is_unwinding(fiber) { 0 } else { fiber.redirected.get() }).map_or(0, u32::from)
}

/// Sets what [`redirected`] says of the calling fiber, and returns what it was.
#[inline]
pub fn replace_redirected(sets: u32) -> u32 {
    with_running(|fiber| fiber.redirected.replace(sets as u8)).map_or(0, u32::from)
}
