//! Both ends of the streams between hosts.
//!
//! The dialer says its role, and is greeted. A reader then sends its cursor after each frame. A relay is sent each
//! frame's number, its length and its bytes, and at last `END`.

use std::io::{Error, ErrorKind, Read, Result, Write};
use std::sync::RwLock;
use std::time::{Duration, Instant};

use tollfree_fiber::shielded;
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
    address: String,
    layout: Layout,
    pub node: Option<usize>,
    generation: usize,
    /// The mirror's last pulse, when to look at it again, and at how many looks it has been the same.
    pulse: u64,
    next_look: Instant,
    silences: u32,
    output: stream::Writer,
    _input: stream::Reader,
}

impl Upstream {
    /// Also returns a reader of this host's mirror.
    pub fn open(address: &str, line: Line) -> Result<(Self, Reader)> {
        let node = line.peer().node();
        let (_input, output, (layout, cursor)) = introduce(line, READER)?;
        let (address, next_look) = (address.to_owned(), Instant::now());
        let mut upstream =
            Self { address, layout, node, generation: 0, pulse: 0, next_look, silences: 0, output, _input };
        upstream.attach(cursor).map(|reader| (upstream, reader))
    }

    #[inline]
    pub fn report(&mut self, cursor: u64) {
        // If the writer has gone, the relay says so.
        let _ = shielded(|| self.output.write_all(&cursor.to_le_bytes()));
    }

    /// Call this while `reader` has no frame. It gets another mirror if its relay has stopped.
    pub fn leave_if_stopped(&mut self, reader: &mut Reader) -> Result<()> {
        if Instant::now() < self.next_look {
            return Ok(());
        }
        self.silences = if reader.pulse() == self.pulse { self.silences + 1 } else { 0 };
        (self.pulse, self.next_look) = (reader.pulse(), Instant::now() + LOOK_INTERVAL);
        if self.silences >= STOPPED {
            self.generation += usize::from(self.silences == STOPPED);
            // A deadline that has passed must not keep a caller that polls on this mirror for ever.
            match shielded(|| self.attach(reader.cursor)) {
                Ok(next) => *reader = next,
                Err(error) if self.silences >= MOST_SILENCES => return Err(error),
                Err(_) => {}
            }
        }
        Ok(())
    }

    /// Finds this host's mirror, or starts one.
    pub fn attach(&mut self, cursor: u64) -> Result<Reader> {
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
                Err(error) => return Err(error),
                Ok(mut reader) => {
                    reader.advance(cursor);
                    (self.pulse, self.next_look, self.silences) = (reader.pulse(), Instant::now() + LOOK_INTERVAL, 0);
                    return Ok(reader);
                }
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
