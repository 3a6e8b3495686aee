//! Mapped memory, and the sealed files through which processes share it.

#![allow(unsafe_code)] // It maps and unmaps.

use core::ffi::CStr;
use core::marker::PhantomData;
use core::ptr;
use core::sync::atomic::Ordering::Acquire;
use core::sync::atomic::fence;

use rustix::fd::{AsFd, BorrowedFd};
use rustix::fs::{self, MemfdFlags, SealFlags, SeekFrom};
use rustix::io::{Errno, Result};
use rustix::mm::{self, MapFlags, MprotectFlags, MremapFlags, MsyncFlags, ProtFlags};
use rustix::process::{Resource, getrlimit};
use tollfree_sys::fd::Owned;
use tollfree_sys::{arch, page_size};

use crate::window::{ReadOnly, Window, Writable};

const TMPFS_MAGIC: fs::FsWord = 0x0102_1994;
const FIXED_SIZE: SealFlags = SealFlags::SHRINK.union(SealFlags::GROW);
const ACCESS: ProtFlags = ProtFlags::READ.union(ProtFlags::WRITE);

/// Memory that starts out as zeros and is resident only where it is touched.
///
/// Another process may write to it at any moment, so it offers a pointer and never a slice.
#[derive(Debug)]
pub struct Mapping<A = Writable> {
    start: *mut u8,
    size: usize,
    access: PhantomData<A>,
}

// SAFETY: a mapping belongs to no thread.
unsafe impl<A> Send for Mapping<A> {}
// SAFETY: a shared reference gives out only windows, and references to atomics.
unsafe impl<A> Sync for Mapping<A> {}

impl Mapping {
    /// Makes a shared mapping, and the file through which another process can map it.
    pub fn create(name: &CStr, size: usize) -> Result<(Self, Owned)> {
        Self::create_sealed(name, size, SealFlags::empty(), Self::map)
    }

    /// As [`create`](Self::create), but an earlier `mlockall` neither fills nor counts the mapping.
    pub fn create_unlocked(name: &CStr, size: usize) -> Result<(Self, Owned)> {
        Self::create_sealed(name, size, SealFlags::empty(), Self::map_unlocked)
    }

    /// As [`create`](Self::create), but only this mapping can ever write. Opening the file read-only would not do:
    /// anyone who holds it can open it again through `/proc`. The seal needs Linux 5.1.
    pub fn create_protected(name: &CStr, size: usize) -> Result<(Self, Owned)> {
        Self::create_sealed(name, size, SealFlags::FUTURE_WRITE, Self::map)
    }

