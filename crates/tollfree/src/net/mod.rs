//! Sockets, shaped like those of the standard library.
//!
//! A call that would wait parks the fiber instead, and fails if the fiber is cancelled or its deadline passes. A
//! socket can be used from any client or thread, and from several at once. A write to a stream may take only a part of
//! its buffer, and none raises `SIGPIPE`.
//!
//! A busy stream whose peer is on this host may [move to shared memory](set_promotion). Taking its descriptor moves it back
//! for good. Borrowing that moves it back for a thousand calls or more, so borrow it afresh for each use that reads,
//! writes or waits.

mod address;
mod mapped;
pub(crate) mod promotion;
mod socket;
mod tcp;
mod udp;
mod unix;

pub use address::ToSocketAddrs;
pub use promotion::set_promotion;
pub use tcp::{TcpListener, TcpSocket, TcpStream};
pub use udp::UdpSocket;
pub use unix::{UCred, UnixListener, UnixStream};
