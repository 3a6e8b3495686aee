//! Fetching the substitute from a relay, by a name and a secret that only the connection's holders know.

use rustix::io::retry_on_intr;
use rustix::net::{self, SocketAddrUnix};
use rustix::process::geteuid;
use rustix::rand::{GetRandomFlags, getrandom};
use tollfree_sys::clock::{self, Nanos, SECOND};
use tollfree_sys::events::IN;
use tollfree_sys::fd::Owned;
use tollfree_sys::{Errno, Kernel, Linux, RawFd, Result, unix};

use crate::state::RelayKey;

/// How long the relay and a holder wait for each other.
pub const FETCH_TIMEOUT: Nanos = 10 * SECOND;

impl RelayKey {
    pub(super) fn new(real: RawFd) -> Result<Self> {
        let (mut name, mut secret) = ([0; 8], [0; 16]);
        retry_on_intr(|| getrandom(&mut name, GetRandomFlags::empty()))?;
        retry_on_intr(|| getrandom(&mut secret, GetRandomFlags::empty()))?;
        Ok(Self {
            name: u64::from_ne_bytes(name),
            secret,
            user: geteuid().as_raw(),
            peer: unix::credentials(real)?.pid,
        })
    }

    pub(super) fn address(&self) -> Result<SocketAddrUnix> {
        unix::abstract_name(format_args!("tollfree/relay/{:x}", self.name))
    }

    pub(super) fn fetch_substitute(&self) -> Result<Owned> {
        let (socket, limit) = (unix::socket()?, clock::now() + FETCH_TIMEOUT);
        net::connect(&socket, &self.address()?)?;
        if unix::credentials(socket.raw())?.uid != self.user {
            return Err(Errno::CONNRESET);
        }
        Linux.send(socket.raw(), &self.secret)?;
        while Linux.poll([(socket.raw(), IN)], SECOND) == [0] && clock::now() < limit {}
        let unix::Received { length, fds: [substitute, ..], .. } = unix::receive_fds(&Linux, socket.raw(), &mut [0])?;
        if length == 0 { Err(Errno::CONNRESET) } else { substitute.ok_or(Errno::MFILE) }
    }
}
