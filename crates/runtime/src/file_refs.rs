//! Which calls must not wait in an io_uring, so that a dead process's ports and file locks are free once it has been
//! waited for.
//!
//! A request in an io_uring holds a reference to its open file. The kernel ends such requests from a work queue, some
//! milliseconds after the process has gone, and until then the file keeps its address, its `flock` and its OFD locks.
//! An epoll set holds no reference, and a worker thread is gone before `wait` returns. So:
//!
//! | file | its calls |
//! |---|---|
//! | a listener, or a datagram socket | are tried once in the batch, and wait in the client's epoll set |
//! | a file that has a lock | go to a worker |
//! | a connected stream socket | stay in the io_uring: TCP keeps a closed connection's port for longer anyway |
//! | any other | stay in the io_uring |

use std::os::fd::{AsRawFd, BorrowedFd};

use rustix::fs::{Mode, OFlags, fstatfs, open};
use rustix::net::{SocketType, getpeername, sockopt};
use tollfree_sys::fd::Owned;

/// The file systems of pipes, of sockets, and of event counters and the like.
const NAMELESS: [i64; 3] = [0x5049_5045, 0x534f_434b, 0x0904_1934];

/// Whether another process can open this file by a name, and so could wait for its lock.
pub fn has_name(fd: BorrowedFd<'_>) -> bool {
    fstatfs(fd).is_ok_and(|system| !NAMELESS.contains(&system.f_type))
}

/// Whether this open file has a lock. Where `/proc` cannot say, it may have.
pub fn is_locked(fd: BorrowedFd<'_>) -> bool {
    // Locks follow four short lines.
    let mut text = [0; 256];
    let path = format!("/proc/thread-self/fdinfo/{}", fd.as_raw_fd());
    // libc's `close` may be wrapped, and would then send the batch early.
    let info = open(path, OFlags::CLOEXEC, Mode::empty()).map(Owned::from);
    info.and_then(|info| rustix::io::read(&info, &mut text))
        .map_or(true, |length| text[..length].windows(6).any(|word| word == b"\nlock:"))
}

/// Whether a descriptor of unknown kind holds an address or a lock that a successor may want.
pub fn is_exclusive(fd: BorrowedFd<'_>) -> bool {
    match sockopt::socket_type(fd) {
        Ok(SocketType::STREAM) => getpeername(fd).is_err(),
        Ok(_) => true,
        Err(_) => has_name(fd) && is_locked(fd),
    }
}