    fn create_sealed(
        name: &CStr,
        size: usize,
        seals: SealFlags,
        map: fn(BorrowedFd<'_>, usize) -> Result<Self>,
    ) -> Result<(Self, Owned)> {
        // Growing a file past this limit would raise SIGXFSZ.
        if getrlimit(Resource::Fsize).current.is_some_and(|limit| limit < size as u64) {
            return Err(Errno::FBIG);
        }
        let file = Owned::from(fs::memfd_create(name, MemfdFlags::CLOEXEC | MemfdFlags::ALLOW_SEALING)?);
        fs::ftruncate(&file, size as u64)?;
        let mapping = map(file.as_fd(), size)?;
        fs::fcntl_add_seals(&file, FIXED_SIZE | SealFlags::SEAL | seals)?;
        Ok((mapping, file))
    }

    /// Maps a file from a peer that is not trusted. Anything that could raise SIGBUS or stall a page fault is refused
    /// with `INVAL`: only a tmpfs file that is sealed at exactly this size will do.
    pub fn open(file: BorrowedFd<'_>, size: usize) -> Result<Self> {
        examine(file, size)?;
        Self::map(file, size)
    }

    /// As [`open`](Self::open), but an earlier `mlockall` neither fills nor counts the mapping.
    pub fn open_unlocked(file: BorrowedFd<'_>, size: usize) -> Result<Self> {
        examine(file, size)?;
        Self::map_unlocked(file, size)
    }

    /// Maps these offsets and lengths of a file one after another. The file is checked as by [`open`](Self::open).
    pub fn stitch(file: BorrowedFd<'_>, size: usize, pieces: &[(usize, usize)]) -> Result<Self> {
        examine(file, size)?;
        if pieces.iter().any(|&(offset, length)| offset > size || length > size - offset) {
            return Err(Errno::INVAL);
        }
        let mapping =
            Self::private(pieces.iter().try_fold(0usize, |sum, piece| sum.checked_add(piece.1)).ok_or(Errno::INVAL)?)?;
        let mut place = mapping.start;
        for &(offset, length) in pieces {
            // SAFETY: it replaces part of the new mapping, which nothing uses yet.
            unsafe { mm::mmap(place.cast(), length, ACCESS, MapFlags::SHARED | MapFlags::FIXED, file, offset as u64)? };
            place = place.wrapping_add(length);
        }
        Ok(mapping)
    }

    /// Copies this mapping, whose file is `file`, to `fresh`, and puts that one's pages at this address in one step.
    /// Whoever else maps `file` is left with the old pages. A write during the call may be lost.
    ///
    /// The first page is copied first, so the new pages hold all that a release store in that page has published.
    pub fn move_to(&self, file: BorrowedFd<'_>, fresh: Self) -> Result<()> {
        if fresh.size != self.size {
            return Err(Errno::INVAL);
        }
        let mut done = 0;
        // Reading a hole would fill it.
        while done < self.size {
            let from = match fs::seek(file, SeekFrom::Data(done as u64)) {
                Err(Errno::NXIO) => break,
                found => found? as usize,
            };
            // The first page goes alone. A peer may punch holes meanwhile, so insist on progress.
            let hole = if from == 0 { 0 } else { fs::seek(file, SeekFrom::Hole(from as u64))? as usize };
            done = hole.max(from + page_size()).min(self.size);
            if let Some((old, new)) = self.window().slice(from..done).zip(fresh.window().slice(from..done)) {
                new.copy_from(old);
            }
            // Acquire: pairs with a peer's release store in the first page.
            fence(Acquire);
        }
        // SAFETY: both ranges are these mappings' own and of one size. This one is mapped whenever the block is left.
        unsafe {
            let start = self.start.cast();
            if let Err(error) = mm::mremap_fixed(fresh.start.cast(), self.size, self.size, MremapFlags::MAYMOVE, start)
            {
                // Out of memory, the kernel can fail after it has unmapped the target, to which windows still point.
                if mm::msync(start, self.size, MsyncFlags::ASYNC).is_err() {
                    arch::abort();
                }
                return Err(error);
            }
        }
        // Its address is free now, and may be someone else's already.
        core::mem::forget(fresh);
        Ok(())
    }

    /// Makes a mapping that is shared with the children of later forks, and with nobody else.
    pub fn inherited(size: usize) -> Result<Self> {
        let flags = MapFlags::SHARED | MapFlags::NORESERVE;
        // SAFETY: the kernel picks the address, so nothing is overwritten.
        let start = unsafe { mm::mmap_anonymous(ptr::null_mut(), size, ProtFlags::empty(), flags)? };
        Self { start: start.cast(), size, access: PhantomData }.unlock_and_enable()
    }

    fn map_unlocked(file: BorrowedFd<'_>, size: usize) -> Result<Self> {
        // SAFETY: the kernel picks the address, so nothing is overwritten.
        let start = unsafe { mm::mmap(ptr::null_mut(), size, ProtFlags::empty(), MapFlags::SHARED, file, 0)? };
        Self { start: start.cast(), size, access: PhantomData }.unlock_and_enable()
    }

    /// Makes a new mapping accessible. Under `mlockall`, one that was so from the start would be filled at once.
    fn unlock_and_enable(self) -> Result<Self> {
        // SAFETY: the range is this mapping's own, and nothing uses it yet.
        unsafe {
            let _ = mm::munlock(self.start.cast(), self.size);
            mm::mprotect(self.start.cast(), self.size, MprotectFlags::READ | MprotectFlags::WRITE).map(|()| self)
        }
    }

    /// Makes a mapping for this process alone.
    pub fn private(size: usize) -> Result<Self> {
        // SAFETY: the kernel picks the address, so nothing is overwritten.
        let start = unsafe { mm::mmap_anonymous(ptr::null_mut(), size, ACCESS, MapFlags::PRIVATE)? };
        Ok(Self { start: start.cast(), size, access: PhantomData })
    }

    fn map(file: BorrowedFd<'_>, size: usize) -> Result<Self> {
        // SAFETY: the kernel picks the address, so nothing is overwritten.
        let start = unsafe { mm::mmap(ptr::null_mut(), size, ACCESS, MapFlags::SHARED, file, 0)? };
        Ok(Self { start: start.cast(), size, access: PhantomData })
    }

    /// Lengthens the mapping, which may move it.
    ///
    /// # Safety
    ///
    /// It must be [`private`](Self::private). Any other would reach past the end of its file, where an access faults.
    pub unsafe fn grow(&mut self, size: usize) -> Result<()> {
        // SAFETY: the range is this mapping's own, and whoever kept a pointer to it answers for that pointer.
        self.start = unsafe { mm::mremap(self.start.cast(), self.size, size, MremapFlags::MAYMOVE)? }.cast();
        self.size = size;
        Ok(())
    }
}

impl Mapping<ReadOnly> {
    /// As [`Mapping::open`], for reading only. It accepts a file from [`Mapping::create_protected`].
    pub fn open_protected(file: BorrowedFd<'_>, size: usize) -> Result<Self> {
        examine(file, size)?;
        // SAFETY: the kernel picks the address, so nothing is overwritten.
        let start = unsafe { mm::mmap(ptr::null_mut(), size, ProtFlags::READ, MapFlags::SHARED, file, 0)? };
        Ok(Self { start: start.cast(), size, access: PhantomData })
    }
}

impl<A> Mapping<A> {
    /// The first byte, which is aligned to a page.
    pub fn as_ptr(&self) -> *mut u8 {
        self.start
    }

    /// The length in bytes.
    pub fn size(&self) -> usize {
        self.size
    }

    /// All its bytes.
    #[inline]
    pub fn window(&self) -> Window<'_, A> {
        // SAFETY: the range stays mapped while the mapping is borrowed, with the access that `A` names.
        unsafe { Window::with_access(self.start, self.size) }
    }
}

fn examine(file: BorrowedFd<'_>, size: usize) -> Result<()> {
    // The seals come first: they fix the size, and asking a FUSE file anything else could block.
    let sound = fs::fcntl_get_seals(file).is_ok_and(|seals| seals.contains(FIXED_SIZE))
        && fs::fstatfs(file)?.f_type == TMPFS_MAGIC
        && fs::fstat(file)?.st_size == size as i64;
    if sound { Ok(()) } else { Err(Errno::INVAL) }
}

impl<A> Drop for Mapping<A> {
    fn drop(&mut self) {
        // SAFETY: the range is this mapping's own.
        let _ = unsafe { mm::munmap(self.start.cast(), self.size) };
    }
}
