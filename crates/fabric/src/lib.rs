//! Mapped memory's transport between hosts, on libfabric.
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
//! registered memory. Both take the session's connection or, on a provider that has none, its `datagram_path`.
//!
//! All state is in one `engine`, which `progress` drives. Nothing here waits for a peer: the caller looks, and is told
//! when to look again.

#![cfg(feature = "libfabric")]

mod cache;
mod circuit;
mod datagram_path;
mod engine;
mod handle;
mod handshake;
mod monitor;
mod progress;
mod provider;
mod provider_socket;
mod proxy;
mod requester;
mod reservation;
mod responder;
mod secret;
mod session;
mod transport;
mod wire;

use std::io;
use std::net::SocketAddr;
use std::os::fd::{BorrowedFd, OwnedFd};
use std::sync::{Mutex, MutexGuard, PoisonError};

pub use cache::CacheCounts;
pub use circuit::{Answer, Waker};
pub use handle::{Circuit, Dial};
pub use progress::Fabric;
pub use proxy::ProxyEnd;
pub use requester::{Direction, Transfer};
pub use secret::{Secret, digest};
use tollfree_sys::clock::Nanos;
pub use wire::VERSION;

/// Starts a named thread that takes none of the program's signals.
pub type Spawn = fn(&str, Box<dyn FnOnce() + Send>) -> io::Result<()>;

/// How a process takes part.
pub struct Settings {
    /// Where to listen, if anywhere.
    pub listen: Option<SocketAddr>,
    /// What peers must prove that they know.
    pub secret: Secret,
    /// How long a peer may be silent.
    pub timeout: Nanos,
    /// The job that it is a node of.
    pub job: Job,
    /// The most bytes of the program's buffers to keep registered. The default depends on the provider.
    pub registration_limit: Option<usize>,
}

/// Tells a job from an earlier one that met at the same place. It is all zeros in a process that is no node.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Job {
    /// A digest of the root's address.
    pub root: u64,
    /// A digest of the job's id.
    pub id: u64,
}

/// What the library around this crate does for it. The last two run under the engine's lock, and must not wait.
#[derive(Clone, Copy)]
pub struct Hooks {
    /// Starts the crate's threads.
    pub spawn: Spawn,
    /// Asks for an offer from this process's export with this service and name, if there is one. It will come on the
    /// socket.
    pub request_offer: fn(u64, &str, Caller) -> Option<io::Result<OwnedFd>>,
    /// Keeps forked children from holding a socket open, until the result is dropped.
    pub close_on_fork: fn(BorrowedFd<'static>) -> Box<dyn Send>,
}

/// A process that has proved the secret.
#[derive(Clone, Copy, Debug)]
pub struct Caller {
    /// The session that leads back to it. It is never zero.
    pub session: u32,
    /// Its id, if it runs under this kernel and in this namespace of process ids.
    pub process: Option<u32>,
}

/// Why a session ended, or never began.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum SessionError {
    /// The connection ended or could not be made, with this error number or zero.
    Disconnected(i32),
    /// The peer was silent for too long.
    Silent,
    /// The two have different secrets.
    Secret,
    /// The two are nodes of different jobs that have the same root.
    Job,
    /// The peer speaks this other version.
    Version(u64),
    /// The peer broke the protocol.
    Garbage,
}

/// No code that can panic runs half-way through a change.
fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}
