//! Small texts, made and read without allocating.

use core::ffi::CStr;
use core::fmt::{self, Write};

use rustix::fs::{CWD, Mode, OFlags};
use rustix::io::Result;

use crate::fd::Owned;

/// Formats into a buffer, cutting what does not fit.
pub fn format<'a>(buffer: &'a mut [u8], text: fmt::Arguments<'_>) -> &'a [u8] {
    struct Rest<'a>(&'a mut [u8]);

    impl Write for Rest<'_> {
        fn write_str(&mut self, text: &str) -> fmt::Result {
            let count = text.len().min(self.0.len());
            self.0.split_off_mut(..count).ok_or(fmt::Error)?.copy_from_slice(&text.as_bytes()[..count]);
            Ok(())
        }
    }

    let (room, mut rest) = (buffer.len(), Rest(buffer));
    let _ = rest.write_fmt(text);
    let length = room - rest.0.len();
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
fn open(path: &CStr) -> Result<Owned> {
    rustix::fs::openat(CWD, path, OFlags::RDONLY | OFlags::CLOEXEC, Mode::empty()).map(Owned::from)
}
