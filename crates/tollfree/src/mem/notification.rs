//! Taking notifications: by polling, by waiting, or from the program's own event loop.

use std::collections::VecDeque;
use std::io::Result;
use std::ops::Range;
use std::os::fd::{AsFd, BorrowedFd};

use tollfree_mem::link::{Fault, Want};
use tollfree_mem::record::Notice;
use tollfree_mem::ring::Consumer;

use super::lobby::{Desk, Guest};
use super::peer::Lost;
use super::{Access, Peer, Region, bell, error};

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

/// How much the importers that have gone may leave behind. Beyond it, one keeps its seat until its queue is empty.
const MOST_LEFT: usize = 65_536;

/// A region's side of its importers.
pub(super) struct Inbox {
    pub access: Access,
    pub len: usize,
}

impl Inbox {
    #[inline]
    fn take(&self, guest: &Guest<Self>, consumer: &mut Consumer) -> std::result::Result<Option<Notification>, Fault> {
        let notice = bell::take_record(&guest.link, consumer, |unread| match self.access {
            Access::Read => Err(Fault::Garbage),
            Access::ReadWrite => Ok((Notice::read(unread, self.len)?, Notice::SIZE)),
        });
        Ok(notice?.map(|notice| Notification { notice, sender: guest.peer }))
    }
}

impl Desk for Inbox {
    type State = ();
    type Left = std::result::Result<Notification, Lost>;

    fn depart(&self, guest: &Guest<Self>, consumer: &mut Consumer, left: &mut VecDeque<Self::Left>) -> Option<Fault> {
        let pending = guest.link.unread(consumer).map_or(0, |(unread, _)| unread.size() / Notice::SIZE);
        if self.access == Access::ReadWrite && pending > 0 && left.len() + pending > MOST_LEFT {
            return None;
        }
        for _ in 0..=pending {
            match self.take(guest, consumer) {
                Ok(taken) => left.extend(taken.map(Ok)),
                Err(fault) => return Some(fault),
            }
        }
        // It went on writing after it had hung up.
        Some(Fault::Garbage)
    }

    fn mourn(guest: &Guest<Self>, fault: Fault, left: &mut VecDeque<Self::Left>) {
        // Only an exporter that never looks gets this far behind.
        if fault != Fault::Closed && left.len() < 2 * MOST_LEFT {
            left.push_back(Err(Lost(guest.peer, fault)));
        }
    }
}

impl Region {
    /// Waits for the next notification. Importers are served in turn, and each notification goes to one taker.
    ///
    /// # Errors
    ///
    /// An importer that died or broke the protocol is reported once, after its notifications, and the region goes on:
    /// [`Peer::behind`] tells such an error from the others. Once an unexported region has no notification left, this
    /// fails with `BrokenPipe`.
    pub fn wait(&self) -> Result<Notification> {
        let lobby = &*self.shared.lobby;
        lobby.bell.wait(lobby, Want::Bytes, || self.take_or_end())?
    }

    /// As [`wait`](Self::wait), but returns `None` instead of waiting.
    pub fn poll(&self) -> Result<Option<Notification>> {
        let lobby = &*self.shared.lobby;
        lobby.bell.poll(lobby, || self.take_or_end()).transpose()
    }

    #[inline]
    fn take_or_end(&self) -> Option<Result<Notification>> {
        let ended = self.is_unexported();
        self.take().or_else(|| ended.then(|| Err(error::export_fault(Fault::Closed))))
    }

    #[inline]
    pub(super) fn take(&self) -> Option<Result<Notification>> {
        let lobby = &*self.shared.lobby;
        let found = lobby.scan(|guest, consumer| lobby.desk.take(guest, consumer))?;
        Some(found.or_else(|left| Ok(left?)))
    }
}

/// For an event loop: the descriptor is readable whenever [`poll`](Region::poll) may have something. Call that until it
/// returns `None`, and never read the descriptor.
impl AsFd for Region {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.shared.lobby.bell.lend()
    }
}
