//! What the fabric needs from the library around it.

use std::io;
use std::os::fd::{BorrowedFd, OwnedFd};

use crate::error::SessionError;

/// Starts a named thread that takes none of the program's signals.
pub type Spawn = fn(&str, Box<dyn FnOnce() + Send>) -> io::Result<()>;

/// What the library around this crate does for it. All but the first run under the engine's lock, and must not wait.
#[derive(Clone, Copy)]
pub struct Hooks {
    /// Starts the crate's threads.
    pub spawn: Spawn,
    /// Asks for an offer from this process's export with this service and name, if there is one. It will come on the
    /// socket.
    pub request_offer: fn(u64, &str, Caller) -> Option<io::Result<OwnedFd>>,
    /// Keeps forked children from holding a socket open, until the result is dropped.
    pub close_on_fork: fn(BorrowedFd<'static>) -> Box<dyn Send>,
    /// What to tell a new peer of this process's place in its job.
    pub claim: fn() -> Claim,
    /// Hears of a caller that has this process's root, and was refused for its secret or its job.
    pub on_refusal: fn(Claim, SessionError),
}

/// Which node a process says that it is. It is all zeros in a process that is no node.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Claim {
    /// Equal throughout a job.
    pub job: u64,
    /// Its number.
    pub node: u32,
    /// Whether it has yet to be let into the job.
    pub is_joining: bool,
}

/// A process that has proved the secret.
#[derive(Clone, Copy, Debug)]
pub struct Caller {
    /// The session that leads back to it. It is never zero.
    pub session: u32,
    /// Its id, if it runs under this kernel and in this namespace of process ids.
    pub process: Option<u32>,
    /// Which node it is.
    pub claim: Claim,
}
