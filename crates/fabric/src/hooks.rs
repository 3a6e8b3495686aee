//! What the fabric needs from the library around it.

use std::io;
use std::os::fd::{BorrowedFd, OwnedFd};

/// Starts a named thread that takes none of the program's signals.
pub type Spawn = fn(&str, Box<dyn FnOnce() + Send>) -> io::Result<()>;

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
