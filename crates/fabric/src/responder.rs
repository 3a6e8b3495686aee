//! The exporting end of a region's circuit: an ordinary local requester, which acts for the peer.
//!
//! It checks the range and the right of every message. Direct transfers are checked by the provider, against a
//! registration that has the import's rights and a key of its own. That covers a [reservation](crate::reservation), and
//! not the program's mapping, so after an unexport even a write that is under way reaches only the pages that were left
//! behind.

use std::sync::atomic::Ordering::SeqCst;
use std::sync::atomic::fence;

use tollfree_rma_protocol::link::{Fault, Link};
use tollfree_rma_protocol::liveness::LivenessWord;
use tollfree_rma_protocol::offer::Offer;
use tollfree_rma_protocol::posted::PostedReceives;
use tollfree_rma_protocol::put::{Others, PutTarget};
use tollfree_rma_protocol::record::Notice;
use tollfree_rma_protocol::region_view::RegionView;
use tollfree_rma_protocol::update;
use tollfree_shm::ring::{CAPACITY, Producer};
use tollfree_shm::window::{ReadOnly, Window};

use crate::provider::objects::Place;
use crate::reservation::RegisteredRegion;
use crate::status::Need;
use crate::transport::Transport;
use crate::wire::{BODY, Head, Kind, words};

/// How many notifications the link holds. The requester never sends one that would not fit.
pub const QUEUE: u64 = (CAPACITY / Notice::SIZE) as u64;

pub struct Responder {
    id: u32,
    /// Without it, messages serve.
    registered: Option<RegisteredRegion>,
    view: RegionView,
    offer: Offer,
    liveness: LivenessWord<ReadOnly>,
    pub link: Link,
    producer: Producer,
    /// How many transfers have taken effect, and how many of them notified.
    count: u64,
    notified: u64,
    /// The words of the last `Done`.
    reported: [u64; 2],
    is_over: bool,
}

impl Responder {
    pub fn new(
        id: u32,
        offer: Offer,
        view: RegionView,
        link: Link,
        liveness: LivenessWord<ReadOnly>,
        registered: Option<RegisteredRegion>,
    ) -> Self {
        let producer = Producer::default();
        Self {
            id,
            registered,
            view,
            offer,
            liveness,
            link,
            producer,
            count: 0,
            notified: 0,
            reported: [0; 2],
            is_over: false,
        }
    }

    pub fn place(&self) -> Option<Place> {
        self.registered.as_ref()?.place()
    }

    /// Where sends go, if the peer may send.
    pub fn put_target(&self) -> Option<PutTarget<'_>> {
        if self.is_over {
            return None;
        }
        Some(PutTarget { memory: self.view.writable()?, liveness: &self.liveness, offer: &self.offer })
    }

    fn part(&self, offset: u64, length: u64) -> Result<Window<'_, ReadOnly>, Fault> {
        self.view.bytes().part(offset as usize, length as usize).ok_or(Fault::Garbage)
    }

    /// Moves a frame's bytes. `others` are the peer's other imports. [`conclude`](Self::conclude) must follow.
    pub fn apply(&self, head: Head, body: &[u8], others: impl Others, transport: &mut Transport) -> Result<(), Fault> {
        if self.is_over {
            return Ok(());
        }
        let [offset, length, _] = head.words;
        match head.kind {
            Kind::Put | Kind::Send | Kind::Notify => {
                let length = if head.kind == Kind::Put { body.len() as u64 } else { length };
                let before = self.part(offset, length)?.size().checked_sub(body.len());
                let (put_target, before) = self.put_target().zip(before).ok_or(Fault::Garbage)?;
                if body.is_empty() {
                    // SeqCst: pairs with closing the liveness word. Direct writes came before this, so an unexport sees
                    // them or is seen.
                    fence(SeqCst);
                }
                put_target.send(|place, bytes| place.write(bytes), others, offset as usize + before, body)
            }
            Kind::Get if length <= BODY as u64 => {
                self.liveness.check()?;
                let size = self.part(offset, length)?.size();
                transport
                    .queue(Head::new(Kind::Data, self.id, []), size, |body| self.view.fetch(offset as usize, body));
                Ok(())
            }
            Kind::Update => {
                let (put_target, update) =
                    self.put_target().zip(words(body).and_then(update::decode)).ok_or(Fault::Garbage)?;
                let old = put_target.update(offset as usize, update)?.to_le_bytes();
                transport.queue(Head::new(Kind::Data, self.id, []), old.len(), |body| body.copy_from_slice(&old));
                Ok(())
            }
            Kind::Fetched => self.liveness.check(),
            Kind::Ask => {
                let is_granted =
                    self.put_target().is_some_and(|put_target| !PostedReceives::of(put_target.memory).was_used());
                transport.queue_head(Head::new(Kind::Grant, self.id, [is_granted.into()]));
                Ok(())
            }
            _ => Err(Fault::Garbage),
        }
    }

    /// Notifies and counts, or ends the circuit if the frame could not be applied. Returns whether it counted.
    pub fn conclude(&mut self, head: Head, applied: Result<(), Fault>, transport: &mut Transport) -> bool {
        let counts = !self.is_over && matches!(head.kind, Kind::Send | Kind::Notify | Kind::Fetched);
        match applied.and_then(|()| if counts && head.kind == Kind::Notify { self.notify(head) } else { Ok(()) }) {
            Ok(()) => self.count += u64::from(counts),
            Err(fault) => self.end(fault, transport),
        }
        counts
    }

    fn notify(&mut self, head: Head) -> Result<(), Fault> {
        let [offset, length, word] = head.words;
        let room = self.link.room(&mut self.producer, Notice::SIZE, Notice::SIZE)?.ok_or(Fault::Garbage)?;
        Notice { offset: offset as usize, length: length as usize, word }.write(room);
        self.link.publish_record(&mut self.producer, room, Notice::SIZE).map(|_| self.notified += 1)
    }

    fn end(&mut self, fault: Fault, transport: &mut Transport) {
        let is_garbage = fault == Fault::Garbage;
        transport.queue_head(Head::new(Kind::Over, self.id, [self.count, is_garbage.into()]));
        self.is_over = true;
        if is_garbage {
            self.link.break_protocol();
        }
    }

    /// Whether the requester has yet to hear of a transfer.
    pub fn owes(&self) -> bool {
        !self.is_over && self.count != self.reported[0]
    }

    /// Whether the requester, by what it has been told, cannot notify.
    pub fn is_full(&self) -> bool {
        self.notified - self.reported[1] >= QUEUE
    }

    /// Tells the requester what has changed, unless that is to be held back.
    pub fn report(&mut self, transport: &mut Transport, holds: bool) -> Need {
        if !self.is_over && self.link.has_hung_up() {
            self.end(Fault::Closed, transport);
        }
        if self.is_over {
            return Need::Nothing;
        }
        let pending = self.link.unconsumed(&mut self.producer).unwrap_or(0) / Notice::SIZE;
        let news = [self.count, self.notified - pending as u64];
        let is_due = if self.is_full() { news != self.reported } else { self.owes() && !holds };
        if is_due && transport.stage_head(Head::new(Kind::Done, self.id, news)) {
            self.reported = news;
        }
        if self.owes() || self.is_full() { Need::Watching } else { Need::Nothing }
    }
}
