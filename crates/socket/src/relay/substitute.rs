//! Making a socket that is as like the real one as can be.

#![allow(unsafe_code)] // rustix has no form of the commands that choose who gets a file's signals.

use libc::{IPPROTO_TCP, SOL_SOCKET};
use rustix::fd::{AsRawFd, BorrowedFd};
use rustix::fs::{fcntl_getfl, fcntl_setfl};
use rustix::net::{self, SocketType, sockopt};
use rustix::process::{Gid, Uid, getegid, geteuid};
use rustix::thread::{set_thread_groups, set_thread_res_gid, set_thread_res_uid};
use tollfree_sys::arch::syscall;
use tollfree_sys::fd::Owned;
use tollfree_sys::{Errno, Kernel, Linux, RawFd, Result, unix};

use crate::kind::Kind;
use crate::options::SO_PASSPIDFD;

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
pub fn can_show_credentials(real: RawFd) -> bool {
    geteuid().is_root() || unix::credentials(real).is_ok_and(is_own)
}

fn is_own(peer: unix::Credentials) -> bool {
    (peer.uid, peer.gid) == (geteuid().as_raw(), getegid().as_raw())
}

/// A connected pair: the holders' end, and the relay's. The real socket is left as it is.
pub fn make(real: BorrowedFd<'_>, kind: Kind) -> Result<(Owned, Owned)> {
    let (substitute, inner) =
        if kind == Kind::Tcp { tcp_pair(real)? } else { unix_pair(unix::credentials(real.as_raw_fd())?)? };
    fcntl_setfl(&substitute, fcntl_getfl(real)?)?;
    for (level, name) in KEPT {
        // None is longer than four integers. A kernel that is given more than it needs ignores the rest.
        let _ = Linux
            .option::<4>(real.as_raw_fd(), level, name)
            .map(|value| Linux.set_option(substitute.raw(), level, name, &value));
    }
    if kind == Kind::Unix {
        // It decides how much a Unix writer can send unread. The kernel doubles what it is given.
        sockopt::set_socket_send_buffer_size(&substitute, sockopt::socket_send_buffer_size(real)? / 2)?;
    }
    Ok((substitute, inner))
}

/// Sets the relay's two sockets up for copying.
pub fn take_over(real: BorrowedFd<'_>, substitute: BorrowedFd<'_>, inner: BorrowedFd<'_>, kind: Kind) -> Result<()> {
    move_owner(real.as_raw_fd(), substitute.as_raw_fd());
    for socket in [real, inner] {
        sockopt::set_socket_oobinline(socket, true)?;
        if kind == Kind::Tcp {
            // Until the pump has passed the end of the stream on, the relay's death is a reset.
            Linux.set_reset_on_close(socket.as_raw_fd(), true)?;
            sockopt::set_tcp_nodelay(socket, true).and_then(|()| sockopt::set_tcp_cork(socket, false))?;
        } else {
            // The pump passes each sender's credentials on. It cannot pass the other two kinds.
            sockopt::set_socket_passcred(socket, true)?;
            [libc::SO_PASSSEC, SO_PASSPIDFD]
                .into_iter()
                .for_each(|name| _ = Linux.set_option(socket.as_raw_fd(), SOL_SOCKET, name, &[0]));
        }
    }
    Ok(())
}

fn unix_pair(peer: unix::Credentials) -> Result<(Owned, Owned)> {
    if is_own(peer) {
        return unix::pair();
    }
    let own = geteuid();
    set_thread_groups(&[])?;
    set_thread_res_gid(None, Gid::from_raw(peer.gid), None)?;
    set_thread_res_uid(None, Uid::from_raw(peer.uid), None)?;
    let pair = unix::pair();
    set_thread_res_uid(None, own, None).and(pair)
}

fn tcp_pair(real: BorrowedFd<'_>) -> Result<(Owned, Owned)> {
    let mut address = core::net::SocketAddr::try_from(net::getsockname(real)?)?;
    address.set_port(0);
    let socket = || net::socket(sockopt::socket_domain(real)?, SocketType::STREAM, None).map(Owned::from);
    let (listener, substitute) = (socket()?, socket()?);
    net::bind(&listener, &address)?;
    net::listen(&listener, 1)?;
    net::connect(&substitute, &net::getsockname(&listener)?)?;
    let (inner, caller) = net::acceptfrom(&listener).map(|(inner, caller)| (Owned::from(inner), caller))?;
    // Anyone could have connected first.
    if caller == Some(net::getsockname(&substitute)?) { Ok((substitute, inner)) } else { Err(Errno::ACCESS) }
}

/// Moves the choice of who gets `SIGIO` and `SIGURG`, and as which signal, from one file to another.
fn move_owner(from: RawFd, to: RawFd) {
    const F_SETSIG: usize = 10;
    const F_GETSIG: usize = 11;
    const F_SETOWN_EX: usize = 15;
    const F_GETOWN_EX: usize = 16;
    let mut owner = [0i32; 2];
    // SAFETY: the two commands that take a pointer write and read two integers.
    let control = |fd, command, argument| unsafe { syscall(libc::SYS_fcntl, [fd as usize, command, argument]) };
    let _ = control(from, F_GETSIG, 0).and_then(|signal| control(to, F_SETSIG, signal));
    let owner = &raw mut owner as usize;
    let _ = control(from, F_GETOWN_EX, owner).and_then(|_| control(to, F_SETOWN_EX, owner));
    let _ = control(from, libc::F_SETOWN as usize, 0);
}
