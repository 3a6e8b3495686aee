//! Showing another process that this one holds a socket, without giving it the socket.

use rustix::fs::{self, CWD, Mode, OFlags};
use tollfree_sys::fd::Owned;
use tollfree_sys::{RawFd, Result, text};

/// An `O_PATH` descriptor of a socket.
pub(crate) fn of(socket: RawFd) -> Result<Owned> {
    let mut path = [0; 48];
    let path = text::format(&mut path, format_args!("/proc/thread-self/fd/{socket}"));
    fs::openat(CWD, path, OFlags::PATH | OFlags::CLOEXEC, Mode::empty()).map(Owned::from)
}

/// Whether a descriptor is of the socket with this inode. A stranger's file could make `fstat` wait for its file system, so
/// `/proc` is asked instead. It shows every file that has a path with a leading slash.
pub(crate) fn names_socket(token: &Owned, inode: u32) -> bool {
    let (mut path, mut expected, mut found) = ([0; 48], [0; 32], [0; 32]);
    let path = text::format(&mut path, format_args!("/proc/thread-self/fd/{}", token.raw()));
    let length = fs::readlinkat_raw(CWD, path, &mut found).unwrap_or(0);
    found[..length] == *text::format(&mut expected, format_args!("socket:[{inode}]"))
}
