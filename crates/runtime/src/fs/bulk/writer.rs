//! The writer of a file stream.
//!
//! ```text
//!   buffered --- LEAST_DIRECT bytes since the last flush, and aligned ---> direct
//!      ^                                                                     |
//!      '-------- a flush, or for good after a direct write falls short ------'
//! ```
//!
//! The two kinds of write never overlap in time: a direct write fails if the cached pages around it are dirtied
//! meanwhile.

use std::collections::VecDeque;
use std::io::{self, ErrorKind, Seek, SeekFrom, Write};
use std::ops::Range;
use std::os::unix::fs::FileExt;
use std::path::Path;
use std::{fmt, mem, process};

use crate::io::is_interrupt;

use super::block::{ALIGNMENT, BLOCK, Block};
use super::buffered::{BUFFERED, prepare};
use super::bulk_file::BulkFile;
use super::direct::{DirectQueue, Direction, Finished, LEAST_DIRECT};
use crate::fs::file::File;

/// Writes a file in order, as fast as its device allows. End with [`finish`](Self::finish).
///
/// Once a few megabytes have come with no `flush`, bytes go straight to the device while the caller carries on. They
/// arrive in order, so the file always holds a prefix of what was written, also if the process is killed.
///
/// A failed write is reported by a later call, and then by every call after it. The file is left with all the bytes
/// before the failure, and grows no further. A cancellation or a deadline is no such failure, and loses nothing.
///
/// Dropping it writes what is left, but does not wait for the disk. If that fails and no call has reported it, it says
/// so on standard error. A forked child's copy writes nothing.
pub struct Writer {
    file: BulkFile,
    /// The file's position when this last moved it. `None` if the file has none, or appends.
    position: Option<u64>,
    /// The bytes being gathered lie in this block during direct I/O, and otherwise in `buffered`.
    block: Option<Block>,
    buffered: Vec<u8>,
    gathered: Range<usize>,
    /// Direct I/O may start from this offset on.
    direct_from: u64,
    queue: Option<DirectQueue>,
    /// Direct writes that fell short, in order. `count` is how much has been written since.
    short_writes: VecDeque<Finished>,
    failure: Option<io::Error>,
    process: u32,
}

impl Writer {
    /// Creates or empties a file, to write it from its start.
    pub fn create(path: impl AsRef<Path>) -> io::Result<Self> {
        Self::new(File::create(path)?)
    }

    /// Writes an open file from its present position, which each flush brings up to date.
    pub fn new(file: File) -> io::Result<Self> {
        let file = BulkFile::from(file);
        let position = prepare(&file, true)?;
        let direct_from = position.map_or(u64::MAX, |position| position + LEAST_DIRECT);
        Ok(Self {
            file,
            position,
            block: None,
            buffered: Vec::new(),
            gathered: 0..0,
            direct_from,
            queue: None,
            short_writes: VecDeque::new(),
            failure: None,
            process: process::id(),
        })
    }

    /// Writes what is left, and waits until all of it is on the disk. Success means that no write has failed.
    ///
    /// # Errors
    ///
    /// If any write has failed, now or earlier, or the wait is cancelled or reaches a deadline.
    pub fn finish(mut self) -> io::Result<()> {
        self.flush()?;
        // Only this reports a failure of the page cache's own writes.
        match self.file.sync_data() {
            // A pipe, a device or a file of the kernel's has no disk.
            Err(error) if error.raw_os_error() == Some(libc::EINVAL) => Ok(()),
            outcome => outcome,
        }
    }

    /// How many bytes are gathered before they go. A buffered write ends where a direct one could start.
    fn capacity(&self) -> usize {
        let start = self.position.map_or(0, |position| position.wrapping_sub(self.gathered.start as u64));
        // After a partial write, somebody else may have moved the position.
        if self.block.is_some() { BLOCK } else { self.gathered.end.max(BUFFERED - (start % ALIGNMENT) as usize) }
    }

    /// Sends off a full buffer.
    fn dispatch(&mut self) -> io::Result<()> {
        self.check_process()?;
        while self.short_writes.is_empty() && self.queue.as_ref().is_some_and(DirectQueue::is_full) {
            self.wait_oldest()?;
        }
        let may_submit = self.short_writes.is_empty() && self.direct_from != u64::MAX && self.gathered.start == 0;
        if let (Some(queue), Some(block)) = (&mut self.queue, &mut self.block)
            && may_submit
            // Whoever shares the file's position then writes beyond this block.
            && let Ok(end) = (&*self.file).seek(SeekFrom::Current(BLOCK as i64))
        {
            let full = mem::replace(block, queue.block());
            queue.submit(full, end - BLOCK as u64);
            self.position = Some(end);
            self.gathered = 0..0;
            return Ok(());
        }
        self.drain()
    }

    fn consider_direct(&mut self) {
        let is_due = self.position.is_some_and(|position| position >= self.direct_from && position % ALIGNMENT == 0);
        if is_due && self.block.is_none() {
            self.queue = self.queue.take().or_else(|| DirectQueue::open(&self.file, Direction::Write));
            self.block = self.queue.as_mut().map(DirectQueue::block);
            if self.block.is_none() {
                self.direct_from = u64::MAX;
            }
        }
    }

