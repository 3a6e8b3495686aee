//! Showing a tap what the program reads and writes, through [`tollfree_observe::recorder`].
//!
//! While a tap listens, the fast paths decline every call, and the general ones end here. The bytes of `sendfile` and `splice`
//! never pass through the program's memory. So those of a file are read again, and those of a pipe or a socket are copied
//! just before the call takes them.

use core::ffi::c_int;
use core::mem::ManuallyDrop;

use libc::{MSG_ERRQUEUE, MSG_OOB, MSG_PEEK, MSG_TRUNC, iovec, off_t};
use rustix::fs::tell;
use rustix::pipe::{PipeFlags, SpliceFlags, fcntl_getpipe_size, fcntl_setpipe_size, pipe_with, tee};
use tollfree_observe::own;
use tollfree_observe::recorder::{self, Call};
use tollfree_observe::tap::CAPACITY;
use tollfree_shm::bulk::Stores;
use tollfree_shm::mapping::Mapping;
use tollfree_shm::window::Window;
use tollfree_socket::buffers::{Bytes, FileRange, Source, Vectors};
use tollfree_sys::arch::syscall;
use tollfree_sys::fd::Owned;
use tollfree_sys::{RawFd, Result, fd};

use crate::frontend::Frontend;
use crate::socket::slot::Socket;
use crate::thread;

#[inline(always)]
pub fn is_on() -> bool {
    own::switches().is_tapped()
}

/// Call this with the result of a write.
#[inline(always)]
pub fn written(fd: RawFd, vectors: Option<Vectors<'_>>, result: Result<usize>) -> Result<usize> {
    if is_on() {
        record(fd, vectors.as_ref().map(|it| it as _), result, true);
    }
    result
}

/// Call this with the result of a read.
///
/// # Safety
///
/// The program must lend the list.
#[inline(always)]
pub unsafe fn read(fd: RawFd, parts: *const iovec, count: usize, flags: c_int, result: Result<usize>) -> Result<usize> {
    if is_on() && flags & (MSG_PEEK | MSG_TRUNC | MSG_OOB | MSG_ERRQUEUE) == 0 {
        // SAFETY: the caller answers for the list.
        record(fd, unsafe { Vectors::new(parts, count) }.as_ref().map(|it| it as _), result, false);
    }
    result
}

/// Call this with the result of a `sendfile`, which has moved the offset or the file's position past its bytes.
///
/// # Safety
///
/// The program must lend the offset, unless that is null.
#[inline(always)]
pub unsafe fn sent_file(to: RawFd, file: RawFd, offset: *const off_t, result: Result<usize>) -> Result<usize> {
    if let (true, Ok(size @ 1..)) = (is_on(), result) {
        // SAFETY: the call has just used both.
        let end = unsafe {
            if offset.is_null() { tell(fd::borrow(file)).ok() } else { Some(offset.read_unaligned() as u64) }
        };
        let range = end.and_then(|end| Some(FileRange { file, offset: (end as usize).checked_sub(size)?, size }));
        record(to, range.as_ref().map(|it| it as _), result, true);
    }
    result
}

/// Call this with the result of a call that has read a socket past the library, so that the tap reports the gap.
#[inline(always)]
pub fn missed(result: Result<usize>) -> Result<usize> {
    if let (true, Ok(size)) = (is_on(), result) {
        own::page().inspect(|page| page.tap.count_without_row(size));
    }
    result
}

/// Makes a `splice` of up to `size` bytes. `look` copies the next bytes without taking them, and `take` is the call, which is
/// told how many were seen. An error of `look` is the call's.
#[cold]
pub fn spliced<F: Frontend>(
    socket: RawFd,
    is_write: bool,
    size: usize,
    look: &dyn Fn(Window<'_>) -> Result<usize>,
    take: &dyn Fn(usize) -> Result<usize>,
) -> Result<usize> {
    let Ok(copy) = Mapping::private(size.min(CAPACITY)) else { return take(0) };
    // SAFETY: it is dropped once, by a jump out of the call or else at its end.
    let unmap = |copy: &mut ManuallyDrop<Mapping>| unsafe { ManuallyDrop::drop(copy) };
    let mut copy = ManuallyDrop::new(copy);
    let result = F::with_cleanup(&mut copy, unmap, |copy| {
        let seen = look(copy.window())?;
        let result = take(seen);
        // SAFETY: `look` has filled that much of the mapping.
        record(socket, Some(&unsafe { Bytes::new(copy.as_ptr(), seen) }), result, is_write);
        result
    });
    unmap(&mut copy);
    result
}

/// Copies what a pipe holds now, and leaves it there. `AGAIN` means that it is empty.
pub fn look_into_pipe(pipe: RawFd, copy: Window<'_>) -> Result<usize> {
    thread::critical(|| {
        let (output, input) = pipe_with(PipeFlags::CLOEXEC | PipeFlags::NONBLOCK)?;
        // SAFETY: the program lends the pipe, and the kernel refuses a number that is not open.
        let (output, input, pipe) = (Owned::from(output), Owned::from(input), unsafe { fd::borrow(pipe) });
        let _ = fcntl_setpipe_size(&input, fcntl_getpipe_size(pipe)?);
        let size = tee(pipe, &input, copy.size(), SpliceFlags::NONBLOCK)?;
        // SAFETY: the kernel writes at most the window's size.
        unsafe { syscall(libc::SYS_read, [output.raw() as usize, copy.as_ptr() as usize, size]) }
    })
}

/// Bytes that `source` lacks leave a gap.
#[cold]
#[inline(never)]
fn record(fd: RawFd, source: Option<&dyn Source>, result: Result<usize>, is_write: bool) {
    let Ok(moved @ 1..) = result else { return };
    // Another thread may have unmapped the program's buffer since.
    let fill = |at: usize, buffer: &mut [u8]| {
        let get = |it: &dyn Source| it.get(at, Window::over(buffer).take(it.size().checked_sub(at)?), Stores::Cached);
        source.and_then(get).unwrap_or(0)
    };
    thread::try_critical(|| {
        let end = Socket::lock_number(fd)?.holder().record().map(|row| row.position(is_write));
        recorder::record(Call { fd, is_write, moved, end }, &fill);
        Some(())
    });
}
