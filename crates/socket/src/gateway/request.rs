//! How a program reaches its host's gateway, which listens in the rendezvous folder.
//!
//! ```text
//!   the program                                   the gateway
//!   connect; check the listener's user
//!   send a request, and a token of the socket     check that the token is of the socket with these addresses
//!                                                 send a reason, whenever the one for waiting changes
//!                                                 once the far end has asked too: send a zero, and a hello with a channel
//!   go on as in the ordinary handshake
//! ```
//!
//! A token is an `O_PATH` descriptor. It shows that the sender holds the socket, and neither gives access to it nor keeps it
//! open. A program whose gateway has died sends the new one its channel's file as well, and gets no hello.

use core::net::{IpAddr, Ipv6Addr, SocketAddr};

use rustix::fd::BorrowedFd;
use rustix::net::{getpeername, getsockname};
use tollfree_observe::Reason;
use tollfree_sys::fd::Owned;
use tollfree_sys::{Errno, Kernel, Linux, RawFd, Result, unix};

use crate::discovery::diag::{Diagnostics, shortage};
use crate::discovery::internet;
use crate::doorbell::Party;
pub use crate::kind::Progress;
use crate::layout::VERSION;
use crate::rendezvous::folder::Folder;
use crate::rendezvous::name::Name;
use crate::rendezvous::token;
use crate::settings::Settings;
use crate::stranger::{self, allow_descriptors};

/// A request's bytes: `tollfree`, five native 32-bit words, and two addresses of five words each.
type Words = [[u8; 4]; 17];

/// What a caller wants.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Purpose {
    /// A channel for its connection.
    Attach,
    /// To go on with the channel that it has.
    Resume,
    /// The gateway's state, for an operator. Such a request has no connection.
    Describe,
}

/// What a caller says first.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Request {
    /// What it wants.
    pub purpose: Purpose,
    /// The key that this socket has as a doorbell.
    pub key: u32,
    /// Whether the connection needs a doorbell of its own.
    pub is_private: bool,
    /// The mean length of its reads and writes so far.
    pub mean_size: u32,
    /// The connection's address on this host.
    pub near: SocketAddr,
    /// Its address on the other.
    pub far: SocketAddr,
}

/// A request whose sender has been shown to hold the socket.
#[derive(Debug)]
pub struct Admitted {
    /// What it says.
    pub request: Request,
    /// The socket's inode.
    pub inode: u32,
    /// The channel's file, if it is to resume.
    pub file: Option<Owned>,
}

impl Request {
    /// The request for the gateway's state.
    pub const DESCRIBE: Self = {
        let nowhere = SocketAddr::new(IpAddr::V6(Ipv6Addr::UNSPECIFIED), 0);
        Self { purpose: Purpose::Describe, key: 0, is_private: false, mean_size: 0, near: nowhere, far: nowhere }
    };

    fn encode(self) -> Words {
        let mut words = Words::default();
        let numbers = [VERSION, self.purpose as u32, self.key, self.is_private.into(), self.mean_size];
        words[..2].copy_from_slice(&[*b"toll", *b"free"]);
        words[2..7].copy_from_slice(&numbers.map(u32::to_ne_bytes));
        for (place, address) in words[7..].chunks_mut(5).zip([self.near, self.far]) {
            place[..4].as_flattened_mut().copy_from_slice(&octets(address.ip()));
            place[4] = u32::from(address.port()).to_ne_bytes();
        }
        words
    }

    /// Reads one, or says why not.
    pub fn decode(bytes: &[u8]) -> core::result::Result<Self, Reason> {
        let words = <&Words>::try_from(bytes.as_chunks().0).map_err(|_| Reason::Version)?;
        let word = |at: usize| u32::from_ne_bytes(words[at]);
        let address = |at: usize| {
            let ip = Ipv6Addr::from(core::array::from_fn::<u8, 16, _>(|index| words[at + index / 4][index % 4]));
            SocketAddr::new(ip.to_canonical(), word(at + 4) as u16)
        };
        let purposes = [Purpose::Attach, Purpose::Resume, Purpose::Describe];
        let purpose = *purposes.get(word(3) as usize).ok_or(Reason::Version)?;
        let (key, is_private, mean_size) = (word(4), word(5) != 0, word(6));
        let request = Self { purpose, key, is_private, mean_size, near: address(7), far: address(12) };
        if request.encode().as_flattened() == bytes { Ok(request) } else { Err(Reason::Version) }
    }

    /// Sends it, with these descriptors.
    pub fn send(self, gateway: RawFd, fds: &[RawFd]) -> Result<usize> {
        unix::send_fds(&Linux, gateway, self.encode().as_flattened(), fds)
    }

    /// The gateway, as one end of this caller's doorbell.
    pub fn party(self) -> Party {
        Party { process: 0, group: (!self.is_private).into() }
    }
}

/// An address as 16 bytes.
pub fn octets(address: IpAddr) -> [u8; 16] {
    match address {
        IpAddr::V4(address) => address.to_ipv6_mapped().octets(),
        IpAddr::V6(address) => address.octets(),
    }
}

fn reason(error: Errno) -> Reason {
    shortage(error).unwrap_or(Reason::GatewayDown)
}

/// Connects to the gateway in a folder, whoever it belongs to. It is then fit only to be asked for its state.
pub fn connect_to_any(folder: &Folder) -> core::result::Result<Owned, Reason> {
    // Most folders have none.
    folder.find(Name::Gateway).map_err(reason)?;
    let socket = unix::socket().map_err(reason)?;
    allow_descriptors(&socket, false);
    folder.connect(&socket, Name::Gateway).map(|()| socket).map_err(reason)
}

