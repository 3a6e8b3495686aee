//! Both ends of the streams between hosts.
//!
//! The dialer says its role, and is greeted. A reader then sends its cursor after each frame. A relay is sent each
//! frame's number, its length and its bytes, and at last `END`.

use std::io::{Error, ErrorKind, Read, Result, Write};
use std::sync::{Arc, Mutex, RwLock};
use std::time::{Duration, Instant};

use tollfree_fiber::{lock, shielded};
use tollfree_rma::port::{self, Line};
use tollfree_rma::stream;

use super::layout::{ENDED, GREETING, LOST, Layout, SlowReader};
use super::reader::{Found, Reader};
use super::writer::{Audience, Writer};
use crate::deadline::for_at_most;
use crate::words;

const READER: u64 = 1;
const RELAY: u64 = 2;
const END: u64 = u64::MAX;
/// How often to try for a mirror whose name is taken. Each try takes some tens of milliseconds.
const TRIES: usize = 100;
/// How often an idle relay sees whether it still has readers, and a forwarder whether it still has a relay.
const IDLE_INTERVAL: Duration = Duration::from_millis(250);
/// How often an idle reader looks at its mirror's pulse.
pub const LOOK_INTERVAL: Duration = Duration::from_secs(1);
/// A relay counts as stopped after this many looks with no change. A wrong guess costs only a second copy of the frames.
const STOPPED: u32 = 2;
/// With no writer to start another from, it is waited for until this many.
const MOST_SILENCES: u32 = 30;

fn read_words<const N: usize>(input: &mut stream::Reader) -> Result<[u64; N]> {
    let mut bytes = [[0; 8]; N];
    input.read_exact(bytes.as_flattened_mut()).map(|()| bytes.map(u64::from_le_bytes))
}

/// Acts for a reader or a relay on another host, until that goes. A forwarder holds `forwarding` until it has sent all.
pub fn serve(audience: &Audience, line: Line, forwarding: &RwLock<()>) -> Result<()> {
    let (mut input, mut output) = port::into_stream(line)?;
    let is_relay = read_words(&mut input)? == [RELAY];
    let _forwarding = is_relay.then(|| forwarding.read());
    let mut reader = Reader::attach(audience.admit_own(is_relay)?)?;
    output.write_all(&reader.layout().greeting(reader.cursor))?;
    if !is_relay {
        loop {
            reader.advance(read_words::<1>(&mut input)?[0]);
        }
    }
    // The readers of a relay that has gone may need even the oldest frame.
    reader.cursor = 0;
    loop {
        let bytes = match for_at_most(IDLE_INTERVAL, || reader.wait())? {
            Some(Found::Frame(bytes)) => bytes,
            Some(Found::End(_)) => return output.write_all(&words::pack(&[END, 0])),
            // A relay says nothing more, so whatever this finds is the end of its stream.
            None if for_at_most(Duration::ZERO, || input.peek(1).map(drop))?.is_some() => return Ok(()),
            None => continue,
        };
        // SAFETY: the frame is pinned until `advance`.
        let bytes = unsafe { &*bytes };
        // A short frame travels with its head.
        let (first, rest) = bytes.split_at(bytes.len().min(4096));
        output.write_all(&[&words::pack(&[reader.cursor, bytes.len() as u64]), first].concat())?;
        output.write_all(rest)?;
        reader.advance(reader.cursor + 1);
    }
}

fn introduce(line: Line, role: u64) -> Result<(stream::Reader, stream::Writer, (Layout, u64))> {
    let ((mut input, mut output), mut greeting) = (port::into_stream(line)?, [0; GREETING]);
    output.write_all(&role.to_le_bytes())?;
    input.read_exact(&mut greeting)?;
    Ok((input, output, Layout::from_greeting(&greeting)?))
}

/// A reader's own connection to a writer on another host.
pub struct Upstream {
    source: Source,
    pub node: Option<usize>,
    /// Where a thread that looks for another mirror leaves its outcome. The caller may be one that must not wait.
    search: Option<Arc<Mutex<Option<Searched>>>>,
    /// The mirror's last pulse, when to look at it again, and at how many looks it has been the same.
    pulse: u64,
    next_look: Instant,
    silences: u32,
    output: stream::Writer,
    input: stream::Reader,
}

/// What names this host's mirror of a writer.
#[derive(Clone)]
struct Source {
    address: String,
    layout: Layout,
    generation: usize,
}

/// The generation that a search came to, and what it found there.
type Searched = (usize, Result<Reader>);

impl Upstream {
    /// Also returns a reader of this host's mirror.
    pub fn open(address: &str, line: Line) -> Result<(Self, Reader)> {
        let node = line.peer().node();
        let (input, output, (layout, cursor)) = introduce(line, READER)?;
        let (source, next_look) = (Source { address: address.to_owned(), layout, generation: 0 }, Instant::now());
        let mut upstream = Self { source, node, search: None, pulse: 0, next_look, silences: 0, output, input };
        upstream.attach(cursor).map(|reader| (upstream, reader))
    }

    #[inline]
    pub fn report(&mut self, cursor: u64) {
        // If the writer has gone, the relay says so.
        let _ = shielded(|| self.output.write_all(&cursor.to_le_bytes()));
    }

