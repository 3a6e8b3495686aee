//! A layout in a memfd: making one, and finding those of another process.

#![allow(unsafe_code)] // It maps the file.

use std::ops::Deref;
use std::os::fd::{AsFd, AsRawFd, OwnedFd};
use std::path::{Path, PathBuf};
use std::ptr::{self, NonNull};
use std::{fs, io};

use rustix::fs::{
    FileType, MemfdFlags, Mode, OFlags, SealFlags, fcntl_add_seals, fcntl_get_seals, fstat, fstatfs, ftruncate,
};
use rustix::io::{Errno, Result, pread, pwrite};
use rustix::mm::{MapFlags, MprotectFlags, ProtFlags, mmap, mprotect, munlock, munmap};
use rustix::process::{Resource, getrlimit};

const TMPFS_MAGIC: i64 = 0x0102_1994;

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

/// A page of another process's.
#[derive(Debug)]
pub struct Found<T> {
    /// The page.
    pub page: Page<T>,
    /// Tells it from every other page. A forked child may still hold its parent's.
    pub inode: u64,
    link: PathBuf,
}

impl<T: Layout> Found<T> {
    /// Opens its file again, unless the process has closed it.
    pub fn file(&self) -> io::Result<OwnedFd> {
        let same = Page::<T>::open(&self.link)?.filter(|(_, inode)| *inode == self.inode);
        same.map(|(file, _)| file).ok_or(io::ErrorKind::NotFound.into())
    }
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
    pub fn create() -> Result<(Self, OwnedFd)> {
        // Growing a file past this limit would raise SIGXFSZ.
        if getrlimit(Resource::Fsize).current.is_some_and(|limit| limit < size_of::<T>() as u64) {
            return Err(Errno::FBIG);
        }
        let file = rustix::fs::memfd_create(T::NAME, MemfdFlags::CLOEXEC | MemfdFlags::ALLOW_SEALING)?;
        ftruncate(&file, size_of::<T>() as u64)?;
        fcntl_add_seals(&file, SealFlags::SHRINK | SealFlags::GROW | SealFlags::SEAL)?;
        pwrite(&file, &T::MAGIC, 0)?;
        // SAFETY: it was just given its length, and sealed.
        Ok((unsafe { Self::map(&file) }?, file))
    }

    /// # Safety
    ///
    /// The file must be as long as the layout, and unable to shrink.
    unsafe fn map(file: impl AsFd) -> Result<Self> {
        // SAFETY: the kernel picks the address, and the later calls are on that new mapping. Under `mlockall`, one that
        // was accessible from the start would be filled at once.
        unsafe {
            let start = mmap(ptr::null_mut(), size_of::<T>(), ProtFlags::empty(), MapFlags::SHARED, file, 0)?;
            let page = Self(NonNull::new_unchecked(start.cast()));
            let _ = munlock(start, size_of::<T>());
            mprotect(start, size_of::<T>(), MprotectFlags::READ | MprotectFlags::WRITE).map(|()| page)
        }
    }

    /// Finds a process's pages of this layout. One of another version is `InvalidData`.
    pub fn find(pid: u32) -> io::Result<Vec<Found<T>>> {
        let mut pages: Vec<Found<T>> = Vec::new();
        for entry in fs::read_dir(format!("/proc/{pid}/fd"))? {
            let link = entry?.path();
            match Self::open(&link) {
                Err(error) if error.kind() != io::ErrorKind::NotFound => return Err(error),
                Ok(Some((file, inode))) if pages.len() < T::MOST && pages.iter().all(|found| found.inode != inode) => {
                    // SAFETY: `open` has checked its length and its seals.
                    pages.push(Found { page: unsafe { Self::map(file) }?, inode, link });
                }
                _ => {}
            }
        }
        Ok(pages)
    }

    /// The process is not trusted: it can put any file behind the link, at any moment.
    fn open(link: &Path) -> io::Result<Option<(OwnedFd, u64)>> {
        let name = format!("/memfd:{} (deleted)", T::NAME);
        let is_page = |link: &Path| fs::read_link(link).map(|target| target.as_os_str() == name.as_str());
        if !is_page(link)? {
            return Ok(None);
        }
        let pinned = rustix::fs::open(link, OFlags::PATH | OFlags::CLOEXEC, Mode::empty())?;
        let link = format!("/proc/self/fd/{}", pinned.as_raw_fd());
        // A file of huge pages could be emptied under the mapping.
        let (status, is_ordinary) = (fstat(&pinned)?, fstatfs(&pinned)?.f_type == TMPFS_MAGIC);
        if !is_page(link.as_ref())? || !is_ordinary || !FileType::from_raw_mode(status.st_mode).is_file() {
            return Ok(None);
        }
        let file = rustix::fs::open(link, OFlags::RDWR | OFlags::CLOEXEC | OFlags::NONBLOCK, Mode::empty())?;
        let mut magic = [0; 8];
        if !fcntl_get_seals(&file).is_ok_and(|seals| seals.contains(SealFlags::SHRINK)) || {
            pread(&file, &mut magic, 0)?;
            magic == [0; 8]
        } {
            // It is still being made.
            return Ok(None);
        }
        if magic != T::MAGIC || fstat(&file)?.st_size != size_of::<T>() as i64 {
            let (found, own) = (magic[7], T::MAGIC[7]);
            let problem = format!("its counters are of another tollfree version (layout {found}; this reads {own})");
            return Err(io::Error::new(io::ErrorKind::InvalidData, problem));
        }
        Ok(Some((file, status.st_ino)))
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
