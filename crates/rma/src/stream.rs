//! Byte streams that are written and read in place.

use std::io::{self, Result};
use std::sync::Arc;

use tollfree_rma_protocol::hang_up::HangUpCheck;
use tollfree_rma_protocol::link::{Fault, Link, Want};
use tollfree_shm::ring::{CAPACITY, Producer};
use tollfree_shm::window::Window;

use crate::acceptor::Acceptor;
use crate::address::{Address, ServiceKind};
use crate::copy::fill;
use crate::debug::opaque_debug;
use crate::error::{self, invalid, within};
use crate::fork::Creator;
use crate::line::{Backlog, Line};
use crate::peer::Peer;
use crate::peer_table::{PeerTable, same_user};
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
    end: &'a End,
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

struct End(Line, WaitSet);

impl End {
    #[inline]
    fn parts(&self) -> (&Link, &WaitSet) {
        (self.0.link(), &self.1)
    }

    #[cold]
    fn explain(&self, fault: Fault) -> io::Error {
        error::of_node(error::fault(fault, "the stream's peer"), self.0.peer().node)
    }
}

/// Makes a stream of a line on which nothing was read or written yet.
pub(crate) fn split(line: Line, wait_set: WaitSet) -> Result<(Reader, Writer)> {
    wait_set.add(line.link(), 0)?;
    wait_set.poller.enable_if(line.peer().is_remote());
    let (end, hang_up_check) = (Arc::new(End(line, wait_set)), HangUpCheck::default());
    Ok((
        Reader { end: end.clone(), read_state: ReadState::default(), hang_up_check },
        Writer { end, producer: Producer::default(), hang_up_check },
    ))
}

#[inline]
fn fits(least: usize) -> Result<usize> {
    if least <= CAPACITY { Ok(least) } else { Err(invalid(format!("a stream holds {CAPACITY} bytes, not {least}"))) }
}

/// Connects to a [`Listener`] by its address: `NAME` for one of this user's, `UID/NAME`, or `HOST:PORT/NAME`.
pub fn connect(address: &str) -> Result<(Reader, Writer)> {
    split(Line::dial(address)?, WaitSet::new()?)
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
        let peer = entry.peer;
        split(Line(entry), wait_set).map(|(reader, writer)| (reader, writer, peer))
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
        let window = wait_set.wait(link, Want::Room, || link.room(producer, least, most).transpose())?;
        Ok(Reserved { window: window.map_err(|fault| self.end.explain(fault))?, end: &self.end, producer })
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
        let (link, wait_set) = self.end.parts();
        wait_set.creator.check()?;
        within(self.window, 0, count)?;
        wait_set::note_wake_up(link.publish(self.producer, count).map_err(|fault| self.end.explain(fault))?);
        wait_set.poller.flush();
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
        let ring = wait_set.receive(link, backlog, |next| read_state.look(link, least, next))?;
        let ring = ring.map_err(|fault| self.end.explain(fault))?;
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

opaque_debug!(End, Listener, Reader, Writer);
