//! What a gateway keeps for one peer.

use std::collections::{HashMap, VecDeque};
use std::net::SocketAddr;

use tollfree_socket::gateway::request::{Progress, Request};
use tollfree_sys::clock::Nanos;

use crate::frame::{Ends, Frame, LONGEST_FRAME, LONGEST_MESSAGE};
use crate::status::{Counts, Problem};
use crate::trial::Trial;

/// Circuits wait while this many messages do, so that a slow link holds no more than its rings.
const MOST_QUEUED: usize = 2;
/// Other frames do not wait. A peer that asks for this many messages of them, and reads none, is dropped.
const MOST_OWED: usize = 256;

/// Whether a link works.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum State {
    Down(Problem),
    /// The peer has proved the secret, and its hello is next.
    Greeting,
    Up,
}

/// A connection that has been asked for at this host, at the other, or at both.
#[derive(Default)]
pub struct Candidate {
    pub caller: Option<usize>,
    /// Whether the follower has offered it. Only the leader knows.
    pub is_offered: bool,
    /// The id of the probe that is under way, and what this host's socket showed for it.
    pub probe: Option<(u64, Progress)>,
}

impl Candidate {
    /// Whether both ends wait, and nothing is under way.
    pub fn is_paired(&self) -> bool {
        self.caller.is_some() && self.is_offered && self.probe.is_none()
    }
}

/// Why a link's frames [wait](crate::inbound).
#[derive(Clone, Copy)]
pub struct Hold {
    pub until: Nanos,
    /// How many bytes the link had sent when the hold began.
    pub sent: u64,
}

pub struct Link {
    pub address: SocketAddr,
    /// It is false for one that a new list has left out.
    pub is_listed: bool,
    pub state: State,
    pub leads: bool,
    /// Whether either gateway wants connections to take it even if they do not gain.
    pub always: bool,
    pub trial: Trial,
    pub candidates: HashMap<Ends, Candidate>,
    /// Connections whose writes have turned out to be long, and until when that keeps them off.
    pub barred: HashMap<Ends, Nanos>,
    /// The key of each circuit, by its id.
    pub circuits: HashMap<u64, usize>,
    /// Those that have ended lately, in case the peer has missed that: whether each was broken, and since about when.
    pub ended: HashMap<u64, (bool, Option<Nanos>)>,
    /// The circuits that wait for room in the outbox.
    pub parked: VecDeque<usize>,
    pub outbox: Outbox,
    /// The frames that have arrived, and are held.
    pub unread: Vec<u8>,
    pub hold: Option<Hold>,
    pub counts: Counts,
    /// The counts when the trial last judged them.
    pub judged: Counts,
}

impl Link {
    pub fn new(address: SocketAddr) -> Self {
        let (trial, candidates, barred, circuits, ended, parked, outbox, unread, hold, counts, judged) =
            Default::default();
        let (is_listed, state, leads, always) = (true, State::Down(Problem::NotCalled), false, false);
        Self {
            address,
            is_listed,
            state,
            leads,
            always,
            trial,
            candidates,
            barred,
            circuits,
            ended,
            parked,
            outbox,
            unread,
            hold,
            counts,
            judged,
        }
    }

    /// Whether a connection whose two ends wait is to start now.
    pub fn is_carrying(&self) -> bool {
        self.always || self.trial.is_carrying()
    }

    /// The connection that a program on this host has asked for.
    pub fn ends(&self, Request { near, far, .. }: Request) -> Ends {
        if self.leads { Ends { leader: near, follower: far } } else { Ends { leader: far, follower: near } }
    }

    /// Whether a connection is one of the peer's own host.
    pub fn speaks_for(&self, ends: Ends) -> bool {
        self.address.ip() == if self.leads { ends.follower.ip() } else { ends.leader.ip() }
    }

    /// Queues a frame, unless the link is down.
    pub fn say(&mut self, frame: Frame) {
        if !matches!(self.state, State::Down(_)) {
            frame.append_to(self.outbox.last());
        }
    }
}

/// The messages that the provider has not taken yet.
#[derive(Default)]
pub struct Outbox {
    /// Each with whether it holds any of a program's bytes. Frames are added to the last.
    messages: VecDeque<(Vec<u8>, bool)>,
    spare: Vec<u8>,
}

impl Outbox {
    /// A message that has room for a frame.
    #[inline]
    pub fn last(&mut self) -> &mut Vec<u8> {
        if self.messages.back().is_none_or(|(message, _)| message.len() + 2 * LONGEST_FRAME > LONGEST_MESSAGE) {
            self.messages.push_back((std::mem::take(&mut self.spare), false));
        }
        &mut self.messages.back_mut().expect("one has just been added").0
    }

    /// Notes that the last holds a program's bytes. Returns whether they are its first.
    #[inline]
    pub fn note_bytes(&mut self) -> bool {
        self.messages.back_mut().is_some_and(|(_, has_bytes)| !std::mem::replace(has_bytes, true))
    }

    pub fn is_empty(&self) -> bool {
        self.messages.is_empty()
    }

    #[inline]
    pub fn is_full(&self) -> bool {
        self.messages.len() > MOST_QUEUED
    }

    pub fn is_overrun(&self) -> bool {
        self.messages.len() > MOST_OWED
    }

    /// Gives messages to `send`, for as long as that takes them.
    pub fn drain(&mut self, mut send: impl FnMut(&[u8]) -> bool) {
        while self.messages.front().is_some_and(|(message, _)| send(message)) {
            self.spare = self.messages.pop_front().unwrap_or_default().0;
            self.spare.clear();
        }
    }
}
