//! How the two ends find each other, without sending anything on the connection and without waiting.
//!
//! ```text
//!   the end that is busy first                        the end that is busy second
//!   connect to the name: refused
//!   bind, listen
//!                                                     connect; check the listener's user
//!                                                     make the memory; send it with a hello
//!   accept; check the caller's user
//!   check the hello and the memory; map it
//! ```
//!
//! The name is abstract, so it needs no file and dies with its socket. It holds the inodes of the connection's two
//! sockets. Anyone can take it, which is why no memory changes hands before the check. The socket that results stays
//! open as the connection's **bell**.
//!
//! The hello is 20 bytes, `tollfree` and three native 32-bit words: the version, the sender's inode and the receiver's.
//! Every version must keep the name and the first 12 bytes. An end that meets another version hangs up.

use std::os::fd::{AsFd, BorrowedFd, OwnedFd, RawFd};

use rustix::io::Errno;
use rustix::net::{self, Shutdown, SocketAddrUnix, SocketFlags};
use tollfree_mem::region::Region;
use tollfree_observe::Reason;

use crate::Host;
use crate::budget::Allowance;
use crate::header::REGION_SIZE;
use crate::identity::{Ends, shortage};
use crate::sys;

const VERSION: u32 = 2;
const HELLO: usize = 20;

/// A handshake in progress. Its descriptors are hidden.
#[derive(Clone, Copy, Debug, Default)]
pub(crate) enum Meeting {
    #[default]
    None,
    Listening(RawFd, Ends),
    Accepted(RawFd, Ends),
}

/// A handshake that succeeded.
pub(crate) struct Met {
    pub region: Region,
    pub file: OwnedFd,
    pub allowance: Allowance,
    pub bell: RawFd,
    pub side: usize,
    pub peer: u32,
}

/// Why a step did not finish the handshake.
pub(crate) enum Setback {
    /// A later step may.
    NotYet(Reason),
    /// None will.
    Never(Reason),
}

impl From<Reason> for Setback {
    fn from(reason: Reason) -> Self {
        match reason {
            Reason::NoAnswer | Reason::Descriptors | Reason::Memory => Self::NotYet(reason),
            _ => Self::Never(reason),
        }
    }
}

fn setback(error: Errno) -> Reason {
    shortage(error).unwrap_or(Reason::NoAnswer)
}

pub(crate) fn allowance(host: &dyn Host) -> Result<Allowance, Reason> {
    Allowance::take(host.settings().max_memory).ok_or(Reason::Memory)
}

fn hello(from: u32, to: u32) -> [u8; HELLO] {
    let mut hello = [0; HELLO];
    let words = [*b"toll", *b"free", VERSION.to_ne_bytes(), from.to_ne_bytes(), to.to_ne_bytes()];
    hello.copy_from_slice(words.as_flattened());
    hello
}

impl Meeting {
    /// Calls the other end, or starts listening for it.
    pub fn begin(&mut self, ends: Ends, allowance: Allowance, host: &dyn Host) -> Result<Met, Setback> {
        let (low, high) = (ends.near.min(ends.far), ends.near.max(ends.far));
        let name = sys::abstract_name(format_args!("tollfree/{low}/{high}")).map_err(setback)?;
        let hidden = host.hide(sys::unix_socket().map_err(setback)?).ok_or(Reason::Descriptors)?;
        let socket = sys::borrow(hidden);
        refuse_descriptors(socket, true);
        let outcome = match net::connect(socket, &name) {
            Ok(()) => offer(hidden, ends, allowance).map_err(Setback::Never),
            Err(Errno::CONNREFUSED) if listen(socket, &name).is_ok() => {
                *self = Self::Listening(hidden, ends);
                return Err(Reason::NoAnswer.into());
            }
            Err(error) => Err(setback(error).into()),
        };
        outcome.inspect_err(|_| host.close(hidden))
    }

