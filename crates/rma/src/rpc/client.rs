//! The caller's side. Whoever looks for a reply files those before it, so no thread of the library's is needed.

use std::io::{Error, ErrorKind, Result};
use std::os::fd::{AsFd, BorrowedFd};
use std::sync::Mutex;
use std::time::Duration;

use serde::Serialize;
use serde::de::DeserializeOwned;
use tollfree_fiber::lock;
use tollfree_rma_protocol::link::{Fault, Link, Want};
use tollfree_rma_protocol::record::Frame;
use tollfree_runtime::source;
use tollfree_shm::ring::{CAPACITY, Consumer};

use crate::address::{Address, ServiceKind};
use crate::connection::Connection;
use crate::debug::opaque_debug;
use crate::dial::dial;
use crate::error;
use crate::rpc::message::Message;
use crate::rpc::payload::Payload;
use crate::rpc::value::encode::Value;

/// No event says that a name has been taken, so a client that waits for one looks again after ever longer pauses.
const FIRST_PAUSE: Duration = Duration::from_micros(200);
const LONGEST_PAUSE: Duration = Duration::from_millis(20);

/// A connection to a [`Server`](super::Server). Any number of threads and fibers can call through one.
pub struct Client {
    connection: Connection,
    calls: Mutex<Calls>,
}

/// A request that was sent. Dropping it discards the reply; the server may still act on the request.
#[must_use = "only waiting tells whether the call succeeded"]
#[derive(Debug)]
pub struct Call<'a> {
    client: &'a Client,
    /// `None` once the reply was taken.
    id: Option<u64>,
}

#[derive(Default)]
struct Calls {
    consumer: Consumer,
    slots: Vec<Slot>,
    free: Vec<usize>,
    /// Why no more replies will come.
    fault: Option<Fault>,
}

struct Slot {
    /// Its index, and above that how often it was used, so that a late reply never reaches a later call.
    id: u64,
    reply: Option<Message>,
}

fn index(id: u64) -> usize {
    id as u32 as usize
}

fn explain(fault: Fault) -> Error {
    error::fault(fault, "the server")
}

impl Calls {
    #[inline]
    fn begin(&mut self) -> u64 {
        let index = self.free.pop().unwrap_or_else(|| {
            self.slots.push(Slot { id: self.slots.len() as u64, reply: None });
            self.slots.len() - 1
        });
        self.slots[index].id
    }

    #[inline]
    fn end(&mut self, id: u64) -> Option<Message> {
        self.free.push(index(id));
        std::mem::replace(&mut self.slots[index(id)], Slot { id: id.wrapping_add(1 << 32), reply: None }).reply
    }

    /// Files the replies that have come, up to the one for `wanted` if there is such a call.
    #[inline]
    fn collect(&mut self, link: &Link, wanted: Option<u64>) {
        // That is all that the ring holds. A server that makes replies up must not keep the caller here.
        for _ in 0..CAPACITY / Frame::LEAST {
            if self.fault.is_some() || wanted.is_some_and(|id| self.slots[index(id)].reply.is_some()) {
                return;
            }
            match Message::take(link, &mut self.consumer) {
                Ok(None) => return,
                Ok(Some(reply)) => self.file(reply),
                Err(fault) => {
                    self.file_overflow(link);
                    self.fault = Some(fault);
                    // That also wakes the other callers.
                    link.close();
                }
            }
        }
    }

    /// Whether waiting for this call would return at once.
    #[inline]
    fn is_done(&mut self, link: &Link, id: u64) -> bool {
        self.collect(link, Some(id));
        self.slots[index(id)].reply.is_some() || self.fault.is_some()
    }

    /// Files the replies that a server which has closed had still queued.
    #[cold]
    fn file_overflow(&mut self, link: &Link) {
        let Some(overflow) = link.take_overflow() else { return };
        let mut rest = overflow.window();
        while let Ok(reply) = Message::read(rest) {
            rest = rest.skip(reply.frame.size());
            self.file(reply);
        }
    }

