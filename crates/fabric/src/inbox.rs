//! What the engine keeps for a [mesh](crate::Mesh) during one turn.

use std::net::{IpAddr, SocketAddr};
use std::ops::Range;

use crate::error::SessionError;

/// What has happened to a session, which is given by its number.
#[derive(Clone, Debug)]
pub enum Event<M> {
    /// The process at this address has proved the secret. It has dialed, unless this one has.
    Ready {
        /// The session.
        session: u32,
        /// Where its packets come from.
        far: IpAddr,
    },
    /// It has sent a message.
    Message(u32, M),
    /// The session has ended, or never began.
    Ended {
        /// The session.
        session: u32,
        /// The address that was dialed, or else the caller's, if that is known.
        far: Option<SocketAddr>,
        /// Why.
        cause: SessionError,
    },
}

#[derive(Default)]
pub struct Inbox {
    pub events: Vec<Event<Range<usize>>>,
    /// The bytes of the messages.
    pub bytes: Vec<u8>,
}

impl Inbox {
    pub fn keep(&mut self, session: u32, message: &[u8]) {
        self.events.push(Event::Message(session, self.bytes.len()..self.bytes.len() + message.len()));
        self.bytes.extend_from_slice(message);
    }
}
