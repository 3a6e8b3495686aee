//! A thread's signal mask, as the kernel keeps it: one bit for each of the 64 signals.

#![allow(unsafe_code)] // It makes a system call.

use core::ffi::c_int;

use crate::arch::syscall;

/// A signal's place in a mask.
pub fn bit(signal: c_int) -> u64 {
    1 << (signal - 1)
}

/// Changes the thread's mask, and returns the old one.
pub fn change_mask(how: c_int, signals: u64) -> u64 {
    let mut old = 0u64;
    let arguments = [how as usize, &raw const signals as usize, &raw mut old as usize, 8];
    // SAFETY: the kernel reads one word and writes one.
    let _ = unsafe { syscall(libc::SYS_rt_sigprocmask, arguments) };
    old
}

/// Runs `body` with every signal blocked. A process or thread that it starts has them blocked too.
pub fn with_all_blocked<T>(body: impl FnOnce() -> T) -> T {
    let mask = change_mask(libc::SIG_BLOCK, u64::MAX);
    let result = body();
    change_mask(libc::SIG_SETMASK, mask);
    result
}