    #[inline]
    fn file(&mut self, reply: Message) {
        let call = reply.frame.call;
        if let Some(slot) = self.slots.get_mut(index(call)).filter(|slot| slot.id == call) {
            slot.reply = Some(reply);
        }
    }
}

impl Client {
    /// Connects to a server by its address: `NAME` for one of this user's, `UID/NAME`, or `HOST:PORT/NAME`.
    pub fn connect(address: &str) -> Result<Self> {
        let connection = dial(Address::parse(ServiceKind::Rpc, address)?)?;
        connection.link.expect_overflow();
        Ok(Self { connection, calls: Mutex::default() })
    }

    /// As [`connect`](Self::connect), but waits for as long as nobody has the name, or its host does not answer.
    pub fn connect_when_bound(address: &str) -> Result<Self> {
        use ErrorKind::{ConnectionRefused, ConnectionReset, HostUnreachable, NotFound};
        let mut pause = FIRST_PAUSE;
        loop {
            match Self::connect(address) {
                Err(error)
                    if matches!(error.kind(), NotFound | HostUnreachable | ConnectionRefused | ConnectionReset) =>
                {
                    tollfree_fiber::sleep(pause)?
                }
                outcome => return outcome,
            }
            pause = LONGEST_PAUSE.min(pause * 2);
        }
    }

    /// Sends a request and waits for its reply.
    ///
    /// # Errors
    ///
    /// Those of [`start`](Self::start) and of [`Call::wait`].
    pub fn call(&self, request: &[u8]) -> Result<Vec<u8>> {
        self.start(request)?.wait()
    }

    /// As [`call`](Self::call), with values.
    pub fn call_value<T: Serialize + ?Sized, R: DeserializeOwned>(&self, request: &T) -> Result<R> {
        self.start_value(request)?.wait_value()
    }

    /// Sends a request. It waits only while the server has 256 KiB of this client's requests still to take.
    ///
    /// # Errors
    ///
    /// `InvalidInput` for more than 255 KiB, `BrokenPipe` if the server has closed, and `ConnectionReset` if it has
    /// died.
    pub fn start(&self, request: &[u8]) -> Result<Call<'_>> {
        self.send(request)
    }

    /// As [`start`](Self::start), with a value. Its `Serialize` runs twice, and must neither wait nor use this client.
    pub fn start_value<T: Serialize + ?Sized>(&self, request: &T) -> Result<Call<'_>> {
        self.send(&Value::new(request)?)
    }

    /// As [`start`](Self::start), but returns `None` instead of waiting. The descriptor is readable once there may be room.
    pub fn try_start(&self, request: &[u8]) -> Result<Option<Call<'_>>> {
        self.try_send(request)
    }

    /// As [`try_start`](Self::try_start), with a value.
    pub fn try_start_value<T: Serialize + ?Sized>(&self, request: &T) -> Result<Option<Call<'_>>> {
        self.try_send(&Value::new(request)?)
    }

    /// For an event loop: takes in what the server has sent. Call it whenever the descriptor is readable, and then ask
    /// each call in flight whether it [is done](Call::is_done), and try again to start those that found no room.
    ///
    /// # Errors
    ///
    /// `BrokenPipe` if the server has closed, and `ConnectionReset` if it has died. Replies that it made can still be taken.
    pub fn poll(&self) -> Result<()> {
        let Self { connection, calls } = self;
        let fault = connection.wait_set.poll(&*connection.link, || {
            let mut calls = lock(calls);
            calls.collect(&connection.link, None);
            calls.fault
        })?;
        fault.map_or(Ok(()), |fault| Err(connection.blame(explain(fault))))
    }

    fn try_send(&self, payload: &(impl Payload + ?Sized)) -> Result<Option<Call<'_>>> {
        let (connection, (call, frame)) = (&self.connection, self.begin(payload)?);
        let write =
            || connection.try_write((frame.size(), frame.used()), explain, |room| payload.write_framed(frame, room));
        let written = write().or_else(|| {
            connection.link.announce(Want::Room);
            // Pairs with the fence in the server's wake-up.
            tollfree_shm::sleep::fence();
            write()
        });
        connection.wait_set.poller.flush();
        Ok(written.transpose()?.map(|()| call))
    }

    #[inline]
    fn begin(&self, payload: &(impl Payload + ?Sized)) -> Result<(Call<'_>, Frame)> {
        let frame = payload.frame(0, false)?;
        // In a forked child, a thread that is not there may hold the lock.
        self.connection.wait_set.creator.check()?;
        let frame = Frame { call: lock(&self.calls).begin(), ..frame };
        Ok((Call { client: self, id: Some(frame.call) }, frame))
    }

    #[inline]
    fn send(&self, payload: &(impl Payload + ?Sized)) -> Result<Call<'_>> {
        let (connection, (call, frame)) = (&self.connection, self.begin(payload)?);
        let sent = connection.wait_set.wait(&*connection.link, Want::Either, || {
            connection
                .try_write((frame.size(), frame.used()), explain, |room| payload.write_framed(frame, room))
                .or_else(|| {
                    // The server takes no more requests from a client that leaves its replies lying.
                    let mut calls = lock(&self.calls);
                    calls.collect(&connection.link, Some(frame.call));
                    calls.fault.map(|fault| Err(connection.blame(explain(fault))))
                })
        });
        sent??;
        connection.wait_set.poller.flush();
        Ok(call)
    }
}