    /// Takes whatever steps the other end has made possible.
    pub fn resume(&mut self, host: &dyn Host) -> Result<Met, Setback> {
        if let Self::Listening(listener, ends) = *self {
            let accepted = net::accept_with(sys::borrow(listener), SocketFlags::CLOEXEC | SocketFlags::NONBLOCK);
            let caller = accepted.map_err(setback)?;
            if ends.admit(caller.as_fd()).is_none() {
                discard(caller);
                return Err(Setback::NotYet(Reason::Credentials));
            }
            self.abandon(host);
            *self = Self::Accepted(host.hide(caller).ok_or(Setback::Never(Reason::Descriptors))?, ends);
        }
        let Self::Accepted(bell, ends) = *self else { return Err(Reason::NoAnswer.into()) };
        let file = receive_hello(sys::borrow(bell), ends)?;
        let met = join(bell, ends, file, host).map_err(Setback::Never)?;
        *self = Self::None;
        Ok(met)
    }

    /// Closes whatever the handshake has open.
    pub fn abandon(&mut self, host: &dyn Host) {
        if let Self::Listening(listener, _) = *self {
            // After the shutdown nobody more can call.
            let _ = net::shutdown(sys::borrow(listener), Shutdown::Read);
            while net::accept_with(sys::borrow(listener), SocketFlags::CLOEXEC).map(discard).is_ok() {}
        }
        self.forget(host);
    }

    /// Closes this process's copies, and leaves the handshake to the process that it was forked from.
    pub fn forget(&mut self, host: &dyn Host) {
        if let Self::Listening(hidden, _) | Self::Accepted(hidden, _) = std::mem::take(self) {
            host.close(hidden);
        }
    }
}

/// Closes a stranger's call. It may have sent a socket that lingers when it is closed, which would stall this thread
/// for as long as the stranger likes. So one that has sent anything is left to the kernel's collector of cycles.
fn discard(caller: OwnedFd) {
    let _ = net::shutdown(&caller, Shutdown::Both);
    if sys::queued(caller.as_fd()) > 0
        && let Ok((entrance, cycle)) = sys::unix_pair()
    {
        let _ = sys::send_descriptors(entrance.as_fd(), &[0], &[caller.as_fd(), cycle.as_fd()]);
        drop(caller);
    }
}

/// For the same reason, a bell takes no descriptors. The option needs Linux 6.16.
fn refuse_descriptors(bell: BorrowedFd<'_>, refuse: bool) {
    const SO_PASSRIGHTS: i32 = 83;
    sys::set_option(bell, libc::SOL_SOCKET, SO_PASSRIGHTS, (!refuse).into());
}

fn offer(bell: RawFd, ends: Ends, allowance: Allowance) -> Result<Met, Reason> {
    let socket = sys::borrow(bell);
    let peer = ends.admit(socket).ok_or(Reason::Credentials)?.pid;
    let (region, file) = Region::create(c"tollfree-ring", REGION_SIZE).map_err(setback)?;
    sys::send_descriptors(socket, &hello(ends.near, ends.far), &[file.as_fd()]).map_err(setback)?;
    Ok(Met { region, file: file.into(), allowance, bell, side: 0, peer })
}

fn listen(socket: BorrowedFd<'_>, name: &SocketAddrUnix) -> rustix::io::Result<()> {
    // The hello brings the memory's file.
    refuse_descriptors(socket, false);
    net::bind(socket, name).and_then(|()| net::listen(socket, 4))
}

fn receive_hello(socket: BorrowedFd<'_>, ends: Ends) -> Result<OwnedFd, Setback> {
    let mut received = [0; HELLO];
    let (length, file) = match sys::receive_descriptor(socket, &mut received) {
        Err(Errno::AGAIN) => return Err(Reason::NoAnswer.into()),
        Ok(message @ (1.., _)) => message,
        _ => return Err(Reason::PeerLeft.into()),
    };
    let expected = hello(ends.far, ends.near);
    if received[..12] != expected[..12] {
        Err(Reason::Version.into())
    } else if received[..length] != expected {
        Err(Reason::Credentials.into())
    } else {
        file.ok_or(Setback::Never(Reason::Descriptors))
    }
}

fn join(bell: RawFd, ends: Ends, file: OwnedFd, host: &dyn Host) -> Result<Met, Reason> {
    let peer = ends.admit(sys::borrow(bell)).ok_or(Reason::Credentials)?.pid;
    refuse_descriptors(sys::borrow(bell), true);
    let allowance = allowance(host)?;
    let region = Region::open(file.as_fd(), REGION_SIZE).map_err(|error| shortage(error).unwrap_or(Reason::Version))?;
    Ok(Met { region, file, allowance, bell, side: 1, peer })
}
