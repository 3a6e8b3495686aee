//! What the engine keeps.

use std::collections::{BTreeMap, VecDeque};
use std::io::Result;
use std::net::SocketAddr;
use std::sync::Arc;
use std::sync::atomic::AtomicU64;

use slab::Slab;
use tollfree_rma::Departure;
use tollfree_rma::port::{Loan, Port, Pull};
use tollfree_shm::policy::Backoff;

use super::partner::{OVERHEAD, Partner};
use super::record::Offer;
use crate::cause::Cause;

/// Says whose a message is, and how long.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Envelope {
    /// The node that sent it.
    pub node: usize,
    /// The tag that it was sent with.
    pub tag: u64,
    /// Its length in bytes.
    pub len: usize,
}

/// Something that another node did. Each node joins once, and then leaves once.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Event {
    /// This node can now be sent to.
    Joined(usize),
    /// This node has gone: `Closed` after [`Job::leave`](crate::Job::leave), and `Died` if it ended without.
    Left(usize, Departure),
}

/// What a node has sent, in collectives too.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct Traffic {
    /// How many messages.
    pub messages: u64,
    /// Their bytes.
    pub bytes: u64,
    /// How many of those bytes were copied into a link, and so did not go straight to the receiver's buffer.
    pub copied_bytes: u64,
}

/// What a message is matched by.
#[derive(Clone, Copy, Debug)]
pub struct Label {
    /// A team's, or zero for the program's own messages.
    pub context: u64,
    /// In a team, the collective's number.
    pub tag: u64,
    /// In a team, the collective's arguments, which must equal the receiver's.
    pub signature: u64,
}

impl Label {
    #[inline]
    pub fn class(self) -> usize {
        usize::from(self.context != 0)
    }

    #[inline]
    pub fn words(self) -> [u64; 3] {
        [self.context, self.tag, self.signature]
    }

    /// The credit that a message takes, if it has this many eager bytes.
    #[inline]
    pub fn cost(self, eager_len: usize) -> usize {
        if self.context == 0 { OVERHEAD + eager_len } else { 0 }
    }
}

/// Which messages a receive takes.
#[derive(Clone, Copy, Debug)]
pub struct Pattern {
    pub from: Option<usize>,
    pub label: Label,
    pub is_any_tag: bool,
}

impl Pattern {
    #[inline]
    pub fn matches(&self, from: usize, label: Label) -> bool {
        self.from.is_none_or(|wanted| wanted == from)
            && self.label.context == label.context
            && (self.is_any_tag || self.label.tag == label.tag)
    }
}

/// A message that came before its receive.
pub struct Unexpected {
    /// Orders those of different nodes.
    pub stamp: u64,
    pub label: Label,
    pub content: std::result::Result<Box<[u8]>, Offer>,
}

impl Unexpected {
    pub fn envelope(&self, node: usize) -> Envelope {
        let len = self.content.as_ref().map_or_else(|offer| offer.len, |bytes| bytes.len());
        Envelope { node, tag: self.label.tag, len }
    }
}

pub struct Sending {
    pub to: usize,
    pub label: Label,
    pub bytes: *const [u8],
    /// Set once its offer is prepared. The receiver reads it, so it must not move.
    pub anchor: Option<Box<AtomicU64>>,
    pub loan: Option<Loan>,
    pub is_offered: bool,
    /// What `bytes` points at, once the program has given up and has its own buffer back.
    pub copy: Option<Vec<u8>>,
}

pub struct Receiving {
    pub pattern: Pattern,
    pub buffer: *mut [u8],
}

/// A receive that has matched an offer.
pub struct Transfer {
    pub op: usize,
    pub from: usize,
    pub stamp: u64,
    pub label: Label,
    pub offer: Offer,
    /// Exactly as long as the message.
    pub buffer: *mut [u8],
    pub method: Method,
}

pub enum Method {
    /// The sender is writing the second half.
    Helped {
        has_first_half: bool,
    },
    Pulled(Pull),
    /// This many bytes have come.
    Pieces(usize),
}

