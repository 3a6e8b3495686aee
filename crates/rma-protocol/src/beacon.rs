//! A word that tells importers, without a system call, whether the exporter is still there.
//!
//! It is a robust futex that one of the exporter's threads owns. However that process ends, or if it calls `exec`, the
//! kernel marks the word before anyone can see the process gone. Importers can only read it.

#![allow(unsafe_code)] // It registers a list with the kernel.

use std::os::fd::{BorrowedFd, OwnedFd};
use std::ptr;
use std::sync::atomic::AtomicU32;
use std::sync::atomic::Ordering::{Relaxed, SeqCst};

use rustix::io::Result;
use rustix::thread::gettid;
use tollfree_shm::mapping::Mapping;
use tollfree_sys::arch::{MAX_PAGE_SIZE as PAGE, syscall};

use crate::link::Fault;

const OUT: u32 = 0;
/// The kernel's `FUTEX_OWNER_DIED`. Thread ids lie between `OUT` and this.
const OWNER_DIED: u32 = 1 << 30;

/// The kernel's `robust_list_head`.
#[repr(C)]
struct Head {
    first: usize,
    /// From an entry to its word.
    distance: usize,
    pending: usize,
}

/// Either side's mapping of the word.
#[derive(Debug)]
pub struct Beacon(Mapping);

impl Beacon {
    /// Makes one that is not lit yet.
    pub fn create() -> Result<(Self, OwnedFd)> {
        Mapping::create_protected(c"tollfree-beacon", PAGE).map(|(page, file)| (Self(page), file.into()))
    }

    /// Maps an exporter's.
    pub fn open(file: BorrowedFd<'_>) -> Result<Self> {
        Mapping::open_protected(file, PAGE).map(Self)
    }

    #[inline]
    fn word(&self) -> &AtomicU32 {
        // SAFETY: the page is aligned and lives as long as `self`. Relaxed loads are allowed on read-only memory.
        unsafe { AtomicU32::from_ptr(self.0.as_ptr().cast()) }
    }

    /// Lights it and runs `work`. That displaces libc's list, so this thread must never take a robust mutex.
    pub fn keep_lit(&self, work: impl FnOnce()) {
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

    /// Shows the state of an exporter on another host: lit, or dead. Only its maker may call this.
    pub fn stand_in(&self, is_alive: bool) {
        // Relaxed: it publishes nothing else.
        self.word().store(if is_alive { 1 } else { OWNER_DIED }, Relaxed);
    }

    /// Says that the export has ended.
    pub fn put_out(&self) {
        // SeqCst: comes before the `membarrier` in `unexport`, which stands in for a fence before `check`.
        self.word().store(OUT, SeqCst);
    }

    /// Whether it is still lit.
    #[inline(always)]
    pub fn check(&self) -> std::result::Result<(), Fault> {
        // Relaxed: `arch::copy` keeps its place among copies, and see `put_out`.
        match self.word().load(Relaxed) {
            1..OWNER_DIED => Ok(()),
            OUT => Err(Fault::Closed),
            _ => Err(Fault::Died),
        }
    }
}
