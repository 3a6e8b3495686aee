//! How the two ends meet, without sending anything on the connection and without waiting.
//!
//! ```text
//!   the end that is busy first                        the end that is busy second
//!   connect to the name: refused
//!   bind, listen
//!                                                     connect; check the listener's user
//!                                                     make the channel; send its file with a hello
//!   accept; check the caller's user
//!   check the hello and the file; map it
//! ```
//!
//! The name is abstract, and holds the inodes of the connection's two sockets. Anyone can take it, which is why no memory
//! changes hands before the check. The socket that results stays open as the channel's doorbell.
//!
//! The hello is 20 bytes, `tollfree` and three native 32-bit words: the version, the sender's inode and the receiver's.
//! Every version must keep the name and the first 12 bytes. An end that meets another version hangs up.

use core::mem;

use rustix::fd::{AsFd, BorrowedFd};
use rustix::net;
use tollfree_observe::Reason;
use tollfree_sys::fd::Owned;
use tollfree_sys::{Errno, Kernel, Linux, unix};

use crate::budget;
pub use crate::budget::Allowance;
use crate::discovery::Discovery;
use crate::discovery::diag::{Ends, shortage};
use crate::kind::Kind;
use crate::layout::Channel;
use crate::settings::Settings;
use crate::state::Role;

const VERSION: u32 = 3;
const HELLO: usize = 20;

/// Keeps the descriptors that are the library's own, and that outlast a call.
pub trait InternalFds {
    /// Moves a descriptor to a number that the program will not meet, or closes it if there is none.
    fn keep_fd(&self, fd: Owned) -> Option<Owned>;

    /// Closes what `keep_fd` gave.
    fn close_fd(&self, fd: Owned);
}

/// One process's part in a handshake.
#[derive(Debug)]
pub struct Handshake(State);

#[derive(Debug, Default)]
enum State {
    #[default]
    Idle,
    Listening(Owned, Ends),
    Accepted(Owned, Ends),
}

/// What a handshake that succeeded gives.
pub struct Established {
    /// The shared memory.
    pub channel: Channel,
    /// Which side of it this end is.
    pub side: usize,
    /// Its file.
    pub file: Owned,
    /// Its share of `--max-memory`.
    pub allowance: Allowance,
    /// An internal descriptor.
    pub doorbell: Owned,
    /// The connection's kind.
    pub kind: Kind,
    /// Zero if the peer is outside this pid namespace.
    pub peer_pid: u32,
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

type Outcome = Result<Established, HandshakeError>;

impl Handshake {
    pub(crate) const IDLE: Self = Self(State::Idle);

    /// Whether it has a descriptor open.
    #[inline]
    pub fn is_open(&self) -> bool {
        !matches!(self.0, State::Idle)
    }

    /// Takes whatever steps are possible now.
    pub fn step(
        &mut self,
        socket: BorrowedFd<'_>,
        role: Role,
        settings: &Settings<'_>,
        fds: &impl InternalFds,
    ) -> Outcome {
        if self.is_open() {
            return self.resume(settings, fds);
        }
        let begin = || {
            let discovery = Discovery::choose(socket, role, settings)?;
            // Past `--max-memory`, the costly look-up would be in vain.
            let allowance = Allowance::take(settings.max_memory).ok_or(Reason::Memory)?;
            self.begin(discovery.identify(socket)?, allowance, fds)
        };
        budget::paced(begin).unwrap_or(Err(HandshakeError::Paced))
    }

    /// Calls the other end, or starts listening for it.
    fn begin(&mut self, ends: Ends, allowance: Allowance, fds: &impl InternalFds) -> Outcome {
        let (low, high) = (ends.near.min(ends.far), ends.near.max(ends.far));
        let name = unix::abstract_name(format_args!("tollfree/{low}/{high}")).map_err(reason_for)?;
        let doorbell = fds.keep_fd(unix::socket().map_err(reason_for)?).ok_or(Reason::Descriptors)?;
        let listen = || {
            // The hello brings the channel's file.
            allow_descriptors(&doorbell, true);
            net::bind(&doorbell, &name).and_then(|()| net::listen(&doorbell, 4))
        };
        allow_descriptors(&doorbell, false);
        let error = match net::connect(&doorbell, &name).map(|()| offer(&doorbell, ends)) {
            Ok(Ok((channel, file, peer_pid))) => {
                return Ok(Established { channel, side: 0, file, allowance, doorbell, kind: ends.kind, peer_pid });
            }
            Ok(Err(reason)) => HandshakeError::Never(reason),
            Err(Errno::CONNREFUSED) if listen().is_ok() => {
                self.0 = State::Listening(doorbell, ends);
                return Err(Reason::NoAnswer.into());
            }
            Err(error) => reason_for(error).into(),
        };
        fds.close_fd(doorbell);
        Err(error)
    }

