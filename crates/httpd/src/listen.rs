//! Listening sockets.

use std::io;
use std::net::{SocketAddr, TcpListener};

use socket2::{Domain, Socket, Type};

/// The most that may wait unsent in a socket. With no such bound, the send buffer grows to megabytes and reports room
/// only when a third of it is free, so a slow but steady reader looks stalled.
const MAX_UNSENT: u32 = 128 << 10;

/// Makes `count` listeners on one address, over which the kernel spreads the connections.
pub fn bind(mut address: SocketAddr, count: usize) -> io::Result<Vec<TcpListener>> {
    let listener = |index| {
        let socket = Socket::new(Domain::for_address(address), Type::STREAM, None)?;
        // Accepted sockets inherit these two.
        socket.set_tcp_nodelay(true)?;
        socket.set_tcp_notsent_lowat(MAX_UNSENT)?;
        socket.set_reuse_address(true)?;
        // The first offers to share only once it is bound, so that it fails if another server has the port.
        socket.set_reuse_port(index > 0)?;
        socket.bind(&address.into())?;
        socket.set_reuse_port(count > 1)?;
        // The kernel lowers this to `net.core.somaxconn`.
        socket.listen(i32::MAX)?;
        let listener = TcpListener::from(socket);
        address = listener.local_addr()?;
        Ok(listener)
    };
    (0..count).map(listener).collect()
}
