//! `sendfile` and `splice`.

use std::ffi::{c_int, c_uint};
use std::ptr;

use libc::off_t;
use rustix::fs::{FileType, OFlags, SeekFrom, fcntl_getfl, fstat, seek, tell};
use rustix::io::{Errno, Result};
use tollfree_mem::clock::NEVER;
use tollfree_observe::Reason;
use tollfree_socket::buffers::{FileRange, MOST_BYTES, Pipe};
use tollfree_socket::host::sets;
use tollfree_socket::{events, sys};

use super::writes::through_kernel;
use super::{after_hand_back, checked, known, known_or_disturb, on_connection, use_stream};
use crate::cancellation::as_asked;
use crate::receive::receive;
use crate::redirect::sockets;
use crate::send::{send, send_through_kernel};
use crate::sleep;

entries! {
    #[patched]
    fn sendfile(to: c_int, from: c_int, offset: *mut off_t, size: usize) -> isize,
        when known_or_disturb(to) || known(from),
        parks sockets::elsewhere(to, 0, || next!()) => match known(from) {
            true => after_hand_back(from, Reason::Feature, || through_kernel(to, false, || as_asked(|| real!()))),
            false => on_connection(to, || as_asked(|| real!()), || send_file(to, from, offset, size)),
        };
    fn sendfile64(to: c_int, from: c_int, offset: *mut off_t, size: usize) -> isize =>
        as_asked(|| sendfile(to, from, offset, size));
    #[patched]
    fn splice(from: c_int, from_at: *mut off_t, to: c_int, to_at: *mut off_t, size: usize, flags: c_uint) -> isize,
        when known_or_disturb(to) || known(from),
        parks sockets::elsewhere(to, 0, || next!()).or_else(|| sockets::elsewhere(from, 0, || next!())) => match known(to) {
            true => through_kernel(to, flags & libc::SPLICE_F_MORE != 0, || real!()),
            // The kernel answers these before it reads.
            false if size == 0 || !from_at.is_null() || !to_at.is_null() || !is_pipe(to) => real!(),
            false => on_connection(from, || real!(), || splice_to_pipe(from, to, size, flags, || checked(|| real!()))),
        };
}

unsafe fn send_file(socket: c_int, file: c_int, offset: *mut off_t, size: usize) -> Result<usize> {
    let direct = || checked(|| as_asked(|| sendfile::real(socket, file, offset, size)));
    let linked = file >= 0 && size > 0 && use_stream(socket, |stream| stream.is_linked()) == Some(true);
    let start = match offset.as_ref() {
        _ if !linked => None,
        Some(&offset) => u64::try_from(offset).ok(),
        None => tell(sys::borrow(file)).ok(),
    };
    let Some(start) = start.filter(|start| start.saturating_add(size as u64) <= i64::MAX as u64) else {
        return send_through_kernel(socket, false, direct);
    };
    let range = FileRange { file, offset: start as usize, size: size.min(MOST_BYTES) };
    let rest = |socket: &dyn Fn() -> c_int, done: usize, _| {
        let mut position = (range.offset + done) as off_t;
        let (socket, position) = (socket(), &raw mut position);
        checked(|| as_asked(|| sendfile::real(socket, file, position, range.size - done)))
    };
    let sent = send(socket, &range, 0, direct, rest)?;
    match offset.as_mut() {
        Some(offset) => *offset = (range.offset + sent) as off_t,
        None => _ = seek(sys::borrow(file), SeekFrom::Start((range.offset + sent) as u64)),
    }
    Ok(sent)
}

fn is_pipe(fd: c_int) -> bool {
    fd >= 0 && fstat(sys::borrow(fd)).is_ok_and(|status| FileType::from_raw_mode(status.st_mode) == FileType::Fifo)
}

fn splice_to_pipe(
    socket: c_int,
    pipe: c_int,
    size: usize,
    flags: c_uint,
    direct: impl Fn() -> Result<usize>,
) -> Result<usize> {
    let mut hurry = 0;
    if let Some(tcp) = use_stream(socket, |stream| stream.is_linked().then(|| stream.is_tcp())).flatten() {
        let (mode, impatient) = (fcntl_getfl(sys::borrow(pipe))?, flags & libc::SPLICE_F_NONBLOCK != 0);
        if mode & OFlags::RWMODE == OFlags::RDONLY {
            return Err(Errno::BADF);
        }
        let deadline = if impatient || mode.contains(OFlags::NONBLOCK) { 0 } else { NEVER };
        if sleep::poll(sets::SOCKETS, &mut [sleep::entry(pipe, events::OUT)], deadline, ptr::null())? == 0 {
            return Err(Errno::AGAIN);
        }
        // A Unix socket takes the pipe's haste as its own, and TCP does not.
        if deadline == 0 && !tcp {
            hurry = libc::MSG_DONTWAIT;
        }
    }
    receive(socket, &mut Pipe { pipe, size }, hurry, direct).result()
}
