//! The transport between hosts, on libfabric: mapped memory's, and a gateway's [`Mesh`].
//!
//! ```text
//!   importing process                                        exporting process
//!   Import -----> requester ==\                        /==> responder --> its own mapping of the Region
//!   Client, stream <-> proxy ===== one session, on one ====> proxy <----> a link to the Server or Listener
//!                                  libfabric endpoint
//! ```
//!
//! Two processes share one **session**, which carries any number of **circuits**. On the exporting side each circuit
//! ends in an ordinary local peer: a **responder** imports the region, and a **proxy** holds a link. So rules, queues,
//! redirection and unexport work as they do on one host, and the exporting program sees no difference.
//!
//! Small transfers travel as messages, which the responder checks and copies. Large ones are reads and writes between
//! registered memory. Both take the session's connection or, on a provider that has none, its `datagram_path`. `loans`
//! move bytes between two programs' own buffers.
//!
//! All state is in one `engine`, which `progress` drives. Nothing here waits for a peer: the caller looks, and is told
//! when to look again.

#![cfg(has_shim)]

mod cache;
mod circuit;
mod datagram_path;
mod dial;
mod engine;
mod error;
mod handle;
mod handshake;
mod hooks;
mod inbox;
mod loans;
mod lock;
mod mesh;
mod monitor;
mod progress;
mod provider;
mod provider_socket;
mod proxy;
mod requester;
mod reservation;
mod resources;
mod responder;
mod secret;
mod session;
mod slots;
mod status;
mod transport;
mod wire;

pub use cache::CacheCounts;
pub use dial::Dial;
pub use engine::Settings;
pub use error::SessionError;
pub use handle::Circuit;
pub use handshake::Job;
pub use hooks::{Caller, Claim, Hooks, Spawn};
pub use inbox::Event;
pub use loans::Handover;
pub use mesh::Mesh;
pub use progress::Fabric;
pub use proxy::ProxyEnd;
pub use requester::{Direction, Transfer};
pub use secret::{Secret, digest};
pub use status::{Answer, Waker};
pub use wire::VERSION;
