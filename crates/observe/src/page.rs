//! A layout in a memfd.

#![allow(unsafe_code)] // It maps the file.

use core::ffi::c_void;
use core::mem::ManuallyDrop;
use core::ops::Deref;
use core::ptr::{self, NonNull};

use rustix::fd::AsFd;
use rustix::fs::{MemfdFlags, SealFlags, fcntl_add_seals, ftruncate, memfd_create};
use rustix::io::{Errno, Result, pwrite};
use rustix::mm::{MapFlags, MprotectFlags, ProtFlags, mmap, mprotect, munlock, munmap};
use rustix::process::{Resource, getrlimit};
use tollfree_sys::fd::Owned;

/// What a page can hold.
///
/// # Safety
///
/// The type must be `repr(C)` and made only of atomics, so that any bits are valid and anyone may change them. Its first
/// eight bytes are the page's, for the magic.
pub unsafe trait Layout: Sync {
    /// The memfd's name, which every version keeps.
    const NAME: &'static str;
    /// Seven letters and the layout's version.
    const MAGIC: [u8; 8];
    /// How many of one process's pages a reader takes.
    const MOST: usize;
}

/// A mapping of a layout. Only the parts that were used take memory.
#[derive(Debug)]
pub struct Page<T>(NonNull<T>);

// SAFETY: a page gives out only `&T`, and a layout is `Sync`.
unsafe impl<T: Layout> Send for Page<T> {}
// SAFETY: as above.
unsafe impl<T: Layout> Sync for Page<T> {}

impl<T: Layout> Page<T> {
    /// Makes a page, without allocating. Others can find it for as long as the descriptor stays open.
    pub fn create() -> Result<(Self, Owned)> {
        // Growing a file past this limit would raise SIGXFSZ.
        if getrlimit(Resource::Fsize).current.is_some_and(|limit| limit < size_of::<T>() as u64) {
            return Err(Errno::FBIG);
        }
        let file = Owned::from(memfd_create(T::NAME, MemfdFlags::CLOEXEC | MemfdFlags::ALLOW_SEALING)?);
        ftruncate(&file, size_of::<T>() as u64)?;
        fcntl_add_seals(&file, SealFlags::SHRINK | SealFlags::GROW | SealFlags::SEAL)?;
        pwrite(&file, &T::MAGIC, 0)?;
        // SAFETY: it was just given its length, and sealed.
        Ok((unsafe { Self::map(&file) }?, file))
    }

    /// # Safety
    ///
    /// The file must be as long as the layout, and unable to shrink.
    pub(crate) unsafe fn map(file: impl AsFd) -> Result<Self> {
        // SAFETY: the kernel picks the address, and the later call is on that new mapping.
        unsafe {
            let start = mmap(ptr::null_mut(), size_of::<T>(), ProtFlags::empty(), MapFlags::SHARED, file, 0)?;
            let page = Self(NonNull::new_unchecked(start.cast()));
            enable(start, size_of::<T>()).map(|()| page)
        }
    }

    pub(crate) fn into_raw(self) -> NonNull<T> {
        ManuallyDrop::new(self).0
    }

    /// # Safety
    ///
    /// The pointer must come from `into_raw`, and no reference into the page may be used after the result is dropped.
    pub(crate) unsafe fn from_raw(page: NonNull<T>) -> Self {
        Self(page)
    }
}

/// Makes a new mapping accessible. Under `mlockall`, one that was so from the start would have been filled at once.
///
/// # Safety
///
/// The range must be a mapping of the caller's own.
pub(crate) unsafe fn enable(start: *mut c_void, size: usize) -> Result<()> {
    // SAFETY: the caller answers for the range.
    unsafe {
        let _ = munlock(start, size);
        mprotect(start, size, MprotectFlags::READ | MprotectFlags::WRITE)
    }
}

impl<T> Deref for Page<T> {
    type Target = T;

    #[inline]
    fn deref(&self) -> &T {
        // SAFETY: the mapping is as long as `T`, cannot shrink, and lasts until `drop`. Any bits are a valid layout.
        unsafe { self.0.as_ref() }
    }
}

impl<T> Drop for Page<T> {
    fn drop(&mut self) {
        // SAFETY: this is the mapping that `map` made, and every borrow of it has ended.
        let _ = unsafe { munmap(self.0.as_ptr().cast(), size_of::<T>()) };
    }
}
