//! The reader of a file stream.

use std::fmt;
use std::io::{self, BufRead, Read};
use std::ops::Range;
use std::os::unix::fs::FileExt;
use std::path::Path;

use crate::io as calls;

use super::block::Block;
use super::buffered::{BUFFERED, prepare};
use super::bulk_file::BulkFile;
use super::read_ahead::ReadAhead;
use crate::fs::file::File;

/// The kernel copies faster to a multiple of this.
const CACHE_LINE: usize = 64;

/// Reads a file in order, as fast as its device or the page cache allows.
///
/// What is cached is copied from the cache. The rest of a large file comes straight from the device, ahead of the
/// caller, and stays uncached. [`BufRead`] lends those bytes with no copy.
///
/// A read gives 0 at the end of the file as it is then, and a later one finds what has been added. Up to 8 MiB that
/// were read ahead may be older than a change to the file. After a cancellation or a deadline, no byte is lost.
pub struct Reader {
    file: BulkFile,
    /// Where the bytes after `unread` are. `None` if the file keeps its own position.
    position: Option<u64>,
    ahead: ReadAhead,
    /// `unread` lies in this if there is one, and otherwise in `buffered`.
    block: Option<Block>,
    buffered: Vec<u8>,
    unread: Range<usize>,
}

impl Reader {
    /// Opens a file, to read it from its start.
    pub fn open(path: impl AsRef<Path>) -> io::Result<Self> {
        Self::new(File::open(path)?)
    }

    /// Reads an open file from its present position. That of a regular file does not move.
    pub fn new(file: File) -> io::Result<Self> {
        let file = BulkFile::from(file);
        let position = prepare(&file, false)?;
        Ok(Self { file, position, ahead: ReadAhead::default(), block: None, buffered: Vec::new(), unread: 0..0 })
    }

    /// Whether anything is unread, after taking the next block if this part of the file is read directly.
    fn has_unread(&mut self) -> io::Result<bool> {
        if self.unread.is_empty()
            && let Some(position) = &mut self.position
        {
            self.unread = 0..0;
            if let Some(block) = self.block.take() {
                self.ahead.give_back(block);
            }
            if let Some((block, unread)) = self.ahead.take(&self.file, *position)? {
                *position += unread.len() as u64;
                self.block = Some(block);
                self.unread = unread;
            }
        }
        Ok(!self.unread.is_empty())
    }

    fn fill_buffered(&mut self) -> io::Result<()> {
        self.buffered.resize(BUFFERED + CACHE_LINE, 0);
        let start = self.buffered.as_ptr().addr().wrapping_neg() % CACHE_LINE;
        self.unread =
            start..start + read_buffered(&self.file, &mut self.position, &mut self.buffered[start..][..BUFFERED])?;
        Ok(())
    }

    fn unread(&self) -> &[u8] {
        &self.block.as_deref().unwrap_or(&self.buffered)[self.unread.clone()]
    }
}

fn read_buffered(mut file: &File, position: &mut Option<u64>, buffer: &mut [u8]) -> io::Result<usize> {
    let Some(position) = position else { return file.read(buffer) };
    // A small file's few calls are better off in the batch.
    let cached = if *position >= BUFFERED as u64 { calls::read_cached(file.fd(), buffer, *position) } else { None };
    let count = match cached {
        Some(count) => count,
        None => file.read_at(buffer, *position)?,
    };
    *position += count as u64;
    Ok(count)
}

impl Read for Reader {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        if !buffer.is_empty() && !self.has_unread()? {
            // From this size on, a call costs less than a second copy.
            if buffer.len() >= BUFFERED / 4 {
                let part = buffer.len().min(4 * BUFFERED);
                return read_buffered(&self.file, &mut self.position, &mut buffer[..part]);
            }
            self.fill_buffered()?;
        }
        let count = self.unread().read(buffer)?;
        self.consume(count);
        Ok(count)
    }
}

impl BufRead for Reader {
    fn fill_buf(&mut self) -> io::Result<&[u8]> {
        if !self.has_unread()? {
            self.fill_buffered()?;
        }
        Ok(self.unread())
    }

    fn consume(&mut self, count: usize) {
        self.unread.start += count.min(self.unread.len());
    }
}

impl fmt::Debug for Reader {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Reader").field("file", &*self.file).finish_non_exhaustive()
    }
}
