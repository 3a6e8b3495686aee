//! Unix stream sockets.

use std::io;
use std::net::Shutdown;
use std::os::fd::{AsFd, AsRawFd, BorrowedFd, OwnedFd};
use std::os::linux::net::SocketAddrExt;
use std::os::unix::net::{self, SocketAddr};
use std::path::Path;

use rustix::io::Errno;
use rustix::net::{AddressFamily, SocketAddrAny, SocketAddrUnix, SocketFlags, SocketType, sockopt};
use tollfree_runtime::io::{self as calls, Control, MAX_FDS};
use tollfree_socket::Role;
use tollfree_sys::unix::{Credentials, credentials};

use super::mapped::Mapped;
use super::socket::{Timeouts, listener, socket, stream};
use crate::descriptor::forward;

/// A Unix socket that accepts connections.
pub struct UnixListener {
    std: net::UnixListener,
}

/// A Unix stream connection.
pub struct UnixStream {
    std: Mapped<net::UnixStream>,
    timeouts: Timeouts,
}

/// The identity of a Unix socket's peer.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct UCred {
    /// Its effective user id.
    pub uid: u32,
    /// Its effective group id.
    pub gid: u32,
    /// Its process id, if it has one in this namespace.
    pub pid: Option<u32>,
}

listener!(UnixListener, net::UnixListener, UnixStream);
socket!(UnixStream, net::UnixStream);
stream!(UnixStream);

impl UnixListener {
    /// Listens on a new socket file.
    pub fn bind(path: impl AsRef<Path>) -> io::Result<Self> {
        net::UnixListener::bind(path).map(Self::from)
    }

    /// Listens on an address, which may be abstract.
    pub fn bind_addr(address: &SocketAddr) -> io::Result<Self> {
        net::UnixListener::bind_addr(address).map(Self::from)
    }

    fn welcome((socket, _): (OwnedFd, Option<SocketAddrAny>)) -> io::Result<(UnixStream, SocketAddr)> {
        let stream = UnixStream::new(Mapped::fresh(socket.into(), Role::Server));
        let peer = stream.peer_addr()?;
        Ok((stream, peer))
    }

    forward! { std:
        /// The address that it listens on.
        fn local_addr() -> SocketAddr;
    }
}

impl UnixStream {
    /// Connects to a socket file.
    pub fn connect(path: impl AsRef<Path>) -> io::Result<Self> {
        Self::connect_addr(&SocketAddr::from_pathname(path)?)
    }

    /// Connects to an address, which may be abstract.
    pub fn connect_addr(address: &SocketAddr) -> io::Result<Self> {
        let address = match (address.as_pathname(), address.as_abstract_name()) {
            (Some(path), _) => SocketAddrUnix::new(path)?,
            (_, Some(name)) => SocketAddrUnix::new_abstract_name(name)?,
            _ => return Err(Errno::INVAL.into()),
        };
        tollfree_fiber::interrupted()?;
        let flags = SocketFlags::CLOEXEC | SocketFlags::NONBLOCK;
        let socket = rustix::net::socket_with(AddressFamily::UNIX, SocketType::STREAM, flags, None)?;
        // It connects at once or not at all, and no event says that a full backlog has room again.
        calls::retry(|| rustix::net::connect(&socket, &address))?;
        rustix::io::ioctl_fionbio(&socket, false)?;
        Ok(Self::new(Mapped::fresh(socket.into(), Role::Client)))
    }

    /// Two sockets that are connected to each other.
    pub fn pair() -> io::Result<(Self, Self)> {
        let pair = rustix::net::socketpair(AddressFamily::UNIX, SocketType::STREAM, SocketFlags::CLOEXEC, None)?;
        Ok(<[_; 2]>::from(pair).map(|socket| Self::new(Mapped::fresh(socket.into(), Role::Client))).into())
    }

    /// Who the peer was when the connection was made.
    pub fn peer_cred(&self) -> io::Result<UCred> {
        let Credentials { pid, uid, gid } = credentials(self.std.fd().as_raw_fd())?;
        Ok(UCred { uid, gid, pid: (pid != 0).then_some(pid) })
    }

    /// Writes, and passes copies of these descriptors with the first byte. Like any write, it may take only a part.
    ///
    /// A stream that is passed stays in the kernel for good. This one stays promoted.
    ///
    /// # Errors
    ///
    /// `InvalidInput` if there are no bytes, or more than 253 descriptors.
    pub fn write_with_fds(&self, bytes: &[u8], fds: &[BorrowedFd<'_>]) -> io::Result<usize> {
        if bytes.is_empty() || fds.len() > MAX_FDS {
            let problem = format!("a message takes at least one byte and at most {MAX_FDS} descriptors");
            return Err(io::Error::new(io::ErrorKind::InvalidInput, problem));
        }
        for &socket in fds.iter().filter(|fd| sockopt::socket_type(fd).is_ok()) {
            tollfree_runtime::redirect::take_over(socket);
            // Closing a copy is how a stream that has lent its descriptor learns that there are others.
            drop(socket.try_clone_to_owned()?);
        }
        let until = self.timeouts.write();
        self.std
            .write_through_kernel(|| calls::send_with_control(self.std.fd(), bytes, &mut Control::passing(fds), until))
    }

    /// Reads, and also returns the descriptors that came with those bytes. They are close-on-exec. A plain read drops them.
    ///
    /// # Errors
    ///
    /// `QuotaExceeded` if the process has too many descriptors to take them all. The bytes have been read.
    pub fn read_with_fds(&self, buffer: &mut [u8]) -> io::Result<(usize, Vec<OwnedFd>)> {
        self.std.read_with_fds(buffer, self.timeouts.read())
    }

    forward! { std:
        /// The address of this end.
        fn local_addr() -> SocketAddr;
        /// The address of the other end.
        fn peer_addr() -> SocketAddr;
        /// Ends reading, writing or both, and wakes those who wait to do so.
        fn shutdown(how: Shutdown) -> ();
    }
}
