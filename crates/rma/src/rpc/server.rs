//! The serving side.
//!
//! Replying never waits. A reply that does not fit in its client's ring joins a backlog, and no request is taken from
//! that client until the backlog has gone. So a client that reads nothing holds up nobody but itself. The backlog moves
//! on with each `receive` or reply, and otherwise on the acceptor's thread. What is left of it when the server is
//! dropped goes to the client as an [`Overflow`].

use std::collections::VecDeque;
use std::io::{Error, Result};
use std::os::fd::{AsFd, BorrowedFd};
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Arc, Mutex};

use serde::{Deserialize, Serialize};
use tollfree_fiber::lock;
use tollfree_rma_protocol::link::{Fault, Link};
use tollfree_rma_protocol::overflow::{self, Overflow};
use tollfree_rma_protocol::record::Frame;
use tollfree_runtime::{source, wait_readable};
use tollfree_shm::ring::{Consumer, Producer};

use crate::acceptor::Acceptor;
use crate::address::{Address, ServiceKind};
use crate::debug::opaque_debug;
use crate::error;
use crate::event::{self, Departure};
use crate::import::Import;
use crate::peer::Peer;
use crate::peer_table::{PeerEntry, PeerTable, Service, same_user};
use crate::rpc::extent::{Extent, Imports};
use crate::rpc::message::Message;
use crate::rpc::payload::Payload;
use crate::rpc::value::encode::Value;
use crate::wait_set::{self, WaitSet};

/// Takes requests from many clients, in turn. Any number of threads and fibers can receive from one.
///
/// Dropping it never waits for a client, and every reply that was made still arrives. Calls without one fail with
/// `BrokenPipe`.
pub struct Server {
    acceptor: Option<Acceptor<Callers>>,
    peers: Arc<PeerTable<Callers>>,
}

/// A call to answer, at any time, on any thread and in any order. Dropping it fails the call.
pub struct Request {
    peers: Arc<PeerTable<Callers>>,
    entry: Arc<PeerEntry<Callers>>,
    /// `None` once it is answered.
    call: Option<u64>,
    message: Message,
}

/// What a server that [watches its clients](Server::watch_clients) hears.
#[derive(Debug)]
#[non_exhaustive]
pub enum Event {
    /// A client has called.
    Called(Request),
    /// A client that had called has gone. This comes once, after its last request.
    Left(Peer, Departure),
}

#[derive(Default)]
struct Callers {
    /// Relaxed, like `Caller::is_known`: the table's lock orders each with the requests that it applies to.
    is_watched: AtomicBool,
}

impl Service for Callers {
    type State = Caller;
    type Leftover = (Peer, Departure);

    /// Requests that it sent before it left are still served.
    fn on_hang_up(
        &self,
        entry: &PeerEntry<Self>,
        consumer: &mut Consumer,
        _: &mut VecDeque<Self::Leftover>,
    ) -> Option<Fault> {
        entry.link.unread(consumer).map_or_else(Some, |(unread, fault)| fault.filter(|_| unread.size() == 0))
    }

    fn backlog(&self, entry: &PeerEntry<Self>, consumer: &Consumer) -> usize {
        entry.link.unread_size(consumer) / Frame::LEAST
    }

    fn on_removed(entry: &PeerEntry<Self>, fault: Fault, left: &mut VecDeque<Self::Leftover>) {
        entry.state.has_left.store(true, Relaxed);
        if entry.state.is_known.load(Relaxed)
            && let event::Event::Left(peer, departure) = event::Event::left(entry.peer, fault)
        {
            left.push_back((peer, departure));
        }
    }

    fn close(entry: &PeerEntry<Self>) {
        // Under the lock, so that no reply is queued between the two.
        let mut outbox = lock(&entry.state.outbox);
        if outbox.flush(&entry.link) == Ok(false) {
            // Without a descriptor or the memory for it, those calls fail as if they had no reply.
            let _ = outbox.pack().and_then(|overflow| overflow.send(&entry.link));
        }
        outbox.backlog.clear();
        entry.link.close();
    }

    #[cold]
    fn flush(entry: &PeerEntry<Self>, wait_set: &WaitSet) -> bool {
        let mut outbox = lock(&entry.state.outbox);
        match outbox.flush(&entry.link) {
            Ok(false) => return false,
            Ok(true) => {}
            Err(_) => {
                outbox.backlog.clear();
                entry.link.close();
            }
        }
        // Relaxed: it changes under the outbox's lock.
        entry.wants_room.store(false, Relaxed);
        // Sleepers have asked that client for a wake-up when there is room, and not for requests.
        wait_set.wake_all();
        true
    }
}

