//! One version of a file, ready to be sent.

use std::fs::{File, Metadata};
use std::io::{self, ErrorKind, IoSliceMut, Read};
use std::ops::Range;
use std::os::unix::fs::FileExt;
use std::os::unix::fs::MetadataExt;
use std::path::Path;
use std::time::{Duration, SystemTime, UNIX_EPOCH};

use httpdate::HttpDate;
use mime_guess::mime;
use rustix::fs::{OFlags, fcntl_setfl};
use rustix::io::{ReadWriteFlags, preadv2};

use super::Reach;

/// A file up to this size is read whole. A larger one is read as it is sent.
const SMALL: u64 = 128 << 10;

/// A document's *image* is its whole `200` response: the head, then the body.
pub struct Document {
    pub len: u64,
    /// The entity tag, with its quotes.
    pub tag: String,
    /// In whole seconds, as clients see it.
    pub modified: SystemTime,
    pub media_type: String,
    head_len: u64,
    /// The image, or only its head if there is a `file`.
    memory: Vec<u8>,
    file: Option<tollfree::fs::File>,
}

impl Document {
    pub(super) fn new(name: &Path, file: File, metadata: &Metadata, reach: Reach) -> io::Result<Self> {
        let (len, body, file) = if metadata.len() <= SMALL {
            let body = read_whole(&file, metadata.len(), reach)?;
            (body.len() as u64, body, None)
        } else {
            // A ring would honour `O_NONBLOCK` on some file systems.
            fcntl_setfl(&file, OFlags::empty())?;
            (metadata.len(), Vec::new(), Some(file.into()))
        };
        let now = SystemTime::now();
        let modified = UNIX_EPOCH.checked_add(Duration::from_secs(metadata.mtime().max(0) as u64));
        let modified = HttpDate::from(modified.map_or(now, |modified| modified.min(now))).into();
        // The time of the last change cannot be set back, as that of modification is by `cp -p` and many builds.
        let tag = format!("\"{:x}-{:x}.{:x}-{len:x}\"", metadata.mtime(), metadata.ctime(), metadata.ctime_nsec());
        let mut document = Self { len, tag, modified, media_type: media_type(name), head_len: 0, memory: body, file };
        let head = format!(
            "HTTP/1.1 200 OK\r\nDate: {}\r\n{}Content-Type: {}\r\n\
             Content-Length: {len}\r\nAccept-Ranges: bytes\r\n\r\n",
            HttpDate::from(now),
            document.validators(),
            document.media_type,
        );
        document.head_len = head.len() as u64;
        document.memory = [head.as_bytes(), &document.memory].concat();
        Ok(document)
    }

    /// The fields by which a client can later ask whether its copy is current.
    pub fn validators(&self) -> String {
        format!("ETag: {}\r\nLast-Modified: {}\r\n", self.tag, HttpDate::from(self.modified))
    }

    pub fn is_on_disk(&self) -> bool {
        self.file.is_some()
    }

    /// As much of the image as is in memory.
    pub fn in_memory(&self) -> &[u8] {
        &self.memory
    }

    /// Where a range of the file lies in the image.
    pub fn in_image(&self, range: &Range<u64>) -> Range<u64> {
        self.head_len + range.start..self.head_len + range.end
    }

    /// The file and the place in it of the image's byte at `offset`, unless that is in memory.
    pub(super) fn on_disk(&self, offset: u64) -> Option<(&tollfree::fs::File, u64)> {
        self.file.as_ref().zip(offset.checked_sub(self.head_len))
    }

    /// Fills `buffer` from the image. It fails if the file has shrunk.
    pub fn read_image(&self, buffer: &mut [u8], offset: u64) -> io::Result<()> {
        let held = self.memory.get(offset as usize..).unwrap_or_default();
        let (front, rest) = buffer.split_at_mut(held.len().min(buffer.len()));
        front.copy_from_slice(&held[..front.len()]);
        match self.on_disk(offset + front.len() as u64) {
            Some((file, offset)) if !rest.is_empty() => file.read_exact_at(rest, offset),
            _ => Ok(()),
        }
    }
}

fn read_whole(file: &File, len: u64, reach: Reach) -> io::Result<Vec<u8>> {
    let mut body = vec![0; len as usize];
    if reach == Reach::Disk {
        body.clear();
        file.take(len).read_to_end(&mut body)?;
    } else if preadv2(file, &mut [IoSliceMut::new(&mut body)], 0, ReadWriteFlags::NOWAIT)? < len as usize {
        return Err(ErrorKind::WouldBlock.into());
    }
    Ok(body)
}

/// Text is declared to be UTF-8, except in formats that state their own encoding, which this would override.
fn media_type(name: &Path) -> String {
    let guess = mime_guess::from_path(name).first_or_octet_stream();
    let needs_charset = guess.type_() == mime::TEXT && ![mime::HTML, mime::XML, mime::CSS].contains(&guess.subtype());
    format!("{guess}{}", if needs_charset { "; charset=utf-8" } else { "" })
}