    fn resume(&mut self, settings: &Settings<'_>, fds: &impl InternalFds) -> Outcome {
        if let State::Listening(ref listener, ends) = self.0 {
            let caller = unix::accept(listener).map_err(reason_for)?;
            if ends.admit(caller.raw()).is_none() {
                discard(caller);
                return Err(HandshakeError::NotYet(Reason::Credentials));
            }
            self.abandon(fds);
            self.0 = State::Accepted(fds.keep_fd(caller).ok_or(HandshakeError::Never(Reason::Descriptors))?, ends);
        }
        let State::Accepted(ref doorbell, ends) = self.0 else { return Err(Reason::NoAnswer.into()) };
        let file = receive_hello(doorbell, ends)?;
        let (channel, allowance, peer_pid) = join(doorbell, ends, &file, settings).map_err(HandshakeError::Never)?;
        let doorbell = self.take().ok_or(Reason::NoAnswer)?;
        Ok(Established { channel, side: 1, file, allowance, doorbell, kind: ends.kind, peer_pid })
    }

    /// Closes whatever it has open.
    pub(crate) fn abandon(&mut self, fds: &impl InternalFds) {
        if let State::Listening(listener, _) = &self.0 {
            // After the shutdown nobody more can call.
            let _ = Linux.shutdown(listener.raw(), libc::SHUT_RD);
            while unix::accept(listener).map(discard).is_ok() {}
        }
        self.take().into_iter().for_each(|fd| fds.close_fd(fd));
    }

    /// Takes its descriptor, and tells nobody.
    pub(crate) fn take(&mut self) -> Option<Owned> {
        let (State::Listening(fd, _) | State::Accepted(fd, _)) = mem::take(&mut self.0) else { return None };
        Some(fd)
    }
}

fn reason_for(error: Errno) -> Reason {
    shortage(error).unwrap_or(Reason::NoAnswer)
}

fn hello(from: u32, to: u32) -> [[u8; 4]; HELLO / 4] {
    [*b"toll", *b"free", VERSION.to_ne_bytes(), from.to_ne_bytes(), to.to_ne_bytes()]
}

fn offer(doorbell: &Owned, ends: Ends) -> Result<(Channel, Owned, u32), Reason> {
    let peer = ends.admit(doorbell.raw()).ok_or(Reason::Credentials)?;
    let (channel, file) = Channel::create(c"tollfree-ring").map_err(reason_for)?;
    let hello = hello(ends.near, ends.far);
    unix::send_fds(&Linux, doorbell.raw(), hello.as_flattened(), &[file.raw()]).map_err(reason_for)?;
    Ok((channel, file, peer.pid))
}

fn receive_hello(doorbell: &Owned, ends: Ends) -> Result<Owned, HandshakeError> {
    let (mut bytes, expected) = ([0; HELLO], hello(ends.far, ends.near));
    let unix::Received { length, fds: [file, ..], .. } = match unix::receive_fds(&Linux, doorbell.raw(), &mut bytes) {
        Err(Errno::AGAIN) => return Err(Reason::NoAnswer.into()),
        Ok(received) if received.length > 0 => received,
        _ => return Err(Reason::PeerLeft.into()),
    };
    if bytes[..12] != *expected[..3].as_flattened() {
        Err(Reason::Version.into())
    } else if bytes[..length] != *expected.as_flattened() {
        Err(Reason::Credentials.into())
    } else {
        file.ok_or(HandshakeError::Never(Reason::Descriptors))
    }
}

fn join(
    doorbell: &Owned,
    ends: Ends,
    file: &Owned,
    settings: &Settings<'_>,
) -> Result<(Channel, Allowance, u32), Reason> {
    let peer = ends.admit(doorbell.raw()).ok_or(Reason::Credentials)?;
    allow_descriptors(doorbell, false);
    let allowance = Allowance::take(settings.max_memory).ok_or(Reason::Memory)?;
    let channel = Channel::open(file.as_fd(), 1).map_err(|error| shortage(error).unwrap_or(Reason::Version))?;
    Ok((channel, allowance, peer.pid))
}

/// Closes a stranger's call. It may have sent a socket that lingers when it is closed, which would stall this thread
/// for as long as the stranger likes. So a call that has sent anything is left to the kernel's collector of cycles.
fn discard(caller: Owned) {
    let _ = Linux.shutdown(caller.raw(), libc::SHUT_RDWR);
    if Linux.queued(caller.raw()) > 0
        && let Ok((entrance, cycle)) = unix::pair()
    {
        let _ = unix::send_fds(&Linux, entrance.raw(), &[0], &[caller.raw(), cycle.raw()]);
        drop(caller);
    }
}

/// For the same reason, a doorbell takes no descriptors. The option needs Linux 6.16.
fn allow_descriptors(socket: &Owned, allow: bool) {
    const SO_PASSRIGHTS: i32 = 83;
    let _ = Linux.set_option(socket.raw(), libc::SOL_SOCKET, SO_PASSRIGHTS, &[allow.into()]);
}
