//! What the core needs from this front end: calls that a signal can end.

use core::ffi::c_long;
use core::sync::atomic::Ordering::Relaxed;

use libc::{msghdr, pollfd, timespec};
use tollfree_process::Frontend;
use tollfree_startup::program::own_file_is;
use tollfree_sys::arch::{modern_form, syscall};
use tollfree_sys::{Errno, RawFd, Result};

use crate::arch::abortable_syscall;
use crate::state::state;

/// What a call gives that has been cut short for a signal, and must start again or fail with `EINTR`.
pub const ABORTED: Errno = Errno::CANCELED;

pub struct Raw;

/// Whether a signal always ends this call, even one that is to restart calls.
pub fn is_wait(number: c_long) -> bool {
    matches!(modern_form(number), libc::SYS_ppoll | libc::SYS_pselect6 | libc::SYS_epoll_pwait | libc::SYS_epoll_pwait2)
}

/// Whether a call may sleep.
#[allow(non_upper_case_globals)]
fn is_abortable(number: c_long) -> bool {
    use libc::*;
    #[rustfmt::skip]
    return is_wait(number) || matches!(
        modern_form(number),
        SYS_read | SYS_readv | SYS_preadv2 | SYS_recvfrom | SYS_recvmsg | SYS_recvmmsg | SYS_write | SYS_writev
        | SYS_pwritev2 | SYS_sendto | SYS_sendmsg | SYS_sendmmsg | SYS_sendfile | SYS_splice | SYS_accept | SYS_accept4
        | SYS_openat | SYS_openat2
    );
}

/// Makes one of the program's calls for real.
///
/// # Safety
///
/// The arguments must be valid for that call.
pub unsafe fn kernel(number: c_long, arguments: [usize; 6]) -> Result<usize> {
    // SAFETY: the caller answers for it.
    let result =
        unsafe { if is_abortable(number) { abortable_syscall(number, arguments) } else { syscall(number, arguments) } };
    if result != Err(ABORTED) && is_wait(number) {
        state().has_slept.set(true);
    }
    result
}

impl Frontend for Raw {
    fn ppoll(entries: &mut [pollfd], timeout: Option<&timespec>, mask: Option<&u64>) -> Result<usize> {
        // The kernel writes the time that is left.
        let (mut left, list, count) = (timeout.copied(), entries.as_mut_ptr() as usize, entries.len());
        let is_look = left.is_some_and(|left| (left.tv_sec, left.tv_nsec) == (0, 0));
        let left = left.as_mut().map_or(0, |left| &raw mut *left as usize);
        let arguments = |mask: Option<&u64>| [list, count, left, mask.map_or(0, |it| &raw const *it as usize), 8, 0];
        // SAFETY: the kernel writes only the entries and the copy of the time-out.
        unsafe {
            if !is_look {
                return kernel(libc::SYS_ppoll, arguments(mask));
            }
            match abortable_syscall(libc::SYS_ppoll, arguments(mask)) {
                Err(ABORTED) => syscall(libc::SYS_ppoll, arguments(None)),
                result => result,
            }
        }
    }

    unsafe fn sendmsg(fd: RawFd, message: &msghdr, flags: i32) -> Result<usize> {
        let arguments = |flags: i32| [fd as usize, &raw const *message as usize, flags as usize, 0, 0, 0];
        // SAFETY: the caller answers for the message.
        unsafe {
            match abortable_syscall(libc::SYS_sendmsg, arguments(flags)) {
                // This may be the rest of a write, which a signal cuts short only where it would sleep.
                Err(ABORTED) => match syscall(libc::SYS_sendmsg, arguments(flags | libc::MSG_DONTWAIT)) {
                    Err(Errno::AGAIN) if flags & libc::MSG_DONTWAIT == 0 => Err(ABORTED),
                    result => result,
                },
                result => result,
            }
        }
    }

    /// The call comes from libc's `syscall`, whoever called that. So in the image this goes by the program's own file.
    fn holds_libuv(_: usize) -> bool {
        cfg!(freestanding) && own_file_is(|elf| elf.mentions(b"libuv.so") || elf.mentions(b"\0uv_loop_init\0"))
    }

    /// Go's scheduler looks at its set each time that a thread runs out of goroutines.
    #[inline(always)]
    fn polls_constantly() -> bool {
        state().is_go.load(Relaxed)
    }
}
