//! Copying what the program reads and writes to the queue of [`tollfree_observe::tap`].
//!
//! While a tap listens, the fast paths decline every call, and the general ones end here.

use core::ffi::{c_int, c_long};
use core::mem::ManuallyDrop;
use core::ptr::null_mut;
use core::sync::atomic::AtomicPtr;
use core::sync::atomic::Ordering::Relaxed;

use libc::{MSG_ERRQUEUE, MSG_OOB, MSG_PEEK, MSG_TRUNC, iovec};
use tollfree_observe::tap::{CAPACITY, Header, NAME};
use tollfree_observe::{Sockets, own};
use tollfree_shm::bulk::Stores;
use tollfree_shm::mapping::Mapping;
use tollfree_shm::window::Window;
use tollfree_socket::buffers::{Source, Vectors};
use tollfree_sys::arch::syscall;
use tollfree_sys::{Kernel, Linux, RawFd, Result, clock};

use crate::socket::slot::Socket;
use crate::{counters, thread};

/// The queue, which is never unmapped. Relaxed: it is used only under the counters' lock.
static QUEUE: AtomicPtr<u8> = AtomicPtr::new(null_mut());

/// Call this with the result of a write.
#[inline(always)]
pub fn written(fd: RawFd, vectors: Option<Vectors<'_>>, result: Result<usize>) -> Result<usize> {
    if own::switches().is_tapped() {
        record(fd, vectors, result, true);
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
    if own::switches().is_tapped() && flags & (MSG_PEEK | MSG_TRUNC | MSG_OOB | MSG_ERRQUEUE) == 0 {
        // SAFETY: the caller answers for the list.
        record(fd, unsafe { Vectors::new(parts, count) }, result, false);
    }
    result
}

#[cold]
#[inline(never)]
fn record(fd: RawFd, vectors: Option<Vectors<'_>>, result: Result<usize>, is_write: bool) {
    let (Some(vectors), Ok(moved @ 1..)) = (vectors, result) else { return };
    thread::try_critical(|| {
        let (page, time) = (own::page()?, clock::wall_now());
        if !page.tap.is_leased(time) {
            return stop(page);
        }
        let (position, inode, names) = {
            let mut locked = Socket::lock_number(fd)?;
            let position = locked.holder().record().as_ref()?.position(is_write).saturating_sub(moved as u64);
            (position, Linux.inode(fd), [libc::SYS_getsockname, libc::SYS_getpeername].map(|call| name(call, fd)))
        };
        let _file = counters::FILE.lock();
        let ((head, room), queue) = (page.tap.room(), queue()?);
        let size = moved.min(vectors.size()).min(room.checked_sub(Header::SIZE)?);
        let header = Header { time, inode, position, size: size as u64, is_write, names }.encode();
        for (done, piece) in pieces(queue, head, Header::SIZE) {
            piece.write(&header[done..][..piece.size()]);
        }
        let start = head.wrapping_add(Header::SIZE);
        // Another thread may have unmapped the program's buffer since.
        let is_copied =
            |(done, piece): (usize, Window<'_>)| vectors.get(done, piece, Stores::Cached) == Some(piece.size());
        pieces(queue, start, size)
            .all(is_copied)
            .then(|| page.tap.publish(queue.as_ptr().addr(), start.wrapping_add(size)))
    });
}

/// The one or two parts of a stretch of the queue, each with its offset in the stretch.
fn pieces(queue: Window<'_>, index: usize, size: usize) -> impl Iterator<Item = (usize, Window<'_>)> {
    let first = queue.skip(index % CAPACITY).take(size);
    [(0, first), (first.size(), queue.take(size - first.size()))].into_iter().filter(|(_, piece)| piece.size() > 0)
}

fn queue() -> Option<Window<'static>> {
    if QUEUE.load(Relaxed).is_null() {
        QUEUE.store(ManuallyDrop::new(Mapping::secret(CAPACITY).ok()?).as_ptr(), Relaxed);
    }
    // SAFETY: the mapping has that size, and is never unmapped.
    Some(unsafe { Window::new(QUEUE.load(Relaxed), CAPACITY) })
}

/// Gives the queue's pages back. A tap that renews its lease sets the switch again.
fn stop(page: &Sockets) -> Option<()> {
    let _file = counters::FILE.lock();
    page.switches.set_tapped(false);
    page.tap.discard();
    let queue = Some(QUEUE.load(Relaxed)).filter(|queue| !queue.is_null())?;
    // SAFETY: the range is the queue's own, which stays mapped, and the lock keeps other threads out of it.
    unsafe { syscall(libc::SYS_madvise, [queue as usize, CAPACITY, libc::MADV_DONTNEED as usize]) }.ok().map(drop)
}

/// A socket's name or its peer's, which is all zeros once the connection has been reset.
fn name(call: c_long, fd: RawFd) -> [u8; NAME] {
    let (mut name, mut size) = ([0; NAME], NAME as libc::socklen_t);
    // SAFETY: the kernel writes at most `size` bytes, and `size` itself.
    let _ = unsafe { syscall(call, [fd as usize, name.as_mut_ptr() as usize, &raw mut size as usize]) };
    name
}
