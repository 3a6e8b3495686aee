//! One connection's ordered messages, and the registered buffers that they pass through.
//!
//! Frames are **staged** in one buffer until it is full or flushed, so those that fall due together share a message.
//! A receive buffer is free again as soon as it has been read, so a slow circuit never holds up another.
//!
//! After the handshake, messages may leave the connection for a [`DatagramPath`].

#![allow(unsafe_code)] // It lends buffers to the provider.

use std::collections::VecDeque;
use std::io::Result;
use std::slice;

use tollfree_shm::mapping::Mapping;
use tollfree_sys::clock::{self, Nanos};

use crate::datagram_path::{DatagramPath, KEEP_POLLING};
use crate::error::SessionError;
use crate::provider::datagram::warn_of_fallback;
use crate::provider::objects::{Declined, Endpoint, Operation, Posting, Registrar, Registration, rights};
use crate::provider::sys::{BATCH, Completion};
use crate::resources::Resources;
use crate::slots::{SLOT, SLOTS, Token};
use crate::wire::{BODY, HEAD, Head};

/// Where frames travel.
enum Path {
    Connection,
    /// Nowhere yet. This side has still to send its datagram address, and may have the peer's.
    AddressUnsent(Option<Vec<u8>>),
    /// Nowhere yet. This side has sent this path's address, and waits for the peer's.
    AddressSent(Option<Box<DatagramPath>>),
    Datagrams(Box<DatagramPath>),
}

pub struct Transport {
    // The endpoints close before their buffers go.
    path: Path,
    pub endpoint: Endpoint,
    registration: Registration,
    /// The connection's provider, unless the registration cache is another's.
    registrar: Option<Registrar>,
    /// The receive buffers, and then the send buffers.
    memory: Mapping,
    session: u32,
    inject_limit: usize,
    /// The send buffers that the provider does not have. The last is being staged.
    free: Vec<u32>,
    staged: usize,
    /// The receive buffers that the provider has, in the order in which messages fill them.
    posted: VecDeque<u32>,
    /// The receive buffers that have been read, and not yet posted again.
    spent: Vec<u32>,
    /// Frames that could not wait for their turn, and found no room. Nothing overtakes them.
    backlog: VecDeque<Vec<u8>>,
    backlog_size: usize,
    /// Whether the provider has refused something for good.
    pub is_broken: bool,
    /// How many messages have been sent.
    pub sent: u64,
}

impl Transport {
    pub fn new(resources: &Resources, endpoint: Endpoint, session: u32) -> Result<Self> {
        let (domain, registrar) = (resources.domain, resources.domain.registrar());
        let memory = Mapping::private(2 * SLOTS as usize * SLOT)?;
        // SAFETY: no peer gets any right.
        let registration =
            unsafe { registrar.register(memory.as_ptr(), memory.size(), rights::SOURCE | rights::SINK) }?;
        let mut transport = Self {
            path: Path::Connection,
            endpoint,
            registration,
            registrar: resources.datagrams.is_none().then_some(registrar),
            memory,
            session,
            inject_limit: domain.inject_limit(),
            free: (SLOTS..2 * SLOTS).collect(),
            staged: 0,
            posted: VecDeque::new(),
            spent: Vec::new(),
            backlog: VecDeque::new(),
            backlog_size: 0,
            is_broken: false,
            sent: 0,
        };
        // SAFETY: these are the receive buffers, which are new.
        transport.is_broken = !(0..SLOTS).all(|slot| unsafe { transport.listen(slot) });
        Ok(transport)
    }

    /// Holds frames back until both sides have sent their datagram addresses.
    pub fn prefer_datagrams(&mut self) {
        self.path = Path::AddressUnsent(None);
    }

    /// Sends this side's datagram address, if that is due, and returns whether it was. It takes more stack than a fiber
    /// may have.
    pub fn send_datagram_address(&mut self, resources: &Resources) -> bool {
        let Path::AddressUnsent(theirs) = &mut self.path else { return false };
        let theirs = theirs.take();
        // A device has only so many endpoints. Without one, the connection serves.
        let datagram_path =
            resources.datagrams.and_then(|datagrams| DatagramPath::open(datagrams, &self.endpoint, &self.memory).ok());
        let datagram_path =
            datagram_path.filter(|datagram_path| datagram_path.address().len() <= self.inject_limit).map(Box::new);
        let has_gone = self
            .endpoint
            .inject(&datagram_path.as_ref().map_or(vec![0; 8], |datagram_path| datagram_path.address()))
            .is_ok();
        self.path = Path::AddressSent(datagram_path);
        self.is_broken |= !has_gone || theirs.is_some_and(|address| self.take_address(&address).is_err());
        true
    }