/// What the server keeps about a client.
#[derive(Default)]
struct Caller {
    outbox: Mutex<Outbox>,
    imports: Imports,
    /// A server that watches its clients has taken a request of this one's.
    is_known: AtomicBool,
    /// Whether the server has dropped it, which can be before its hang-up is seen.
    has_left: AtomicBool,
}

#[derive(Default)]
struct Outbox {
    producer: Producer,
    backlog: VecDeque<Message>,
}

fn explain(fault: Fault) -> Error {
    error::fault(fault, "the client")
}

impl Outbox {
    /// Writes as much of the backlog as fits. Returns whether that was all.
    fn flush(&mut self, link: &Link) -> std::result::Result<bool, Fault> {
        while let Some(reply @ &Message { frame, .. }) = self.backlog.front() {
            let Some(room) = link.room_for_record(&mut self.producer, frame.size())? else { return Ok(false) };
            reply.write(room);
            wait_set::note_wake_up(link.publish_record(&mut self.producer, room, frame.used())?);
            self.backlog.pop_front();
        }
        Ok(true)
    }

    /// Moves the backlog to an overflow, as far as one holds it.
    fn pack(&mut self) -> rustix::io::Result<Overflow> {
        let mut size = 0;
        let fits = |reply: &&Message| {
            let has_room = size + reply.frame.size() <= overflow::MAX_SIZE;
            size += if has_room { reply.frame.size() } else { 0 };
            has_room
        };
        let count = self.backlog.iter().take_while(fits).count();
        let overflow = Overflow::create(size)?;
        let mut room = overflow.window();
        for reply in self.backlog.drain(..count) {
            reply.write(room);
            room = room.skip(reply.frame.size());
        }
        Ok(overflow)
    }
}

impl Server {
    /// Takes a name, of the form that [`Region::export`](crate::Region::export) takes, and admits only this user.
    pub fn bind(name: &str) -> Result<Self> {
        Self::bind_with(name, same_user)
    }

    /// As [`bind`](Self::bind), with a rule such as [`Region::allow`](crate::Region::allow) takes.
    pub fn bind_with(name: &str, rule: impl Fn(&Peer) -> bool + Send + Sync + 'static) -> Result<Self> {
        let peers = PeerTable::new(Callers::default(), rule)?;
        Ok(Self { acceptor: Some(Acceptor::named(&peers, Address::own(ServiceKind::Rpc, name)?)?), peers })
    }

    /// Waits for the next request. Only a deadline or cancellation makes it fail: a lost client is just dropped.
    pub fn receive(&self) -> Result<Request> {
        self.peers.receive(|| self.take_request())
    }

    /// As [`receive`](Self::receive), but returns `None` instead of waiting.
    pub fn poll(&self) -> Result<Option<Request>> {
        self.peers.wait_set.poll(&*self.peers, || self.take_request())
    }

    /// Makes it an [`Event`] when a client that calls from now on goes, however it ends.
    ///
    /// Take the events with [`wait_event`](Self::wait_event) or [`poll_event`](Self::poll_event). The calls that take
    /// only requests discard the departures that they meet.
    pub fn watch_clients(&self) {
        self.peers.service.is_watched.store(true, Relaxed);
    }

    /// Waits for the next request or departure. Each goes to one taker.
    ///
    /// # Errors
    ///
    /// `InvalidInput` before [`watch_clients`](Self::watch_clients).
    pub fn wait_event(&self) -> Result<Event> {
        self.watched_peers()?.receive(|| self.take_event())
    }

    /// As [`wait_event`](Self::wait_event), but returns `None` instead of waiting.
    pub fn poll_event(&self) -> Result<Option<Event>> {
        self.peers.wait_set.poll(self.watched_peers()?, || self.take_event())
    }

    fn watched_peers(&self) -> Result<&PeerTable<Callers>> {
        let is_watched = self.peers.service.is_watched.load(Relaxed);
        is_watched
            .then_some(&*self.peers)
            .ok_or_else(|| error::invalid("the server has no events: watch its clients first"))
    }

    #[inline]
    fn take_event(&self) -> Option<Event> {
        let found = self.peers.scan(|entry, consumer| self.take(entry, consumer))?;
        Some(found.map_or_else(|(peer, departure)| Event::Left(peer, departure), Event::Called))
    }

    #[inline]
    fn take_request(&self) -> Option<Request> {
        std::iter::from_fn(|| self.peers.scan(|entry, consumer| self.take(entry, consumer)))
            .find_map(|found| found.ok())
    }

