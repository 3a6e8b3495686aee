//! The side that connects: taking an offer, and checking everything in it.

use std::io::{Error, Result};
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::sync::Mutex;

use rustix::io::Errno;
use tollfree_fiber::lock;
use tollfree_rma_protocol::link::{Fault, Link};
use tollfree_rma_protocol::liveness::LivenessWord;
use tollfree_rma_protocol::offer::{Offer, Problem, VERSION};
use tollfree_runtime::wait_readable;
use tollfree_shm::ring::Producer;
use tollfree_shm::window::{ReadOnly, Window};

use crate::error;
use crate::fork::Uninherited;
use crate::peer::Peer;
use crate::switches::follow_switches;
use crate::wait_set::{self, WaitSet};

/// A link to an exporter, a listener or a server.
pub struct Connection {
    pub link: Uninherited<Link>,
    pub wait_set: WaitSet,
    pub liveness: LivenessWord<ReadOnly>,
    pub offer: Offer,
    pub peer: Peer,
    producer: Mutex<Producer>,
}

impl Connection {
    pub fn new(link: Link, liveness: LivenessWord<ReadOnly>, offer: Offer) -> Result<Self> {
        follow_switches();
        let peer = Peer::at(link.as_fd())?;
        let (link, wait_set) = (Uninherited::new(link), WaitSet::new()?);
        wait_set.add(&link, 0)?;
        Ok(Self { link, wait_set, liveness, offer, peer, producer: Mutex::default() })
    }

    /// Takes the next offer on `socket`, which leads to `whom`. Also returns the region's file, if it has one.
    pub fn receive(socket: BorrowedFd<'_>, whom: &str) -> Result<(Self, Option<OwnedFd>)> {
        let (offer, files) = loop {
            match Offer::receive(socket) {
                Ok(received) => break received,
                Err(Problem::Kernel(Errno::AGAIN)) => drop(wait_readable(socket, None)?),
                Err(Problem::Kernel(error)) => return Err(error.into()),
                Err(Problem::HungUp) => return Err(error::went_away(whom)),
                Err(Problem::Garbage) => return Err(error::fault(Fault::Garbage, whom)),
                Err(Problem::Version(theirs)) => return Err(error::other_version(whom, theirs, VERSION)),
            }
        };
        error::admitted(offer.verdict, whom)?;
        match files {
            [Some(link), Some(socket), Some(liveness), region] => {
                let liveness = LivenessWord::open(liveness.as_fd()).map_err(|error| unmappable(error, whom))?;
                let link = Link::open(link.as_fd(), socket).map_err(|error| unmappable(error, whom))?;
                Ok((Self::new(link, liveness, offer)?, region))
            }
            _ => Err(error::fault(Fault::Garbage, whom)),
        }
    }

    /// Adds to the error for the peer's fault which node that is.
    pub fn blame(&self, error: Error) -> Error {
        error::of_node(error, self.peer.node)
    }

    /// Has `fill` write a record of `size` bytes, of which `used` matter, and publishes it.
    /// `None` if there is no room yet.
    #[inline]
    pub fn try_write(
        &self,
        (size, used): (usize, usize),
        explain: fn(Fault) -> Error,
        fill: impl FnOnce(Window<'_>) -> Result<()>,
    ) -> Option<Result<()>> {
        let (mut producer, explain) = (lock(&self.producer), |fault| self.blame(explain(fault)));
        let room = self.liveness.check().and_then(|()| self.link.room_for_record(&mut producer, size)).transpose()?;
        Some(room.map_err(explain).and_then(|room| {
            fill(room)?;
            self.link.publish_record(&mut producer, room, used).map(wait_set::note_wake_up).map_err(explain)
        }))
    }
}

/// The error for a peer's file that could not be mapped.
pub fn unmappable(error: Errno, whom: &str) -> Error {
    match error {
        Errno::INVAL | Errno::PERM | Errno::ACCESS | Errno::BADF => error::fault(Fault::Garbage, whom),
        _ => error.into(),
    }
}
