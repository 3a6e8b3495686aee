//! Byte streams that are written and read in place.

use std::collections::VecDeque;
use std::convert::Infallible;
use std::io::{self, Result};
use std::sync::Arc;

use tollfree_rma_protocol::link::{Fault, Link, Want};
use tollfree_rma_protocol::pulse::Pulse;
use tollfree_shm::ring::{CAPACITY, Consumer, Producer};
use tollfree_shm::window::Window;

use super::bell::{self, Bell};
use super::connection::Connection;
use super::door::Door;
use super::error::{self, invalid, within};
use super::fork::Home;
use super::intake::Intake;
use super::lobby::{Desk, Guest, Lobby, same_user};
use super::remote::Helper;
use super::{Address, Peer, Service};

/// Accepts streams by name. Dropping it leaves those that were accepted open.
pub struct Listener {
    // The door shuts before the lobby's links close.
    _door: Door<Backlog>,
    lobby: Arc<Lobby<Backlog>>,
}

/// The half of a stream that receives. Dropping it makes the peer's writes fail with `BrokenPipe`.
pub struct Reader {
    end: Arc<End>,
    intake: Intake,
    pulse: Pulse,
}

/// The half of a stream that sends. Dropping it ends the stream after the bytes that were committed.
pub struct Writer {
    end: Arc<End>,
    producer: Producer,
    pulse: Pulse,
}

/// Contiguous room in a stream. The peer sees nothing of it that is not committed.
#[must_use = "nothing is sent until it is committed"]
#[derive(Debug)]
pub struct Reserved<'a> {
    window: Window<'a>,
    link: &'a Link,
    remote: &'a Helper,
    home: Home,
    producer: &'a mut Producer,
}

/// Contiguous bytes of a stream. They stay in it until they are consumed.
#[derive(Debug)]
pub struct Peeked<'a> {
    /// The ring's unread bytes. They are what is shown, unless the intake has staged some.
    ring: Window<'a>,
    link: &'a Link,
    home: Home,
    intake: &'a mut Intake,
}

/// Streams wait to be accepted, even those whose peer has gone.
struct Backlog;

impl Desk for Backlog {
    type State = ();
    type Left = Infallible;

    fn depart(&self, _: &Guest<Self>, _: &mut Consumer, _: &mut VecDeque<Infallible>) -> Option<Fault> {
        None
    }

    fn backlog(&self, _: &Guest<Self>, _: &Consumer) -> usize {
        1
    }
}

enum End {
    Connected(Connection),
    Accepted(Arc<Guest<Backlog>>, Bell),
}

impl End {
    #[inline]
    fn parts(&self) -> (&Link, &Bell) {
        match self {
            Self::Connected(connection) => (&connection.link, &connection.bell),
            Self::Accepted(guest, bell) => (&guest.link, bell),
        }
    }

    fn split(self) -> (Reader, Writer) {
        let (end, pulse) = (Arc::new(self), Pulse::default());
        (
            Reader { end: end.clone(), intake: Intake::default(), pulse },
            Writer { end, producer: Producer::default(), pulse },
        )
    }
}

fn explain(fault: Fault) -> io::Error {
    error::fault(fault, "the stream's peer")
}

#[inline]
fn fits(least: usize) -> Result<usize> {
    if least <= CAPACITY { Ok(least) } else { Err(invalid(format!("a stream holds {CAPACITY} bytes, not {least}"))) }
}

/// Connects to a [`Listener`] by its address: `NAME` for one of this user's, `UID/NAME`, or `HOST:PORT/NAME`.
pub fn connect(address: &str) -> Result<(Reader, Writer)> {
    Ok(End::Connected(Connection::dial(Address::parse(Service::Stream, address)?)?).split())
}

impl Listener {
    /// Takes a name, of the form that [`Region::export`](super::Region::export) takes, and admits only this user.
    pub fn bind(name: &str) -> Result<Self> {
        Self::bind_with(name, same_user)
    }

    /// As [`bind`](Self::bind), with a rule such as [`Region::allow`](super::Region::allow) takes.
    pub fn bind_with(name: &str, rule: impl Fn(&Peer) -> bool + Send + Sync + 'static) -> Result<Self> {
        let lobby = Lobby::new(Backlog, rule)?;
        Ok(Self { _door: Door::named(&lobby, Address::own(Service::Stream, name)?)?, lobby })
    }

    /// Waits for the next stream.
    pub fn accept(&self) -> Result<(Reader, Writer, Peer)> {
        let (lobby, bell) = (&*self.lobby, Bell::new()?);
        let guest = lobby.receive(|| lobby.take_first())?;
        bell.add(&guest.link, 0)?;
        let peer = guest.peer;
        bell.remote.switch_on_if(peer.is_remote());
        let (reader, writer) = End::Accepted(guest, bell).split();
        Ok((reader, writer, peer))
    }
}

