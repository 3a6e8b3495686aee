//! The end of a [handshake](crate::handshake): one side offers a channel with a hello, and the other answers.
//!
//! The hello is `tollfree` and seven native 32-bit words: the version, the sender's inode and the receiver's, the key of
//! the new doorbell, and the sender as a [`Party`]. The answer is a key and a party. Every version must keep the name and
//! the first 12 bytes. An end that meets another version hangs up.

use core::sync::atomic::Ordering::Relaxed;

use rustix::fd::{AsFd, AsRawFd, BorrowedFd};
use tollfree_observe::Reason;
use tollfree_sys::fd::Owned;
use tollfree_sys::{Errno, Kernel, Linux, RawFd, unix};

use crate::budget::Allowance;
use crate::discovery::diag::{Ends, shortage};
use crate::doorbell::{Doorbell, Name, Party};
use crate::gateway::request::{self, Purpose, Request};
use crate::internal_fds::InternalFds;
use crate::kind::Kind;
use crate::layout::{Channel, VERSION, flags};
use crate::settings::Settings;
use crate::stranger::allow_descriptors;

type Hello = [[u8; 4]; 9];

#[derive(Debug)]
pub(crate) struct Offer {
    pub channel: Channel,
    pub file: Owned,
    allowance: Allowance,
    ends: Ends,
    name: Name,
}

/// What a handshake that succeeded gives.
pub struct Established {
    /// The shared memory.
    pub channel: Channel,
    /// Which side of it this end is.
    pub side: usize,
    /// Its file, as an internal descriptor.
    pub file: Owned,
    /// Its share of `--max-memory`, if that applies.
    pub allowance: Option<Allowance>,
    /// With a user counted. Without one, the channel is of no use.
    pub doorbell: Option<&'static Doorbell>,
    /// The connection's kind.
    pub kind: Kind,
    /// Zero if the peer is outside this pid namespace.
    pub peer_pid: u32,
    /// The owner of the far socket.
    pub peer_user: u32,
    /// Whether the channel leads to a gateway.
    pub is_remote: bool,
}

/// Why a step did not finish the handshake.
#[derive(Clone, Copy, Debug)]
pub enum HandshakeError {
    /// The process has no time for it now, so nothing was tried.
    Paced,
    /// A later step may succeed.
    NotYet(Reason),
    /// No step will.
    Never(Reason),
}

impl From<Reason> for HandshakeError {
    fn from(reason: Reason) -> Self {
        match reason {
            Reason::NoAnswer | Reason::Descriptors | Reason::Memory => Self::NotYet(reason),
            _ => Self::Never(reason),
        }
    }
}

pub(crate) type Outcome = Result<Established, HandshakeError>;

pub(crate) fn reason_for(error: Errno) -> Reason {
    shortage(error).unwrap_or(Reason::NoAnswer)
}

fn hello(from: u32, to: u32, key: u32, party: Party) -> Hello {
    let [version, from, to, key, group, low, high] =
        [VERSION, from, to, key, party.group, party.process as u32, (party.process >> 32) as u32].map(u32::to_ne_bytes);
    [*b"toll", *b"free", version, from, to, key, group, low, high]
}

fn party([group, low, high]: [u32; 3]) -> Party {
    Party { process: u64::from(high) << 32 | u64::from(low), group }
}

impl Offer {
    pub fn send(socket: &Owned, ends: Ends, allowance: Allowance, fds: &impl InternalFds) -> Result<Self, Reason> {
        let peer_pid = ends.admit(socket.raw()).ok_or(Reason::Credentials)?.pid;
        let (channel, file) = Channel::create(c"tollfree-ring").map_err(reason_for)?;
        let name =
            Name { own: fds.party(), peer: Party::default(), peer_pid, key: (Linux.inode(socket.raw()) as u32, 0) };
        let (hello, file) =
            (hello(ends.near, ends.far, name.key.0, name.own), fds.keep_fd(file).ok_or(Reason::Descriptors)?);
        match unix::send_fds(&Linux, socket.raw(), hello.as_flattened(), &[file.raw()]) {
            Ok(_) => Ok(Self { channel, file, allowance, ends, name }),
            Err(error) => {
                fds.close_fd(file);
                Err(reason_for(error))
            }
        }
    }

    pub fn is_answered(&self) -> bool {
        self.channel.peer().has_declared(flags::ATTACHED | flags::AGAIN)
    }

    pub fn finish(self, socket: Owned, fds: &impl InternalFds) -> Established {
        let Self { channel, file, allowance, ends: Ends { kind, owner: peer_user, .. }, name } = self;
        // Relaxed: the peer's flag has published them.
        let [inode, end, rest @ ..] = channel.peer().extension.answer.each_ref().map(|word| word.load(Relaxed));
        let doorbell = if (inode, end) == name.key {
            add_doorbell(fds, socket, Name { peer: party(rest), ..name })
        } else {
            fds.close_fd(socket);
            fds.find_doorbell(&|it| it.key == (inode, end) && it.peer_pid == name.peer_pid).map(|(found, _)| found)
        };
        Established {
            channel,
            side: 0,
            file,
            allowance: Some(allowance),
            doorbell,
            kind,
            peer_pid: name.peer_pid,
            peer_user,
            is_remote: false,
        }
    }
}

