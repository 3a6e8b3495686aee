//! The process's side of a [tap](crate::tap): the queue, and the copying of one call into it.

#![allow(unsafe_code)] // The queue is a mapping of its own.

use core::ffi::c_long;
use core::ptr::null_mut;
use core::sync::atomic::Ordering::{AcqRel, Acquire, Relaxed, Release};
use core::sync::atomic::{AtomicPtr, AtomicU32};

use rustix::mm::{self, Advice, MapFlags, ProtFlags};
use rustix::thread::futex::{self, Flags, Timespec};
use tollfree_sys::arch::syscall;
use tollfree_sys::{Kernel, Linux, RawFd, clock};

use crate::tap::{CAPACITY, Header, NAME};
use crate::{own, page};

/// A read or write that has just moved some bytes.
#[derive(Clone, Copy, Debug)]
pub struct Call {
    /// The socket.
    pub fd: RawFd,
    /// Whether it was a write.
    pub is_write: bool,
    /// How many bytes it moved.
    pub moved: usize,
    /// The [position](crate::Record::position) after the call, or `None` if no row has counted it.
    pub end: Option<u64>,
}

/// Puts a call in the queue, as far as there is room. Call it only while the process [is tapped](crate::Switches::is_tapped).
///
/// `fill(at, buffer)` copies the call's bytes from that offset on, and returns how many it has copied.
#[cold]
#[inline(never)]
pub fn record(Call { fd, is_write, moved, end }: Call, fill: &dyn Fn(usize, &mut [u8]) -> usize) {
    let (Some(page), time) = (own::page(), clock::wall_now()) else { return };
    if !page.tap.is_leased(time) {
        // A tap that renews its lease sets the switch again.
        page.switches.set_tapped(false);
        if let Some(queue) = Queue::lock(false) {
            page.tap.discard();
            queue.free_pages();
        }
        return;
    }
    if end.is_none() {
        page.tap.count_without_row(moved);
    }
    let position = end.map(|end| end.saturating_sub(moved as u64));
    let (inode, names) = (Linux.inode(fd), [libc::SYS_getsockname, libc::SYS_getpeername].map(|call| name(call, fd)));
    let Some(mut queue) = Queue::lock(true) else { return };
    let (head, room) = page.tap.room();
    let Some(room) = room.checked_sub(Header::SIZE) else { return };
    let start = head.wrapping_add(Header::SIZE);
    let size = queue.write(start, moved.min(room), fill);
    let header = Header { time, inode, position, size: size as u64, is_write, names }.encode();
    queue.write(head, Header::SIZE, &|at, buffer| copy([&header[..]], at, buffer));
    page.tap.publish(queue.0.addr(), start.wrapping_add(size));
}

/// Fills a buffer from some parts, starting `at` an offset. Returns how many bytes it has copied.
pub fn copy<'a>(parts: impl IntoIterator<Item = &'a [u8]>, mut at: usize, buffer: &mut [u8]) -> usize {
    let mut done = 0;
    for part in parts {
        let (from, to) = (part.get(at..).unwrap_or_default(), buffer.get_mut(done..).unwrap_or_default());
        to.iter_mut().zip(from).for_each(|(to, from)| *to = *from);
        (at, done) = (at.saturating_sub(part.len()), done + from.len().min(to.len()));
    }
    done
}

/// The queue's mapping, which is never unmapped. Its lock is the word after its bytes, so a `fork` wipes that too.
static QUEUE: AtomicPtr<u8> = AtomicPtr::new(null_mut());

const MAPPED: usize = CAPACITY + size_of::<AtomicU32>();
const FREE: u32 = 0;
const HELD: u32 = 1;
const SLEPT_ON: u32 = 2;
/// The lock's holder may be the very code that a signal handler has interrupted, so a wait ends, and leaves a gap.
const LOCK_TIMEOUT: Timespec = Timespec { tv_sec: 0, tv_nsec: 100_000_000 };

/// The locked queue.
struct Queue(*mut u8);

