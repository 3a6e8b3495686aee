//! An open file.

use std::fs::{self, Metadata, Permissions};
use std::io::{self, IoSlice, IoSliceMut, Read, Seek, SeekFrom, Write};
use std::os::fd::{AsFd, BorrowedFd};
use std::os::unix::fs::{FileExt, FileTypeExt};
use std::path::Path;
use std::sync::{Arc, OnceLock};

use rustix::fs::{FlockOperation, flock};

use crate::call::blocking;
use crate::io::{self as calls, Locks, Position};
use crate::{file_refs, owns_descriptor, reads_and_writes_by_reference};

use super::handle::Handle;
use super::options::OpenOptions;
use tollfree_fiber::sync::Semaphore;

/// An open file, pipe or device. [`FileExt`] reads and writes at an offset, and parks the fiber too.
///
/// A fiber that is cancelled, or whose deadline has passed, can still make 64 writes to a regular file. So a
/// [`BufWriter`](io::BufWriter) that it drops loses nothing, and a loop of writes still ends. If it may need more,
/// it should write inside [`shielded`](tollfree_fiber::shielded).
pub struct File {
    handle: Handle,
    /// Made at the first transfer, and shared with clones.
    cursor: OnceLock<Cursor>,
}

#[derive(Clone)]
enum Cursor {
    /// An io_uring does not lock a file's position as `read` and `write` do, so those who use it take turns here.
    Shared(Arc<Semaphore>),
    /// A pipe, a terminal or the like, which has no position.
    Stream { has_name: bool },
}

owns_descriptor!(File, fs::File, handle);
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
    ///
    /// Those who sync this file or its clones at once share one sync, which begins after each of them has asked.
    /// The kernel reports a failed write only once, so after an error a later success says nothing of earlier writes.
    pub fn sync_all(&self) -> io::Result<()> {
        self.sync(true)
    }

    /// Like [`sync_all`](Self::sync_all), for the contents alone.
    pub fn sync_data(&self) -> io::Result<()> {
        self.sync(false)
    }

    fn sync(&self, with_metadata: bool) -> io::Result<()> {
        self.handle.syncs().join(with_metadata, |with_metadata| calls::sync(self.fd(), !with_metadata, self.locks()))
    }

    /// Waits for sole hold of the file's `flock`. No event announces that, so it tries at intervals of up to 20 ms.
    ///
    /// The lock lasts until [`unlock`](Self::unlock), or until this and its clones are closed.
    pub fn lock(&self) -> io::Result<()> {
        calls::retry(|| flock(&self.handle, FlockOperation::NonBlockingLockExclusive))
    }

    /// Like [`lock`](Self::lock), for a hold that others may share.
    pub fn lock_shared(&self) -> io::Result<()> {
        calls::retry(|| flock(&self.handle, FlockOperation::NonBlockingLockShared))
    }

    /// Like [`lock`](Self::lock), but fails with `WouldBlock` instead of waiting.
    pub fn try_lock(&self) -> io::Result<()> {
        Ok(flock(&self.handle, FlockOperation::NonBlockingLockExclusive)?)
    }

    /// Like [`lock_shared`](Self::lock_shared), but fails with `WouldBlock` instead of waiting.
    pub fn try_lock_shared(&self) -> io::Result<()> {
        Ok(flock(&self.handle, FlockOperation::NonBlockingLockShared)?)
    }

    /// Gives the lock up.
    pub fn unlock(&self) -> io::Result<()> {
        Ok(flock(self.fd(), FlockOperation::Unlock)?)
    }

    /// Cuts the file, or extends it with zeroes.
    pub fn set_len(&self, length: u64) -> io::Result<()> {
        tollfree_fiber::interrupted()?;
        blocking(|| self.handle.std.set_len(length))
    }

    /// Another handle to the same open file, with the same position.
    pub fn try_clone(&self) -> io::Result<Self> {
        Ok(Self { handle: self.handle.try_clone()?, cursor: self.cursor()?.clone().into() })
    }

    /// The file's size, type and times.
    pub fn metadata(&self) -> io::Result<Metadata> {
        self.handle.std.metadata()
    }

    /// Changes the file's permissions.
    pub fn set_permissions(&self, permissions: Permissions) -> io::Result<()> {
        self.handle.std.set_permissions(permissions)
    }

    /// A file that this crate has just opened, so it has no lock.
    pub(super) fn unexposed(std: fs::File) -> Self {
        Self { handle: Handle::new(std, false), cursor: OnceLock::new() }
    }

    /// The descriptor, for the crate's own calls.
    pub(super) fn fd(&self) -> BorrowedFd<'_> {
        self.handle.std.as_fd()
    }

    fn locks(&self) -> Locks {
        let is_nameless = || matches!(self.cursor.get(), Some(Cursor::Stream { has_name: false }));
        if self.handle.is_exposed() && !is_nameless() { Locks::Unknown } else { Locks::None }
    }

    fn cursor(&self) -> io::Result<&Cursor> {
        if let Some(cursor) = self.cursor.get() {
            return Ok(cursor);
        }
        let kind = self.metadata()?.file_type();
        let seekable = kind.is_file() || kind.is_dir() || kind.is_block_device();
        Ok(self.cursor.get_or_init(|| {
            if seekable {
                Cursor::Shared(Arc::new(Semaphore::new(1)))
            } else {
                Cursor::Stream { has_name: file_refs::has_name(self.fd()) }
            }
        }))
    }

    /// An io_uring ignores an offset into a pipe, where `pread` and `pwrite` refuse it.
    fn is_stream(&self) -> io::Result<bool> {
        Ok(matches!(self.cursor()?, Cursor::Stream { .. }))
    }

    fn at_cursor<T>(&self, call: impl FnOnce(Position, Locks) -> io::Result<T>) -> io::Result<T> {
        let Cursor::Shared(turn) = self.cursor()? else { return call(Position::Stream, self.locks()) };
        // The wait is for a disk, and the call itself decides what a cancellation means.
        if !turn.try_acquire() {
            tollfree_fiber::shielded(|| turn.acquire())?;
        }
        let outcome = call(Position::Cursor, self.locks());
        turn.release();
        outcome
    }
}

