//! Finding the pages of another process.

#![allow(unsafe_code)] // It maps their files.

use std::os::fd::{AsRawFd, OwnedFd};
use std::path::{Path, PathBuf};
use std::prelude::rust_2024::*;
use std::{format, fs, io};

use rustix::fs::{FileType, Mode, OFlags, SealFlags, fcntl_get_seals, fstat, fstatfs};
use rustix::io::pread;

use crate::page::{Layout, Page};

const TMPFS_MAGIC: i64 = 0x0102_1994;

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

impl<T: Layout> Page<T> {
    /// Finds a process's pages of this layout. One of another version is `InvalidData`.
    pub fn find(pid: u32) -> io::Result<Vec<Found<T>>> {
        Self::find_among(fs::read_dir(format!("/proc/{pid}/fd"))?.map(|entry| Ok(entry?.path())))
    }

    /// Like [`find`](Self::find), for a caller that has listed the links in `/proc/PID/fd` that may be pages.
    pub fn find_among(links: impl Iterator<Item = io::Result<PathBuf>>) -> io::Result<Vec<Found<T>>> {
        let mut pages: Vec<Found<T>> = Vec::new();
        for link in links {
            let link = link?;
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
        // A page that is still being made has no seals, or no magic.
        if !fcntl_get_seals(&file).is_ok_and(|seals| seals.contains(SealFlags::SHRINK)) {
            return Ok(None);
        }
        let mut magic = [0; 8];
        pread(&file, &mut magic, 0)?;
        if magic == [0; 8] {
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
