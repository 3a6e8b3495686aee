//! What an exporter that watches its importers hears: their arrivals and departures, among their notifications.

use std::io::Result;

use tollfree_rma_protocol::link::Fault;

use super::peer::Lost;
use super::{Notification, Peer};

/// Something that an importer did. See [`Region::watch_importers`](super::Region::watch_importers).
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
