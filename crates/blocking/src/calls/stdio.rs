//! stdio. All of it reads and writes through two functions inside libc, and a fiber parks there, under its stream's
//! lock.
//!
//! The streams that libc opens for itself, under other locks, are those that cannot be cancelled. Their transfers never park.

use std::ffi::c_int;

use rustix::fs::{FileType, OFlags, fcntl_getfl, fstat};
use tollfree_process::table;
use tollfree_sys::clock::NEVER;
use tollfree_sys::errno::finish;
use tollfree_sys::events::{IN, OUT, entry};
use tollfree_sys::fd::borrow;
use tollfree_sys::{Kernel, Linux, Result};

use super::context::{hooks_for, keeping_errno, ready, shielded};
use super::stdio_locks::marked;
pub use super::stdio_locks::{Stream, wait_for_lock};
use crate::abi::{Hooks, sets};

const ERROR_SEEN: c_int = 0x20;
const NOT_CANCELLABLE: c_int = 2;

/// `_IO_file_read`.
pub unsafe fn read(stream: *mut Stream, buffer: *mut u8, size: isize) -> Option<isize> {
    let fd = (*stream).fd;
    parking(stream, |hooks| match await_standard(hooks, fd, IN) {
        Ok(_) => libc::read(fd, buffer.cast(), size as usize),
        Err(error) => finish(Err(error)),
    })
}

/// `_IO_file_write`, which writes all that it can and returns how much that was.
pub unsafe fn write(stream: *mut Stream, bytes: *const u8, size: isize) -> Option<isize> {
    let (fd, mut done) = ((*stream).fd, 0);
    parking(stream, |hooks| {
        while done < size {
            // The buffer of a standard stream holds the whole program's output, which one cancellation must not lose.
            let most = if fd > 2 { None } else { shielded(hooks, || await_standard(hooks, fd, OUT)).unwrap_or(None) };
            match libc::write(fd, bytes.offset(done).cast(), ((size - done) as usize).min(most.unwrap_or(usize::MAX))) {
                count @ 0.. => done += count,
                _ => return (*stream).flags |= ERROR_SEEN,
            }
        }
    })?;
    if (*stream).offset >= 0 {
        (*stream).offset += done as i64;
    }
    Some(done)
}

/// Runs a transfer on a stream, with sockets and files redirected.
unsafe fn parking<T>(stream: *mut Stream, transfer: impl FnOnce(&'static Hooks) -> T) -> Option<T> {
    let hooks = hooks_for(sets::STDIO).filter(|_| (*stream).more_flags & NOT_CANCELLABLE == 0)?;
    let earlier = keeping_errno(|| (hooks.fibers.redirect)((hooks.sets)() | sets::SOCKETS | sets::FILES));
    let earlier = u32::try_from(earlier).ok()?;
    let outcome = marked((*stream).lock.as_ref(), || transfer(hooks));
    keeping_errno(|| (hooks.fibers.redirect)(earlier));
    Some(outcome)
}

/// Calls on descriptors 0 to 2 are not redirected, so this parks until one would not wait. Returns how many bytes a write
/// is then sure to take, if there is a limit.
unsafe fn await_standard(hooks: &Hooks, fd: c_int, event: u32) -> Result<Option<usize>> {
    let is_stored = || fstat(borrow(fd)).is_ok_and(|about| FileType::from_raw_mode(about.st_mode).is_file());
    // The kernel cannot say when a promoted connection is ready.
    if !(0..=2).contains(&fd) || table::contains(fd) || is_stored() {
        return Ok(None);
    }
    while Linux.poll([(fd, event)], 0) == [0] && !fcntl_getfl(borrow(fd))?.contains(OFlags::NONBLOCK) {
        ready(hooks, &[entry(fd, event)], NEVER)?;
    }
    Ok(Some(libc::PIPE_BUF))
}