/// For an event loop: the descriptor is readable whenever [`poll`](Client::poll) has work. Never read it.
impl AsFd for Client {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.connection.wait_set.expose_fd()
    }
}

source!(for &mut Call<'_> => Result<Vec<u8>>, |it| it.is_done().then(|| tollfree_fiber::shielded(|| it.wait())), |it| it.await_reply());

impl Call<'_> {
    /// Whether [`wait`](Self::wait) would return at once. That the server has died shows only after [`Client::poll`].
    pub fn is_done(&self) -> bool {
        let Client { connection, calls } = self.client;
        let id = self.id.filter(|_| connection.wait_set.creator.is_current());
        id.is_none_or(|id| lock(calls).is_done(&connection.link, id))
    }

    fn await_reply(&self) -> Result<()> {
        let connection = &self.client.connection;
        connection.wait_set.wait(&*connection.link, Want::Bytes, || self.is_done().then_some(()))
    }

    /// Waits for the reply. After a deadline has ended the wait, the call is still in flight and can be waited for.
    ///
    /// # Errors
    ///
    /// If the server gave a [failure](super::Request::fail), the error has its text and the kind `Other`.
    /// `BrokenPipe` if the server has closed, and `ConnectionReset` if it has died.
    pub fn wait(&mut self) -> Result<Vec<u8>> {
        self.wait_for_reply().map(Message::into_body)
    }

    /// As [`wait`](Self::wait), for a value. One of another type fails with `InvalidData`.
    pub fn wait_value<R: DeserializeOwned>(&mut self) -> Result<R> {
        self.wait_for_reply()?.value()
    }

    #[inline]
    fn wait_for_reply(&mut self) -> Result<Message> {
        let id = self.id.ok_or_else(|| error::invalid("this call's reply was taken already"))?;
        let Client { connection, calls } = self.client;
        // A call has one reply, so no loop can outrun its deadline here, and there is no backlog to count.
        let reply = connection.wait_set.receive(
            &*connection.link,
            || 0,
            |_| {
                let mut calls = lock(calls);
                calls.collect(&connection.link, Some(id));
                match (&calls.slots[index(id)].reply, calls.fault) {
                    (Some(_), _) => calls.end(id).map(Ok),
                    (None, fault) => fault.map(Err),
                }
            },
        );
        let reply = reply?.map_err(|fault| connection.blame(explain(fault)))?;
        self.id = None;
        if reply.frame.failed { Err(Error::other(String::from_utf8_lossy(reply.body()))) } else { Ok(reply) }
    }
}

impl Drop for Call<'_> {
    #[inline]
    fn drop(&mut self) {
        if let Some(id) = self.id.filter(|_| self.client.connection.wait_set.creator.is_current()) {
            lock(&self.client.calls).end(id);
        }
    }
}

opaque_debug!(Client);
