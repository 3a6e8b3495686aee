//! Fetching a substitute from a relay. The caller shows the real socket, which only a holder can.

use rustix::net::{self, SocketAddrUnix};
use tollfree_sys::clock::{self, Nanos, SECOND};
use tollfree_sys::events::IN;
use tollfree_sys::fd::Owned;
use tollfree_sys::{Errno, Kernel, Linux, RawFd, Result, unix};

use crate::marks::RelayName;

/// How long a holder waits for the relay.
const TIMEOUT: Nanos = 10 * SECOND;

pub(super) fn address(name: RelayName) -> Result<SocketAddrUnix> {
    unix::abstract_name(format_args!("tollfree/relay/{:x}", name.number))
}

pub(super) fn substitute(name: RelayName, real: RawFd) -> Result<Owned> {
    let (socket, limit) = (unix::socket()?, clock::now() + TIMEOUT);
    net::connect(&socket, &address(name)?)?;
    // Anyone can take the name of a relay that has died.
    if unix::credentials(socket.raw())?.uid != name.user {
        return Err(Errno::CONNRESET);
    }
    unix::send_fds(&Linux, socket.raw(), &[0], &[real])?;
    while Linux.poll([(socket.raw(), IN)], SECOND) == [0] && clock::now() < limit {}
    let unix::Received { length, fds: [substitute, ..], .. } = unix::receive_fds(&Linux, socket.raw(), &mut [0])?;
    if length == 0 { Err(Errno::CONNRESET) } else { substitute.ok_or(Errno::MFILE) }
}

/// Answers a caller that has spoken. `find` gives the substitute of the socket with an inode.
pub(super) fn answer(caller: &Owned, find: impl FnOnce(u64) -> Option<RawFd>) -> Result<()> {
    let [shown, ..] = unix::receive_fds(&Linux, caller.raw(), &mut [0])?.fds;
    // All sockets are on one file system, so among them the inode is enough. No other file is asked anything.
    let socket = shown.filter(|it| Linux.option::<1>(it.raw(), libc::SOL_SOCKET, libc::SO_TYPE).is_ok());
    let substitute = socket.and_then(|socket| find(Linux.inode(socket.raw()))).ok_or(Errno::ACCESS)?;
    unix::send_fds(&Linux, caller.raw(), &[0], &[substitute]).map(drop)
}
