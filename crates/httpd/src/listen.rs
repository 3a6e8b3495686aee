//! Listening sockets.

use std::io;
use std::net::{SocketAddr, TcpListener};

use rustix::net::{self, AddressFamily, SocketFlags, SocketType, sockopt};

/// Makes `count` listeners on one address, over which the kernel spreads the connections.
pub fn bind(mut address: SocketAddr, count: usize) -> io::Result<Vec<TcpListener>> {
    let family = if address.is_ipv4() { AddressFamily::INET } else { AddressFamily::INET6 };
    let listener = |index| {
        let socket = net::socket_with(family, SocketType::STREAM, SocketFlags::CLOEXEC, None)?;
        sockopt::set_socket_reuseaddr(&socket, true)?;
        // Accepted sockets inherit this.
        sockopt::set_tcp_nodelay(&socket, true)?;
        // The first offers to share only once it is bound, so that it fails if another server has the port.
        sockopt::set_socket_reuseport(&socket, index > 0)?;
        net::bind(&socket, &address)?;
        sockopt::set_socket_reuseport(&socket, count > 1)?;
        // The kernel lowers this to `net.core.somaxconn`.
        net::listen(&socket, i32::MAX)?;
        let listener = TcpListener::from(socket);
        address = listener.local_addr()?;
        Ok(listener)
    };
    (0..count).map(listener).collect()
}
