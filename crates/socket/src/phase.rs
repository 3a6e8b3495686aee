//! The life of one end of a connection.
//!
//! ```text
//!                 Met                   Drained
//!   Counting  ----------->  Linked  --------------->  Kernel
//!      |                      |                         ^
//!      |                      +------->  Relayed        |
//!      |                        Relay                   |
//!      +------------------------------------------------+
//!                              Stop
//! ```
//!
//! Within `Linked`, each direction moves between the kernel and its ring as [`lane`](crate::lane) describes. `Stop`
//! leaves a linked end linked: it seals the rings, and the end is `Drained` only when nothing is owed in either
//! direction. No event leads back, so a byte's route is never in doubt.

/// Where an end is in its life.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum Phase {
    /// In the kernel, and to be promoted once it is busy.
    #[default]
    Counting,
    /// It shares memory with its peer, and every call on it must go through this crate.
    Linked,
    /// In the kernel for good.
    Kernel,
    /// A relay has taken the socket over. Each holder must exchange its copy for the relay's substitute.
    Relayed,
}

/// What can change a phase.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Event {
    /// The handshake has succeeded.
    Met,
    /// Something rules out any further use of the rings.
    Stop,
    /// Both rings are sealed, and nothing is left to read, resend or report.
    Drained,
    /// A relay has taken the unread bytes.
    Relay,
}

impl Phase {
    /// The phase that follows an event.
    #[must_use]
    pub fn after(self, event: Event) -> Self {
        match (self, event) {
            (Self::Counting, Event::Met) => Self::Linked,
            (Self::Counting, Event::Stop) | (Self::Linked, Event::Drained) => Self::Kernel,
            (Self::Linked, Event::Relay) => Self::Relayed,
            _ => self,
        }
    }
}