impl Writer {
    /// Waits for `len` bytes of room, at most 256 KiB.
    #[inline]
    pub fn reserve(&mut self, len: usize) -> Result<Reserved<'_>> {
        self.reserve_between(fits(len)?, len)
    }

    #[inline]
    fn reserve_between(&mut self, least: usize, most: usize) -> Result<Reserved<'_>> {
        let ((link, bell), producer) = (self.end.parts(), &mut self.producer);
        self.pulse.take(link);
        let window = bell.wait(link, Want::Room, || link.room(producer, least, most).transpose())?.map_err(explain)?;
        Ok(Reserved { window, link, remote: &bell.remote, home: bell.home, producer })
    }
}

impl Reserved<'_> {
    /// The first byte. The peer can write here too, so a reference is sound only if the peer is trusted.
    pub fn as_ptr(&self) -> *mut u8 {
        self.window.as_ptr()
    }

    /// Copies `bytes` to `offset` in the room.
    #[inline]
    pub fn write(&self, offset: usize, bytes: &[u8]) -> Result<()> {
        within(self.window, offset, bytes.len()).map(|place| place.write(bytes))
    }

    /// Sends the first `count` bytes, and gives the rest back.
    #[inline]
    pub fn commit(self, count: usize) -> Result<()> {
        self.home.check()?;
        within(self.window, 0, count)?;
        self.link.publish(self.producer, count).map(bell::note).map_err(explain).map(|()| self.remote.push())
    }
}

impl Reader {
    /// Waits for `least` bytes, at most 256 KiB, and shows all that have come, up to that size.
    ///
    /// It shows fewer only at the end of the stream. If the peer died instead, it shows what is left and then fails.
    #[inline]
    pub fn peek(&mut self, least: usize) -> Result<Peeked<'_>> {
        let (least, (link, bell), intake) = (fits(least)?, self.end.parts(), &mut self.intake);
        if least == 0 {
            bell.remote.glance();
            self.pulse.take(link);
        }
        intake.check_deadline(link)?;
        // A call may take as little as one byte.
        let backlog = intake.backlog(link);
        let ring = bell.receive(link, backlog, |stage| intake.look(link, least, stage))?.map_err(explain)?;
        Ok(Peeked { ring, link, home: bell.home, intake })
    }
}

impl Peeked<'_> {
    #[inline]
    fn bytes(&self) -> Window<'_> {
        self.intake.staged().unwrap_or(self.ring)
    }

    /// How many bytes there are.
    pub fn len(&self) -> usize {
        self.bytes().size()
    }

    /// Whether there are none.
    pub fn is_empty(&self) -> bool {
        self.len() == 0
    }

    /// The first byte. The peer can still write here, so a reference is sound only if the peer is trusted.
    pub fn as_ptr(&self) -> *const u8 {
        self.bytes().as_ptr()
    }

    /// Copies out the bytes at `offset`.
    #[inline]
    pub fn read(&self, offset: usize, buffer: &mut [u8]) -> Result<()> {
        within(self.bytes(), offset, buffer.len()).map(|place| place.read(buffer))
    }

    /// Takes the first `count` bytes out of the stream.
    #[inline]
    pub fn consume(self, count: usize) -> Result<()> {
        self.home.check()?;
        within(self.bytes(), 0, count)?;
        self.intake.consume(self.link, count);
        Ok(())
    }
}

impl io::Write for Writer {
    fn write(&mut self, bytes: &[u8]) -> Result<usize> {
        // A quarter of the ring at a time lets the reader copy beside the writer.
        let room = self.reserve_between(bytes.len().min(1), bytes.len().min(CAPACITY / 4))?;
        let count = room.window.size();
        super::fill(room.window, bytes);
        room.commit(count).map(|()| count)
    }

    fn flush(&mut self) -> Result<()> {
        Ok(())
    }
}

impl io::Read for Reader {
    fn read(&mut self, buffer: &mut [u8]) -> Result<usize> {
        let bytes = self.peek(buffer.len().min(1))?;
        let count = bytes.len().min(buffer.len());
        bytes.bytes().read(buffer);
        bytes.consume(count).map(|()| count)
    }
}

impl Drop for Reader {
    fn drop(&mut self) {
        self.end.parts().0.finish_reading();
    }
}

impl Drop for Writer {
    fn drop(&mut self) {
        self.end.parts().0.finish_writing();
    }
}

super::opaque_debug!(Listener, Reader, Writer);