impl OpenOptions {
    /// Opens the file.
    pub fn open(&self, path: impl AsRef<Path>) -> io::Result<File> {
        Ok(File::unexposed(self.open_fd(path.as_ref())?.into()))
    }
}

impl From<fs::File> for File {
    fn from(std: fs::File) -> Self {
        Self { handle: Handle::new(std, true), cursor: OnceLock::new() }
    }
}

impl From<File> for fs::File {
    fn from(file: File) -> Self {
        // Its clones may live on.
        file.handle.expose();
        file.handle.std
    }
}

impl Read for &File {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        self.read_vectored(&mut [IoSliceMut::new(buffer)])
    }

    fn read_vectored(&mut self, buffers: &mut [IoSliceMut<'_>]) -> io::Result<usize> {
        self.at_cursor(|position, locks| calls::read(self.fd(), buffers, position, locks))
    }
}

impl Write for &File {
    fn write(&mut self, buffer: &[u8]) -> io::Result<usize> {
        self.write_vectored(&[IoSlice::new(buffer)])
    }

    fn write_vectored(&mut self, buffers: &[IoSlice<'_>]) -> io::Result<usize> {
        self.at_cursor(|position, locks| calls::write(self.fd(), buffers, position, locks))
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}

impl FileExt for File {
    fn read_at(&self, buffer: &mut [u8], offset: u64) -> io::Result<usize> {
        if self.is_stream()? {
            return blocking(|| self.handle.std.read_at(buffer, offset));
        }
        calls::read(self.fd(), &mut [IoSliceMut::new(buffer)], Position::At(offset), self.locks())
    }

    fn write_at(&self, buffer: &[u8], offset: u64) -> io::Result<usize> {
        if self.is_stream()? {
            return blocking(|| self.handle.std.write_at(buffer, offset));
        }
        calls::write(self.fd(), &[IoSlice::new(buffer)], Position::At(offset), self.locks())
    }
}

impl Seek for &File {
    fn seek(&mut self, to: SeekFrom) -> io::Result<u64> {
        self.at_cursor(|_, _| (&self.handle.std).seek(to))
    }
}

impl Seek for File {
    fn seek(&mut self, to: SeekFrom) -> io::Result<u64> {
        (&*self).seek(to)
    }
}
