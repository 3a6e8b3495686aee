//! Where a server listens: always on this host.

use std::net::{Ipv4Addr, TcpListener, TcpStream};
use std::os::unix::net::{UnixListener, UnixStream};
use std::{fs::File, io, os::fd::OwnedFd, path::PathBuf, time::Duration};

use rustix::net::sockopt::{Timeout, set_socket_timeout};
use serde::{Deserialize, Serialize};

use crate::harness::{Setup, Side};

#[derive(Clone, Serialize, Deserialize)]
pub enum Endpoint {
    Loopback(u16),
    Unix(PathBuf),
}

impl Endpoint {
    /// An unused endpoint of the kind that `side` calls for.
    pub fn unused(setup: &Setup, side: Side) -> io::Result<Self> {
        if side != Side::Unix {
            return Self::unused_port().map(Self::Loopback);
        }
        let path = setup.scratch.path().join("socket");
        if path.exists() {
            std::fs::remove_file(&path)?;
        }
        Ok(Self::Unix(path))
    }

    pub fn unused_port() -> io::Result<u16> {
        Ok(TcpListener::bind((Ipv4Addr::LOCALHOST, 0))?.local_addr()?.port())
    }

    /// The port, or else the path.
    pub fn port_or_path(&self) -> String {
        match self {
            Self::Loopback(port) => port.to_string(),
            Self::Unix(path) => path.display().to_string(),
        }
    }

    pub fn connect(&self) -> io::Result<File> {
        match self {
            Self::Loopback(port) => tcp(TcpStream::connect((Ipv4Addr::LOCALHOST, *port))?),
            Self::Unix(path) => Ok(file(UnixStream::connect(path)?)),
        }
    }

    /// For the harness itself, which must not hang with a server: a read gives up after ten seconds.
    pub fn connect_with_timeout(&self) -> io::Result<File> {
        let connection = self.connect()?;
        set_socket_timeout(&connection, Timeout::Recv, Some(Duration::from_secs(10)))?;
        Ok(connection)
    }

    pub fn listen(&self) -> io::Result<Listener> {
        // std's backlog of 128 overflows when thousands connect, at a second for each retry.
        Ok(match self {
            Self::Loopback(port) => {
                let listener = TcpListener::bind((Ipv4Addr::LOCALHOST, *port))?;
                rustix::net::listen(&listener, libc::SOMAXCONN)?;
                Listener::Tcp(listener)
            }
            Self::Unix(path) => Listener::Unix(UnixListener::bind(path)?),
        })
    }
}

pub enum Listener {
    Tcp(TcpListener),
    Unix(UnixListener),
}

impl Listener {
    pub fn accept(&self) -> io::Result<File> {
        match self {
            Self::Tcp(listener) => tcp(listener.accept()?.0),
            Self::Unix(listener) => Ok(file(listener.accept()?.0)),
        }
    }
}

impl std::os::fd::AsRawFd for Listener {
    fn as_raw_fd(&self) -> i32 {
        match self {
            Self::Tcp(listener) => listener.as_raw_fd(),
            Self::Unix(listener) => listener.as_raw_fd(),
        }
    }
}

fn tcp(stream: TcpStream) -> io::Result<File> {
    stream.set_nodelay(true)?;
    Ok(file(stream))
}

/// A `File` calls `read` and `write`, where std's sockets call `recv` and `send`.
fn file(socket: impl Into<OwnedFd>) -> File {
    socket.into().into()
}
