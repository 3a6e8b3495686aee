//! A session's way over reliable datagrams, for a provider such as EFA that has no connections.
//!
//! The two processes still meet, prove the secret and learn of each other's death on a connection of another
//! provider's. If their hellos name the same datagram provider, each then opens a [`Port`] and sends an **address**: a
//! random tag and the port's name, or no name if it got no port. With two names, all frames, reads and writes take the
//! datagram path. It makes up for three things that such a provider lacks:
//!
//! - **Order.** Message N carries the receiver's tag plus N, so it finds its own buffer, and buffers are read in turn.
//!   Only the peer knows that tag, which keeps out the messages of strangers and of an earlier session. Reads and
//!   writes complete on delivery, and the requester waits for that before it sends the frame that ends their transfer.
//! - **A way to sleep.** A port must be polled, at both ends, whenever anything is under way. So one word on the
//!   connection says when:
//!
//!   ```text
//!    sender:    posts ... posts    all have completed, and LINGER has passed
//!                 | KEEP_POLLING     | how many messages it has sent
//!    receiver:    polls ............ polls until it has read that many
//!   ```
//! - **A way to give up.** Only closing an endpoint takes buffers back, so each session has its own.

#![allow(unsafe_code)] // It lends buffers to the provider.

use std::io::Result;
use std::slice;

use tollfree_shm::mapping::Mapping;
use tollfree_sys::clock::{self, MILLI, Nanos};

use crate::provider::datagram::{Datagrams, Port};
use crate::provider::objects::{Declined, Endpoint, Operation, Posting, Registrar, Registration, rights};
use crate::provider::sys::{BATCH, Completion};
use crate::secret::random;
use crate::slots::{SLOT, SLOTS, Token};

/// The word that asks the peer to poll until further notice.
pub const KEEP_POLLING: u64 = u64::MAX;
/// A message that follows another within this time needs no word on the connection.
const LINGER: Nanos = 2 * MILLI;

pub struct DatagramPath {
    // It closes before the buffers go.
    port: Port,
    pub registrar: Registrar,
    /// That of the transport's buffers, from which messages are sent.
    outgoing: Registration,
    incoming: Registration,
    /// The receive buffers. Message N takes the one numbered N modulo their count.
    memory: Mapping,
    own_tag: u64,
    peer_tag: u64,
    /// How many messages have been sent, have had a buffer posted, and have been read.
    sent: u64,
    posted: u64,
    read: u64,
    /// The length of the message in each buffer, once it has come.
    lengths: [Option<usize>; SLOTS as usize],
    /// The sends, reads and writes that have not completed.
    under_way: usize,
    /// When one was last tried, until the peer has been told that there are no more.
    last_try: Option<Nanos>,
    has_asked_to_poll: bool,
    /// The peer's last word: this side polls until it has read so many messages.
    awaited: u64,
    /// When something last moved.
    last_activity: Nanos,
}

impl DatagramPath {
    /// `buffers` are those from which it will [`send`](Self::send).
    pub fn open(datagrams: Datagrams, connection: &Endpoint, buffers: &Mapping) -> Result<Self> {
        let (registrar, memory) = (datagrams.registrar(), Mapping::private(SLOTS as usize * SLOT)?);
        // SAFETY: it asks for no right for a peer.
        let register = |memory: &Mapping, rights| unsafe { registrar.register(memory.as_ptr(), memory.size(), rights) };
        Ok(Self {
            outgoing: register(buffers, rights::SOURCE)?,
            incoming: register(&memory, rights::SINK)?,
            port: datagrams.port(connection)?,
            registrar,
            memory,
            own_tag: u64::from_le_bytes(random()?),
            peer_tag: 0,
            sent: 0,
            posted: 0,
            read: 0,
            lengths: [None; SLOTS as usize],
            under_way: 0,
            last_try: None,
            has_asked_to_poll: false,
            awaited: 0,
            last_activity: 0,
        })
    }

    pub fn address(&self) -> Vec<u8> {
        [&self.own_tag.to_le_bytes(), &self.port.name[..]].concat()
    }

    /// Takes the two parts of the peer's address.
    pub fn accept(&mut self, tag: u64, name: &[u8]) -> Result<()> {
        self.peer_tag = tag;
        self.port.aim(name)
    }

    /// Takes the peer's word.
    pub fn take_poll_word(&mut self, word: u64) {
        self.awaited = word;
        if word == KEEP_POLLING {
            self.last_activity = clock::now();
        }
    }

    /// If it has to be polled, since when nothing has moved.
    pub fn polling_since(&self) -> Option<Nanos> {
        (self.last_try.is_some() || self.read < self.awaited).then_some(self.last_activity)
    }

