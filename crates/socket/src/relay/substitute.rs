//! Making a socket that is as like the real one as can be.

use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::time::Duration;

use libc::{IPPROTO_TCP, SOL_SOCKET};
use rustix::fs::{fcntl_getfl, fcntl_setfl};
use rustix::io::{Errno, Result};
use rustix::net::{self, SocketType, sockopt};
use rustix::process::{Gid, Uid, getegid, geteuid};
use rustix::thread::{set_thread_groups, set_thread_res_gid, set_thread_res_uid};

use crate::features::SO_PASSPIDFD;
use crate::sys;

/// The options that a substitute takes over.
const KEPT: [(i32, i32); 14] = [
    (SOL_SOCKET, libc::SO_RCVTIMEO),
    (SOL_SOCKET, libc::SO_SNDTIMEO),
    (SOL_SOCKET, libc::SO_OOBINLINE),
    (SOL_SOCKET, libc::SO_LINGER),
    (SOL_SOCKET, libc::SO_KEEPALIVE),
    (SOL_SOCKET, libc::SO_REUSEADDR),
    (SOL_SOCKET, libc::SO_PASSCRED),
    (IPPROTO_TCP, libc::TCP_INQ),
    (IPPROTO_TCP, libc::TCP_NODELAY),
    (IPPROTO_TCP, libc::TCP_CORK),
    (IPPROTO_TCP, libc::TCP_KEEPIDLE),
    (IPPROTO_TCP, libc::TCP_KEEPINTVL),
    (IPPROTO_TCP, libc::TCP_KEEPCNT),
    (IPPROTO_TCP, libc::TCP_USER_TIMEOUT),
];

/// Whether a Unix substitute can give the peer's user and group to `SO_PEERCRED`. It must never give this process's
/// instead, or a server would take the peer for itself.
pub fn can_show_credentials(real: BorrowedFd<'_>) -> bool {
    geteuid().is_root() || sys::credentials(real).is_ok_and(is_own)
}

fn is_own(peer: sys::Credentials) -> bool {
    (peer.uid, peer.gid) == (geteuid().as_raw(), getegid().as_raw())
}

/// A connected pair: the holders' end, and the relay's. The real socket is left as it is.
pub fn make(real: BorrowedFd<'_>, tcp: bool) -> Result<(OwnedFd, OwnedFd)> {
    let (substitute, inner) = if tcp { tcp_pair(real)? } else { unix_pair(sys::credentials(real)?)? };
    fcntl_setfl(&substitute, fcntl_getfl(real)?)?;
    KEPT.iter().for_each(|&(level, name)| sys::copy_option(real, substitute.as_fd(), level, name));
    if !tcp {
        // It decides how much a Unix writer can send unread. The kernel doubles what it is given.
        sockopt::set_socket_send_buffer_size(&substitute, sockopt::socket_send_buffer_size(real)? / 2)?;
    }
    Ok((substitute, inner))
}

/// Sets the relay's two sockets up for copying.
pub fn take_over(real: BorrowedFd<'_>, substitute: BorrowedFd<'_>, inner: BorrowedFd<'_>, tcp: bool) -> Result<()> {
    sys::move_owner(real, substitute);
    for socket in [real, inner] {
        sockopt::set_socket_oobinline(socket, true)?;
        if tcp {
            // Until the pump has passed the end of the stream on, the relay's death is a reset.
            sockopt::set_socket_linger(socket, Some(Duration::ZERO))?;
            sockopt::set_tcp_nodelay(socket, true).and_then(|()| sockopt::set_tcp_cork(socket, false))?;
        } else {
            // The pump passes each sender's credentials on. It cannot pass the other two kinds.
            sockopt::set_socket_passcred(socket, true)?;
            [libc::SO_PASSSEC, SO_PASSPIDFD].into_iter().for_each(|name| sys::set_option(socket, SOL_SOCKET, name, 0));
        }
    }
    Ok(())
}

fn unix_pair(peer: sys::Credentials) -> Result<(OwnedFd, OwnedFd)> {
    if is_own(peer) {
        return sys::unix_pair();
    }
    let own = geteuid();
    set_thread_groups(&[])?;
    set_thread_res_gid(None, Gid::from_raw(peer.gid), None)?;
    set_thread_res_uid(None, Uid::from_raw(peer.uid), None)?;
    let pair = sys::unix_pair();
    set_thread_res_uid(None, own, None).and(pair)
}

fn tcp_pair(real: BorrowedFd<'_>) -> Result<(OwnedFd, OwnedFd)> {
    let mut address = std::net::SocketAddr::try_from(net::getsockname(real)?)?;
    address.set_port(0);
    let socket = || net::socket(sockopt::socket_domain(real)?, SocketType::STREAM, None);
    let (listener, substitute) = (socket()?, socket()?);
    net::bind(&listener, &address)?;
    net::listen(&listener, 1)?;
    net::connect(&substitute, &net::getsockname(&listener)?)?;
    let (inner, caller) = net::acceptfrom(&listener)?;
    // Anyone could have connected first.
    if caller == Some(net::getsockname(&substitute)?) { Ok((substitute, inner)) } else { Err(Errno::ACCESS) }
}
