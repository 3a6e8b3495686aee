//! What a gateway is given, and what it tells its operator.

use std::fmt;
use std::net::{IpAddr, SocketAddr};
use std::os::fd::BorrowedFd;

use tollfree_socket::rendezvous::folder::Folder;
use tollfree_sys::clock::Nanos;

use crate::status::Problem;

/// How a gateway runs.
pub struct Config {
    /// Where other gateways reach it.
    pub listen: SocketAddr,
    /// Where it reaches them. It carries only connections to these addresses' hosts.
    pub peers: Vec<SocketAddr>,
    /// Where programs reach it.
    pub folder: Folder,
    /// For how long a gateway or a link may be gone before its connections are reset.
    pub timeout: Nanos,
    /// Whether connections take it even if they do not gain.
    pub always: bool,
    /// The most connections that it carries at once.
    pub max_connections: usize,
}

/// What an operator should hear of.
#[derive(Clone, Copy, Debug)]
pub enum Notice<'a> {
    /// Programs and peers can reach it now.
    Listening(SocketAddr, &'a str),
    /// The link to a peer works.
    Linked(SocketAddr),
    /// It has stopped working, or fails for a new reason.
    Unlinked(SocketAddr, Problem),
    /// A gateway that knows the secret has called from an address that is not listed.
    Unlisted(IpAddr),
    /// It has stopped, after resetting so many connections that it could not drain.
    Stopped(u64),
}

impl fmt::Display for Notice<'_> {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Listening(address, provider) => {
                write!(out, "gateway listening on {address}, with provider {provider}")
            }
            Self::Linked(peer) => write!(out, "linked to {peer}"),
            Self::Unlinked(peer, problem) => write!(out, "no link to {peer}: {problem}"),
            Self::Unlisted(address) => write!(out, "refused a gateway at {address}, which is not listed as a peer"),
            Self::Stopped(0) => write!(out, "stopped: every connection is back in the kernel"),
            Self::Stopped(count) => write!(out, "stopped: {count} connections could not be drained, and are reset"),
        }
    }
}

/// The command around a gateway.
pub trait Control {
    /// A descriptor that is readable when the gateway is to drain and stop, and one for a new list of peers.
    fn descriptors(&self) -> [BorrowedFd<'_>; 2];

    /// Empties the second, and gives the new list.
    fn reload(&mut self) -> Option<Vec<SocketAddr>>;

    /// Tells the operator.
    fn notify(&mut self, notice: Notice<'_>);
}
