//! Reading parts of a file into small buffers.

#![allow(unsafe_code)] // It fills ELF's structures from a file, and asks the kernel about a path that may be a bad pointer.

use core::ffi::{CStr, c_char, c_int};
use core::mem;
use core::ops::Range;

use rustix::fd::{AsFd, BorrowedFd};
use rustix::io::{Errno, Result};
use tollfree_sys::arch::syscall;
use tollfree_sys::fd::Owned;

/// A type that any bytes are a value of.
///
/// # Safety
///
/// The type must consist of integers, with no padding.
pub unsafe trait Plain: Copy {}

/// A value from the start of `bytes`, if there are enough.
pub(crate) fn parse<T: Plain>(bytes: &[u8]) -> Option<T> {
    // SAFETY: the bytes are there, and `T` is plain.
    (bytes.len() >= size_of::<T>()).then(|| unsafe { bytes.as_ptr().cast::<T>().read_unaligned() })
}

/// `fstatat`. The kernel judges the pointer, so a bad one gives `FAULT`.
pub(crate) fn status(folder: c_int, path: *const c_char, flags: c_int) -> Result<libc::stat> {
    // SAFETY: all zeros is a valid `stat`, and the kernel writes nothing else.
    unsafe {
        let mut status: libc::stat = mem::zeroed();
        syscall(libc::SYS_newfstatat, [folder as usize, path as usize, &raw mut status as usize, flags as usize])?;
        Ok(status)
    }
}

/// Joins the parts of a path in `buffer`.
pub(crate) fn join<'a>(buffer: &'a mut [u8], parts: &[&[u8]]) -> Result<&'a CStr> {
    let mut length = 0;
    for part in parts.iter().copied().chain([&b"\0"[..]]) {
        buffer.get_mut(length..length + part.len()).ok_or(Errno::NAMETOOLONG)?.copy_from_slice(part);
        length += part.len();
    }
    CStr::from_bytes_until_nul(buffer).map_err(|_| Errno::INVAL)
}

/// A file that is open for reading, or one that lies inside it.
pub struct File {
    fd: Owned,
    start: u64,
}

impl From<Owned> for File {
    fn from(fd: Owned) -> Self {
        Self { fd, start: 0 }
    }
}

impl File {
    /// Opens a file without waiting for a lease or for a FIFO's writer.
    pub fn open(folder: c_int, path: &CStr) -> Result<Self> {
        let flags = libc::O_RDONLY | libc::O_CLOEXEC | libc::O_NONBLOCK | libc::O_NOCTTY;
        // SAFETY: the kernel only reads the path, and the descriptor that it returns is new.
        unsafe {
            let fd = syscall(libc::SYS_openat, [folder as usize, path.as_ptr() as usize, flags as usize])?;
            Ok(Owned::from_raw(fd as c_int).into())
        }
    }

    /// The file that starts at this offset in it.
    pub(crate) fn inner(self, offset: u64) -> Self {
        Self { start: self.start.saturating_add(offset), ..self }
    }

    /// Its descriptor, and where it starts in that.
    pub(crate) fn into_parts(self) -> (Owned, u64) {
        (self.fd, self.start)
    }

    /// Closing any descriptor of a file ends the process's `fcntl` locks on it, and a program may lock its own file so as
    /// to run only once. The descriptor then stays open, also across an `exec`.
    pub fn close_unless_locked(self) {
        // SAFETY: the descriptor is this value's own. All zeros is a valid `flock`, which covers the whole file.
        unsafe {
            let fd = self.fd.raw() as usize;
            let mut lock = libc::flock { l_type: libc::F_WRLCK as _, ..mem::zeroed() };
            if syscall(libc::SYS_fcntl, [fd, libc::F_OFD_GETLK as usize, &raw mut lock as usize]).is_ok()
                && lock.l_type != libc::F_UNLCK as _
                && syscall(libc::SYS_getpid, []) == Ok(lock.l_pid as usize)
            {
                _ = syscall(libc::SYS_fcntl, [fd, libc::F_SETFD as usize, 0]);
                mem::forget(self);
            }
        }
    }

    /// Its size.
    pub fn size(&self) -> Result<u64> {
        status(self.fd.raw(), c"".as_ptr(), libc::AT_EMPTY_PATH).map(|status| status.st_size as u64)
    }

    /// Fills `buffer`, or as much of it as the file has from `offset`.
    pub fn read<'a>(&self, offset: u64, buffer: &'a mut [u8]) -> Result<&'a [u8]> {
        let length = rustix::io::pread(&self.fd, &mut *buffer, offset.saturating_add(self.start))?;
        Ok(&buffer[..length])
    }

    /// A structure of up to 64 bytes.
    pub fn value<T: Plain>(&self, offset: u64) -> Result<T> {
        parse(self.read(offset, &mut [0; 64][..size_of::<T>()])?).ok_or(Errno::NOEXEC)
    }

    /// A string that ends in a NUL.
    pub fn string<'a>(&self, offset: u64, buffer: &'a mut [u8]) -> Result<&'a CStr> {
        CStr::from_bytes_until_nul(self.read(offset, buffer)?).map_err(|_| Errno::NAMETOOLONG)
    }

    /// Shows `visit` each element of an array.
    pub fn for_each<T: Plain>(&self, array: Range<u64>, mut visit: impl FnMut(T)) -> Result<()> {
        let mut buffer = [0; 1024];
        let step = buffer.len() / size_of::<T>() * size_of::<T>();
        for offset in array.clone().step_by(step) {
            let wanted = (array.end - offset).min(step as u64) as usize;
            let bytes = self.read(offset, &mut buffer[..wanted])?;
            if bytes.len() < wanted {
                return Err(Errno::NOEXEC);
            }
            bytes.chunks(size_of::<T>()).filter_map(parse).for_each(&mut visit);
        }
        Ok(())
    }

    /// The offset just past the first `text`, which is short, in a part of the file.
    pub fn find(&self, part: Range<u64>, text: &[u8]) -> Result<Option<u64>> {
        let mut buffer = [0; 1024];
        let size = buffer.len();
        for offset in part.clone().step_by(size - text.len()) {
            let bytes = self.read(offset, &mut buffer[..(part.end - offset).min(size as u64) as usize])?;
            if let Some(index) = bytes.windows(text.len()).position(|window| window[0] == text[0] && window == text) {
                return Ok(Some(offset + (index + text.len()) as u64));
            }
            if bytes.len() < size {
                break;
            }
        }
        Ok(None)
    }
}

impl AsFd for File {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.fd.as_fd()
    }
}
