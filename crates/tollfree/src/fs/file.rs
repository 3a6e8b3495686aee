//! An open file.

use std::fs::{self, Metadata, Permissions};
use std::io::{self, IoSlice, IoSliceMut, Read, Seek, SeekFrom, Write};
use std::os::fd::AsFd;
use std::os::unix::fs::{FileExt, FileTypeExt};
use std::path::Path;
use std::sync::{Arc, OnceLock};

use tollfree_calls::io::{self as calls, Position};

use super::OpenOptions;
use crate::descriptor::{forward, owns_descriptor, reads_and_writes_by_reference};
use crate::sync::Semaphore;

/// An open file, pipe or device. [`FileExt`] reads and writes at an offset, and parks the fiber too.
pub struct File {
    std: fs::File,
    /// Made at the first transfer, and shared with clones.
    cursor: OnceLock<Cursor>,
}

#[derive(Clone)]
enum Cursor {
    /// A ring does not lock a file's position as `read` and `write` do, so those who use it take turns here.
    Shared(Arc<Semaphore>),
    /// A pipe, a terminal or the like, which has no position.
    Stream,
}

owns_descriptor!(File, fs::File, std);
reads_and_writes_by_reference!(File);

impl File {
    /// Opens a file to read.
    pub fn open(path: impl AsRef<Path>) -> io::Result<Self> {
        Self::options().read(true).open(path)
    }

    /// Creates or empties a file, and opens it to write.
    pub fn create(path: impl AsRef<Path>) -> io::Result<Self> {
        Self::options().write(true).create(true).truncate(true).open(path)
    }

    /// Creates a file that must not exist, and opens it to read and write.
    pub fn create_new(path: impl AsRef<Path>) -> io::Result<Self> {
        Self::options().read(true).write(true).create_new(true).open(path)
    }

    /// Other ways to open a file.
    pub fn options() -> OpenOptions {
        OpenOptions::new()
    }

    /// Waits until the contents and the metadata are on the disk.
    pub fn sync_all(&self) -> io::Result<()> {
        calls::sync(self.std.as_fd(), false)
    }

    /// Waits until the contents are on the disk.
    pub fn sync_data(&self) -> io::Result<()> {
        calls::sync(self.std.as_fd(), true)
    }

    /// Cuts the file, or extends it with zeroes.
    pub fn set_len(&self, length: u64) -> io::Result<()> {
        tollfree_fiber::interrupted()?;
        crate::blocking(|| self.std.set_len(length))
    }

    /// Another handle to the same open file, with the same position.
    pub fn try_clone(&self) -> io::Result<Self> {
        Ok(Self { std: self.std.try_clone()?, cursor: self.cursor()?.clone().into() })
    }

    forward! { std:
        /// The file's size, type and times.
        fn metadata() -> Metadata;
        /// Changes the file's permissions.
        fn set_permissions(permissions: Permissions) -> ();
    }

    fn cursor(&self) -> io::Result<&Cursor> {
        if let Some(cursor) = self.cursor.get() {
            return Ok(cursor);
        }
        let kind = self.metadata()?.file_type();
        let seekable = kind.is_file() || kind.is_dir() || kind.is_block_device();
        Ok(self
            .cursor
            .get_or_init(|| if seekable { Cursor::Shared(Arc::new(Semaphore::new(1))) } else { Cursor::Stream }))
    }

    /// A ring ignores an offset into a pipe, where `pread` and `pwrite` refuse it.
    fn is_stream(&self) -> io::Result<bool> {
        Ok(matches!(self.cursor()?, Cursor::Stream))
    }

    fn at_cursor<T>(&self, call: impl FnOnce(Position) -> io::Result<T>) -> io::Result<T> {
        let Cursor::Shared(turn) = self.cursor()? else { return call(Position::Stream) };
        turn.acquire()?;
        let outcome = call(Position::Cursor);
        turn.release();
        outcome
    }
}

impl From<fs::File> for File {
    fn from(std: fs::File) -> Self {
        Self { std, cursor: OnceLock::new() }
    }
}

impl From<File> for fs::File {
    fn from(file: File) -> Self {
        file.std
    }
}

impl Read for &File {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        self.read_vectored(&mut [IoSliceMut::new(buffer)])
    }

    fn read_vectored(&mut self, buffers: &mut [IoSliceMut<'_>]) -> io::Result<usize> {
        self.at_cursor(|position| calls::read(self.std.as_fd(), buffers, position))
    }
}

impl Write for &File {
    fn write(&mut self, buffer: &[u8]) -> io::Result<usize> {
        self.write_vectored(&[IoSlice::new(buffer)])
    }

    fn write_vectored(&mut self, buffers: &[IoSlice<'_>]) -> io::Result<usize> {
        self.at_cursor(|position| calls::write(self.std.as_fd(), buffers, position))
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}

impl FileExt for File {
    fn read_at(&self, buffer: &mut [u8], offset: u64) -> io::Result<usize> {
        if self.is_stream()? {
            return crate::blocking(|| self.std.read_at(buffer, offset));
        }
        calls::read(self.std.as_fd(), &mut [IoSliceMut::new(buffer)], Position::At(offset))
    }

    fn write_at(&self, buffer: &[u8], offset: u64) -> io::Result<usize> {
        if self.is_stream()? {
            return crate::blocking(|| self.std.write_at(buffer, offset));
        }
        calls::write(self.std.as_fd(), &[IoSlice::new(buffer)], Position::At(offset))
    }
}

impl Seek for &File {
    fn seek(&mut self, to: SeekFrom) -> io::Result<u64> {
        self.at_cursor(|_| (&self.std).seek(to))
    }
}

impl Seek for File {
    fn seek(&mut self, to: SeekFrom) -> io::Result<u64> {
        (&*self).seek(to)
    }
}
