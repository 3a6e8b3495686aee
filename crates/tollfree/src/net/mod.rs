//! Sockets, shaped like those of the standard library.
//!
//! A call that would wait parks the fiber instead, and fails if the fiber is cancelled or its deadline passes. A
//! socket can be used from any client or thread, and from several at once. A write to a stream may take only a part of
//! its buffer, and none raises `SIGPIPE`.

mod address;
mod socket;
mod tcp;
mod udp;
mod unix;

pub use address::ToSocketAddrs;
pub use tcp::{TcpListener, TcpStream};
pub use udp::UdpSocket;
pub use unix::{UnixListener, UnixStream};
