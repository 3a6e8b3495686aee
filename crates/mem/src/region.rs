//! Mapped memory, and the sealed files through which processes share it.

#![allow(unsafe_code)] // It maps and unmaps.

use std::ffi::CStr;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::ptr;

use rustix::fs::{self, MemfdFlags, SealFlags};
use rustix::io::{Errno, Result};
use rustix::mm::{self, MapFlags, MprotectFlags, MremapFlags, ProtFlags};
use rustix::process::{Resource, getrlimit};

/// The size of a page.
pub const PAGE: usize = 4096;

const TMPFS_MAGIC: fs::FsWord = 0x0102_1994;
const FIXED_SIZE: SealFlags = SealFlags::SHRINK.union(SealFlags::GROW);
const ACCESS: ProtFlags = ProtFlags::READ.union(ProtFlags::WRITE);

/// A mapping that starts out as zeros and takes memory only where it is touched.
///
/// Another process may write to it at any moment, so it offers a pointer and never a slice.
#[derive(Debug)]
pub struct Region {
    start: *mut u8,
    size: usize,
}

// SAFETY: a mapping belongs to no thread.
unsafe impl Send for Region {}

impl Region {
    /// Makes a region, and the file through which another process can map it.
    pub fn create(name: &CStr, size: usize) -> Result<(Self, OwnedFd)> {
        // Growing a file past this limit would raise SIGXFSZ.
        if getrlimit(Resource::Fsize).current.is_some_and(|limit| limit < size as u64) {
            return Err(Errno::FBIG);
        }
        let file = fs::memfd_create(name, MemfdFlags::CLOEXEC | MemfdFlags::ALLOW_SEALING)?;
        fs::ftruncate(&file, size as u64)?;
        fs::fcntl_add_seals(&file, FIXED_SIZE | SealFlags::SEAL)?;
        Ok((Self::map(file.as_fd(), size)?, file))
    }

    /// Maps a file from a peer that is not trusted. Anything that could raise SIGBUS or stall a page fault is refused
    /// with `INVAL`: only a tmpfs file that is sealed at exactly this size will do.
    pub fn open(file: BorrowedFd<'_>, size: usize) -> Result<Self> {
        // The seals come first: they fix the size, and asking a FUSE file anything else could block.
        let sound = fs::fcntl_get_seals(file).is_ok_and(|seals| seals.contains(FIXED_SIZE))
            && fs::fstatfs(file)?.f_type == TMPFS_MAGIC
            && fs::fstat(file)?.st_size == size as i64;
        if sound { Self::map(file, size) } else { Err(Errno::INVAL) }
    }

    /// Makes a region that is shared with the children of later forks, and with nobody else.
    pub fn inherited(size: usize) -> Result<Self> {
        // SAFETY: the kernel picks the address, and the later calls are on that new mapping. Under `mlockall`, one that
        // was accessible from the start would be filled at once.
        unsafe {
            let start =
                mm::mmap_anonymous(ptr::null_mut(), size, ProtFlags::empty(), MapFlags::SHARED | MapFlags::NORESERVE)?;
            let region = Self { start: start.cast(), size };
            let _ = mm::munlock(start, size);
            mm::mprotect(start, size, MprotectFlags::READ | MprotectFlags::WRITE).map(|()| region)
        }
    }

    /// Makes a region for this process alone.
    pub fn private(size: usize) -> Result<Self> {
        // SAFETY: the kernel picks the address, so nothing is overwritten.
        let start = unsafe { mm::mmap_anonymous(ptr::null_mut(), size, ACCESS, MapFlags::PRIVATE)? };
        Ok(Self { start: start.cast(), size })
    }

    fn map(file: BorrowedFd<'_>, size: usize) -> Result<Self> {
        // SAFETY: the kernel picks the address, so nothing is overwritten.
        let start = unsafe { mm::mmap(ptr::null_mut(), size, ACCESS, MapFlags::SHARED, file, 0)? };
        Ok(Self { start: start.cast(), size })
    }

    /// Lengthens a private region, which may move it.
    pub fn grow(&mut self, size: usize) -> Result<()> {
        // SAFETY: the range is this region's own, and whoever kept a pointer to it answers for that pointer.
        self.start = unsafe { mm::mremap(self.start.cast(), self.size, size, MremapFlags::MAYMOVE)? }.cast();
        self.size = size;
        Ok(())
    }

    /// The first byte, which is aligned to a page.
    pub fn as_ptr(&self) -> *mut u8 {
        self.start
    }

    /// The length in bytes.
    pub fn size(&self) -> usize {
        self.size
    }
}

impl Drop for Region {
    fn drop(&mut self) {
        // SAFETY: the range is this region's own.
        let _ = unsafe { mm::munmap(self.start.cast(), self.size) };
    }
}
