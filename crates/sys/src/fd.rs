//! Descriptors that are closed by a system call. The standard library's would call libc's `close`, which may be a wrapper.

#![allow(unsafe_code)] // It closes and replaces descriptors.

use core::mem::ManuallyDrop;

use rustix::fd::{AsFd, BorrowedFd, FromRawFd, IntoRawFd, OwnedFd};

use crate::{RawFd, Result, arch};

/// A number that is never open, on which calls fail with `EBADF`.
pub const CLOSED: RawFd = RawFd::MAX;

/// An open descriptor, which is closed when this is dropped.
#[derive(Debug)]
pub struct Owned(RawFd);

impl Owned {
    /// # Safety
    ///
    /// The descriptor must be open, and have no other owner.
    pub unsafe fn from_raw(fd: RawFd) -> Self {
        Self(fd)
    }

    /// Its number.
    #[inline]
    pub fn raw(&self) -> RawFd {
        self.0
    }

    /// Its number, which the caller must close.
    pub fn into_raw(self) -> RawFd {
        ManuallyDrop::new(self).0
    }
}

impl AsFd for Owned {
    fn as_fd(&self) -> BorrowedFd<'_> {
        // SAFETY: it stays open for as long as it is borrowed.
        unsafe { borrow(self.0) }
    }
}

impl From<OwnedFd> for Owned {
    fn from(fd: OwnedFd) -> Self {
        Self(fd.into_raw_fd())
    }
}

impl From<Owned> for OwnedFd {
    fn from(fd: Owned) -> Self {
        // SAFETY: the ownership moves.
        unsafe { Self::from_raw_fd(fd.into_raw()) }
    }
}

impl Drop for Owned {
    fn drop(&mut self) {
        // SAFETY: this is its owner.
        let _ = unsafe { close(self.0) };
    }
}

/// Borrows a number. A negative one becomes [`CLOSED`].
///
/// # Safety
///
/// For `'a`, the number must name no file but one that the caller is entitled to use.
#[inline]
pub unsafe fn borrow<'a>(fd: RawFd) -> BorrowedFd<'a> {
    // SAFETY: it is not -1, and the caller answers for the rest.
    unsafe { BorrowedFd::borrow_raw(if fd < 0 { CLOSED } else { fd }) }
}

/// Closes a number.
///
/// # Safety
///
/// The caller must own the descriptor, or act for its owner.
pub unsafe fn close(fd: RawFd) -> Result<usize> {
    // SAFETY: the caller answers for it.
    unsafe { arch::syscall(libc::SYS_close, [fd as usize]) }
}

/// Puts a copy of `new` in the place of `fd`, which keeps its close-on-exec flag.
///
/// # Safety
///
/// As for [`close`].
pub unsafe fn replace(fd: RawFd, new: &Owned) -> Result<()> {
    // SAFETY: the number is open before and after, and the caller answers for the change.
    unsafe {
        let is_inherited = arch::syscall(libc::SYS_fcntl, [fd as usize, libc::F_GETFD as usize])? == 0;
        let flags = if is_inherited { 0 } else { libc::O_CLOEXEC as usize };
        arch::syscall(libc::SYS_dup3, [new.0 as usize, fd as usize, flags]).map(drop)
    }
}
