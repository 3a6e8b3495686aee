//! Small texts, made and read without allocating.

use std::ffi::CStr;
use std::fmt;
use std::io::{Cursor, Write};

use rustix::fs::{Mode, OFlags};

/// Formats into a buffer, cutting what does not fit.
pub fn format<'a>(buffer: &'a mut [u8], text: fmt::Arguments<'_>) -> &'a [u8] {
    let mut cursor = Cursor::new(&mut *buffer);
    let _ = cursor.write_fmt(text);
    let length = cursor.position() as usize;
    &buffer[..length]
}

/// Reads the start of a small text file.
pub fn read_text<'a>(path: &CStr, buffer: &'a mut [u8]) -> Option<&'a str> {
    let file = rustix::fs::open(path, OFlags::RDONLY | OFlags::CLOEXEC, Mode::empty()).ok()?;
    let length = rustix::io::read(file, &mut *buffer).ok()?;
    str::from_utf8(&buffer[..length]).ok()
}
