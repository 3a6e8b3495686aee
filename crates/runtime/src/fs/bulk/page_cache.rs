//! Whether a part of a file is in the page cache.

#![allow(unsafe_code)] // rustix has no `cachestat`.

use std::io::IoSliceMut;
use std::ops::Range;
use std::os::fd::AsRawFd;

use rustix::io::{ReadWriteFlags, preadv2};
use tollfree_sys::arch::syscall;
use tollfree_sys::page_size;

use crate::fs::file::File;

/// The number is the same on every architecture.
const SYS_CACHESTAT: i64 = 451;

pub fn is_mostly_cached(file: &File, range: Range<u64>) -> bool {
    let length = range.end - range.start;
    let asked = [range.start, length];
    let mut pages = [0_u64; 5];
    // SAFETY: the arrays have the layouts of `cachestat_range` and `cachestat`.
    let counted = unsafe {
        syscall(SYS_CACHESTAT, [file.fd().as_raw_fd() as _, asked.as_ptr() as _, pages.as_mut_ptr() as _, 0])
    };
    if counted.is_ok() {
        return pages[0] * page_size() as u64 >= length / 2;
    }
    // `cachestat` came in Linux 6.5, and is refused to those who may not write to the file. One byte is a poorer
    // sample, and a miss may bring it in.
    preadv2(file.fd(), &mut [IoSliceMut::new(&mut [0])], range.start + length / 2, ReadWriteFlags::NOWAIT).is_ok()
}
