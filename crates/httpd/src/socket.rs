//! What the server needs of a connection's socket, which is std's or, on a fiber, tollfree's.

use std::io;
use std::net::{Shutdown, SocketAddr};
use std::os::fd::AsFd;

/// Borrowing the descriptor demotes a promoted stream for good. These methods leave it promoted.
pub trait Socket: AsFd + Send + Sync + 'static {
    /// The local address and the remote one.
    fn addresses(&self) -> io::Result<(SocketAddr, SocketAddr)>;

    fn end_output(&self) -> io::Result<()>;
}

macro_rules! impl_socket {
    ($($stream:ty),*) => {$(
        impl Socket for $stream {
            fn addresses(&self) -> io::Result<(SocketAddr, SocketAddr)> {
                Ok((self.local_addr()?, self.peer_addr()?))
            }

            fn end_output(&self) -> io::Result<()> {
                self.shutdown(Shutdown::Write)
            }
        }
    )*};
}

impl_socket!(std::net::TcpStream, tollfree::net::TcpStream);