/// The channel's file, the new doorbell's key and the caller, once they have come.
pub(crate) fn receive_hello(socket: &Owned, ends: Ends) -> Result<Option<(Owned, u32, Party)>, HandshakeError> {
    let mut hello = Hello::default();
    let unix::Received { length, fds: [file, ..], .. } =
        match unix::receive_fds(&Linux, socket.raw(), hello.as_flattened_mut()) {
            Err(Errno::AGAIN) => return Ok(None),
            Ok(received) if received.length > 0 => received,
            _ => return Err(Reason::PeerLeft.into()),
        };
    let [.., key, group, low, high] = hello.map(u32::from_ne_bytes);
    let caller = party([group, low, high]);
    let expected = self::hello(ends.far, ends.near, key, caller);
    if hello[..3] != expected[..3] {
        Err(Reason::Version.into())
    } else if length != size_of::<Hello>() || hello != expected {
        Err(Reason::Credentials.into())
    } else {
        Ok(Some((file.ok_or(HandshakeError::Never(Reason::Descriptors))?, key, caller)))
    }
}

/// Maps the channel, and chooses a doorbell. It takes the socket only if that is to be the doorbell.
pub(crate) fn answer(
    socket: &mut Option<Owned>,
    ends: Ends,
    (file, key, peer): (Owned, u32, Party),
    settings: &Settings<'_>,
    fds: &impl InternalFds,
) -> Outcome {
    let peer_pid = socket.as_ref().and_then(|socket| ends.admit(socket.raw())).ok_or(Reason::Credentials)?.pid;
    let allowance = Allowance::take(settings.max_memory).ok_or(HandshakeError::Never(Reason::Memory))?;
    let channel = Channel::open(file.as_fd(), 1);
    let channel = channel.map_err(|error| HandshakeError::Never(shortage(error).unwrap_or(Reason::Version)))?;
    let file = fds.keep_fd(file).ok_or(HandshakeError::Never(Reason::Descriptors))?;
    let doorbell = choose_doorbell(socket, &channel, Name { own: fds.party(), peer, peer_pid, key: (key, 1) }, fds);
    let Ends { kind, owner: peer_user, is_remote, .. } = ends;
    Ok(Established {
        channel,
        side: 1,
        file,
        allowance: Some(allowance),
        doorbell,
        kind,
        peer_pid,
        peer_user,
        is_remote,
    })
}

/// Finds a doorbell like the `fresh` one, or else makes that of the socket, and names its choice in the channel.
fn choose_doorbell(
    socket: &mut Option<Owned>,
    channel: &Channel,
    fresh: Name,
    fds: &impl InternalFds,
) -> Option<&'static Doorbell> {
    let own = fresh.own;
    // The peer may have closed its end since anyone here looked.
    let is_open = |&(found, _): &(&'static Doorbell, Name)| {
        let is_open = Linux.poll([(found.fd(), 0)], 0) == [0];
        if !is_open {
            found.note_hung_up();
            fds.drop_doorbell(found);
        }
        is_open
    };
    let (doorbell, name) = match fds.find_doorbell(&|it| Name { key: fresh.key, ..*it } == fresh).filter(is_open) {
        Some((found, name)) => (Some(found), name),
        None => {
            socket.as_ref().inspect(|socket| allow_descriptors(socket, false));
            (socket.take().and_then(|socket| add_doorbell(fds, socket, fresh)), fresh)
        }
    };
    let words = [name.key.0, name.key.1 ^ 1, own.group, own.process as u32, (own.process >> 32) as u32];
    // Relaxed: the flag that follows publishes them.
    channel.own().extension.answer.iter().zip(words).for_each(|(place, word)| place.store(word, Relaxed));
    doorbell
}

/// Sends a gateway's hello, with the file of a new channel.
pub fn offer_as_gateway(caller: &Owned, request: Request, file: &Owned) -> tollfree_sys::Result<usize> {
    request::tell(caller, None)?;
    unix::send_fds(&Linux, caller.raw(), hello(0, 0, request.key, request.party()).as_flattened(), &[file.raw()])
}

/// Gives a channel to a new gateway. Returns the doorbell that leads there, and the gateway's pid. A process that may
/// keep no descriptors gets none, and the gateway then only returns the connection to the kernel.
pub(crate) fn resume(
    channel: &Channel,
    file: RawFd,
    socket: BorrowedFd<'_>,
    is_private: bool,
    settings: &Settings<'_>,
    fds: Option<&impl InternalFds>,
) -> Option<(&'static Doorbell, u32)> {
    let (gateway, request) = request::call(socket, settings).ok()?;
    let request = Request { purpose: Purpose::Resume, is_private, ..request };
    let Some(fds) = fds else {
        let _ = request::ask(gateway.raw(), request, socket.as_raw_fd(), Some(file));
        return None;
    };
    let gateway = fds.keep_fd(gateway)?;
    let peer_pid = unix::credentials(gateway.raw()).map_or(0, |gateway| gateway.pid);
    let fresh = Name { own: fds.party(), peer: request.party(), peer_pid, key: (request.key, 1) };
    // The gateway looks for the choice as soon as it has the request.
    let (number, mut spare) = (gateway.raw(), Some(gateway));
    let doorbell = choose_doorbell(&mut spare, channel, fresh, fds);
    let is_sent = doorbell.is_some() && request::ask(number, request, socket.as_raw_fd(), Some(file)).is_ok();
    spare.into_iter().for_each(|gateway| fds.close_fd(gateway));
    doorbell.filter(|_| !is_sent).inspect(|doorbell| fds.drop_doorbell(doorbell));
    doorbell.filter(|_| is_sent).map(|doorbell| (doorbell, peer_pid))
}

fn add_doorbell(fds: &impl InternalFds, socket: Owned, name: Name) -> Option<&'static Doorbell> {
    let _ = Linux.set_option(socket.raw(), libc::SOL_SOCKET, libc::SO_SNDBUF, &[crate::doorbell::SEND_BUFFER]);
    fds.add_doorbell(socket, name)
}
