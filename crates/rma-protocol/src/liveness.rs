//! A word that tells importers, without a system call, whether the exporter is still there.
//!
//! It is a robust futex that one of the exporter's threads owns. However that process ends, or if it calls `exec`, the
//! kernel marks the word before anyone can see the process gone. Importers can only read it.

#![allow(unsafe_code)] // It registers a list with the kernel.

use std::os::fd::{BorrowedFd, OwnedFd};
use std::ptr;
use std::sync::atomic::Ordering::{Acquire, Relaxed, SeqCst};
use std::sync::atomic::{AtomicU32, compiler_fence, fence};

use rustix::io::Result;
use rustix::thread::gettid;
use tollfree_shm::mapping::Mapping;
use tollfree_shm::window::{ReadOnly, Writable};
use tollfree_sys::arch::{MAX_PAGE_SIZE, syscall};

use crate::link::Fault;

/// The size of the word's file.
pub const FILE_SIZE: usize = MAX_PAGE_SIZE;

const CLOSED: u32 = 0;
/// The kernel's `FUTEX_OWNER_DIED`. Thread ids lie between `CLOSED` and this.
const OWNER_DIED: u32 = 1 << 30;

/// The kernel's `robust_list_head`.
#[repr(C)]
struct Head {
    first: usize,
    /// From an entry to its word.
    distance: usize,
    pending: usize,
}

/// A mapping of the word. Only the exporter's is writable.
#[derive(Debug)]
pub struct LivenessWord<A = Writable>(Mapping<A>);

impl LivenessWord {
    /// Makes a word that reads as closed.
    pub fn create() -> Result<(Self, OwnedFd)> {
        Mapping::create_protected(c"tollfree-liveness", FILE_SIZE).map(|(page, file)| (Self(page), file.into()))
    }

    #[inline]
    fn word(&self) -> &AtomicU32 {
        // SAFETY: the page is aligned, writable, and lives as long as `self`.
        unsafe { AtomicU32::from_ptr(self.0.as_ptr().cast()) }
    }

    /// Makes this thread the word's owner, and runs `work`. That displaces libc's list, so this thread must never take
    /// a robust mutex.
    pub fn hold_during(&self, work: impl FnOnce()) {
        struct Registered;
        impl Drop for Registered {
            fn drop(&mut self) {
                // SAFETY: a null list is none.
                let _ = unsafe { syscall(libc::SYS_set_robust_list, [0, size_of::<Head>()]) };
            }
        }
        // The list is a circle of the head and one entry. Both are private, so importers learn no address.
        let mut entry = 0_usize;
        let first = (&raw mut entry).expose_provenance();
        let head = Head { first, distance: self.0.as_ptr().addr().wrapping_sub(first), pending: 0 };
        let address = ptr::from_ref(&head).expose_provenance();
        // SAFETY: `_registered` withdraws the list before its two parts go. Where the call is refused, a death is still
        // noticed by whoever sleeps on a link.
        let _registered = unsafe {
            (&raw mut entry).write(address);
            let _ = syscall(libc::SYS_set_robust_list, [address, size_of::<Head>()]);
            Registered
        };
        // Relaxed: importers come by the file later, through the kernel.
        self.word().store(gettid().as_raw_nonzero().get() as u32, Relaxed);
        work();
    }

    /// Shows the state of an exporter on another host: alive, or dead.
    pub fn mirror_remote(&self, is_alive: bool) {
        // Relaxed: it publishes nothing else.
        self.word().store(if is_alive { 1 } else { OWNER_DIED }, Relaxed);
    }

    /// Says that the export has ended.
    pub fn close(&self) {
        // SeqCst: pairs with `check`, and with `check_after_writes` through the unexport's `membarrier`.
        self.word().store(CLOSED, SeqCst);
    }
}

impl LivenessWord<ReadOnly> {
    /// Maps an exporter's.
    pub fn open(file: BorrowedFd<'_>) -> Result<Self> {
        Mapping::open_protected(file, FILE_SIZE).map(Self)
    }

    /// Whether the exporter is still there. Later copies do not overtake this.
    #[inline(always)]
    pub fn check(&self) -> std::result::Result<(), Fault> {
        // SAFETY: the page is aligned and lives as long as `self`. A relaxed load is allowed on read-only memory.
        let word = unsafe { AtomicU32::from_ptr(self.0.as_ptr().cast()) }.load(Relaxed);
        // Acquire: pairs with `close`. An acquiring load is not allowed on read-only memory.
        fence(Acquire);
        match word {
            1..OWNER_DIED => Ok(()),
            CLOSED => Err(Fault::Closed),
            _ => Err(Fault::Died),
        }
    }

    /// As [`check`](Self::check). If it succeeds, an unexport will see all that this thread has written before.
    #[inline(always)]
    pub fn check_after_writes(&self) -> std::result::Result<(), Fault> {
        // SeqCst: pairs with the `membarrier` in an unexport, which makes this a full fence.
        compiler_fence(SeqCst);
        self.check()
    }
}
