//! Where a test's server listens: on loopback, or at a path.

use std::fmt;
use std::net::{Ipv4Addr, Ipv6Addr, SocketAddr, TcpListener, TcpStream};
use std::os::unix::net::UnixStream;
use std::path::PathBuf;
use std::sync::atomic::{AtomicU32, Ordering::Relaxed};

use rustix::net::{AddressFamily, SocketFlags, SocketType, bind, socket_with, sockopt};

/// A listening end. It is displayed as `IP:PORT` or the path.
#[derive(Clone, Debug)]
pub enum Address {
    /// A loopback address.
    Tcp(SocketAddr),
    /// A Unix socket.
    Unix(PathBuf),
}

impl Address {
    /// A free port on 127.0.0.1.
    pub fn ipv4() -> Self {
        Self::Tcp((Ipv4Addr::LOCALHOST, free_port()).into())
    }

    /// A free port on ::1, if the machine has that address.
    pub fn ipv6() -> Option<Self> {
        TcpListener::bind((Ipv6Addr::LOCALHOST, 0)).ok().map(|_| Self::Tcp((Ipv6Addr::LOCALHOST, free_port()).into()))
    }

    /// The port, or else the path.
    pub fn port_or_path(&self) -> String {
        match self {
            Self::Tcp(address) => address.port().to_string(),
            Self::Unix(_) => self.to_string(),
        }
    }

    /// Connects, and closes at once.
    pub fn is_listening(&self) -> bool {
        match self {
            Self::Tcp(address) => TcpStream::connect(address).is_ok(),
            Self::Unix(path) => UnixStream::connect(path).is_ok(),
        }
    }
}

impl fmt::Display for Address {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Tcp(address) => address.fmt(out),
            Self::Unix(path) => path.display().fmt(out),
        }
    }
}

/// A port that nothing listens on and that no other test of this binary gets.
///
/// The port is below the range that the kernel gives to outgoing connections, so none can take it before the server does.
pub fn free_port() -> u16 {
    static TRIED: AtomicU32 = AtomicU32::new(0);
    let start = std::process::id() % 200 * 100;
    let mut ports = (0..20_000).map(|_| (12_000 + (start + TRIED.fetch_add(1, Relaxed)) % 20_000) as u16);
    // A trial listener would linger in any child that another test forks meanwhile. A socket that is only bound
    // does not stop a server that sets SO_REUSEADDR.
    ports.find(|&port| can_bind(port)).expect("no port is free")
}

fn can_bind(port: u16) -> bool {
    let socket = socket_with(AddressFamily::INET, SocketType::STREAM, SocketFlags::CLOEXEC, None).unwrap();
    sockopt::set_socket_reuseaddr(&socket, true).unwrap();
    bind(&socket, &SocketAddr::from((Ipv4Addr::LOCALHOST, port))).is_ok()
}
