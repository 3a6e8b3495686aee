//! Taking notifications and events: by polling, by waiting, or from the program's own event loop.

use std::collections::VecDeque;
use std::io::Result;
use std::ops::Range;
use std::os::fd::{AsFd, BorrowedFd};
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;

use tollfree_rma_protocol::link::Fault;
use tollfree_rma_protocol::record::Notice;
use tollfree_shm::ring::Consumer;

use super::peer_table::{PeerEntry, PeerTable, Service};
use super::{Access, Event, Peer, Region, error, wait_set};

/// Says that a send has arrived, and with it every earlier send of the same import.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Notification {
    notice: Notice,
    sender: Peer,
}

impl Notification {
    /// The offsets that the send addressed. They always lie inside the region.
    pub fn range(&self) -> Range<usize> {
        self.notice.offset..self.notice.offset + self.notice.length
    }

    /// The word that the sender gave.
    pub fn word(&self) -> u64 {
        self.notice.word
    }

    /// The import that it came through.
    pub fn sender(&self) -> Peer {
        self.sender
    }
}

/// How much the importers that have gone may leave behind. Beyond it, an importer stays in the table until its queue is
/// empty.
const MOST_LEFT: usize = 65_536;

/// A region's side of its importers.
pub(crate) struct Inbox {
    access: Access,
    len: usize,
    /// Whether arrivals and orderly departures are events. Relaxed: `WaitSet::wake_all` orders it for sleepers.
    is_watched: AtomicBool,
}

/// What a region keeps about an importer.
#[derive(Default)]
pub(crate) struct Importer {
    /// Whether its arrival was an event, so that its departure must be one. Relaxed: the peer table's lock covers it.
    is_reported: AtomicBool,
}

impl Inbox {
    pub fn new(access: Access, len: usize) -> Self {
        Self { access, len, is_watched: AtomicBool::new(false) }
    }

    #[inline]
    fn is_unreported(&self, entry: &PeerEntry<Self>) -> bool {
        self.is_watched.load(Relaxed) && !entry.state.is_reported.load(Relaxed)
    }

    #[inline]
    fn take(&self, entry: &PeerEntry<Self>, consumer: &mut Consumer) -> std::result::Result<Option<Event>, Fault> {
        if self.is_unreported(entry) {
            // A process that is offered the region and never takes it has not arrived.
            let has_arrived = entry.link.was_joined();
            entry.state.is_reported.store(has_arrived, Relaxed);
            return Ok(has_arrived.then_some(Event::Arrived(entry.peer)));
        }
        let notice = wait_set::take_record(&entry.link, consumer, |unread| match self.access {
            Access::Read => Err(Fault::Garbage),
            Access::ReadWrite => Ok((Notice::read(unread, self.len)?, Notice::SIZE)),
        });
        Ok(notice?.map(|notice| Event::Notified(Notification { notice, sender: entry.peer })))
    }
}

impl Service for Inbox {
    type State = Importer;
    type Leftover = Event;

    fn on_hang_up(
        &self,
        entry: &PeerEntry<Self>,
        consumer: &mut Consumer,
        left: &mut VecDeque<Event>,
    ) -> Option<Fault> {
        let notices = entry.link.unread_size(consumer) / Notice::SIZE;
        let notices = if self.access == Access::ReadWrite { notices } else { 0 };
        let events = notices + 2 * usize::from(self.is_watched.load(Relaxed));
        if events > 0 && left.len() + events > MOST_LEFT {
            return None;
        }
        // One more round may find its arrival, and the last finds why it ended.
        for _ in 0..notices + 2 {
            match self.take(entry, consumer) {
                Ok(taken) => left.extend(taken),
                Err(fault) => return Some(fault),
            }
        }
        // It went on writing after it had hung up.
        Some(Fault::Garbage)
    }

    fn backlog(&self, entry: &PeerEntry<Self>, consumer: &Consumer) -> usize {
        entry.link.unread_size(consumer) / Notice::SIZE + usize::from(self.is_unreported(entry))
    }

