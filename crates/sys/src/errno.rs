//! Converting to and from libc's way of failing: a result of -1, and the error in `errno`.

#![allow(unsafe_code)] // libc gives `errno` as a pointer.

use crate::{Errno, Result};

/// Runs a libc call that fails with -1, and leaves `errno` as it was.
#[inline(always)]
pub fn checked(call: impl FnOnce() -> isize) -> Result<usize> {
    // SAFETY: this thread's `errno` lasts as long as the thread.
    unsafe {
        let errno = libc::__errno_location();
        let before = *errno;
        match call() {
            -1 => Err(Errno::from_raw_os_error(errno.replace(before).clamp(1, 4095))),
            value => Ok(value as usize),
        }
    }
}

/// Gives a result in libc's form.
#[inline]
pub fn finish(result: Result<usize>) -> isize {
    // SAFETY: this thread's `errno` lasts as long as the thread.
    let fail = |error: &Errno| unsafe { *libc::__errno_location() = error.raw_os_error() };
    result.inspect_err(fail).map_or(-1, |value| value as isize)
}

/// Like [`finish`], for a function that returns `int`.
#[inline]
pub fn finish_int(result: Result<usize>) -> i32 {
    finish(result) as i32
}
