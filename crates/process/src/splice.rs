//! `sendfile` and `splice`.

use core::ffi::c_uint;

use libc::off_t;
use rustix::fs::{SeekFrom, seek, tell};
use tollfree_observe::Reason;
use tollfree_socket::buffers::{FileRange, MOST_BYTES, Pipe};
use tollfree_socket::kind::Kind;
use tollfree_socket::{recv, send};
use tollfree_sys::clock::NEVER;
use tollfree_sys::{Errno, Kernel, Linux, RawFd, Result, events, fd, probe};

use crate::frontend::{self, Class, Frontend};
use crate::io::{Direct, serve, use_connection};
use crate::{handover, table, thread};

/// `sendfile`. `kernel` is the same call with another socket, offset and size.
pub unsafe fn sendfile<F: Frontend>(
    to: RawFd,
    from: RawFd,
    offset: *mut off_t,
    size: usize,
    kernel: impl Fn(RawFd, *mut off_t, usize) -> Result<usize>,
) -> Result<usize> {
    let (direct, is_from_file) = (|| kernel(to, offset, size), !table::contains(from));
    handover::one(from, Reason::Feature)?;
    // SAFETY: the program lends the file and the offset.
    serve::<F>(to, &direct, |call| unsafe {
        let has_rings = is_from_file && size > 0 && {
            use_connection(to, |connection| {
                connection.before_sendfile();
                connection.has_rings()
            }) == Some(true)
        };
        let start = match offset.is_null() {
            _ if !has_rings || from < 0 => None,
            true => tell(fd::borrow(from)).ok(),
            false => probe::is_writable(offset, 1).then(|| u64::try_from(*offset).ok()).flatten(),
        };
        // The kernel refuses many a file that can be read, such as those in `/proc`. They have no size.
        let is_stored = |&start: &u64| Linux.stat(from).is_ok_and(|status| status.st_size as u64 > start);
        let Some(start) = start.filter(|start| start.saturating_add(size as u64) <= i64::MAX as u64).filter(is_stored)
        else {
            return send::send_through_kernel(call, 0, direct);
        };
        let range = FileRange { file: from, offset: start as usize, size: size.min(MOST_BYTES) };
        let rest = |socket: &dyn Fn() -> RawFd, done, _| {
            kernel(socket(), &mut ((range.offset + done) as off_t), range.size - done)
        };
        let sent = send::send(call, &range, 0, direct, rest)?;
        match offset.as_mut() {
            Some(offset) => *offset = (range.offset + sent) as off_t,
            None => _ = seek(fd::borrow(from), SeekFrom::Start((range.offset + sent) as u64)),
        }
        Ok(sent)
    })
}

/// `splice`, which is told whether the program gave either offset.
pub unsafe fn splice<F: Frontend>(
    from: RawFd,
    to: RawFd,
    has_offset: bool,
    size: usize,
    flags: c_uint,
    direct: impl Direct,
) -> Result<usize> {
    let is_pipe = || Linux.stat(to).is_ok_and(|status| status.st_mode & libc::S_IFMT == libc::S_IFIFO);
    // The kernel answers the last three before it reads.
    if table::contains(to) || !table::contains(from) || size == 0 || has_offset || !is_pipe() {
        let more = if flags & libc::SPLICE_F_MORE != 0 { libc::MSG_MORE } else { 0 };
        return serve::<F>(to, &direct, |call| send::send_through_kernel(call, more, &direct));
    }
    thread::current().invalidate_poll_cache();
    F::cooperate(from, 0)?;
    serve::<F>(from, &direct, |call| {
        let mut read_flags = 0;
        if let Some(kind) =
            use_connection(from, |connection| connection.has_rings().then(|| connection.kind())).flatten()
        {
            let mode = Linux.status_flags(to)?;
            if mode & libc::O_ACCMODE == libc::O_RDONLY {
                return Err(Errno::BADF);
            }
            let blocks = flags & libc::SPLICE_F_NONBLOCK == 0 && mode & libc::O_NONBLOCK == 0;
            let (room, deadline) = (&mut [events::entry(to, events::OUT)], if blocks { NEVER } else { 0 });
            if frontend::sleep::<F>(Some(Class::Sockets), room, deadline, None)? == 0 {
                return Err(Errno::AGAIN);
            }
            // A non-blocking pipe makes the read of a Unix socket non-blocking too, but not that of a TCP socket.
            if !blocks && kind == Kind::Unix {
                read_flags = libc::MSG_DONTWAIT;
            }
        }
        // SAFETY: the program lends the pipe.
        recv::recv(call, &mut Pipe { pipe: unsafe { fd::borrow(to) }, size }, read_flags, &direct).result()
    })
}