pub enum Op {
    Sending(Sending),
    Receiving(Receiving),
    Over(Result<Envelope>),
}

#[derive(Default)]
pub struct Member {
    pub partner: Option<Partner>,
    /// By class, in the order in which they were sent.
    pub unexpected: [VecDeque<Unexpected>; 2],
    pub address: Option<SocketAddr>,
    pub has_joined: bool,
    pub departure: Option<Cause>,
}

/// One team's collectives.
#[derive(Default)]
pub struct Rounds {
    /// The number of the one that is under way, or comes next.
    pub number: u64,
    pub is_under_way: bool,
    pub has_last_failed: bool,
    /// Those that another node has given up.
    pub revoked: BTreeMap<u64, Cause>,
}

/// Hears of each node that goes. It runs under the engine's lock.
pub type OnDeparture = Box<dyn Fn(usize, &Cause) + Send>;

pub struct Engine {
    pub own: usize,
    pub(super) port: Arc<Port>,
    /// By number.
    pub(super) members: Vec<Member>,
    /// The nodes that have a partner.
    pub(super) linked: Vec<usize>,
    pub(super) ops: Slab<Op>,
    /// The receives that have matched nothing yet, oldest first.
    pub(super) posted: VecDeque<usize>,
    pub(super) transfers: Vec<Transfer>,
    /// The sends that have a loan.
    pub(super) lent: Vec<usize>,
    /// Gives unexpected messages their stamps, and requests for help their tickets.
    pub(super) serial: u64,
    /// Whether it pays to watch one link before a proper wait.
    pub(super) watches: Backoff,
    pub(super) teams: BTreeMap<u64, Rounds>,
    /// The nodes that ended abruptly, in that order. They fail every collective that includes them.
    pub(super) dead: Vec<usize>,
    /// The nodes that went without leaving, of which no wildcard has been told.
    pub(super) unreported: VecDeque<usize>,
    /// Whether any collective may be revoked, or have a dead member.
    pub(super) has_had_trouble: bool,
    /// A bit for each node that had joined when node 0 said `Ready`.
    pub(super) vouched: Vec<u8>,
    pub events: VecDeque<Event>,
    pub traffic: Traffic,
    pub(super) has_left: bool,
    pub(super) on_departure: OnDeparture,
}

// SAFETY: whoever starts an operation answers for its buffer on any thread.
unsafe impl Send for Engine {}

impl Engine {
    pub fn new(own: usize, address: Option<SocketAddr>, port: Arc<Port>, on_departure: OnDeparture) -> Self {
        let mut members: Vec<_> = std::iter::repeat_with(Member::default).take(own).collect();
        members.push(Member { address, has_joined: true, ..Member::default() });
        Self {
            own,
            port,
            members,
            linked: Vec::new(),
            ops: Slab::new(),
            posted: VecDeque::new(),
            transfers: Vec::new(),
            lent: Vec::new(),
            serial: 0,
            watches: Backoff::default(),
            teams: BTreeMap::new(),
            dead: Vec::new(),
            unreported: VecDeque::new(),
            has_had_trouble: false,
            vouched: Vec::new(),
            events: VecDeque::new(),
            traffic: Traffic::default(),
            has_left: false,
            on_departure,
        }
    }

    #[inline]
    pub(super) fn partner(&mut self, node: usize) -> Option<&mut Partner> {
        self.members.get_mut(node)?.partner.as_mut()
    }

    pub(super) fn next_serial(&mut self) -> u64 {
        self.serial += 1;
        self.serial
    }

    #[inline]
    pub fn is_over(&self, op: usize) -> bool {
        matches!(self.ops[op], Op::Over(_))
    }

    /// Takes an operation's outcome, once it has one. Its number is then free.
    #[inline]
    pub fn take_outcome(&mut self, op: usize) -> Option<Result<Envelope>> {
        match self.is_over(op).then(|| self.ops.remove(op))? {
            Op::Over(outcome) => Some(outcome),
            _ => None,
        }
    }
}
