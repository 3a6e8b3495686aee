//! Who is at the other end.

use std::os::fd::{AsRawFd, BorrowedFd};
use std::{error, fmt, io};

use tollfree_rma_protocol::link::Fault;
use tollfree_sys::unix::{self, Credentials};

use crate::error::describe;
use crate::rank;

/// How many peers one region, listener or server can have.
pub const MAX_PEERS: usize = 1024;

/// One import of a region, or one connection to a listener or a server.
///
/// Two are equal only if they are the same import or connection, even when one process made both.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Peer {
    pub(crate) number: u64,
    pub(crate) node: Option<usize>,
    pub(crate) user: Option<u32>,
    pub(crate) process: Option<u32>,
    /// The session that leads to it, or zero if it came through shared memory.
    pub(crate) session: u32,
}

impl Peer {
    /// Asks the kernel who is at the far end of a Unix socket.
    pub(crate) fn at(socket: BorrowedFd<'_>) -> io::Result<Self> {
        let Credentials { pid, uid, .. } = unix::credentials(socket.as_raw_fd())?;
        let is_known_user = uid != u32::MAX && !unix::is_unmapped(uid);
        let (user, process) = (is_known_user.then_some(uid), (pid != 0).then_some(pid));
        Ok(Self { number: 0, node: rank::node_behind(socket), user, process, session: 0 })
    }

    /// A number that no other peer of this process has, or will have.
    pub fn id(&self) -> u64 {
        self.number
    }

    /// Its effective user id when it connected, as the kernel gave it. `None` if that user has no id here.
    ///
    /// A [remote](Self::is_remote) peer has proved that it knows the job's secret, and counts as this process's user.
    pub fn user(&self) -> Option<u32> {
        self.user
    }

    /// Its process id. `None` if it has none here, as when it runs in another container or on another host.
    pub fn process(&self) -> Option<u32> {
        self.process
    }

    /// Its number, if it is a node of this process's job. That is the peer's own claim, so grant no right by it.
    pub fn node(&self) -> Option<usize> {
        self.node
    }

    /// Whether it came over the network, and not through shared memory.
    pub fn is_remote(&self) -> bool {
        self.session != 0
    }

    /// The importer whose death, or whose garbage, this error from [`Region::wait`](crate::Region::wait) reports.
    pub fn behind(error: &io::Error) -> Option<Self> {
        error.get_ref()?.downcast_ref::<Lost>().map(|lost| lost.0)
    }
}

/// A peer that did not leave in good order.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Lost(pub Peer, pub Fault);

impl fmt::Display for Lost {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        let what = describe(self.1).1;
        match (self.0.node, self.0.process) {
            (Some(node), _) => write!(out, "an importer (node {node}) {what}"),
            (None, Some(process)) => write!(out, "an importer (process {process}) {what}"),
            (None, None) if self.0.is_remote() => write!(out, "an importer on another host {what}"),
            (None, None) => write!(out, "an importer {what}"),
        }
    }
}

impl error::Error for Lost {}

impl From<Lost> for io::Error {
    fn from(lost: Lost) -> Self {
        Self::new(describe(lost.1).0, lost)
    }
}
