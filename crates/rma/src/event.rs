//! What an exporter that watches its importers hears: their arrivals and departures, among their notifications.

use std::io::Result;
use std::ops::Range;

use tollfree_rma_protocol::link::Fault;
use tollfree_rma_protocol::record::Notice;

use crate::peer::{Lost, Peer};

/// Says that a send has arrived, and with it every earlier send of the same import.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Notification {
    pub(crate) notice: Notice,
    pub(crate) sender: Peer,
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

/// Something that an importer did. See [`Region::watch_importers`](crate::Region::watch_importers).
///
/// Each import gives one `Arrived`, then its notifications, and then one `Left`.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Event {
    /// A process imported the region.
    Arrived(Peer),
    /// An importer sent a notification.
    Notified(Notification),
    /// An import ended.
    Left(Peer, Departure),
}

/// How an import ended.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Departure {
    /// Its last handle was dropped, as by a return or a panic, or the region was unexported.
    Closed,
    /// Its process ended without dropping it, or its host fell silent.
    Died,
    /// The importer broke the protocol, and was cut off.
    BrokeProtocol,
}

impl Event {
    pub(crate) fn left(peer: Peer, fault: Fault) -> Self {
        let departure = match fault {
            Fault::Closed => Departure::Closed,
            Fault::Died => Departure::Died,
            Fault::Garbage => Departure::BrokeProtocol,
        };
        Self::Left(peer, departure)
    }

    /// What the calls that take only notifications make of it. `None` if they pass over it.
    #[inline]
    pub(crate) fn into_notification(self) -> Option<Result<Notification>> {
        match self {
            Self::Notified(notification) => Some(Ok(notification)),
            Self::Left(peer, Departure::Died) => Some(Err(Lost(peer, Fault::Died).into())),
            Self::Left(peer, Departure::BrokeProtocol) => Some(Err(Lost(peer, Fault::Garbage).into())),
            Self::Arrived(_) | Self::Left(_, Departure::Closed) => None,
        }
    }
}
