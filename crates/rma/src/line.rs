//! One end of a link that was made by name, apart from any wait set.

use std::collections::VecDeque;
use std::convert::Infallible;
use std::io::Result;
use std::os::fd::AsFd;
use std::sync::Arc;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;

use tollfree_rma_protocol::link::{Fault, Link};
use tollfree_shm::ring::Consumer;

use crate::address::{Address, ServiceKind};
use crate::connection::Connection;
use crate::dial::dial;
use crate::fork::Uninherited;
use crate::peer::Peer;
use crate::peer_table::{PeerEntry, Service};

/// Links wait to be accepted, even those whose peer has gone.
pub(crate) struct Backlog;

impl Service for Backlog {
    type State = ();
    type Leftover = Infallible;

    fn on_hang_up(&self, _: &PeerEntry<Self>, _: &mut Consumer, _: &mut VecDeque<Infallible>) -> Option<Fault> {
        None
    }

    fn backlog(&self, _: &PeerEntry<Self>, _: &Consumer) -> usize {
        1
    }
}

/// A link, and who is at its far end. Dropping it closes the link.
pub struct Line(pub(crate) Arc<PeerEntry<Backlog>>);

impl Line {
    /// Connects to a stream's name.
    pub fn dial(address: &str) -> Result<Self> {
        let Connection { link, peer, .. } = dial(Address::parse(ServiceKind::Stream, address)?)?;
        Ok(Self::new(link, peer))
    }

    /// Both ends of a link from this process to itself.
    pub fn pair() -> Result<[Self; 2]> {
        let (near, [file, socket]) = Link::create()?;
        let peer = Peer::at(socket.as_fd())?;
        Ok([near, Link::open(file.as_fd(), socket)?].map(|link| Self::new(Uninherited::new(link), peer)))
    }

    fn new(link: Uninherited<Link>, peer: Peer) -> Self {
        Self(Arc::new(PeerEntry { link, peer, peer_token: 0, wants_room: AtomicBool::new(false), state: () }))
    }

    /// Its rings and its doorbell.
    #[inline(always)]
    pub fn link(&self) -> &Link {
        &self.0.link
    }

    /// Who is at the far end.
    #[inline(always)]
    pub fn peer(&self) -> Peer {
        self.0.peer
    }

    /// Says whether a port's sleepers are to wake when this line has room. Returns whether that is new.
    #[inline]
    pub fn want_room(&self, is_wanted: bool) -> bool {
        // Relaxed: a waiter reads it after its own look, and `Port::wake_all` orders it for the others.
        !self.0.wants_room.swap(is_wanted, Relaxed) && is_wanted
    }
}
