//! From a link to the rings.
//!
//! A program answers a whole batch before its gateway sends any of the answers. If all of a link's connections travelled in
//! one batch, each host would stand idle while the other worked. So a gateway gives its programs at most half of them at once,
//! and **holds** the rest until the first answers have left, or for a moment.

use tollfree_socket::gateway::mirror::Update;
use tollfree_sys::clock::{MICRO, Nanos};

use crate::frame::{Frame, Garbage, LONGEST_MESSAGE, VERSION};
use crate::gateway::Gateway;
use crate::link::{Hold, State};
use crate::status::Problem;

/// The bounds on the pieces in a batch.
const BATCH: (u64, u64) = (16, 96);
const LONGEST_HOLD: Nanos = 100 * MICRO;
/// With this many bytes waiting, nothing is held.
const BACKLOG: usize = 2 * LONGEST_MESSAGE;

impl Gateway {
    /// Takes in a peer's message. After an error the link must be ended.
    pub fn receive(&mut self, key: usize, message: &[u8], now: Nanos) -> Result<(), Problem> {
        let link = &mut self.links[key];
        link.unread.extend_from_slice(message);
        if link.hold.is_none() || link.unread.len() > BACKLOG { self.take_batch(key, now) } else { Ok(()) }
    }

    /// Goes on with the links whose holds are over. Returns one that must be ended, if any.
    pub(crate) fn end_holds(&mut self, now: Nanos) -> Option<(usize, Problem)> {
        let links = &self.links;
        let is_over = |key: &mut usize| {
            links[*key].hold.is_none_or(|it| now >= it.until || links[*key].counts.bytes_out != it.sent)
        };
        let over = Vec::from_iter(self.holding.extract_if(.., is_over));
        for (index, &key) in over.iter().enumerate() {
            if let Err(problem) = self.take_batch(key, now) {
                self.holding.extend(&over[index + 1..]);
                return Some((key, problem));
            }
        }
        None
    }

    /// When the next hold is over, unless an answer comes first.
    pub(crate) fn next_hold(&self) -> Option<Nanos> {
        self.holding.iter().map(|&key| self.links[key].hold.map_or(0, |hold| hold.until)).min()
    }

    pub(crate) fn take_batch(&mut self, key: usize, now: Nanos) -> Result<(), Problem> {
        let link = &mut self.links[key];
        let (mut unread, before) = (std::mem::take(&mut link.unread), link.counts.pieces);
        link.hold = None;
        let most = if unread.len() > BACKLOG {
            u64::MAX
        } else {
            (link.circuits.len() as u64).div_ceil(2).clamp(BATCH.0, BATCH.1)
        };
        let mut rest = &unread[..];
        // A few more are not worth a batch of their own.
        while !rest.is_empty() && (self.links[key].counts.pieces - before < most || 4 * rest.len() < unread.len()) {
            let (frame, bytes) = Frame::take(&mut rest).map_err(|Garbage| Problem::Garbage)?;
            match (self.links[key].state, frame) {
                (State::Up, Frame::Update(id, update, _)) => self.apply(key, id, update, bytes, now),
                (State::Up, frame) => self.negotiate(key, frame, now).map_err(|Garbage| Problem::Garbage)?,
                (State::Greeting, Frame::Hello(VERSION, always)) => self.greet(key, always),
                (State::Greeting, Frame::Hello(..)) => return Err(Problem::Version),
                _ => return Err(Problem::Garbage),
            }
        }
        let (link, taken) = (&mut self.links[key], unread.len() - rest.len());
        unread.drain(..taken);
        link.counts.messages += u64::from(link.counts.pieces > before);
        link.hold = (!unread.is_empty()).then_some(Hold { until: now + LONGEST_HOLD, sent: link.counts.bytes_out });
        if link.hold.is_some() && !self.holding.contains(&key) {
            self.holding.push(key);
        }
        link.unread = unread;
        if link.outbox.is_overrun() { Err(Problem::Garbage) } else { Ok(()) }
    }

    #[inline]
    fn apply(&mut self, link: usize, id: u64, update: Update, bytes: &[u8], now: Nanos) {
        let link = &mut self.links[link];
        // This gateway may have ended the circuit, and the other will hear of it.
        let Some(&key) = link.circuits.get(&id) else { return };
        let Some(circuit) = self.circuits[key].0.as_mut().filter(|circuit| circuit.is_paired()) else { return };
        circuit.mirror.apply(update, bytes, now);
        if !bytes.is_empty() {
            circuit.count(bytes.len());
            link.counts.pieces += 1;
            link.counts.bytes_in += bytes.len() as u64;
        }
        self.attend(key);
    }
}
