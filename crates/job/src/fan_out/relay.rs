//! Both ends of the streams between hosts.
//!
//! The dialer says its role, and is greeted. A reader then sends its cursor after each frame. A relay is sent each
//! frame's number, its length and its bytes, and at last `END`.

use std::io::{Error, ErrorKind, Read, Result, Write};
use std::sync::RwLock;
use std::time::Duration;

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
    output: stream::Writer,
    _input: stream::Reader,
}

impl Upstream {
    /// Also returns a reader of this host's mirror.
    pub fn open(address: &str, line: Line) -> Result<(Self, Reader)> {
        let node = line.peer().node();
        let (_input, output, (layout, cursor)) = introduce(line, READER)?;
        let upstream = Self { address: address.to_owned(), layout, node, output, _input };
        upstream.attach(cursor).map(|reader| (upstream, reader))
    }

    #[inline]
    pub fn report(&mut self, cursor: u64) {
        // If the writer has gone, the relay says so.
        let _ = shielded(|| self.output.write_all(&cursor.to_le_bytes()));
    }

    /// Finds this host's mirror, or starts one.
    pub fn attach(&self, cursor: u64) -> Result<Reader> {
        use ErrorKind::{AddrInUse, ConnectionReset, NotFound};
        for _ in 0..TRIES {
            let attached = match Line::dial(&self.layout.mirror_name()).and_then(Reader::attach) {
                Err(error) if matches!(error.kind(), NotFound | ConnectionReset) => self.start_relay(),
                attached => attached,
            };
            match attached {
                // Another reader has just started one.
                Err(error) if error.kind() == AddrInUse => {}
                Err(error) => return Err(error),
                Ok(mut reader) => {
                    reader.advance(cursor);
                    return Ok(reader);
                }
            }
        }
        Err(Error::new(ErrorKind::QuotaExceeded, "this host's relay takes no more readers"))
    }

    fn start_relay(&self) -> Result<Reader> {
        let own = Layout { id: port::random(), slow_reader: SlowReader::Misses, ..self.layout };
        let mut mirror = Writer::new(&self.layout.mirror_name(), own, |_, _| ())?;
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
        if for_at_most(IDLE_INTERVAL, || input.peek(1).map(drop))?.is_none() {
            continue;
        }
        let [number, len] = read_words(input)?;
        if number == END {
            return Ok(ENDED);
        }
        mirror.skip_to(number);
        mirror.loan()?;
        // SAFETY: no reader looks at a slot that is on loan.
        input.read_exact(unsafe { &mut *mirror.loaned() }.get_mut(..len as usize).ok_or_else(words::garbage)?)?;
        mirror.publish(len as usize)?;
    }
    Ok(0)
}
