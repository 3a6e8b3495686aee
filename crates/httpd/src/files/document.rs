//! One version of a file, ready to be sent.

use std::fs::{File, Metadata};
use std::io;
use std::ops::Range;
use std::os::unix::fs::FileExt;
use std::path::Path;
use std::time::{Duration, SystemTime, UNIX_EPOCH};

use httpdate::HttpDate;
use mime_guess::mime;
use rustix::fs::{OFlags, fcntl_setfl};

use super::beneath::Root;
use super::dates::{Dates, Identity, Meaning};
use super::reach::Reach;
use super::snapshot::Snapshot;
use super::version::{Version, Watch};

/// A document's *image* is its whole `200` response: the head, then the body.
pub struct Document {
    pub len: u64,
    /// The entity tag, with its quotes.
    pub tag: String,
    /// In whole seconds, as clients see it.
    pub modified: SystemTime,
    /// Whether that second was over when the file was read, so that no later version can be modified in it.
    pub is_date_final: bool,
    pub media_type: String,
    identity: Identity,
    head_len: u64,
    /// The image, or only its head if there is a `file`.
    memory: Vec<u8>,
    file: Option<(tollfree::fs::File, Watch)>,
}

impl Document {
    pub(super) fn new(
        root: &Root,
        dates: &Dates,
        name: &Path,
        file: File,
        metadata: &Metadata,
        reach: Reach,
    ) -> io::Result<Self> {
        let Snapshot { version, tag, body } = Snapshot::take(&file, Version::from_metadata(metadata), reach)?;
        let (len, memory, file) = match body {
            Some(body) => (body.len() as u64, body, None),
            None => {
                // A ring would honour `O_NONBLOCK` on some file systems.
                fcntl_setfl(&file, OFlags::empty())?;
                (version.len, Vec::new(), Some((file.into(), Watch::new(version, root.path_of(name)))))
            }
        };
        let now = SystemTime::now();
        let modified = UNIX_EPOCH.checked_add(Duration::from_secs(version.modified_second()));
        let modified = HttpDate::from(modified.map_or(now, |modified| modified.min(now))).into();
        let mut document = Self {
            len,
            identity: dates.note(name, &tag, modified),
            tag,
            modified,
            is_date_final: modified + Duration::from_secs(1) <= now,
            media_type: media_type(name),
            head_len: 0,
            memory,
            file,
        };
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

    /// Which versions of this file have been served with `date`.
    pub fn meaning_of(&self, date: SystemTime, dates: &Dates) -> Meaning {
        dates.meaning(date, self.identity)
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
        self.file.as_ref().map(|(file, _)| file).zip(offset.checked_sub(self.head_len))
    }

    /// Fails unless all that has been read from the file so far is of the version that the head describes.
    pub(super) fn check_unchanged(&self) -> io::Result<()> {
        self.file.as_ref().map_or(Ok(()), |(file, watch)| watch.check(file))
    }

    /// Fills `buffer` from the image. It fails if the file has changed.
    pub fn read_image(&self, buffer: &mut [u8], offset: u64) -> io::Result<()> {
        let held = self.memory.get(offset as usize..).unwrap_or_default();
        let (front, rest) = buffer.split_at_mut(held.len().min(buffer.len()));
        front.copy_from_slice(&held[..front.len()]);
        match self.on_disk(offset + front.len() as u64) {
            Some((file, offset)) if !rest.is_empty() => {
                file.read_exact_at(rest, offset).and_then(|()| self.check_unchanged())
            }
            _ => Ok(()),
        }
    }
}

/// Text is declared to be UTF-8, except in formats that state their own encoding, which this would override.
fn media_type(name: &Path) -> String {
    let guess = mime_guess::from_path(name).first_or_octet_stream();
    let needs_charset = guess.type_() == mime::TEXT && ![mime::HTML, mime::XML, mime::CSS].contains(&guess.subtype());
    format!("{guess}{}", if needs_charset { "; charset=utf-8" } else { "" })
}
