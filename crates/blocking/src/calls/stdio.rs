//! stdio. All of it reads and writes through two functions inside libc, and a fiber parks there.
//!
//! It then holds its stream's lock, which is recursive and goes by the thread, so a sibling would be let in half-way
//! through the call. So while the fiber is parked, the lock names a mark as its owner. A sibling then finds it taken and
//! comes to libc's slow path for locks, where it sees the mark and parks too. The same goes for the lock on the list of
//! all streams, which `fflush(NULL)` holds while it writes.
//!
//! The streams that libc opens for itself, under other locks, are those that cannot be cancelled. They never park.

use std::ffi::{c_int, c_void};
use std::sync::OnceLock;
use std::sync::atomic::Ordering::{Acquire, Relaxed};
use std::sync::atomic::{AtomicU32, AtomicUsize};
use std::{ptr, slice};

use rustix::fs::{FileType, OFlags, fcntl_getfl, fstat};
use rustix::thread::futex;
use tollfree_process::table;
use tollfree_sys::clock::{self, MILLI, NEVER};
use tollfree_sys::errno::finish;
use tollfree_sys::events::{IN, OUT, entry};
use tollfree_sys::fd::borrow;
use tollfree_sys::{Kernel, Linux, Result, probe};

use super::context::{attached_fiber, context, counted_in, hooks_for, keeping_errno, ready, shielded};
use crate::abi::{Hooks, sets};

/// glibc's `FILE`, as `<bits/types/struct_FILE.h>` has it.
#[repr(C)]
pub struct Stream {
    flags: c_int,
    _pointers: [usize; 13],
    fd: c_int,
    more_flags: c_int,
    _column: [usize; 2],
    lock: *const Lock,
    offset: i64,
}

const ERROR_SEEN: c_int = 0x20;
const NOT_CANCELLABLE: c_int = 2;

/// glibc's `_IO_lock_t`.
#[repr(C)]
pub struct Lock {
    /// 0 if it is free, 1 if it is taken, and 2 if it may have waiters too.
    word: AtomicU32,
    _count: AtomicU32,
    /// Relaxed: only the holder writes it, and another thread only decides by it how to wait.
    owner: AtomicUsize,
}

/// Its address is the owner of the locks under which a fiber is parked.
static MARK: u8 = 0;
static LIST_LOCK: OnceLock<Option<&'static Lock>> = OnceLock::new();

fn mark() -> usize {
    (&raw const MARK).addr()
}

fn this_thread() -> usize {
    // SAFETY: it has no precondition.
    unsafe { libc::pthread_self() as usize }
}

/// Finds the lock on the list of streams, which libc does not export. It is the word of libc's data that names this
/// thread for just as long as this thread holds that lock.
pub(super) fn find_list_lock() {
    unsafe extern "C" {
        fn _IO_list_lock();
        fn _IO_list_unlock();
    }
    unsafe extern "C" fn visit(object: *mut libc::dl_phdr_info, _: usize, data: *mut c_void) -> c_int {
        let (object, (inside, found)) = (&*object, &mut *data.cast::<(usize, &[AtomicUsize])>());
        let segments = slice::from_raw_parts(object.dlpi_phdr, object.dlpi_phnum.into()).iter();
        let loaded = segments.filter(|segment| segment.p_type == libc::PT_LOAD);
        let range = |segment: &libc::Elf64_Phdr| {
            let start = (object.dlpi_addr + segment.p_vaddr) as usize;
            start..start + segment.p_memsz as usize
        };
        let is_libc = loaded.clone().any(|segment| range(segment).contains(inside));
        if let Some(data) = loaded.filter(|segment| is_libc && segment.p_flags & libc::PF_W != 0).map(range).next_back()
        {
            let start = data.start.next_multiple_of(8);
            *found = slice::from_raw_parts(start as *const AtomicUsize, (data.end - start) / 8);
        }
        is_libc.into()
    }
    // SAFETY: libc's data stays mapped, and is only read, a word at a time. An owner follows its lock's first word.
    LIST_LOCK.get_or_init(|| unsafe {
        // The text of the version is in libc, wherever the program has put libc's functions and variables.
        let mut query = (libc::gnu_get_libc_version().addr(), &[][..] as &[AtomicUsize]);
        libc::dl_iterate_phdr(Some(visit), (&raw mut query).cast());
        let is_ours = |word: &&AtomicUsize| word.load(Relaxed) == this_thread();
        _IO_list_lock();
        let mut owners: Vec<_> = query.1.iter().skip(1).filter(is_ours).collect();
        _IO_list_unlock();
        owners.retain(|word| !is_ours(word));
        let [owner] = owners[..] else { return None };
        Some(&*owner.as_ptr().sub(1).cast::<Lock>())
    });
}

fn list_lock() -> Option<&'static Lock> {
    *LIST_LOCK.get()?
}

