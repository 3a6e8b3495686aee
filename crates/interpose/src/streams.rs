//! The numbers that stdio reads and writes by internal calls. A socket under one of them has to be the kernel's.

use std::os::fd::RawFd;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;

use crate::table;

/// Relaxed: a program orders its own uses of a number. A mark that outlasts its stream costs only speed.
static MARKS: [AtomicBool; table::SIZE] = [const { AtomicBool::new(false) }; table::SIZE];

/// Notes whether a number has a stream.
pub fn mark(fd: RawFd, has_stream: bool) {
    if let Some(mark) = MARKS.get(fd as usize) {
        mark.store(has_stream, Relaxed);
    }
}

pub fn has_stream(fd: RawFd) -> bool {
    fd <= libc::STDERR_FILENO || MARKS.get(fd as usize).is_some_and(|mark| mark.load(Relaxed))
}
