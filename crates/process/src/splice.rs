//! `sendfile` and `splice`.

use core::ffi::c_uint;
use core::ptr::null_mut;

use libc::{MSG_DONTWAIT, MSG_PEEK, off_t};
use rustix::fs::{SeekFrom, seek, tell};
use tollfree_observe::Reason;
use tollfree_shm::window::Window;
use tollfree_socket::buffers::{FileRange, MOST_BYTES, Message, Pipe, vector};
use tollfree_socket::kind::Kind;
use tollfree_socket::{Caller, Direction, Phase, recv, send};
use tollfree_sys::arch::syscall;
use tollfree_sys::clock::{self, NEVER, Nanos};
use tollfree_sys::{Errno, Kernel, Linux, RawFd, Result, events, fd, probe};

use crate::frontend::{self, Call, Class, Frontend};
use crate::io::{Direct, serve, use_connection, with_connection};
use crate::{handover, table, tap, thread};

/// Under a tap, the most that one `splice` takes from a socket. It is what a pipe holds by default.
const TAPPED_PIECE: usize = 64 << 10;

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
    let send = |call: &Call<F>| unsafe {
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
            return send::send_through_kernel(call, size, 0, direct);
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
    };
    // SAFETY: the program lends the offset.
    let result = serve::<F>(to, &direct, |call| unsafe { tap::sent_file(to, from, offset, send(call)) });
    if is_from_file { result } else { tap::missed(result) }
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
    // Without rings or a tap, the kernel's own call finds that out.
    let is_plain = || !tap::is_on() && with_connection(from, |it| it.phase() == Phase::Kernel) == Some(true);
    let is_pipe = || is_plain() || Linux.stat(to).is_ok_and(|status| status.st_mode & libc::S_IFMT == libc::S_IFIFO);
    // The kernel answers the last three before it reads.
    if table::contains(to) || !table::contains(from) || size == 0 || has_offset || !is_pipe() {
        let more = if flags & libc::SPLICE_F_MORE != 0 { libc::MSG_MORE } else { 0 };
        return serve::<F>(to, &direct, |call| {
            let send = || send::send_through_kernel(call, size, more, &direct);
            if !tap::is_on() || size == 0 || has_offset || from < 0 {
                return send();
            }
            tap::spliced::<F>(to, true, size, &|copy| look_into_pipe::<F>(from, flags, copy), &|_| send())
        });
    }
    thread::current().invalidate_poll_cache();
    F::cooperate(from, 0)?;
    serve::<F>(from, &direct, |call| {
        let (mut read_flags, is_tapped) = (0, tap::is_on());
        let kind = use_connection(from, |connection| {
            connection.before_splice();
            (is_tapped || connection.has_rings()).then(|| connection.kind())
        });
        if let Some(kind) = kind.flatten() {
            let mode = Linux.status_flags(to)?;
            if mode & libc::O_ACCMODE == libc::O_RDONLY {
                return Err(Errno::BADF);
            }
            let blocks = flags & libc::SPLICE_F_NONBLOCK == 0 && mode & libc::O_NONBLOCK == 0;
            wait::<F>(events::entry(to, events::OUT), blocks.then_some(NEVER))?;
            // A non-blocking pipe makes the read of a Unix socket non-blocking too, but not that of a TCP socket.
            if !blocks && kind == Kind::Unix {
                read_flags = MSG_DONTWAIT;
            }
        }
        let read = |size, direct: &dyn Direct| {
            // SAFETY: the program lends the pipe.
            recv::recv(call, &mut Pipe { pipe: unsafe { fd::borrow(to) }, size }, read_flags, direct).result()
        };
        if !is_tapped {
            return read(size, &direct);
        }
        // It takes no more than the tap has seen. Those bytes are there, and the pipe has room, so the call does not wait.
        let take = |seen| match seen {
            0 => read(size, &direct),
            // SAFETY: no argument is a pointer.
            _ => read(seen, &|| unsafe {
                syscall(libc::SYS_splice, [from as usize, 0, to as usize, 0, seen, flags as usize])
            }),
        };
        tap::spliced::<F>(from, false, size.min(TAPPED_PIECE), &|copy| peek(call, from, read_flags, copy), &take)
    })
}

/// Copies the bytes that a `splice` from a pipe is about to take, having waited for them as it would.
fn look_into_pipe<F: Frontend>(pipe: RawFd, flags: c_uint, copy: Window<'_>) -> Result<usize> {
    let blocks =
        || flags & libc::SPLICE_F_NONBLOCK == 0 && Linux.status_flags(pipe).is_ok_and(|it| it & libc::O_NONBLOCK == 0);
    loop {
        match tap::look_into_pipe(pipe, copy) {
            Err(Errno::AGAIN) if blocks() => wait::<F>(events::entry(pipe, events::IN), Some(NEVER))?,
            // The call itself says what is wrong.
            seen => return Ok(seen.unwrap_or(0)),
        }
    }
}

/// The same for a `splice` from a socket.
fn peek<F: Frontend>(call: &Call<F>, socket: RawFd, flags: i32, copy: Window<'_>) -> Result<usize> {
    let arguments = [socket as usize, copy.as_ptr() as usize, copy.size(), (MSG_PEEK | MSG_DONTWAIT) as usize, 0, 0];
    let timeout = || call.critical(|| call.timeout(&mut call.lock(true)?, Direction::In)).filter(|_| flags == 0);
    let direct = || loop {
        // SAFETY: the kernel writes at most the window's size.
        match unsafe { syscall(libc::SYS_recvfrom, arguments) } {
            Err(Errno::AGAIN) => wait::<F>(events::entry(socket, events::IN), timeout())?,
            result => return result,
        }
    };
    let part = vector(copy.as_ptr(), copy.size());
    // SAFETY: the list and its buffer outlast the sink.
    let mut sink = unsafe { Message::new(&part, 1, 0, (null_mut(), 0)) }.ok_or(Errno::INVAL)?;
    recv::recv(call, &mut sink, flags | MSG_PEEK, direct).result()
}

/// Waits as a call with this time-out would, or not at all. As in the kernel, only one with no limit restarts after a signal.
fn wait<F: Frontend>(entry: libc::pollfd, timeout: Option<Nanos>) -> Result<()> {
    let interruptions = || frontend::signals::<F>(Class::Sockets).interrupting;
    let (since, deadline) = (interruptions(), timeout.map_or(0, |timeout| clock::now().saturating_add(timeout)));
    loop {
        match frontend::sleep::<F>(Some(Class::Sockets), &mut [entry], deadline, None) {
            Err(Errno::INTR) if deadline == NEVER && interruptions() == since => {}
            Ok(0) => return Err(Errno::AGAIN),
            outcome => return outcome.map(drop),
        }
    }
}
