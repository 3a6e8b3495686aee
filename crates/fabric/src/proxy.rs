//! Either end of a stream's or a client's circuit. Two proxies make two local links behave as one.
//!
//! ```text
//!  writer -> ring -> proxy ---- Bytes ----> proxy -> ring -> reader
//!                          <--- Credit ----
//! ```
//!
//! The first proxy leaves bytes in its ring until the reader has consumed them from the second. So the second always
//! has room, and a writer is held back exactly when it would be on one host. All that had been published at one moment
//! travels as one **burst**, and is published again at once, so that a record stays whole.

use tollfree_rma_protocol::link::{Fault, Link};
use tollfree_rma_protocol::liveness::LivenessWord;
use tollfree_rma_protocol::overflow::{self, Overflow};
use tollfree_shm::mapping::Mapping;
use tollfree_shm::ring::{CAPACITY, Consumer, Producer};
use tollfree_shm::window::ReadOnly;

use crate::status::Need;
use crate::transport::Transport;
use crate::wire::{BODY, Head, Kind};

/// Credit for this many bytes is worth a message of its own.
const WORTHWHILE: usize = CAPACITY / 8;
/// And for this many, a frame in a message that is going anyway.
const WORTH_A_FRAME: usize = 512;

/// What a connecting program has in place of a listener or a server on its own host.
pub struct ProxyEnd {
    /// The far side of the program's link.
    pub link: Link,
    /// The maker's mapping of the liveness word that the program checks.
    pub liveness: LivenessWord,
}

pub struct Proxy {
    id: u32,
    pub link: Link,
    liveness: Option<LivenessWord>,
    consumer: Consumer,
    /// How many of the unread bytes have been sent, and between which of them the last burst lies.
    sent: usize,
    burst: (usize, usize),
    is_sending: bool,
    /// What the program left when it closed, and how much of that has been sent.
    outgoing_overflow: Option<(Mapping<ReadOnly>, usize)>,
    producer: Producer,
    /// The length of the burst that is coming in, and how much of it has.
    arriving: (usize, usize),
    /// The bytes that were published, and for which no credit has gone.
    owed: usize,
    is_receiving: bool,
    /// What the peer's program left when it closed, unless there was no memory for it, and how much of it has come.
    incoming_overflow: (Option<Overflow>, usize),
}

impl Proxy {
    pub fn new(id: u32, link: Link, liveness: Option<LivenessWord>) -> Self {
        if liveness.is_none() {
            link.expect_overflow();
        }
        Self {
            id,
            link,
            liveness,
            consumer: Consumer::default(),
            sent: 0,
            burst: (0, 0),
            is_sending: true,
            outgoing_overflow: None,
            producer: Producer::default(),
            arriving: (0, 0),
            owed: 0,
            is_receiving: true,
            incoming_overflow: (None, 0),
        }
    }

    pub fn abandon(self) {
        if let Some(liveness) = &self.liveness {
            liveness.mirror_remote(false);
        }
        self.link.abandon();
    }

    pub fn receive(&mut self, head: Head, body: &[u8]) -> Result<(), Fault> {
        let [first, second, _] = head.words.map(|word| word as usize);
        match head.kind {
            Kind::Bytes if self.is_receiving => return self.deliver(first, second, body),
            Kind::Overflow if self.is_receiving => return self.deliver_overflow(first, body),
            Kind::Bytes | Kind::Overflow => {}
            // Nothing of a burst can have been consumed before all of it was sent.
            Kind::Credit if first <= if self.sent == self.burst.1 { self.sent } else { self.burst.0 } => {
                self.link.consume(&mut self.consumer, first);
                self.sent -= first;
                self.burst = (self.burst.0.saturating_sub(first), self.burst.1 - first);
            }
            Kind::Finish => {
                self.is_receiving = false;
                self.link.finish_writing();
            }
            Kind::Refuse => {
                self.is_sending = false;
                self.link.finish_reading();
            }
            _ => return Err(Fault::Garbage),
        }
        Ok(())
    }