    /// Call this while `reader` has no frame. It gets another mirror if its relay has stopped.
    pub fn leave_if_stopped(&mut self, reader: &mut Reader) -> Result<()> {
        let is_due = Instant::now() >= self.next_look;
        if is_due {
            self.silences = if reader.pulse() == self.pulse { self.silences + 1 } else { 0 };
            (self.pulse, self.next_look) = (reader.pulse(), Instant::now() + LOOK_INTERVAL);
            self.source.generation += usize::from(self.silences == STOPPED);
        }
        if self.search.is_none() && !(is_due && self.silences >= STOPPED) {
            return Ok(());
        }
        match self.replace(reader) {
            Err(error) if self.silences >= MOST_SILENCES => Err(error),
            _ => Ok(()),
        }
    }

    /// Starts to look for another mirror, or sees how that went. Returns whether `reader` now has one. It never waits.
    pub fn replace(&mut self, reader: &mut Reader) -> Result<bool> {
        let Some(search) = &self.search else {
            let (search, mut source) = (Arc::new(Mutex::new(None)), self.source.clone());
            let outcome = search.clone();
            port::spawn_thread("tollfree-search", move || {
                let found = source.attach();
                *lock(&outcome) = Some((source.generation, found));
            })?;
            self.search = Some(search);
            return Ok(false);
        };
        let Some((generation, found)) = lock(search).take() else { return Ok(false) };
        (self.search, self.source.generation) = (None, generation);
        *reader = self.follow(found?, reader.cursor);
        Ok(true)
    }

    /// Whether this reader's own connection has ended. The writer says nothing more on it, so whatever is found is that.
    pub fn is_cut_off(&mut self) -> bool {
        !matches!(shielded(|| for_at_most(Duration::ZERO, || self.input.peek(1).map(drop))), Ok(None))
    }

    /// Waits for a reader of this host's mirror.
    pub fn attach(&mut self, cursor: u64) -> Result<Reader> {
        self.source.attach().map(|reader| self.follow(reader, cursor))
    }

    fn follow(&mut self, mut reader: Reader, cursor: u64) -> Reader {
        reader.advance(cursor);
        (self.pulse, self.next_look, self.silences) = (reader.pulse(), Instant::now() + LOOK_INTERVAL, 0);
        self.search = None;
        reader
    }
}

impl Source {
    /// Finds this host's mirror, or starts one.
    fn attach(&mut self) -> Result<Reader> {
        use ErrorKind::{AddrInUse, ConnectionReset, NotFound};
        for _ in 0..TRIES {
            let name = self.layout.mirror_name(self.generation);
            let attached =
                match for_at_most(STOPPED * LOOK_INTERVAL, || Line::dial(&name).and_then(Reader::attach)).transpose() {
                    Some(Err(error)) if matches!(error.kind(), NotFound | ConnectionReset) => self.start_relay(&name),
                    Some(attached) => attached,
                    None => {
                        self.generation += 1;
                        continue;
                    }
                };
            match attached {
                // Another reader has just started one.
                Err(error) if error.kind() == AddrInUse => {}
                attached => return attached,
            }
        }
        Err(Error::new(ErrorKind::QuotaExceeded, "this host's relay takes no more readers"))
    }

    fn start_relay(&self, name: &str) -> Result<Reader> {
        let own = Layout { id: port::random(), slow_reader: SlowReader::Misses, ..self.layout };
        let mut mirror = Writer::new(name, own, |_, _| ())?;
        let (mut input, output, (layout, _)) = introduce(Line::dial(&self.address)?, RELAY)?;
        if layout.id != self.layout.id {
            return Err(Error::new(ErrorKind::NotFound, "another writer has taken the name"));
        }
        let reader = Reader::attach(mirror.audience.admit_own(false)?)?;
        port::spawn_thread("tollfree-relay", move || {
            let state = relay(&mut input, &mut mirror).unwrap_or(LOST);
            mirror.end(state);
            drop(output);
        })?;
        Ok(reader)
    }
}

/// Fills a mirror for as long as it has readers, and returns its last state.
fn relay(input: &mut stream::Reader, mirror: &mut Writer) -> Result<u64> {
    while mirror.audience.count() > 0 {
        mirror.beat();
        if for_at_most(IDLE_INTERVAL, || input.peek(1).map(drop))?.is_none() {
            continue;
        }
        let mut head = [[0; 8]; 2];
        fill(input, head.as_flattened_mut(), mirror)?;
        let [number, len] = head.map(u64::from_le_bytes);
        if number == END {
            return Ok(ENDED);
        }
        mirror.skip_to(number);
        mirror.loan()?;
        // SAFETY: no reader looks at a slot that is on loan.
        fill(input, unsafe { &mut *mirror.loaned() }.get_mut(..len as usize).ok_or_else(words::garbage)?, mirror)?;
        mirror.publish(len as usize)?;
    }
    Ok(0)
}

/// `read_exact`, with a pulse however slow the link is.
fn fill(input: &mut stream::Reader, mut buffer: &mut [u8], mirror: &Writer) -> Result<()> {
    while !buffer.is_empty() {
        match for_at_most(IDLE_INTERVAL, || input.read(buffer))? {
            Some(0) => return Err(ErrorKind::UnexpectedEof.into()),
            count => buffer = &mut buffer[count.unwrap_or(0)..],
        }
        mirror.beat();
    }
    Ok(())
}
