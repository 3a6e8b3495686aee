//! Calls on files, pipes and devices.

use std::ffi::c_int;

use libc::{iovec, off_t};
use rustix::fs::{FileType, OFlags, fcntl_getfl, fstat};
use tollfree_mem::clock::NEVER;
use tollfree_stream::buffers::{Source, Vectors};
use tollfree_stream::events::{IN, OUT};
use tollfree_stream::host::{self, Transfer, sets};
use tollfree_stream::sys;

use super::{hooks_for, on_worker, ready};
use crate::entry::finish;
use crate::sleep::entry;

/// A read or a write, at an offset or at the file's own position.
pub unsafe fn transfer(
    writes: bool,
    fd: c_int,
    parts: *const iovec,
    count: c_int,
    offset: Option<off_t>,
    libc: impl FnOnce() -> isize,
) -> Option<isize> {
    let hooks = hooks_for(sets::FILES).filter(|_| fd > 2 && offset.is_none_or(|offset| offset >= 0))?;
    Vectors::new(parts, count as usize).filter(|vectors| vectors.size() > 0)?;
    let (kind, flags) =
        (FileType::from_raw_mode(fstat(sys::borrow(fd)).ok()?.st_mode), fcntl_getfl(sys::borrow(fd)).ok()?);
    if kind == FileType::RegularFile && !flags.contains(OFlags::NONBLOCK) {
        let (kind, offset) =
            (if writes { Transfer::Write } else { Transfer::Read }, offset.map_or(u64::MAX, |at| at as u64));
        return Some(finish(host::decode((hooks.transfer)(kind, fd, parts, count as usize, offset))));
    }
    let wrong_way = flags & OFlags::RWMODE == if writes { OFlags::RDONLY } else { OFlags::WRONLY };
    if flags.contains(OFlags::NONBLOCK) || wrong_way || offset.is_some() && kind != FileType::BlockDevice {
        return None;
    }
    // Waiting here first keeps a worker free, and can be cancelled. A FIFO that has had no writer is never ready.
    let never_ready = !writes && kind == FileType::Fifo && is_at_its_end(fd);
    if !never_ready && let Err(error) = ready(hooks, &[entry(fd, if writes { OUT } else { IN })], NEVER) {
        return Some(finish(Err(error)));
    }
    on_worker(sets::FILES, libc)
}

/// Whether a pipe is empty and has no writer. Copying its bytes to another pipe says so, and takes none.
fn is_at_its_end(fd: c_int) -> bool {
    use rustix::pipe::{PipeFlags, SpliceFlags, pipe_with, tee};
    sys::poll([(fd, IN)], 0) == [0]
        && pipe_with(PipeFlags::CLOEXEC)
            .is_ok_and(|(_reader, writer)| tee(sys::borrow(fd), writer, 1, SpliceFlags::NONBLOCK) == Ok(0))
}

/// Any other call on a descriptor that may wait for a disk.
pub fn elsewhere<T>(fd: c_int, libc: impl FnOnce() -> T) -> Option<T> {
    (fd > 2).then(|| on_worker(sets::FILES, libc)).flatten()
}