    #[inline]
    fn take(
        &self,
        entry: &Arc<PeerEntry<Callers>>,
        consumer: &mut Consumer,
    ) -> std::result::Result<Option<Request>, Fault> {
        // Relaxed: `PeerTable::want_room` makes sleepers look again.
        if entry.wants_room.load(Relaxed) && !Callers::flush(entry, &self.peers.wait_set) {
            return Ok(None);
        }
        let Some(message) = Message::take(&entry.link, consumer)? else { return Ok(None) };
        if self.peers.service.is_watched.load(Relaxed) {
            entry.state.is_known.store(true, Relaxed);
        }
        Ok(Some(Request { peers: self.peers.clone(), entry: entry.clone(), call: Some(message.frame.call), message }))
    }
}

/// For an event loop: the descriptor is readable whenever [`poll`](Server::poll) or [`poll_event`](Server::poll_event)
/// may have something. Call that until it returns `None`, and never read the descriptor.
impl AsFd for Server {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.peers.wait_set.expose_fd()
    }
}

source!(for &Server => Result<Request>, |it| it.poll().transpose(), |it| wait_readable(it.as_fd(), None).map(drop));

impl Drop for Server {
    fn drop(&mut self) {
        if self.acceptor.take().is_some_and(|acceptor| acceptor.is_creator()) {
            self.peers.close_all();
        }
    }
}

impl Request {
    /// The request's bytes. They are a private copy.
    pub fn bytes(&self) -> &[u8] {
        self.message.body()
    }

    /// Decodes the request as a value, which may borrow from it. One of another type fails with `InvalidData`.
    pub fn value<'a, T: Deserialize<'a>>(&'a self) -> Result<T> {
        self.message.value()
    }

    /// The client that it came from.
    pub fn client(&self) -> Peer {
        self.entry.peer
    }

    /// Whether its client is known to have gone, so that a reply would reach nobody.
    pub fn is_abandoned(&self) -> bool {
        self.entry.state.has_left.load(Relaxed) || self.entry.link.has_hung_up()
    }

    /// Reaches the bytes that `extent` stands for, with offsets that count from their start.
    ///
    /// The region must be the calling process's own, so a client cannot use the server's rights on someone else's. The
    /// first use of a region imports it, which waits up to 2 s for that process; later ones make no system call,
    /// or one round trip to another host.
    pub fn open(&self, extent: &Extent) -> Result<Import> {
        self.peers.wait_set.creator.check()?;
        self.entry.state.imports.open(extent, self.entry.peer)
    }

    /// Answers, without waiting. If the client has no room yet, the reply is queued.
    ///
    /// # Errors
    ///
    /// An error concerns this call alone: the client has gone, or the reply is too long, which the client is told too.
    pub fn reply(self, reply: &[u8]) -> Result<()> {
        self.conclude(|request| request.answer(reply, false))
    }

    /// As [`reply`](Self::reply), with a value. Its `Serialize` runs twice, and must not wait.
    pub fn reply_value<T: Serialize + ?Sized>(self, reply: &T) -> Result<()> {
        self.conclude(|request| request.answer(&Value::new(reply)?, false))
    }

    /// Makes the call fail with this text.
    pub fn fail(self, why: &str) -> Result<()> {
        self.conclude(|request| request.answer(why.as_bytes(), true))
    }

    /// If `answer` fails, tells the client why.
    #[inline]
    fn conclude(mut self, answer: impl FnOnce(&mut Self) -> Result<()>) -> Result<()> {
        answer(&mut self).inspect_err(|error| {
            let _ = self.answer(format!("the server could not reply: {error}").as_bytes(), true);
        })
    }

    #[inline]
    fn answer(&mut self, payload: &(impl Payload + ?Sized), failed: bool) -> Result<()> {
        let Some(call) = self.call else { return Ok(()) };
        self.peers.wait_set.creator.check()?;
        let (frame, PeerEntry { link, state, .. }) = (payload.frame(call, failed)?, &*self.entry);
        let outbox = &mut *lock(&state.outbox);
        let room = match outbox.flush(link).map_err(explain)? {
            true => link.room_for_record(&mut outbox.producer, frame.size()).map_err(explain)?,
            false => None,
        };
        if let Some(room) = room {
            payload.write_framed(frame, room)?;
            wait_set::note_wake_up(link.publish_record(&mut outbox.producer, room, frame.used()).map_err(explain)?);
        } else {
            outbox.backlog.push_back(Message::new(frame, payload)?);
            self.peers.want_room(&self.entry);
        }
        self.call = None;
        if self.entry.peer.is_remote() {
            self.peers.wait_set.poller.flush();
        }
        Ok(())
    }
}

impl Drop for Request {
    #[inline]
    fn drop(&mut self) {
        if self.call.is_some() {
            // It fails only if the client has gone, or in a forked child.
            let _ = self.answer(b"the server dropped the request without a reply".as_slice(), true);
        }
    }
}

opaque_debug!(Server, Request);