/// Connects to the gateway in a folder, if it belongs to root, to this user or to the folder's owner.
pub fn connect(folder: &Folder) -> core::result::Result<Owned, Reason> {
    let socket = connect_to_any(folder)?;
    let user = unix::credentials(socket.raw()).map_err(reason)?.uid;
    if [0, rustix::process::geteuid().as_raw(), folder.owner().unwrap_or(0)].contains(&user) && !unix::is_unmapped(user)
    {
        return Ok(socket);
    }
    stranger::discard(socket);
    Err(Reason::GatewayUntrusted)
}

/// Calls the gateway about a socket. Gives the connection, and the request that is to be [sent](ask) on it.
pub(crate) fn call(socket: BorrowedFd<'_>, settings: &Settings<'_>) -> core::result::Result<(Owned, Request), Reason> {
    let gateway = connect(&Folder::chosen_by(settings).map_err(|_| Reason::GatewayDown)?)?;
    let [near, far] = [getsockname(socket).ok(), getpeername(socket).ok().flatten()].map(|it| internet(&it?));
    let (near, far) = near.zip(far).ok_or(Reason::Closing)?;
    let key = Linux.inode(gateway.raw()) as u32;
    Ok((gateway, Request { key, near, far, ..Request::DESCRIBE }))
}

/// Sends a request with the token of its socket, and with the channel's file if there is one.
pub(crate) fn ask(gateway: RawFd, request: Request, socket: RawFd, file: Option<RawFd>) -> Result<usize> {
    let token = token::of(socket)?;
    request.send(gateway, &[token.raw(), file.unwrap_or(-1)][..1 + usize::from(file.is_some())])
}

/// What a gateway has said since it was last asked.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Answer {
    /// Nothing final, and perhaps a new reason for that.
    Wait(Option<Reason>),
    /// It has hung up, perhaps after giving a reason.
    Refused(Option<Reason>),
    /// The hello is next.
    Granted,
}

pub(crate) fn answer(gateway: &Owned) -> Answer {
    let (mut reason, mut code) = (None, [0]);
    // One byte at a time leaves the hello unread.
    for _ in 0..64 {
        match (Linux.recv(gateway.raw(), &mut code, 0), Reason::from_code(code[0])) {
            (Err(Errno::AGAIN), _) => break,
            (Ok(1), None) => return Answer::Granted,
            (Ok(1), given) => reason = given,
            _ => return Answer::Refused(reason),
        }
    }
    Answer::Wait(reason)
}

/// Tells a caller why it has to wait or, with `None`, that its hello is next.
pub fn tell(caller: &Owned, reason: Option<Reason>) -> Result<usize> {
    Linux.send(caller.raw(), &[reason.map_or(0, |reason| reason as u8)])
}

/// Listens for requests. It fails with `ADDRINUSE` if another gateway does.
pub fn listen(folder: &Folder) -> Result<Owned> {
    let socket = unix::socket()?;
    folder.sweep();
    folder.bind(&socket, Name::Gateway)?;
    rustix::net::listen(&socket, i32::MAX).map(|()| socket)
}

/// Takes the listener's name out of the folder.
pub fn stop_listening(folder: &Folder) {
    folder.remove(Name::Gateway);
}

/// Closes a caller's socket, whatever it has sent.
pub fn hang_up(caller: Owned) {
    stranger::discard(caller);
}

/// What a gateway learns of this host's TCP sockets.
pub struct Sockets(Diagnostics);

impl Sockets {
    /// It needs netlink.
    pub fn open() -> core::result::Result<Self, Reason> {
        Diagnostics::open().map(Self)
    }

    /// How far the socket with this inode has come, if it has these addresses and is established.
    pub fn progress(&self, inode: u32, near: SocketAddr, far: SocketAddr) -> Option<Progress> {
        self.0.examine(near, far).filter(|&(found, _)| found == inode)?.1
    }

    /// Reads a caller's request. `None` if that has yet to come.
    pub fn admit(&self, caller: &Owned) -> Option<core::result::Result<Admitted, Reason>> {
        let mut bytes = [0; size_of::<Words>()];
        // The queue keeps a peeked descriptor open, so closing the copy cannot linger.
        let received = match unix::receive_fds_with(&Linux, caller.raw(), &mut bytes, libc::MSG_PEEK) {
            Err(Errno::AGAIN) => return None,
            Ok(received) if !received.truncated => received,
            _ => return Some(Err(Reason::Descriptors)),
        };
        let admitted = Request::decode(&bytes[..received.length]).and_then(|request| {
            let (inode, file) = match (request.purpose, received.fds) {
                (Purpose::Describe, [None, ..]) => (0, None),
                (Purpose::Attach, [Some(token), None, ..]) => (self.identify(request, &token)?, None),
                (Purpose::Resume, [Some(token), Some(file), None, ..])
                    if rustix::fs::fcntl_get_seals(&file).is_ok() =>
                {
                    (self.identify(request, &token)?, Some(file))
                }
                _ => return Err(Reason::Credentials),
            };
            allow_descriptors(caller, false);
            Linux.recv(caller.raw(), &mut bytes, 0).map_err(|_| Reason::PeerLeft)?;
            Ok(Admitted { request, inode, file })
        });
        Some(admitted)
    }

    fn identify(&self, request: Request, token: &Owned) -> core::result::Result<u32, Reason> {
        // A socket of another network namespace is not found.
        let (inode, _) = self.0.examine(request.near, request.far).ok_or(Reason::NoGateway)?;
        let is_path = Linux.status_flags(token.raw()).is_ok_and(|flags| flags & libc::O_PATH != 0);
        if is_path && token::names_socket(token, inode) { Ok(inode) } else { Err(Reason::Credentials) }
    }
}
