//! The first download of a very large file, which is read ahead from the device and sent with no copy of ours.
//!
//! That leaves the file uncached. One that is asked for again may be popular, so it then goes through the page cache.

use std::hash::{BuildHasher, BuildHasherDefault, DefaultHasher};
use std::io::{self, BufRead, ErrorKind, Seek, SeekFrom};
use std::ops::Range;
use std::sync::Arc;
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::Relaxed;

use tollfree::fs::Reader;

use super::Document;

/// Fewer bytes than this are not worth a stream.
const LEAST: u64 = 32 << 20;
/// Each stream takes 10 MiB and two descriptors.
const MOST_AT_ONCE: usize = 8;

pub struct Streams {
    /// Each open stream has a clone.
    permits: Arc<()>,
    /// Hashes of the entity tags that have been asked for, where a newer one may push an older one out.
    seen: [AtomicU64; 1024],
}

pub struct Stream {
    reader: Box<Reader>,
    document: Arc<Document>,
    _permit: Arc<()>,
}

impl Streams {
    pub(super) fn new() -> Self {
        Self { permits: Arc::default(), seen: [const { AtomicU64::new(0) }; 1024] }
    }

    /// `None` unless a span of the document's image is better read this way.
    pub fn open(&self, document: &Arc<Document>, span: &Range<u64>) -> Option<Stream> {
        let (file, offset) = document.on_disk(span.start).filter(|_| span.end - span.start >= LEAST)?;
        let hash = BuildHasherDefault::<DefaultHasher>::new().hash_one(&document.tag);
        // This orders no other memory.
        let was_seen = self.seen[hash as usize % self.seen.len()].swap(hash, Relaxed) == hash;
        if was_seen {
            return None;
        }
        let _permit = self.permits.clone();
        if Arc::strong_count(&_permit) > 1 + MOST_AT_ONCE {
            return None;
        }
        // The clone shares its position with a file that serves this request alone, and is read only at offsets.
        let mut file = file.try_clone().ok()?;
        let reader = file.seek(SeekFrom::Start(offset)).and_then(|_| Reader::new(file)).ok()?;
        Some(Stream { reader: Box::new(reader), document: document.clone(), _permit })
    }
}

impl Stream {
    /// Up to `most` of the next bytes. It fails if the file has changed.
    pub fn peek(&mut self, most: usize) -> io::Result<&[u8]> {
        match self.reader.fill_buf()? {
            [] => Err(ErrorKind::UnexpectedEof.into()),
            bytes => self.document.check_unchanged().map(|()| &bytes[..bytes.len().min(most)]),
        }
    }

    pub fn consume(&mut self, count: usize) {
        self.reader.consume(count);
    }
}