    fn take_address(&mut self, address: &[u8]) -> std::result::Result<(), SessionError> {
        let (tag, name) = address.split_first_chunk().ok_or(SessionError::Garbage)?;
        self.path = match std::mem::replace(&mut self.path, Path::AddressSent(None)) {
            Path::AddressUnsent(None) => Path::AddressUnsent(Some(address.to_vec())),
            Path::AddressSent(Some(mut datagram_path)) if !name.is_empty() => {
                datagram_path
                    .accept(u64::from_le_bytes(*tag), name)
                    .map_err(|_| SessionError::Disconnected(libc::EHOSTUNREACH))?;
                Path::Datagrams(datagram_path)
            }
            Path::AddressSent(datagram_path) => {
                let whose = if datagram_path.is_some() { "a peer" } else { "this process" };
                warn_of_fallback(format_args!("{whose} could not open another of its endpoints"));
                Path::Connection
            }
            _ => return Err(SessionError::Garbage),
        };
        Ok(())
    }

    /// Takes a message of the connection's, and returns its frames. It has none if it is about the datagram path.
    #[inline]
    pub fn take_message<'a>(
        &mut self,
        message: &'a [u8],
        resources: &mut Resources,
    ) -> std::result::Result<Option<&'a [u8]>, SessionError> {
        match &mut self.path {
            Path::Connection => return Ok(Some(message)),
            Path::Datagrams(datagram_path) => {
                let word = u64::from_le_bytes(message.try_into().map_err(|_| SessionError::Garbage)?);
                datagram_path.take_poll_word(word);
                if word == KEEP_POLLING {
                    resources.last_direct = clock::now();
                }
            }
            Path::AddressUnsent(_) | Path::AddressSent(_) => self.take_address(message)?,
        }
        Ok(None)
    }

    #[inline]
    pub fn datagram_path(&mut self) -> Option<&mut DatagramPath> {
        if let Path::Datagrams(datagram_path) = &mut self.path { Some(datagram_path) } else { None }
    }

    /// Whether frames, reads and writes take the connection.
    pub fn is_on_connection(&self) -> bool {
        matches!(self.path, Path::Connection)
    }

    /// If it needs turns of which no descriptor will tell, since when nothing has moved.
    pub fn polling_since(&self) -> Option<Nanos> {
        match &self.path {
            Path::Datagrams(datagram_path) => datagram_path.polling_since(),
            Path::AddressUnsent(_) => Some(clock::now()),
            Path::Connection | Path::AddressSent(_) => None,
        }
    }

    /// As [`DatagramPath::complete`]. A failure breaks the transport.
    pub fn drive_datagrams<'a>(&mut self, room: &'a mut [Completion; BATCH]) -> &'a [Completion] {
        let Path::Datagrams(datagram_path) = &mut self.path else { return &[] };
        let completions = datagram_path.complete(room, &self.endpoint);
        self.is_broken |= completions.iter().any(|completion| completion.error != 0);
        completions
    }

    /// Where to register memory for reads and writes, if there can be any.
    pub fn registrar(&self) -> Option<Registrar> {
        if let Path::Datagrams(datagram_path) = &self.path { Some(datagram_path.registrar) } else { self.registrar }
    }

    fn start(&self, slot: u32) -> *mut u8 {
        self.memory.as_ptr().wrapping_add(slot as usize * SLOT)
    }

    fn posting(&self, slot: u32, size: usize, token: Token) -> Posting<'_> {
        Posting { start: self.start(slot), size, registration: &self.registration, token: token.encode(self.session) }
    }

    /// Posts a receive buffer. Returns whether the provider took it.
    ///
    /// It does not once the peer has hung up. The last messages are still to be read then, and an event follows.
    ///
    /// # Safety
    ///
    /// `slot` must be a receive buffer that neither the provider nor a reader has.
    unsafe fn listen(&mut self, slot: u32) -> bool {
        // SAFETY: nothing reads the buffer before its completion, and it outlives the endpoint.
        let outcome =
            unsafe { self.endpoint.post(Operation::Receive, self.posting(slot, SLOT, Token::Received(slot))) };
        outcome.map(|()| self.posted.push_back(slot)).is_ok()
    }

    /// Takes a receive's completion, and returns whether it came in its turn. A connection's do, but libfabric 2 has no
    /// way to ask for that.
    pub fn is_in_turn(&mut self, slot: u32) -> bool {
        self.posted.pop_front() == Some(slot)
    }

    /// Takes back a receive buffer that has been read. Posting it can wait until an answer is on its way.
    ///
    /// # Safety
    ///
    /// `slot` must come from a receive's completion, and its message must not be used again.
    pub unsafe fn recycle(&mut self, slot: u32) {
        self.spent.push(slot);
        if self.spent.len() > 1 {
            self.listen_again();
        }
    }

    fn listen_again(&mut self) {
        while let Some(slot) = self.spent.pop() {
            // SAFETY: it came through `recycle`.
            unsafe { self.listen(slot) };
        }
    }

    /// The message that a receive's completion told of.
    ///
    /// # Safety
    ///
    /// It must not be used once its buffer is recycled, or the transport is dropped.
    pub unsafe fn message<'a>(&self, slot: u32, length: usize) -> &'a [u8] {
        // SAFETY: the provider has given the buffer back, and a transport writes only to its send buffers.
        unsafe { slice::from_raw_parts(self.start(slot), length.min(SLOT)) }
    }

    /// Takes back the buffer of a send that has completed.
    ///
    /// # Safety
    ///
    /// `slot` must come from that completion, once.
    pub unsafe fn reclaim(&mut self, slot: u32) {
        // The one that is being staged stays last.
        self.free.insert(self.free.len() - usize::from(self.staged > 0), slot);
    }

    /// Starts a read or a write, after everything that was staged. Returns whether the provider took it.
    ///
    /// # Safety
    ///
    /// As for [`Endpoint::post`].
    pub unsafe fn transfer(&mut self, operation: Operation, posting: Posting<'_>, circuit: u32) -> bool {
        let posting = Posting { token: Token::Moved(circuit).encode(self.session), ..posting };
        if !self.flush() {
            return false;
        }
        // SAFETY: the caller answers for it.
        let outcome = unsafe {
            match &mut self.path {
                Path::Datagrams(datagram_path) => datagram_path.transfer(operation, posting, &self.endpoint),
                _ => self.endpoint.post(operation, posting),
            }
        };
        self.took(outcome)
    }

    fn took(&mut self, outcome: std::result::Result<(), Declined>) -> bool {
        self.is_broken |= outcome == Err(Declined::ForGood);
        outcome.is_ok()
    }

    fn room(&mut self, size: usize) -> Option<&mut [u8]> {
        assert!(size <= SLOT);
        if self.staged + size > SLOT && !self.flush() {
            return None;
        }
        let start = self.start(*self.free.last()?).wrapping_add(self.staged);
        self.staged += size;
        // SAFETY: the checks above keep this inside one buffer, which the provider does not have.
        Some(unsafe { slice::from_raw_parts_mut(start, size) })
    }

    /// Stages a frame, and returns its body to be filled. `None` if there is no room yet.
    #[inline]
    pub fn stage(&mut self, head: Head, length: usize) -> Option<&mut [u8]> {
        assert!(length <= BODY);
        if !self.backlog.is_empty() {
            return None;
        }
        let (start, body) = self.room(HEAD + length)?.split_at_mut(HEAD);
        start.copy_from_slice(&head.encode(length));
        Some(body)
    }

    /// Stages a frame that has no body. Returns whether there was room.
    #[inline]
    pub fn stage_head(&mut self, head: Head) -> bool {
        self.stage(head, 0).is_some()
    }

    /// Stages a frame, or else queues it.
    pub fn queue(&mut self, head: Head, length: usize, fill: impl FnOnce(&mut [u8])) {
        if let Some(body) = self.stage(head, length) {
            return fill(body);
        }
        let mut frame = head.encode(length).to_vec();
        frame.resize(HEAD + length, 0);
        fill(&mut frame[HEAD..]);
        self.backlog_size += frame.len();
        self.backlog.push_back(frame);
    }

    /// As [`queue`](Self::queue), for a frame that has no body.
    pub fn queue_head(&mut self, head: Head) {
        self.queue(head, 0, |_| {});
    }

    /// Sends a message of the handshake's, for which there is always room.
    pub fn send_handshake(&mut self, message: &[u8]) {
        if !message.is_empty() {
            let room = self.room(message.len()).map(|room| room.copy_from_slice(message));
            self.is_broken |= room.is_none() || !self.flush();
        }
    }

    /// Stages as much of the backlog as fits.
    pub fn stage_backlog(&mut self) {
        while let Some(frame) = self.backlog.pop_front() {
            let Some(room) = self.room(frame.len()) else { return self.backlog.push_front(frame) };
            room.copy_from_slice(&frame);
            self.backlog_size -= frame.len();
        }
    }

    pub fn backlog_size(&self) -> usize {
        self.backlog_size
    }

    /// Whether a message is about to go anyway.
    pub fn has_staged(&self) -> bool {
        self.staged > 0
    }

    /// Whether only a completion can let more be sent.
    pub fn is_congested(&self) -> bool {
        self.free.is_empty() || self.staged > 0
    }

    /// Sends what is staged. Returns whether the provider took it.
    pub fn flush(&mut self) -> bool {
        let Some(&slot) = self.free.last().filter(|_| self.staged > 0) else { return true };
        let is_short = self.staged <= self.inject_limit && self.is_on_connection();
        let (start, token) = (self.start(slot), Token::Sent(slot));
        // SAFETY: the bytes were staged. If they are posted, their buffer leaves `free` until its completion.
        let outcome = unsafe {
            match &mut self.path {
                _ if is_short => self.endpoint.inject(slice::from_raw_parts(start, self.staged)),
                Path::Connection => self.endpoint.post(Operation::Send, self.posting(slot, self.staged, token)),
                Path::Datagrams(datagram_path) => {
                    datagram_path.send((start, self.staged), token.encode(self.session), &self.endpoint)
                }
                Path::AddressUnsent(_) | Path::AddressSent(_) => Err(Declined::ForNow),
            }
        };
        if self.took(outcome) {
            self.free.truncate(self.free.len() - usize::from(!is_short));
            (self.staged, self.sent) = (0, self.sent + 1);
            self.listen_again();
        }
        outcome.is_ok()
    }
}