impl Queue {
    fn lock(may_map: bool) -> Option<Self> {
        // Acquire: pairs with `map`.
        let start = Some(QUEUE.load(Acquire)).filter(|start| !start.is_null()).or_else(|| may_map.then(map)?)?;
        let word = lock_word(start);
        // Acquire, both: pairs with `drop`.
        if word.compare_exchange(FREE, HELD, Acquire, Relaxed).is_err() {
            while word.swap(SLEPT_ON, Acquire) != FREE {
                if futex::wait(word, Flags::PRIVATE, SLEPT_ON, Some(&LOCK_TIMEOUT)) == Err(rustix::io::Errno::TIMEDOUT)
                {
                    return None;
                }
            }
        }
        Some(Self(start))
    }

    /// Has `fill` write up to `size` bytes from an index on. Returns how many it has written.
    fn write(&mut self, index: usize, size: usize, fill: &dyn Fn(usize, &mut [u8]) -> usize) -> usize {
        let mut done = 0;
        while done < size {
            let offset = index.wrapping_add(done) % CAPACITY;
            // SAFETY: the stretch is inside the mapping, and the lock keeps other threads out of it.
            let piece =
                unsafe { core::slice::from_raw_parts_mut(self.0.add(offset), (size - done).min(CAPACITY - offset)) };
            match fill(done, piece).min(piece.len()) {
                0 => break,
                count => done += count,
            }
        }
        done
    }

    fn free_pages(self) {
        // SAFETY: the range stays mapped, and the lock keeps other threads out of it.
        let _ = unsafe { mm::madvise(self.0.cast(), CAPACITY, Advice::LinuxDontNeed) };
    }
}

impl Drop for Queue {
    fn drop(&mut self) {
        // Release: pairs with `lock`.
        if lock_word(self.0).swap(FREE, Release) == SLEPT_ON {
            let _ = futex::wake(lock_word(self.0), Flags::PRIVATE, 1);
        }
    }
}

fn lock_word(queue: *mut u8) -> &'static AtomicU32 {
    // SAFETY: the word is aligned, inside a mapping that lasts, and only ever used as this atomic.
    unsafe { AtomicU32::from_ptr(queue.add(CAPACITY).cast()) }
}

/// Maps the queue so that it is left out of core dumps, and is all zeros in a forked child.
fn map() -> Option<*mut u8> {
    // SAFETY: the kernel picks the address, and the later calls are on that new mapping, which nothing else knows yet.
    unsafe {
        let start = mm::mmap_anonymous(null_mut(), MAPPED, ProtFlags::empty(), MapFlags::PRIVATE).ok()?;
        let is_ready = page::enable(start, MAPPED).is_ok()
            && [Advice::LinuxWipeOnFork, Advice::LinuxDontDump]
                .iter()
                .all(|&it| mm::madvise(start, MAPPED, it).is_ok());
        // Release and acquire: they pair with `Queue::lock`, and with each other.
        if !is_ready || QUEUE.compare_exchange(null_mut(), start.cast(), AcqRel, Acquire).is_err() {
            let _ = mm::munmap(start, MAPPED);
        }
    }
    Some(QUEUE.load(Acquire)).filter(|start| !start.is_null())
}

/// A socket's name or its peer's, which is all zeros once the connection has been reset.
fn name(call: c_long, fd: RawFd) -> [u8; NAME] {
    let (mut name, mut size) = ([0; NAME], NAME as libc::socklen_t);
    // SAFETY: the kernel writes at most `size` bytes, and `size` itself.
    let _ = unsafe { syscall(call, [fd as usize, name.as_mut_ptr() as usize, &raw mut size as usize]) };
    name
}

#[cfg(test)]
mod tests {
    #[test]
    fn a_copy_starts_in_one_part_and_ends_in_another() {
        let (parts, mut buffer) = ([&b"ab"[..], b"", b"cde", b"fg"], [0; 3]);
        assert_eq!((super::copy(parts, 3, &mut buffer), &buffer), (3, b"def"));
        assert_eq!((super::copy(parts, 6, &mut buffer), buffer[0]), (1, b'g'));
    }
}