    /// Waits for the oldest direct write, and says whether there was one.
    fn wait_oldest(&mut self) -> io::Result<bool> {
        let Some(queue) = &mut self.queue else { return Ok(false) };
        let Some(finished) = queue.wait_oldest()? else { return Ok(false) };
        if finished.count == Some(BLOCK) {
            queue.give_back(finished.block);
        } else {
            self.direct_from = u64::MAX;
            self.short_writes.push_back(Finished { count: None, ..finished });
        }
        Ok(true)
    }

    /// Hands every byte to the kernel, and ends direct I/O.
    fn drain(&mut self) -> io::Result<()> {
        while self.wait_oldest()? {}
        while let Some(Finished { block, offset, count }) = self.short_writes.front_mut() {
            let written = count.unwrap_or(0);
            let at = *offset + written as u64;
            match write_some(|| self.file.write_at(&block[written..], at)) {
                Ok(more) if written + more == BLOCK => drop(self.short_writes.pop_front()),
                Ok(more) => *count = Some(written + more),
                Err(error) => return Err(self.fail(error)),
            }
        }
        while !self.gathered.is_empty() {
            let bytes = &self.block.as_deref().unwrap_or(&self.buffered)[self.gathered.clone()];
            let outcome = write_buffered(&self.file, &mut self.position, bytes);
            self.gathered.start += outcome.map_err(|error| self.fail(error))?;
        }
        self.gathered = 0..0;
        self.buffered.clear();
        if let Some(block) = self.block.take()
            && let Some(queue) = &mut self.queue
        {
            queue.give_back(block);
        }
        Ok(())
    }

    /// Remembers an error of a write, unless it is only the caller's own cancellation or deadline.
    #[cold]
    fn fail(&mut self, error: io::Error) -> io::Error {
        if !is_interrupt(&error) {
            self.failure = Some(copy(&error));
        }
        error
    }

    fn check_process(&mut self) -> io::Result<()> {
        if self.process != process::id() {
            self.failure = Some(io::Error::new(ErrorKind::PermissionDenied, "the writer belongs to a parent process"));
        }
        self.check()
    }

    fn check(&self) -> io::Result<()> {
        self.failure.as_ref().map_or(Ok(()), |failure| Err(copy(failure)))
    }
}

fn copy(error: &io::Error) -> io::Error {
    error.raw_os_error().map_or_else(|| io::Error::new(error.kind(), error.to_string()), io::Error::from_raw_os_error)
}

/// Writes at the file's own position, and notes where that is afterwards.
fn write_buffered(mut file: &File, position: &mut Option<u64>, bytes: &[u8]) -> io::Result<usize> {
    let count = write_some(|| file.write(bytes))?;
    *position = position.map(|before| file.stream_position().unwrap_or(before + count as u64));
    Ok(count)
}

fn write_some(write: impl FnOnce() -> io::Result<usize>) -> io::Result<usize> {
    // A writer keeps what it could not write, so it needs none of a `File`'s late writes.
    tollfree_fiber::interrupted()?;
    let count = write()?;
    if count == 0 { Err(io::Error::new(ErrorKind::WriteZero, "the file takes no more bytes")) } else { Ok(count) }
}

impl Write for Writer {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        self.check()?;
        if self.gathered.end == self.capacity() {
            self.dispatch()?;
        }
        if self.gathered.end == 0 {
            self.consider_direct();
        }
        let room = self.capacity() - self.gathered.end;
        let part = &bytes[..bytes.len().min(room)];
        match &mut self.block {
            Some(block) => block[self.gathered.end..][..part.len()].copy_from_slice(part),
            None if self.gathered.end == 0 && part.len() == room => {
                self.check_process()?;
                let outcome = write_buffered(&self.file, &mut self.position, part);
                return outcome.map_err(|error| self.fail(error));
            }
            None => self.buffered.extend_from_slice(part),
        }
        self.gathered.end += part.len();
        Ok(part.len())
    }

    /// Makes every byte so far part of the file, for others to read. It does not wait for the disk.
    fn flush(&mut self) -> io::Result<()> {
        self.check_process()?;
        self.drain()?;
        self.direct_from = self.position.map_or(u64::MAX, |position| self.direct_from.max(position + LEAST_DIRECT));
        Ok(())
    }
}

impl Drop for Writer {
    fn drop(&mut self) {
        if self.check_process().is_err() {
            // The caller has been told, or is a forked child.
            return;
        }
        // Ignoring a cancellation suits a disk, but not a pipe that nobody reads.
        let is_file = self.file.metadata().is_ok_and(|about| about.is_file());
        let outcome = if is_file { tollfree_fiber::shielded(|| self.flush()) } else { self.flush() };
        if self.failure.is_some()
            && let Err(error) = outcome
        {
            let _ = writeln!(
                io::stderr(),
                "tollfree: a dropped Writer could not write its last bytes to {:?}: {error}",
                *self.file
            );
        }
    }
}

impl fmt::Debug for Writer {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Writer").field("file", &*self.file).finish_non_exhaustive()
    }
}
