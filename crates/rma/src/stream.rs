//! Byte streams that are written and read in place.

use std::collections::VecDeque;
use std::convert::Infallible;
use std::io::{self, Result};
use std::sync::Arc;

use tollfree_rma_protocol::hang_up::HangUpCheck;
use tollfree_rma_protocol::link::{Fault, Link, Want};
use tollfree_shm::ring::{CAPACITY, Consumer, Producer};
use tollfree_shm::window::Window;

use crate::acceptor::Acceptor;
use crate::address::{Address, ServiceKind};
use crate::connection::Connection;
use crate::copy::fill;
use crate::debug::opaque_debug;
use crate::dial::dial;
use crate::error::{self, invalid, within};
use crate::fork::Creator;
use crate::network::poller::Poller;
use crate::peer::Peer;
use crate::peer_table::{PeerEntry, PeerTable, Service, same_user};
use crate::read_state::ReadState;
use crate::wait_set::{self, WaitSet};

/// Accepts streams by name. Dropping it leaves those that were accepted open.
pub struct Listener {
    // The acceptor shuts before the peer table's links close.
    _acceptor: Acceptor<Backlog>,
    peers: Arc<PeerTable<Backlog>>,
}

/// The half of a stream that receives. Dropping it makes the peer's writes fail with `BrokenPipe`.
pub struct Reader {
    end: Arc<End>,
    read_state: ReadState,
    hang_up_check: HangUpCheck,
}

/// The half of a stream that sends. Dropping it ends the stream after the bytes that were committed.
pub struct Writer {
    end: Arc<End>,
    producer: Producer,
    hang_up_check: HangUpCheck,
}

/// Contiguous room in a stream. The peer sees nothing of it that is not committed.
#[must_use = "nothing is sent until it is committed"]
#[derive(Debug)]
pub struct Reserved<'a> {
    window: Window<'a>,
    link: &'a Link,
    poller: &'a Poller,
    creator: Creator,
    producer: &'a mut Producer,
}

/// Contiguous bytes of a stream. They stay in it until they are consumed.
#[derive(Debug)]
pub struct Peeked<'a> {
    /// The ring's unread bytes. They are what is shown, unless the read state has staged some.
    ring: Window<'a>,
    link: &'a Link,
    creator: Creator,
    read_state: &'a mut ReadState,
}

/// Streams wait to be accepted, even those whose peer has gone.
struct Backlog;

impl Service for Backlog {
    type State = ();
    type Leftover = Infallible;

    fn on_hang_up(&self, _: &PeerEntry<Self>, _: &mut Consumer, _: &mut VecDeque<Infallible>) -> Option<Fault> {
        None
    }

    fn backlog(&self, _: &PeerEntry<Self>, _: &Consumer) -> usize {
        1
    }
}

enum End {
    Connected(Connection),
    Accepted(Arc<PeerEntry<Backlog>>, WaitSet),
}

impl End {
    #[inline]
    fn parts(&self) -> (&Link, &WaitSet) {
        match self {
            Self::Connected(connection) => (&connection.link, &connection.wait_set),
            Self::Accepted(entry, wait_set) => (&entry.link, wait_set),
        }
    }

    fn split(self) -> (Reader, Writer) {
        let (end, hang_up_check) = (Arc::new(self), HangUpCheck::default());
        (
            Reader { end: end.clone(), read_state: ReadState::default(), hang_up_check },
            Writer { end, producer: Producer::default(), hang_up_check },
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
    Ok(End::Connected(dial(Address::parse(ServiceKind::Stream, address)?)?).split())
}

impl Listener {
    /// Takes a name, of the form that [`Region::export`](crate::Region::export) takes, and admits only this user.
    pub fn bind(name: &str) -> Result<Self> {
        Self::bind_with(name, same_user)
    }

    /// As [`bind`](Self::bind), with a rule such as [`Region::allow`](crate::Region::allow) takes.
    pub fn bind_with(name: &str, rule: impl Fn(&Peer) -> bool + Send + Sync + 'static) -> Result<Self> {
        let peers = PeerTable::new(Backlog, rule)?;
        Ok(Self { _acceptor: Acceptor::named(&peers, Address::own(ServiceKind::Stream, name)?)?, peers })
    }

    /// Waits for the next stream.
    pub fn accept(&self) -> Result<(Reader, Writer, Peer)> {
        let (peers, wait_set) = (&*self.peers, WaitSet::new()?);
        let entry = peers.receive(|| peers.take_first())?;
        wait_set.add(&entry.link, 0)?;
        let peer = entry.peer;
        wait_set.poller.enable_if(peer.is_remote());
        let (reader, writer) = End::Accepted(entry, wait_set).split();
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
        let ((link, wait_set), producer) = (self.end.parts(), &mut self.producer);
        self.hang_up_check.run(link);
        let window =
            wait_set.wait(link, Want::Room, || link.room(producer, least, most).transpose())?.map_err(explain)?;
        Ok(Reserved { window, link, poller: &wait_set.poller, creator: wait_set.creator, producer })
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
        self.creator.check()?;
        within(self.window, 0, count)?;
        wait_set::note_wake_up(self.link.publish(self.producer, count).map_err(explain)?);
        self.poller.flush();
        Ok(())
    }
}

impl Reader {
    /// Waits for `least` bytes, at most 256 KiB, and shows all that have come, up to that size.
    ///
    /// It shows fewer only at the end of the stream. If the peer died instead, it shows what is left and then fails.
    #[inline]
    pub fn peek(&mut self, least: usize) -> Result<Peeked<'_>> {
        let (least, (link, wait_set), read_state) = (fits(least)?, self.end.parts(), &mut self.read_state);
        if least == 0 {
            wait_set.poller.poll();
            self.hang_up_check.run(link);
        }
        read_state.check_deadline(link)?;
        // A call may take as little as one byte.
        let backlog = read_state.backlog(link);
        let ring = wait_set.receive(link, backlog, |next| read_state.look(link, least, next))?.map_err(explain)?;
        Ok(Peeked { ring, link, creator: wait_set.creator, read_state })
    }
}

impl Peeked<'_> {
    #[inline]
    fn bytes(&self) -> Window<'_> {
        self.read_state.staged().unwrap_or(self.ring)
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
        self.creator.check()?;
        within(self.bytes(), 0, count)?;
        self.read_state.consume(self.link, count);
        Ok(())
    }
}

impl io::Write for Writer {
    fn write(&mut self, bytes: &[u8]) -> Result<usize> {
        // A quarter of the ring at a time lets the reader copy beside the writer.
        let room = self.reserve_between(bytes.len().min(1), bytes.len().min(CAPACITY / 4))?;
        let count = room.window.size();
        fill(room.window, bytes);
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

opaque_debug!(Listener, Reader, Writer);