    /// Sends bytes of the transport's buffers.
    ///
    /// # Safety
    ///
    /// They must lie in the buffers that `open` was given. They are the provider's until the completion, or until the
    /// path is dropped.
    pub unsafe fn send(
        &mut self,
        (start, size): (*mut u8, usize),
        token: u64,
        connection: &Endpoint,
    ) -> std::result::Result<(), Declined> {
        let (posting, tag) =
            (Posting { start, size, registration: &self.outgoing, token }, self.peer_tag.wrapping_add(self.sent));
        // SAFETY: the caller answers for the bytes.
        let outcome = unsafe { self.port.post(Operation::Send, posting, tag) };
        self.sent += u64::from(outcome.is_ok());
        self.tried(outcome, connection)
    }

    /// Starts a read or a write.
    ///
    /// # Safety
    ///
    /// As for [`Endpoint::post`].
    pub unsafe fn transfer(
        &mut self,
        operation: Operation,
        posting: Posting<'_>,
        connection: &Endpoint,
    ) -> std::result::Result<(), Declined> {
        // SAFETY: the caller answers for it.
        let outcome = unsafe { self.port.post(operation, posting, 0) };
        // The peer gets no completion, and would poll ever more slowly unless it were asked again.
        self.has_asked_to_poll &= outcome.is_err();
        self.tried(outcome, connection)
    }

    /// Even after a declined operation the peer must poll, since its provider may first have to answer this one's.
    fn tried(
        &mut self,
        outcome: std::result::Result<(), Declined>,
        connection: &Endpoint,
    ) -> std::result::Result<(), Declined> {
        let now = clock::now();
        if outcome.is_ok() || self.last_try.is_none() {
            self.last_activity = now;
        }
        (self.last_try, self.under_way) = (Some(now), self.under_way + usize::from(outcome.is_ok()));
        self.signal(connection);
        outcome
    }

    /// Sends the word that is due, if any. One that the connection declines is still due at the next poll.
    fn signal(&mut self, connection: &Endpoint) {
        let Some(last_try) = self.last_try else { return };
        if self.under_way > 0 || clock::now() < last_try + LINGER {
            self.has_asked_to_poll = self.has_asked_to_poll || connection.inject(&KEEP_POLLING.to_le_bytes()).is_ok();
        } else if connection.inject(&self.sent.to_le_bytes()).is_ok() {
            (self.last_try, self.has_asked_to_poll) = (None, false);
        }
    }

    fn start(&self, number: u64) -> (usize, *mut u8) {
        let slot = (number % u64::from(SLOTS)) as usize;
        (slot, self.memory.as_ptr().wrapping_add(slot * SLOT))
    }

    /// Drives the port, and takes some of what has completed. Messages are then to be had from [`next`](Self::next).
    pub fn complete<'a>(&mut self, room: &'a mut [Completion; BATCH], connection: &Endpoint) -> &'a [Completion] {
        while self.posted < self.read + u64::from(SLOTS) {
            let ((slot, start), tag) = (self.start(self.posted), self.own_tag.wrapping_add(self.posted));
            // A token must not be null, and the port's queue is this session's alone.
            let token = Token::Received(slot as u32).encode(1);
            let posting = Posting { start, size: SLOT, registration: &self.incoming, token };
            // SAFETY: the buffer's last message has been read, and nothing reads it again before its completion.
            // If it is refused for good, the peer's heartbeats do not come, and that ends the session.
            if unsafe { self.port.post(Operation::Receive, posting, tag) }.is_err() {
                break;
            }
            self.posted += 1;
        }
        let completions = self.port.complete(room);
        for completion in completions.iter().filter(|completion| completion.error == 0) {
            match Token::decode(completion.token).1 {
                Token::Received(slot) => self.lengths[slot as usize] = Some((completion.length as usize).min(SLOT)),
                Token::Sent(_) | Token::Moved(_) => self.under_way -= 1,
            }
        }
        if !completions.is_empty() {
            self.last_activity = clock::now();
        }
        self.signal(connection);
        completions
    }

    /// The next message in the order of their sending, if it has come.
    ///
    /// # Safety
    ///
    /// It must not be used after the next [`complete`](Self::complete), or once the datagram path is dropped.
    pub unsafe fn next<'a>(&mut self) -> Option<&'a [u8]> {
        let (slot, start) = self.start(self.read);
        let length = self.lengths[slot].take()?;
        self.read += 1;
        // SAFETY: the provider has given the buffer back, and only `complete` lends it again.
        Some(unsafe { slice::from_raw_parts(start, length) })
    }
}
