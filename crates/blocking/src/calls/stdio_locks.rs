//! stdio's locks, under which a fiber may be parked.
//!
//! A stream's lock is recursive and goes by the thread, so a sibling would be let in half-way through a call. So while a fiber
//! is parked, the lock names a mark as its owner. A sibling then finds it taken and comes to libc's slow path for locks, where
//! it sees the mark and parks too. The same goes for the lock on the list of all streams, which `fflush(NULL)` holds while it
//! writes.
//!
//! A fiber that waits for one of those may hold any other lock of libc's, as `localtime` does while it opens a file. So while
//! one does, a sibling that has been kept long at another lock parks too, unless that lock is `malloc`'s.

use std::cell::UnsafeCell;
use std::ffi::{c_int, c_void};
use std::sync::OnceLock;
use std::sync::atomic::Ordering::{Acquire, Relaxed};
use std::sync::atomic::{AtomicU32, AtomicUsize};
use std::{ptr, slice};

use rustix::thread::futex;
use tollfree_sys::arch::syscall;
use tollfree_sys::clock::{self, MILLI, NEVER, Nanos};
use tollfree_sys::{Errno, page_size};

use super::context::{AT_ONCE, attached_fiber, context, counted_in, keeping_errno, shielded};
use crate::abi::sets;

/// glibc's `FILE`, as `<bits/types/struct_FILE.h>` has it.
#[repr(C)]
pub struct Stream {
    pub(super) flags: c_int,
    _pointers: [usize; 13],
    pub(super) fd: c_int,
    pub(super) more_flags: c_int,
    _column: [usize; 2],
    pub(super) lock: *const Lock,
    pub(super) offset: i64,
}

unsafe extern "C" {
    static _IO_2_1_stdin_: UnsafeCell<Stream>;
    static _IO_2_1_stdout_: UnsafeCell<Stream>;
    static _IO_2_1_stderr_: UnsafeCell<Stream>;
}

/// How long a fiber blocks for a stream that another thread holds, and for a lock that a sibling may hold unseen.
const GRACE: Nanos = MILLI;
const STUCK: Nanos = 20 * MILLI;

/// The upper half of a stream's flags.
const MAGIC: u32 = 0xfbad;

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
pub(super) unsafe fn marked<T>(lock: Option<&Lock>, wait: impl FnOnce() -> T) -> T {
    let held = [lock, list_lock(), (*_IO_2_1_stdin_.get()).lock.as_ref()];
    let held = held.map(|lock| lock.filter(|lock| lock.owner.load(Relaxed) == this_thread()));
    held.iter().flatten().for_each(|lock| lock.owner.store(mark(), Relaxed));
    let outcome = counted_in(&context().under_stdio, wait);
    held.iter().flatten().for_each(|lock| lock.owner.store(this_thread(), Relaxed));
    outcome
}

/// `__lll_lock_wait_private`, the slow path of all of libc's own locks. `word` is the start of a `Lock` if it is stdio's.
pub unsafe fn wait_for_lock(word: *const AtomicU32) -> Option<()> {
    let (hooks, lock, context) = (attached_fiber()?, word.cast::<Lock>(), context());
    let (has_parked_sibling, is_list) =
        (context.under_stdio.get() > 0, list_lock().is_some_and(|it| ptr::eq(it, lock)));
    let (has_owner, start) = (lock.is_aligned() && is_readable(word.addr() + 8, word.addr()), clock::now());
    let mut parks = has_parked_sibling && (is_list || context.stuck_lock.get() == word.addr());
    // Acquire: pairs with libc's unlock.
    while (*word).swap(2, Acquire) != 0 {
        let waited = clock::now() - start;
        parks |= has_owner && (*lock).owner.load(Relaxed) == mark();
        if !parks && waited >= GRACE && (hooks.sets)() & sets::STDIO != 0 {
            parks = is_list || (has_owner && is_streams(lock));
        }
        if !parks && waited >= STUCK && context.behind_stdio.get() > 0 && !is_arenas(word) {
            context.stuck_lock.set(word.addr());
            parks = true;
        }
        if parks && has_parked_sibling && (hooks.is_exiting)() {
            // That sibling will never run again.
            break;
        } else if parks && !(hooks.is_exiting)() {
            let park = || shielded(hooks, || (hooks.futex)(word, 2, false, NEVER));
            keeping_errno(|| marked(None, || counted_in(&context.behind_stdio, park)));
        } else {
            // Its holder may be another client's fiber that has yet to park.
            let _ = futex::wait(&*word, futex::Flags::PRIVATE, 2, Some(&clock::timespec(GRACE)));
        }
    }
    if context.behind_stdio.get() == 0 {
        context.stuck_lock.set(0);
    }
    Some(())
}

/// Whether a lock that is held is a stream's. libc allocates each directly after its stream, but for the standard ones.
unsafe fn is_streams(lock: *const Lock) -> bool {
    const LONGEST_STREAM: usize = 400;
    let owns = |stream: *const Stream| (*stream).flags as u32 >> 16 == MAGIC && (*stream).lock == lock;
    let before = (size_of::<Stream>()..LONGEST_STREAM).step_by(8).map(|distance| lock.wrapping_byte_sub(distance));
    let before = before.take_while(|&start| is_readable(start.addr(), lock.addr())).map(|start| start.cast());
    let standard = [&_IO_2_1_stdin_, &_IO_2_1_stdout_, &_IO_2_1_stderr_].map(|stream| stream.get().cast_const());
    standard.into_iter().chain(before).any(owns)
}

/// Whether a lock is the first field of one of `malloc`'s arenas. Each has a bin that stays empty: two pointers to itself.
unsafe fn is_arenas(word: *const AtomicU32) -> bool {
    const LONGEST_ARENA: usize = 2400;
    let bins =
        (0..LONGEST_ARENA).step_by(8).map(|distance| word.wrapping_byte_add(distance).cast::<[AtomicUsize; 2]>());
    let is_empty = |bin: *const [AtomicUsize; 2]| (*bin).iter().all(|link| link.load(Relaxed) == bin.addr() - 16);
    bins.take_while(|bin| bin.is_aligned() && is_readable(bin.addr() + 12, word.addr())).any(is_empty)
}

/// Whether an aligned address can be read, given one that can. It takes no fault, since this process may not catch them.
unsafe fn is_readable(address: usize, known: usize) -> bool {
    let wait = (libc::FUTEX_WAIT | libc::FUTEX_PRIVATE_FLAG) as usize;
    address / page_size() == known / page_size()
        || syscall(libc::SYS_futex, [address, wait, u32::MAX as usize, ptr::from_ref(&AT_ONCE).addr()])
            != Err(Errno::FAULT)
}

const _: () = assert!(std::mem::offset_of!(Stream, fd) == 112 && std::mem::offset_of!(Stream, offset) == 144);
