//! A gateway's state, and how an operator's command asks for it.

use std::fmt;
use std::io::{self, ErrorKind, Read};
use std::net::SocketAddr;
use std::os::fd::OwnedFd;
use std::os::unix::net::UnixStream;
use std::time::{Duration, Instant};

use serde::{Deserialize, Serialize};
use tollfree_observe::Reason;
use tollfree_socket::gateway::request::{self, Request};
use tollfree_socket::rendezvous::folder::Folder;
use tollfree_sys::unix;

/// The first byte of an encoded [`Status`]. No [`Reason`] has this code.
pub(crate) const LAYOUT: u8 = 0xf1;
const LONGEST: u64 = 16 << 20;
const ANSWER_TIMEOUT: Duration = Duration::from_secs(2);

/// A gateway at one moment.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Status {
    /// Where other gateways reach it.
    pub listen: SocketAddr,
    /// libfabric's name for its provider.
    pub provider: String,
    /// Whether connections take it even if they do not gain.
    pub always: bool,
    /// Whether it has been told to stop.
    pub is_draining: bool,
    /// Its peers, without itself.
    pub peers: Vec<Peer>,
}

/// The link to one peer.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Peer {
    /// Where that gateway listens.
    pub address: SocketAddr,
    /// Why there is no link, unless there is one.
    pub problem: Option<Problem>,
    /// The connections that the link carries.
    pub carried: u64,
    /// Those that have asked for it, and are in the kernel.
    pub waiting: u64,
    /// What it has done since the gateway started.
    pub counts: Counts,
}

/// What a link has done.
#[derive(Clone, Copy, Debug, Default, Serialize, Deserialize)]
pub struct Counts {
    /// The programs' bytes that it has sent.
    pub bytes_out: u64,
    /// Those that it has received.
    pub bytes_in: u64,
    /// In how many pieces they came, in both directions. A piece is one write, or several to one connection.
    pub pieces: u64,
    /// How many of its messages held any. Each is one crossing of the kernel, which its pieces share.
    pub messages: u64,
    /// The connections that it has taken up again after a gateway or the link had failed.
    pub resumed: u64,
    /// The connections that it has had reset.
    pub resets: u64,
}

/// Why a link does not work.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Problem {
    /// The peer is the one to dial, and has not.
    NotCalled,
    /// A dial has failed or the connection has ended, with this error number or zero.
    Disconnected(i32),
    /// The peer was silent for too long.
    Silent,
    /// It has another secret.
    Secret,
    /// It has another version.
    Version,
    /// It broke the protocol.
    Garbage,
}

impl Problem {
    /// Its name in JSON, which never changes.
    pub fn id(self) -> &'static str {
        match self {
            Self::NotCalled => "not-called",
            Self::Disconnected(_) => "disconnected",
            Self::Silent => "silent",
            Self::Secret => "secret",
            Self::Version => "version",
            Self::Garbage => "garbage",
        }
    }
}

impl fmt::Display for Problem {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        out.write_str(match *self {
            Self::NotCalled => "it has not called; start its gateway, with this host among its peers",
            Self::Disconnected(0) => "it has hung up; its gateway has stopped, or does not list this host as a peer",
            Self::Disconnected(libc::ECONNREFUSED) => "no gateway listens there",
            Self::Disconnected(number) => return io::Error::from_raw_os_error(number).fmt(out),
            Self::Silent => "it does not answer",
            Self::Secret => "it has another TOLLFREE_SECRET",
            Self::Version => "it has another version of tollfree",
            Self::Garbage => "it broke the protocol",
        })
    }
}

/// A stream whose reads all share one deadline.
struct Timed(UnixStream, Instant);

impl Read for Timed {
    fn read(&mut self, room: &mut [u8]) -> io::Result<usize> {
        let left = self.1.saturating_duration_since(Instant::now());
        if left.is_zero() { self.0.set_nonblocking(true) } else { self.0.set_read_timeout(Some(left)) }?;
        self.0.read(room)
    }
}

/// Asks the gateway in a folder for its pid, which is zero outside this pid namespace, and its state. `None` if the folder
/// has no gateway. It may belong to any user, so its words are not to be trusted.
pub fn query(folder: &Folder) -> io::Result<Option<(u32, Status)>> {
    let socket = match request::connect_to_any(folder) {
        Ok(socket) => socket,
        Err(Reason::GatewayDown) => return Ok(None),
        Err(reason) => return Err(io::Error::other(reason.to_string())),
    };
    let pid = unix::credentials(socket.raw())?.pid;
    Request::DESCRIBE.send(socket.raw(), &[])?;
    let (stream, mut answer) = (UnixStream::from(OwnedFd::from(socket)), Vec::new());
    stream.set_nonblocking(false)?;
    let outcome = Timed(stream, Instant::now() + ANSWER_TIMEOUT).take(LONGEST).read_to_end(&mut answer);
    match (outcome, answer.split_first()) {
        (_, Some((&LAYOUT, status))) => {
            postcard::from_bytes(status).map(|it| Some((pid, it))).map_err(io::Error::other)
        }
        (Err(error), None) if error.kind() == ErrorKind::WouldBlock => {
            Err(io::Error::new(ErrorKind::TimedOut, "the gateway does not answer; it may be stopped"))
        }
        (_, None) => Err(io::Error::other("the gateway has hung up; it has too many callers")),
        _ => Err(io::Error::new(ErrorKind::Unsupported, "the gateway has another version of tollfree")),
    }
}