    fn on_removed(entry: &PeerEntry<Self>, fault: Fault, left: &mut VecDeque<Event>) {
        // Only an exporter that never looks gets this far behind.
        let is_lost = fault != Fault::Closed && entry.link.was_joined() && left.len() < 2 * MOST_LEFT;
        if is_lost || entry.state.is_reported.load(Relaxed) {
            left.push_back(Event::left(entry.peer, fault));
        }
    }
}

impl Region {
    /// Waits for the next notification. Importers are served in turn, and each notification goes to one taker.
    ///
    /// An importer that drops its [`Import`](super::Import) does not end this wait, even if it was the last. To hear
    /// of that, use [`watch_importers`](Self::watch_importers).
    ///
    /// # Errors
    ///
    /// An importer that died or broke the protocol is reported once, after its notifications, and the region goes on:
    /// [`Peer::behind`] tells such an error from the others. Once an unexported region has no notification left, this
    /// fails with `BrokenPipe`.
    pub fn wait(&self) -> Result<Notification> {
        self.shared.peers.receive(|| self.take_or_end(Self::take_notification))?
    }

    /// As [`wait`](Self::wait), but returns `None` instead of waiting.
    pub fn poll(&self) -> Result<Option<Notification>> {
        let peers = &*self.shared.peers;
        peers.wait_set.poll(peers, || self.take_or_end(Self::take_notification))?.transpose()
    }

    /// Makes each importer's arrival and departure an [`Event`], from now on and however the import ends.
    ///
    /// Importers that are here already arrive at once, but one that has come and gone is missed, so call this before
    /// exporting. Take the events with [`wait_event`](Self::wait_event), [`poll_event`](Self::poll_event) or
    /// [`handle_events`](Self::handle_events). The calls that take only notifications discard those that they meet.
    pub fn watch_importers(&self) {
        let peers = &*self.shared.peers;
        peers.service.is_watched.store(true, Relaxed);
        peers.wait_set.wake_all();
    }

    /// Waits for the next arrival, notification or departure. Each goes to one taker.
    ///
    /// # Errors
    ///
    /// `InvalidInput` before [`watch_importers`](Self::watch_importers), and `BrokenPipe` once an unexported region
    /// has no event left. A lost importer is an event, and no error.
    pub fn wait_event(&self) -> Result<Event> {
        self.watched_peers()?.receive(|| self.take_or_end(|region| region.take_event().map(Ok)))?
    }

    /// As [`wait_event`](Self::wait_event), but returns `None` instead of waiting.
    pub fn poll_event(&self) -> Result<Option<Event>> {
        let peers = self.watched_peers()?;
        peers.wait_set.poll(peers, || self.take_or_end(|region| region.take_event().map(Ok)))?.transpose()
    }

    pub(crate) fn watched_peers(&self) -> Result<&PeerTable<Inbox>> {
        let peers = &*self.shared.peers;
        if !peers.service.is_watched.load(Relaxed) {
            return Err(error::invalid("the region has no events: watch its importers first, before exporting it"));
        }
        Ok(peers)
    }

    #[inline]
    fn take_or_end<T>(&self, take: impl FnOnce(&Self) -> Option<Result<T>>) -> Option<Result<T>> {
        let ended = self.is_unexported();
        take(self).or_else(|| ended.then(|| Err(error::export_fault(Fault::Closed))))
    }

    #[inline]
    pub(crate) fn take_event(&self) -> Option<Event> {
        let peers = &*self.shared.peers;
        let (Ok(event) | Err(event)) = peers.scan(|entry, consumer| peers.service.take(entry, consumer))?;
        Some(event)
    }

    #[inline]
    pub(crate) fn take_notification(&self) -> Option<Result<Notification>> {
        std::iter::from_fn(|| self.take_event()).find_map(Event::into_notification)
    }
}

/// For an event loop: the descriptor is readable whenever [`poll`](Region::poll) or [`poll_event`](Region::poll_event)
/// may have something. Call that until it returns `None`, and never read the descriptor.
impl AsFd for Region {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.shared.peers.wait_set.expose_fd()
    }
}
