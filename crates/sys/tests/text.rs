//! Files are read to their end, whatever the size of the buffer.

use std::ffi::CString;
use std::io::Write;
use std::os::fd::AsRawFd;

use proptest::prelude::*;
use rustix::fs::{MemfdFlags, memfd_create};
use tollfree_sys::text::for_each_line;

proptest! {
    #[test]
    fn every_line_is_shown_once_and_cut_to_the_buffer(text in "([a-z]{0,40}\n){0,30}[a-z]{0,40}", size in 1_usize..64) {
        let mut file = std::fs::File::from(memfd_create("lines", MemfdFlags::CLOEXEC).unwrap());
        file.write_all(text.as_bytes()).unwrap();
        let (path, mut shown) = (CString::new(format!("/proc/self/fd/{}", file.as_raw_fd())).unwrap(), Vec::new());
        for_each_line(&path, &mut vec![0; size], |line| shown.push(line.to_vec())).unwrap();
        let expected: Vec<_> = text.lines().map(|line| &line.as_bytes()[..line.len().min(size)]).collect();
        prop_assert_eq!(shown, expected);
    }
}