    fn deliver(&mut self, length: usize, start: usize, piece: &[u8]) -> Result<(), Fault> {
        let is_first = self.arriving.1 == self.arriving.0 && start == 0;
        let follows = is_first || self.arriving == (length, start);
        if !follows || piece.is_empty() || length > CAPACITY || start + piece.len() > length {
            return Err(Fault::Garbage);
        }
        self.arriving = (length, start + piece.len());
        if is_first && self.link.room(&mut self.producer, length, length).is_ok_and(|room| room.is_none()) {
            return Err(Fault::Garbage);
        }
        // If the reader has gone, the bytes are never published, and `produce` tells the peer.
        self.link.last_room(&self.producer, length).skip(start).write(piece);
        if self.arriving.1 == length && self.link.publish(&mut self.producer, length).is_ok() {
            self.owed += length;
        }
        Ok(())
    }

    fn deliver_overflow(&mut self, size: usize, piece: &[u8]) -> Result<(), Fault> {
        let (overflow, done) = &mut self.incoming_overflow;
        // Only a server has one, and only the proxy at a client's end has a liveness word.
        if self.liveness.is_none() || piece.is_empty() || size > overflow::MAX_SIZE || *done + piece.len() > size {
            return Err(Fault::Garbage);
        }
        if *done == 0 {
            *overflow = Overflow::create(size).ok();
        }
        if let Some(overflow) = overflow {
            overflow.window().skip(*done).write(piece);
        }
        *done += piece.len();
        if let Some(whole) = overflow.take_if(|_| *done == size) {
            // If it cannot be passed, its calls fail as if they had no reply.
            let _ = whole.send(&self.link);
        }
        Ok(())
    }

    /// Sends one piece of the overflow of a program that has closed, or else says that it has finished.
    fn finish(&mut self, transport: &mut Transport) -> Need {
        if self.outgoing_overflow.is_none() {
            self.outgoing_overflow = self.link.take_overflow().map(|memory| (memory, 0));
        }
        let Some((memory, done)) = self.outgoing_overflow.as_mut().filter(|(memory, done)| *done < memory.size())
        else {
            (self.is_sending, self.outgoing_overflow) = (false, None);
            transport.queue_head(Head::new(Kind::Finish, self.id, []));
            return Need::More;
        };
        let (head, rest) = (Head::new(Kind::Overflow, self.id, [memory.size() as u64]), memory.window().skip(*done));
        let Some(body) = transport.stage(head, BODY.min(rest.size())) else { return Need::Watching };
        rest.read(body);
        *done += body.len();
        Need::More
    }

    /// Sends one piece of what the program has written, or says that one of its halves has gone.
    pub fn produce(&mut self, transport: &mut Transport) -> Need {
        // Asking for no room never rewinds.
        if self.is_receiving && self.link.room(&mut self.producer, 0, 0).is_err() {
            self.is_receiving = false;
            transport.queue_head(Head::new(Kind::Refuse, self.id, []));
        }
        if !self.is_sending {
            return if self.is_receiving { Need::Watching } else { Need::End };
        }
        let (unread, has_ended) =
            self.link.unread(&self.consumer).map_or((None, true), |(unread, fault)| (Some(unread), fault.is_some()));
        let Some(unread) = unread.filter(|unread| unread.size() > self.sent) else {
            return if has_ended { self.finish(transport) } else { Need::Watching };
        };
        let (start, end) = if self.sent == self.burst.1 { (self.sent, unread.size()) } else { self.burst };
        let head = Head::new(Kind::Bytes, self.id, [(end - start) as u64, (self.sent - start) as u64]);
        let Some(body) = transport.stage(head, BODY.min(end - self.sent)) else { return Need::Watching };
        unread.skip(self.sent).read(body);
        (self.sent, self.burst) = (self.sent + body.len(), (start, end));
        Need::More
    }

    /// Gives credit for what the program has consumed. If that `may_wait` for a later turn, it gives only much at a time.
    pub fn report(&mut self, transport: &mut Transport, may_wait: bool) {
        let least = if !may_wait {
            1
        } else if transport.has_staged() {
            WORTH_A_FRAME
        } else {
            WORTHWHILE
        };
        if self.is_receiving && self.owed >= least {
            let credit = self.owed - self.link.unconsumed(&mut self.producer).unwrap_or(CAPACITY).min(self.owed);
            if credit >= least && transport.stage_head(Head::new(Kind::Credit, self.id, [credit as u64])) {
                self.owed -= credit;
            }
        }
    }
}
