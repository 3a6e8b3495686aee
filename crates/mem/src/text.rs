//! Small texts, made and read without allocating.

use std::ffi::CStr;
use std::fmt;
use std::io::{Cursor, Write};
use std::os::fd::OwnedFd;

use rustix::fs::{CWD, Mode, OFlags};
use rustix::io::Result;

/// Formats into a buffer, cutting what does not fit.
pub fn format<'a>(buffer: &'a mut [u8], text: fmt::Arguments<'_>) -> &'a [u8] {
    let mut cursor = Cursor::new(&mut *buffer);
    let _ = cursor.write_fmt(text);
    let length = cursor.position() as usize;
    &buffer[..length]
}

/// Reads the start of a small text file.
pub fn read_text<'a>(path: &CStr, buffer: &'a mut [u8]) -> Option<&'a str> {
    let length = rustix::io::read(open(path).ok()?, &mut *buffer).ok()?;
    str::from_utf8(&buffer[..length]).ok()
}

/// Shows `visit` each line of a file of any length, without its newline. A line is cut to the length of `buffer`.
pub fn for_each_line(path: &CStr, buffer: &mut [u8], mut visit: impl FnMut(&[u8])) -> Result<()> {
    let file = open(path)?;
    // `kept` bytes of an unfinished line lie at the front of the buffer. `was_cut` means that it has been shown.
    let (mut kept, mut was_cut) = (0, false);
    loop {
        let count = rustix::io::read(&file, &mut buffer[kept..])?;
        let (mut start, end) = (0, kept + count);
        while let Some(length) = buffer[start..end].iter().position(|&byte| byte == b'\n') {
            if !was_cut {
                visit(&buffer[start..start + length]);
            }
            (start, was_cut) = (start + length + 1, false);
        }
        buffer.copy_within(start..end, 0);
        kept = end - start;
        if kept == buffer.len() || count == 0 {
            if kept > 0 && !was_cut {
                visit(&buffer[..kept]);
            }
            (kept, was_cut) = (0, true);
        }
        if count == 0 {
            return Ok(());
        }
    }
}

/// glibc opens files with `openat` alone, so a seccomp filter may well kill for `open`.
fn open(path: &CStr) -> Result<OwnedFd> {
    rustix::fs::openat(CWD, path, OFlags::RDONLY | OFlags::CLOEXEC, Mode::empty())
}
