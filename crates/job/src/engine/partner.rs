//! The link to one node, and what waits to be written to it.

use std::collections::VecDeque;
use std::sync::Arc;

use tollfree_rma::port::{self, Line};
use tollfree_rma_protocol::link::Fault;
use tollfree_shm::ring::{Consumer, Producer};

use super::record::{HEAD, Head, Kind, LEAST};

/// How many bytes of one node's messages may wait at another. Each counts for its eager bytes and its `OVERHEAD`.
pub const BUDGET: usize = 4 << 20;
pub const OVERHEAD: usize = 128;

pub struct Partner {
    /// The same line, except between a node and itself.
    pub outgoing: Arc<Line>,
    pub incoming: Arc<Line>,
    producer: Producer,
    pub consumer: Consumer,
    /// Records that are no messages, and found no room.
    control: VecDeque<(Kind, [u64; 3], Vec<u8>)>,
    /// The sends that are not written yet, by class.
    pub queued: [VecDeque<usize>; 2],
    /// The sends that are going in pieces, and how far each has got.
    pub pushing: VecDeque<(usize, usize)>,
    pub credit: usize,
    owed: usize,
    /// Whether the kernel lets this process at the partner's memory, as far as is known.
    pub is_reachable: bool,
    pub is_full: bool,
    /// Whether something was written that the fabric has yet to be told of.
    pub is_unflushed: bool,
    pub has_abandoned: bool,
    pub has_broken_protocol: bool,
}

impl Partner {
    pub fn new(outgoing: Arc<Line>, incoming: Arc<Line>) -> Self {
        Self {
            outgoing,
            incoming,
            producer: Producer::default(),
            consumer: Consumer::default(),
            control: VecDeque::new(),
            queued: Default::default(),
            pushing: VecDeque::new(),
            credit: BUDGET,
            owed: 0,
            is_reachable: true,
            is_full: false,
            is_unflushed: false,
            has_abandoned: false,
            has_broken_protocol: false,
        }
    }

    /// The partner's process, if its memory may be within reach.
    pub fn process(&self) -> Option<u32> {
        let peer = self.incoming.peer();
        peer.process().filter(|_| self.is_reachable && !peer.is_remote())
    }

    /// Whether the partner has closed its end, or is known to have died.
    pub fn has_ended(&self) -> bool {
        !matches!(self.incoming.link().unread(&self.consumer), Ok((_, None)))
    }

    /// Writes a record, if there is room. A link that has ended has none, and reading it tells why.
    #[inline(always)]
    pub fn try_write(&mut self, kind: Kind, words: [u64; 3], body: &[u8]) -> bool {
        let (link, head) = (self.outgoing.link(), Head { kind, words, len: body.len() });
        let published = link.room_for_record(&mut self.producer, head.size()).and_then(|room| {
            let publish = |room| {
                head.write(room);
                // A fixed length makes the copy beside the tail a few instructions.
                if head.size() == LEAST {
                    (!body.is_empty()).then(|| room.skip(HEAD).write(body));
                    return link.publish_record(&mut self.producer, room, LEAST).map(port::note_wake_up);
                }
                port::fill(room.skip(HEAD), body);
                link.publish_record(&mut self.producer, room, HEAD + body.len()).map(port::note_wake_up)
            };
            room.map(publish).transpose()
        });
        let is_written = published == Ok(Some(()));
        self.is_unflushed |= is_written && self.outgoing.peer().is_remote();
        self.is_full |= published == Ok(None);
        self.has_broken_protocol |= published == Err(Fault::Garbage);
        is_written
    }

    /// Writes a record that is no message, now or when there is room.
    pub fn tell(&mut self, kind: Kind, words: [u64; 3], body: &[u8]) {
        if !(self.control.is_empty() && self.try_write(kind, words, body)) {
            self.control.push_back((kind, words, body.to_vec()));
        }
    }

    pub fn write_control(&mut self) {
        while let Some((kind, words, body)) = self.control.pop_front() {
            if !self.try_write(kind, words, &body) {
                return self.control.push_front((kind, words, body));
            }
        }
    }

    pub fn has_control(&self) -> bool {
        !self.control.is_empty()
    }

    #[inline]
    pub fn has_backlog(&self) -> bool {
        self.has_control() || !self.pushing.is_empty() || self.queued.iter().any(|queue| !queue.is_empty())
    }

    /// Gives credit back, much at a time.
    #[inline]
    pub fn refund(&mut self, cost: usize) {
        self.owed += cost;
        if self.owed >= BUDGET / 8 {
            let owed = std::mem::take(&mut self.owed);
            self.tell(Kind::Credit, [owed as u64, 0, 0], &[]);
        }
    }
}
