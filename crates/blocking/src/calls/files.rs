//! Calls on files, pipes and devices.

use std::ffi::c_int;

use crate::abi::{Hooks, Transfer, sets};
use libc::{iovec, off_t};
use rustix::fs::{FileType, OFlags, fcntl_getfl, fstat};
use rustix::io::{Errno, Result};
use tollfree_socket::buffers::{EMPTY_BATCH, Source, Vectors};
use tollfree_sys::arch::syscall;
use tollfree_sys::clock::NEVER;
use tollfree_sys::events::{IN, OUT, entry};
use tollfree_sys::fd::borrow;
use tollfree_sys::{Kernel, Linux};

use super::context::{hooks_for, on_worker, on_worker_with_sigpipe, ready};
use super::retry::Retry;
use tollfree_sys::errno::finish;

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
    let (kind, flags) = (FileType::from_raw_mode(fstat(borrow(fd)).ok()?.st_mode), fcntl_getfl(borrow(fd)).ok()?);
    if kind == FileType::RegularFile && !flags.contains(OFlags::NONBLOCK) {
        // io_uring takes no lock on the file's position, so two fibers could both start from the same one.
        if offset.is_none() && !(writes && flags.contains(OFlags::APPEND)) {
            return on_worker(sets::FILES, libc);
        }
        let (kind, offset) =
            (if writes { Transfer::Write } else { Transfer::Read }, offset.map_or(u64::MAX, |at| at as u64));
        return Some(finish(tollfree_sys::decode((hooks.transfer)(kind, fd, parts, count as usize, offset))));
    }
    let wrong_way = flags & OFlags::RWMODE == if writes { OFlags::RDONLY } else { OFlags::WRONLY };
    if flags.contains(OFlags::NONBLOCK) || wrong_way || offset.is_some() && kind != FileType::BlockDevice {
        return None;
    }
    // An event counter, a timer and the like have no type.
    if matches!(kind, FileType::Fifo | FileType::Unknown)
        && let Some(outcome) = by_tries(hooks, writes, fd, parts, count as usize)
    {
        return Some(finish(outcome));
    }
    // Waiting here first keeps a worker free, and can be cancelled. A FIFO that has had no writer is never ready.
    let never_ready = !writes && kind == FileType::Fifo && is_at_its_end(fd);
    if !never_ready && let Err(error) = ready(hooks, &[entry(fd, if writes { OUT } else { IN })], NEVER) {
        return Some(finish(Err(error)));
    }
    on_worker_with_sigpipe(sets::FILES, libc)
}

/// Transfers with `RWF_NOWAIT`, and parks between tries. `None` if the file has no such form, as pipes before Linux 6.4.
unsafe fn by_tries(
    hooks: &'static Hooks,
    writes: bool,
    fd: c_int,
    parts: *const iovec,
    count: usize,
) -> Option<Result<usize>> {
    let (vectors, mut batch, mut done) = (Vectors::new(parts, count)?, EMPTY_BATCH, 0);
    let mut retry = Retry::new(hooks, entry(fd, if writes { OUT } else { IN }), NEVER);
    let number = if writes { libc::SYS_pwritev2 } else { libc::SYS_preadv2 };
    loop {
        // The first try has every part, since a small write to a pipe is atomic.
        let (parts, count) = match done {
            0 => (parts, count),
            _ => {
                let (count, _) = vectors.describe(done, vectors.size() - done, &mut batch);
                (batch.as_ptr(), count)
            }
        };
        // An offset of -1, in two halves, stands for the file's own position.
        let arguments = [fd as usize, parts as usize, count, usize::MAX, 0, libc::RWF_NOWAIT as usize];
        let outcome = match syscall(number, arguments) {
            Err(Errno::OPNOTSUPP | Errno::NOSYS | Errno::PERM) if done == 0 => return None,
            Ok(moved) if !writes || done + moved == vectors.size() => return Some(Ok(done + moved)),
            Ok(moved) => {
                done += moved;
                retry.wait_for_more(done)
            }
            Err(Errno::AGAIN) => retry.wait(),
            Err(error) => Err(error),
        };
        if let Err(error) = outcome {
            return Some(if done > 0 { Ok(done) } else { Err(error) });
        }
    }
}

/// Whether a pipe is empty and has no writer. Copying its bytes to another pipe says so, and takes none.
unsafe fn is_at_its_end(fd: c_int) -> bool {
    use rustix::pipe::{PipeFlags, SpliceFlags, pipe_with, tee};
    Linux.poll([(fd, IN)], 0) == [0]
        && pipe_with(PipeFlags::CLOEXEC)
            .is_ok_and(|(_reader, writer)| tee(borrow(fd), writer, 1, SpliceFlags::NONBLOCK) == Ok(0))
}

/// Any other call on a descriptor that may wait for a disk.
pub unsafe fn elsewhere<T>(fd: c_int, libc: impl FnOnce() -> T) -> Option<T> {
    (fd > 2).then(|| on_worker(sets::FILES, libc)).flatten()
}
