//! Each thread's own stack, and in the image its storage too.
//!
//! ```text
//!   | the stack, which grows down | the block: a Header, and then the image's thread-local variables |
//! ```
//!
//! A thread's last instructions may run with no stack at all, so its end is not seen. Instead the stacks are listed, and
//! whenever their number has doubled, those whose threads have gone are unmapped.

use core::ptr::{self, null_mut};
use core::sync::atomic::Ordering::{Acquire, Relaxed, Release};
use core::sync::atomic::{AtomicPtr, AtomicUsize};

use rustix::mm::{self, MapFlags, ProtFlags};
use tollfree_process::sandbox;
use tollfree_sys::arch::{BLOCK_HEADER, syscall};
use tollfree_sys::{Errno, Result};

use crate::arch::{self, BLOCK_SIZE, STACK_SIZE};
use crate::state::state;

/// The start of a block.
#[repr(C)]
struct Header {
    /// Its own address, which is where the image's threads find that.
    own: usize,
    next: *mut Header,
    /// Its thread. A forked child has copies of its parent's blocks, and uses one of them.
    process: i32,
    thread: i32,
}

const _: () = assert!(size_of::<Header>() <= BLOCK_HEADER);

/// The list. A block is pushed with release, and the whole list is taken with acquire, so no lock is held at a `fork`.
static LIST: AtomicPtr<Header> = AtomicPtr::new(null_mut());
/// How many more blocks may be listed before the next search. Relaxed: it need not be exact.
static ALLOWANCE: AtomicUsize = AtomicUsize::new(FEWEST);
const FEWEST: usize = 16;

/// Maps a stack, and returns its block.
pub fn map() -> Result<usize> {
    let (access, kind) = (ProtFlags::READ | ProtFlags::WRITE, MapFlags::PRIVATE | MapFlags::STACK);
    // SAFETY: the kernel chooses the address, and the block lies within the mapping.
    unsafe {
        let block = mm::mmap_anonymous(null_mut(), STACK_SIZE, access, kind)?.byte_add(STACK_SIZE - BLOCK_SIZE);
        (*block.cast::<Header>()).own = block.addr();
        Ok(block.expose_provenance())
    }
}

/// # Safety
///
/// The block must have come from [`map`] or from the entry, and no thread may use it again.
pub unsafe fn unmap(block: usize) {
    // SAFETY: the caller answers for it.
    let _ = unsafe { mm::munmap((block + BLOCK_SIZE - STACK_SIZE) as _, STACK_SIZE) };
}

/// Gives the image's first thread its storage.
///
/// # Safety
///
/// Call it once, in the image, before anything that uses a thread's storage.
#[inline(never)]
pub unsafe fn adopt_first_thread() -> Result<()> {
    let block = map()?;
    // SAFETY: the block is new. The compiler may move a look at the thread's storage to before the call that provides it,
    // so that is left to another function.
    unsafe { arch::set_block(block).map(|_| note_stack(block)) }
}

#[inline(never)]
fn note_stack(block: usize) {
    state().stack.set(block);
}

/// Lists the stack that the entry has just mapped for this thread, if it has.
#[inline(always)]
pub fn list_if_new() {
    let block = state().stack.get();
    // A call from an alternate signal stack maps none.
    if !cfg!(freestanding) && block != 0 && !state().is_listed.replace(true) {
        // SAFETY: this is the first call on that stack, so it still ends at its block.
        unsafe { list(block, rustix::thread::gettid().as_raw_pid()) };
    }
}

/// Has a block unmapped some time after this thread of the process has ended.
///
/// # Safety
///
/// No other thread may use the block, and it must not be listed yet.
#[cold]
pub unsafe fn list(block: usize, thread: i32) {
    let (header, process) = (block as *mut Header, rustix::process::getpid().as_raw_pid());
    // SAFETY: the caller answers for it, and the thread itself never touches these fields.
    unsafe {
        ((*header).process, (*header).thread) = (process, thread);
        push(header);
    }
    if ALLOWANCE.fetch_sub(1, Relaxed) == 1 && !sandbox::is_confined() {
        ALLOWANCE.store(FEWEST + unmap_unused(process), Relaxed);
    }
}

/// # Safety
///
/// The header must be in no list.
unsafe fn push(header: *mut Header) {
    let link = |first| {
        // SAFETY: the caller answers for it.
        unsafe { (*header).next = first };
        Some(header)
    };
    let _ = LIST.fetch_update(Release, Relaxed, link);
}

/// Returns how many are left.
fn unmap_unused(process: i32) -> usize {
    let (mut header, mut kept) = (LIST.swap(ptr::null_mut(), Acquire), 0);
    while !header.is_null() {
        // SAFETY: this thread has taken the list. Signal 0 only asks, and a thread that has gone never comes back.
        unsafe {
            let Header { next, process: owner, thread, .. } = header.read();
            if owner == process && syscall(libc::SYS_tgkill, [owner as usize, thread as usize, 0]) == Err(Errno::SRCH) {
                unmap(header.addr());
            } else {
                push(header);
                kept += 1;
            }
            header = next;
        }
    }
    kept
}
