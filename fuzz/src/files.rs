//! Descriptors with chosen contents.

use std::fs::{self, File};
use std::io::Write;
use std::mem::ManuallyDrop;
use std::os::fd::{AsRawFd, FromRawFd, OwnedFd};
use std::os::unix::net::UnixDatagram;

use rustix::fs::{MemfdFlags, memfd_create};

pub fn memory_file(contents: &[u8]) -> OwnedFd {
    let mut file = File::from(memfd_create("fuzz", MemfdFlags::CLOEXEC).unwrap());
    file.write_all(contents).unwrap();
    file.into()
}

/// Exchanges the netlink socket that `open` makes for one that gives these replies, and then `EAGAIN`. The second
/// result takes the requests.
pub fn with_replies<T>(open: impl FnOnce() -> T, replies: &[&[u8]]) -> (T, UnixDatagram) {
    let (asking, kernel) = UnixDatagram::pair().unwrap();
    asking.set_nonblocking(true).unwrap();
    replies.iter().take(4).for_each(|reply| _ = kernel.send(reply).unwrap());
    let lowest_free = kernel.try_clone().unwrap().as_raw_fd();
    let opened = open();
    // SAFETY: `open` has just taken that number, and keeps it.
    let mut netlink = ManuallyDrop::new(unsafe { OwnedFd::from_raw_fd(lowest_free) });
    rustix::io::dup2(asking, &mut netlink).unwrap();
    (opened, kernel)
}

pub fn leaves_no_descriptor(work: impl FnOnce()) {
    let count = || fs::read_dir("/proc/self/fd").unwrap().count();
    let before = count();
    work();
    assert_eq!(count(), before, "a descriptor is left open");
}
