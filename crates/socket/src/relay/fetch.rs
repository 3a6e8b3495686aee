//! Fetching a substitute from a relay. The caller shows the real socket, which only a holder can.

use rustix::net::{self, SocketAddrUnix};
use tollfree_sys::clock::{self, MILLI, Nanos, SECOND};
use tollfree_sys::events::IN;
use tollfree_sys::fd::Owned;
use tollfree_sys::{Errno, Kernel, Linux, RawFd, Result, unix};

use crate::marks::RelayName;

/// How long a holder waits for the relay.
const TIMEOUT: Nanos = 10 * SECOND;
/// The relay's answers.
const GRANTED: u8 = 0;
const REFUSED: u8 = 1;

pub(super) fn address(name: RelayName) -> Result<SocketAddrUnix> {
    unix::abstract_name(format_args!("tollfree/relay/{:x}", name.number))
}

pub(super) fn substitute(name: RelayName, real: RawFd) -> Result<Owned> {
    let limit = clock::now() + TIMEOUT;
    loop {
        match call(name, real, limit) {
            // The relay has more callers than it has room for.
            Err(Errno::AGAIN | Errno::PIPE | Errno::CONNRESET) if clock::now() < limit => {
                let _ = rustix::thread::nanosleep(&clock::timespec(MILLI));
            }
            outcome => return outcome,
        }
    }
}

fn call(name: RelayName, real: RawFd, limit: Nanos) -> Result<Owned> {
    let (socket, mut answer) = (unix::socket()?, [REFUSED]);
    net::connect(&socket, &address(name)?)?;
    // Anyone can take the name of a relay that has died.
    if unix::credentials(socket.raw())?.uid != name.user {
        return Err(Errno::ACCESS);
    }
    unix::send_fds(&Linux, socket.raw(), &[0], &[real])?;
    while Linux.poll([(socket.raw(), IN)], SECOND) == [0] && clock::now() < limit {}
    let unix::Received { length, fds: [substitute, ..], .. } = unix::receive_fds(&Linux, socket.raw(), &mut answer)?;
    match (length, answer) {
        (0, _) => Err(Errno::CONNRESET),
        (_, [GRANTED]) => substitute.ok_or(Errno::MFILE),
        _ => Err(Errno::ACCESS),
    }
}

/// Answers a caller that has spoken. `find` gives the substitute of the socket with an inode.
///
/// A stranger's message stays unread, so that closing this process's copies of what it passes cannot linger.
pub(super) fn answer(caller: &Owned, find: impl FnOnce(u64) -> Option<RawFd>) -> Result<()> {
    let [shown, more, ..] = unix::receive_fds_with(&Linux, caller.raw(), &mut [0], libc::MSG_PEEK)?.fds;
    // All sockets are on one file system, so among them the inode is enough. No other file is asked anything.
    let is_socket = |it: &Owned| Linux.option::<1>(it.raw(), libc::SOL_SOCKET, libc::SO_TYPE).is_ok();
    let socket = shown.filter(|it| more.is_none() && is_socket(it));
    match socket.and_then(|socket| find(Linux.inode(socket.raw()))) {
        Some(substitute) => {
            unix::receive_fds(&Linux, caller.raw(), &mut [0])?;
            unix::send_fds(&Linux, caller.raw(), &[GRANTED], &[substitute]).map(drop)
        }
        None => Linux.send(caller.raw(), &[REFUSED]).map(drop),
    }
}
