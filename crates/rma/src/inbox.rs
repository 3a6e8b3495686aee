//! A region's service: it turns what importers write on their links, and their hang-ups, into events.

use std::collections::VecDeque;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;

use tollfree_rma_protocol::link::Fault;
use tollfree_rma_protocol::record::Notice;
use tollfree_shm::ring::Consumer;

use crate::access::Access;
use crate::event::{Event, Notification};
use crate::peer_table::{PeerEntry, Service};
use crate::wait_set;

/// How much the importers that have gone may leave behind. Beyond it, an importer stays in the table until its queue is
/// empty.
const MOST_LEFT: usize = 65_536;

/// A region's side of its importers.
pub struct Inbox {
    access: Access,
    len: usize,
    /// Whether arrivals and orderly departures are events. Relaxed: `WaitSet::wake_all` orders it for sleepers.
    pub is_watched: AtomicBool,
}

/// What a region keeps about an importer.
#[derive(Default)]
pub struct Importer {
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
    pub fn take(&self, entry: &PeerEntry<Self>, consumer: &mut Consumer) -> std::result::Result<Option<Event>, Fault> {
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
