//! Responses on their way out, in bounded memory.
//!
//! A lone piece that is in memory is sent from where it lies, and so is what a [`Stream`] reads. Anything else is
//! gathered into one buffer, a part at a time, so that a head and its body, or the answers to pipelined requests, share
//! a call and a packet.

use std::borrow::Cow;
use std::collections::VecDeque;
use std::io;
use std::ops::Range;
use std::sync::Arc;

use crate::files::{Document, Stream, Streams};

/// The most that is gathered for one call.
const PART: u64 = 128 << 10;
/// With this many pieces queued, further requests wait.
const MANY_PIECES: usize = 64;

#[derive(Default)]
pub struct Outbox {
    pieces: VecDeque<Piece>,
    /// The bytes in `pieces`.
    queued: u64,
    buffer: Vec<u8>,
    /// What is in `buffer` and goes before `pieces`.
    gathered: Range<usize>,
    /// The stream that reads the first piece, if one does.
    stream: Option<Stream>,
}

struct Piece {
    source: Source,
    span: Range<u64>,
}

enum Source {
    Text(Cow<'static, str>),
    Image(Arc<Document>),
}

impl Outbox {
    pub fn is_empty(&self) -> bool {
        self.queued == 0 && self.gathered.is_empty()
    }

    /// Whether another response should join those queued. This bounds the memory and the open files of a connection.
    pub fn has_room(&self) -> bool {
        // Even a head keeps its whole document alive.
        let held: usize = self.pieces.iter().map(|piece| piece.source.in_memory().len()).sum();
        held < PART as usize && self.pieces.len() < MANY_PIECES && self.pieces.iter().all(Piece::holds_no_file)
    }

    /// Whether so much is queued that a slow client will not take it all into its own buffer.
    pub fn is_long(&self) -> bool {
        self.queued > PART
    }

    pub fn push_text(&mut self, text: impl Into<Cow<'static, str>>) {
        let text = text.into();
        self.push(0..text.len() as u64, Source::Text(text));
    }

    pub fn push_span(&mut self, document: &Arc<Document>, span: Range<u64>) {
        self.push(span, Source::Image(document.clone()));
    }

    fn push(&mut self, span: Range<u64>, source: Source) {
        self.queued += span.end - span.start;
        self.pieces.push_back(Piece { source, span });
    }

    /// The next bytes to send. It fails if a file cannot supply what its head promised.
    pub fn peek(&mut self, streams: &Streams) -> io::Result<&[u8]> {
        if self.gathered.is_empty() {
            if self.pieces.len() == 1 && self.pieces[0].holds_no_file() {
                let Piece { source, span } = &self.pieces[0];
                return Ok(&source.in_memory()[span.start as usize..span.end as usize]);
            }
            if let (None, Piece { source: Source::Image(document), span }) = (&self.stream, &self.pieces[0]) {
                self.stream = streams.open(document, span);
            }
            if self.stream.is_none() {
                self.gather()?;
            }
        }
        match &mut self.stream {
            Some(stream) => stream.peek((self.pieces[0].span.end - self.pieces[0].span.start).min(PART) as usize),
            None => Ok(&self.buffer[self.gathered.clone()]),
        }
    }

    /// Drops the first `count` bytes of what `peek` gave.
    pub fn consume(&mut self, count: usize) {
        if self.gathered.is_empty() {
            self.stream.iter_mut().for_each(|stream| stream.consume(count));
            self.shorten_first(count);
        } else {
            self.gathered.start += count;
        }
        if self.is_empty() {
            self.buffer = Vec::new();
        }
    }

    fn gather(&mut self) -> io::Result<()> {
        let (len, mut filled) = (self.queued.min(PART) as usize, 0);
        self.buffer.resize(len, 0);
        while filled < len {
            let Piece { source, span } = &self.pieces[0];
            let count = (span.end - span.start).min((len - filled) as u64) as usize;
            let space = &mut self.buffer[filled..][..count];
            match source {
                Source::Text(text) => space.copy_from_slice(&text.as_bytes()[span.start as usize..][..count]),
                Source::Image(document) => document.read_image(space, span.start)?,
            }
            self.shorten_first(count);
            filled += count;
        }
        self.gathered = 0..len;
        Ok(())
    }

    fn shorten_first(&mut self, count: usize) {
        self.queued -= count as u64;
        self.pieces[0].span.start += count as u64;
        if self.pieces[0].span.is_empty() {
            self.pieces.pop_front();
            self.stream = None;
        }
    }
}

impl Piece {
    fn holds_no_file(&self) -> bool {
        !matches!(&self.source, Source::Image(document) if document.is_on_disk())
    }
}

impl Source {
    fn in_memory(&self) -> &[u8] {
        match self {
            Self::Text(text) => text.as_bytes(),
            Self::Image(document) => document.in_memory(),
        }
    }
}

#[test]
fn a_few_bytes_of_a_document_count_as_all_of_it() {
    use crate::files::{Found, Site};

    let folder = tempfile::tempdir().unwrap();
    std::fs::write(folder.path().join("file"), [0; 100_000]).unwrap();
    let (site, mut outbox) = (Site::new(folder.path()).unwrap(), Outbox::default());
    let has_room = ["/file", "//file"].map(|key| {
        let Found::Document(document) = site.load(key, b"file").unwrap() else { panic!("not a document") };
        outbox.push_span(&document, 0..1);
        outbox.has_room()
    });
    assert_eq!(has_room, [true, false]);
}
