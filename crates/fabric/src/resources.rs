//! What all sessions and circuits of a process share.

use std::os::fd::{AsFd, OwnedFd};
use std::sync::Arc;

use rustix::event::epoll::{self, EventData, EventFlags};
use tollfree_sys::clock::Nanos;

use crate::cache::Cache;
use crate::hooks::Hooks;
use crate::inbox::Inbox;
use crate::provider::datagram::Datagrams;
use crate::provider::domain::Domain;
use crate::provider::objects::Registration;
use crate::reservation::Reservations;

pub struct Resources {
    pub domain: Domain,
    pub datagrams: Option<Datagrams>,
    /// Its registrations are the datagram provider's, if there is one.
    pub cache: Cache<Registration>,
    pub reservations: Reservations,
    pub hooks: Hooks,
    /// The epoll set of the local sockets that the engine's thread watches.
    pub set: Arc<OwnedFd>,
    /// When a peer last gave a sign of a direct transfer, which gives no completion here.
    pub last_direct: Nanos,
    /// Only a mesh has one.
    pub inbox: Option<Inbox>,
}

impl Resources {
    /// Closing the socket takes it out of the set. A child's copy may leave it in, which costs a needless look.
    pub fn watch(&self, socket: impl AsFd, session: u32, circuit: u32) -> rustix::io::Result<()> {
        let token = EventData::new_u64(u64::from(session) << 32 | u64::from(circuit));
        epoll::add(&self.set, socket, token, EventFlags::IN | EventFlags::RDHUP | EventFlags::ET)
    }
}
