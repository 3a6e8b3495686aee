//! Making a socket that is as like the real one as can be.

#![allow(unsafe_code)] // rustix has no form of the commands that choose who gets a file's signals.

use core::net::{Ipv4Addr, SocketAddr};

use libc::{IPPROTO_TCP, SOL_SOCKET};
use rustix::fd::{AsRawFd, BorrowedFd};
use rustix::fs::{fcntl_getfl, fcntl_setfl};
use rustix::net::{self, AddressFamily, SocketType, sockopt};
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

fn is_own(peer: unix::Credentials) -> bool {
    (peer.uid, peer.gid) == (geteuid().as_raw(), getegid().as_raw())
}

/// A connected pair, the holders' end and the relay's, and its kind. The real socket is left as it is. It may change this
/// thread's groups, so it is for a process of its own.
///
/// A Unix substitute must show the peer's user, or a server would take the peer for itself. Without the privilege for
/// that it is a TCP socket, which shows nobody. Where no TCP connection can be made, it is a Unix socket.
pub fn make(real: BorrowedFd<'_>, kind: Kind, peer_user: u32) -> Result<(Owned, Owned, Kind)> {
    const NO_GROUP: u32 = 65534;
    let tcp = || tcp_pair(real).map(|pair| (pair, Kind::Tcp));
    let unix = |peer| unix_pair(peer).map(|pair| (pair, Kind::Unix));
    let gid = if peer_user == geteuid().as_raw() { getegid().as_raw() } else { NO_GROUP };
    let (pair, kind) = match kind {
        Kind::Unix => unix::credentials(real.as_raw_fd()).and_then(unix).or_else(|_| tcp()),
        Kind::Tcp => tcp().or_else(|_| unix(unix::Credentials { pid: 0, uid: peer_user, gid })),
    }?;
    imitate(real, pair, kind).map(|(substitute, inner)| (substitute, inner, kind))
}

/// Like [`make`], within the program, and only if the substitute can be of the same kind.
pub fn make_plain(real: BorrowedFd<'_>, kind: Kind) -> Result<(Owned, Owned)> {
    match kind {
        Kind::Tcp => imitate(real, tcp_pair(real)?, kind),
        Kind::Unix if is_own(unix::credentials(real.as_raw_fd())?) => imitate(real, unix::pair()?, kind),
        Kind::Unix => Err(Errno::PERM),
    }
}

fn imitate(real: BorrowedFd<'_>, (substitute, inner): (Owned, Owned), kind: Kind) -> Result<(Owned, Owned)> {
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
pub fn take_over(real: BorrowedFd<'_>, substitute: BorrowedFd<'_>, inner: BorrowedFd<'_>) -> Result<()> {
    move_owner(real.as_raw_fd(), substitute.as_raw_fd());
    for socket in [real, inner] {
        sockopt::set_socket_oobinline(socket, true)?;
        if sockopt::socket_domain(socket)? != AddressFamily::UNIX {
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
    let (user, group) = (geteuid(), getegid());
    let pair = set_thread_groups(&[])
        .and_then(|()| set_thread_res_gid(None, Gid::from_raw(peer.gid), None))
        .and_then(|()| set_thread_res_uid(None, Uid::from_raw(peer.uid), None))
        .and_then(|()| unix::pair());
    set_thread_res_uid(None, user, None).and(set_thread_res_gid(None, group, None)).and(pair)
}

fn tcp_pair(real: BorrowedFd<'_>) -> Result<(Owned, Owned)> {
    let mut address = SocketAddr::try_from(net::getsockname(real)?).unwrap_or((Ipv4Addr::LOCALHOST, 0).into());
    address.set_port(0);
    let family = if address.is_ipv4() { AddressFamily::INET } else { AddressFamily::INET6 };
    let socket = || net::socket_with(family, SocketType::STREAM, net::SocketFlags::CLOEXEC, None).map(Owned::from);
    let (listener, substitute) = (socket()?, socket()?);
    net::bind(&listener, &address)?;
    net::listen(&listener, 1)?;
    net::connect(&substitute, &net::getsockname(&listener)?)?;
    let (inner, caller) = net::acceptfrom_with(&listener, net::SocketFlags::CLOEXEC)
        .map(|(inner, caller)| (Owned::from(inner), caller))?;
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