/// Runs `wait` with the mark on whichever of these locks the caller holds: `lock`, that on the list, and standard input's,
/// under which libc flushes standard output.
unsafe fn marked<T>(lock: Option<&Lock>, wait: impl FnOnce() -> T) -> T {
    unsafe extern "C" {
        static _IO_2_1_stdin_: std::cell::UnsafeCell<Stream>;
    }
    let held = [lock, list_lock(), (*_IO_2_1_stdin_.get()).lock.as_ref()];
    let held = held.map(|lock| lock.filter(|lock| lock.owner.load(Relaxed) == this_thread()));
    held.iter().flatten().for_each(|lock| lock.owner.store(mark(), Relaxed));
    let outcome = counted_in(&context().under_stdio, wait);
    held.iter().flatten().for_each(|lock| lock.owner.store(this_thread(), Relaxed));
    outcome
}

/// `__lll_lock_wait_private`, the slow path of all of libc's own locks. `word` is the start of a [`Lock`] if it is stdio's.
pub unsafe fn wait_for_lock(word: *const AtomicU32) -> Option<()> {
    let (hooks, lock) = (attached_fiber()?, word.cast::<Lock>());
    // libc takes the list's lock under others of its own. So a fiber parks for it only if a sibling may be the cause.
    let has_parked_sibling = context().under_stdio.get() > 0;
    let mut is_stdio = has_parked_sibling && list_lock().is_some_and(|list| ptr::eq(list, lock));
    let has_owner = lock.is_aligned() && probe::is_readable(lock, 1);
    // Acquire: pairs with libc's unlock.
    while (*word).swap(2, Acquire) != 0 {
        is_stdio |= has_owner && (*lock).owner.load(Relaxed) == mark();
        if is_stdio && has_parked_sibling && (hooks.is_exiting)() {
            // That sibling will never run again.
            break;
        } else if is_stdio && !(hooks.is_exiting)() {
            keeping_errno(|| marked(None, || shielded(hooks, || (hooks.futex)(word, 2, false, NEVER))));
        } else {
            // Its holder may be another client's fiber that has yet to park.
            let _ = futex::wait(&*word, futex::Flags::PRIVATE, 2, Some(&clock::timespec(MILLI)));
        }
    }
    Some(())
}

/// `_IO_file_read`.
pub unsafe fn read(stream: *mut Stream, buffer: *mut u8, size: isize) -> Option<isize> {
    let fd = (*stream).fd;
    parking(stream, |hooks| match await_standard(hooks, fd, IN) {
        Ok(_) => libc::read(fd, buffer.cast(), size as usize),
        Err(error) => finish(Err(error)),
    })
}

/// `_IO_file_write`, which writes all that it can and returns how much that was.
pub unsafe fn write(stream: *mut Stream, bytes: *const u8, size: isize) -> Option<isize> {
    let (fd, mut done) = ((*stream).fd, 0);
    parking(stream, |hooks| {
        while done < size {
            // The buffer of a standard stream holds the whole program's output, which one cancellation must not lose.
            let most = if fd > 2 { None } else { shielded(hooks, || await_standard(hooks, fd, OUT)).unwrap_or(None) };
            match libc::write(fd, bytes.offset(done).cast(), ((size - done) as usize).min(most.unwrap_or(usize::MAX))) {
                count @ 0.. => done += count,
                _ => return (*stream).flags |= ERROR_SEEN,
            }
        }
    })?;
    if (*stream).offset >= 0 {
        (*stream).offset += done as i64;
    }
    Some(done)
}

/// Runs a transfer on a stream, with sockets and files redirected.
unsafe fn parking<T>(stream: *mut Stream, transfer: impl FnOnce(&'static Hooks) -> T) -> Option<T> {
    let hooks = hooks_for(sets::STDIO).filter(|_| (*stream).more_flags & NOT_CANCELLABLE == 0)?;
    let earlier = keeping_errno(|| (hooks.fibers.redirect)((hooks.sets)() | sets::SOCKETS | sets::FILES));
    let earlier = u32::try_from(earlier).ok()?;
    let outcome = marked((*stream).lock.as_ref(), || transfer(hooks));
    keeping_errno(|| (hooks.fibers.redirect)(earlier));
    Some(outcome)
}

/// Calls on descriptors 0 to 2 are not redirected, so this parks until one would not wait. Returns how many bytes a write
/// is then sure to take, if there is a limit.
unsafe fn await_standard(hooks: &Hooks, fd: c_int, event: u32) -> Result<Option<usize>> {
    let is_stored = || fstat(borrow(fd)).is_ok_and(|about| FileType::from_raw_mode(about.st_mode).is_file());
    // The kernel cannot say when a promoted connection is ready.
    if !(0..=2).contains(&fd) || table::contains(fd) || is_stored() {
        return Ok(None);
    }
    while Linux.poll([(fd, event)], 0) == [0] && !fcntl_getfl(borrow(fd))?.contains(OFlags::NONBLOCK) {
        ready(hooks, &[entry(fd, event)], NEVER)?;
    }
    Ok(Some(libc::PIPE_BUF))
}

const _: () = assert!(std::mem::offset_of!(Stream, fd) == 112 && std::mem::offset_of!(Stream, offset) == 144);
