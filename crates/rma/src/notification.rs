//! Taking notifications and events: by polling, by waiting, or from the program's own event loop.

use std::io::Result;
use std::os::fd::{AsFd, BorrowedFd};
use std::sync::atomic::Ordering::Relaxed;

use tollfree_rma_protocol::link::Fault;
use tollfree_runtime::{source, wait_readable};

use crate::error;
use crate::event::{Event, Notification};
use crate::inbox::Inbox;
use crate::peer_table::PeerTable;
use crate::region::Region;

impl Region {
    /// Waits for the next notification. Importers are served in turn, and each notification goes to one taker.
    ///
    /// An importer that drops its [`Import`](crate::Import) does not end this wait, even if it was the last. To hear
    /// of that, use [`watch_importers`](Self::watch_importers).
    ///
    /// # Errors
    ///
    /// An importer that died or broke the protocol is reported once, after its notifications, and the region goes on:
    /// [`Peer::behind`](crate::Peer::behind) tells such an error from the others. Once an unexported region has no
    /// notification left, this fails with `BrokenPipe`.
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

source!(for &Region => Result<Notification>, |it| it.poll().transpose(), |it| wait_readable(it.as_fd(), None).map(drop));
