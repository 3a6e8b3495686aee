//! The control data of a message that passes descriptors.

#![allow(unsafe_code)] // It is laid out for the kernel.

use std::os::fd::{BorrowedFd, FromRawFd, OwnedFd, RawFd};
use std::ptr;

use tollfree_sys::unix;

/// The most descriptors that the kernel passes in one message.
pub const MAX_FDS: usize = 253;
/// Room for those, and for credentials before them.
const WORDS: usize = size_for(MAX_FDS) / 8 + 16;

const fn size_for(fds: usize) -> usize {
    size_of::<libc::cmsghdr>() + (fds * size_of::<RawFd>()).next_multiple_of(size_of::<usize>())
}

/// A buffer of control data.
pub struct Control {
    words: [u64; WORDS],
    /// How many of its bytes are in use.
    pub length: usize,
    /// The kernel had more to give.
    pub is_truncated: bool,
}

impl Default for Control {
    fn default() -> Self {
        Self { words: [0; WORDS], length: 0, is_truncated: false }
    }
}

impl Control {
    /// The data that passes these, of which there are at most [`MAX_FDS`].
    pub fn passing(fds: &[BorrowedFd<'_>]) -> Self {
        assert!(fds.len() <= MAX_FDS);
        let mut control = Self { length: size_for(fds.len()), ..Self::default() };
        let header = control.words.as_mut_ptr().cast::<libc::cmsghdr>();
        // SAFETY: there is aligned room for a header and this many numbers, and a `BorrowedFd` is laid out as one.
        unsafe {
            ((*header).cmsg_level, (*header).cmsg_type) = (libc::SOL_SOCKET, libc::SCM_RIGHTS);
            (*header).cmsg_len = libc::CMSG_LEN(size_of_val(fds) as u32) as _;
            libc::CMSG_DATA(header).copy_from_nonoverlapping(fds.as_ptr().cast(), size_of_val(fds));
        }
        control
    }

    /// The whole buffer.
    pub fn room(&mut self) -> (*mut u8, usize) {
        (self.words.as_mut_ptr().cast(), size_of_val(&self.words))
    }

    /// The descriptors that have come.
    ///
    /// # Safety
    ///
    /// The first `length` bytes must be what a receive has just written.
    pub unsafe fn into_fds(mut self) -> Vec<OwnedFd> {
        let mut message = unix::message(ptr::null(), 0);
        (message.msg_control, message.msg_controllen) = (self.room().0.cast(), self.length);
        // SAFETY: the caller's promise, by which each number is a new descriptor.
        unsafe { unix::rights(&message).map(|fd| OwnedFd::from_raw_fd(fd)).collect() }
    }
}
