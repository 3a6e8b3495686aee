//! What libc's `read` and `write` cost over the bare system calls, on a descriptor that is not a socket.
//!
//! A few nanoseconds drown in the difference between two processes. So one process alternates short batches of both, from
//! the same loop, and reports the median difference. The library's cost is how much that grows.
#![expect(unsafe_code, reason = "calls libc's functions by address")]

use std::ffi::{CStr, c_void};
use std::os::fd::{AsRawFd, BorrowedFd, OwnedFd};
use std::time::{Duration, Instant};
use std::{fs::File, io, mem::transmute, slice};

use anyhow::{Context, Result, ensure};
use rustix::fs::{MemfdFlags, memfd_create};
use serde::{Deserialize, Serialize};

use crate::harness::{Sample, stats};

#[derive(Clone, Copy, Serialize, Deserialize)]
pub enum Descriptor {
    File,
    Pipe,
}

type Transfer = unsafe extern "C" fn(i32, *mut u8, usize) -> isize;

pub fn overhead(descriptor: Descriptor, time: Duration) -> Result<Sample> {
    let (reader, writer) = open(descriptor)?;
    // SAFETY: the name is a C string, and the library is loaded already.
    let own = unsafe { libc::dlopen(c"libc.so.6".as_ptr(), libc::RTLD_LAZY | libc::RTLD_NOLOAD) };
    ensure!(!own.is_null(), "this is not glibc");
    let direct = [bare_write as Transfer, bare_read];
    // SAFETY: both handles are live.
    let (wrapped, libcs) = unsafe { (write_and_read(libc::RTLD_DEFAULT)?, write_and_read(own)?) };
    let mut differences = Vec::new();
    let start = Instant::now();
    while start.elapsed() < time {
        // SAFETY: both pairs are a `write` and a `read`.
        differences.push(unsafe { batch(wrapped, &writer, &reader)? - batch(direct, &writer, &reader)? });
    }
    let preloaded = wrapped.map(|call| call as usize) != libcs.map(|call| call as usize);
    Ok(Sample { value: stats::median(differences).context("no time to measure")?, preloaded, ..Sample::default() })
}

/// rustix makes these two calls by instructions of its own, which no wrapper sees.
unsafe extern "C" fn bare_write(fd: i32, bytes: *mut u8, size: usize) -> isize {
    // SAFETY: as for `write`.
    unsafe {
        rustix::io::write(BorrowedFd::borrow_raw(fd), slice::from_raw_parts(bytes, size)).map_or(-1, |n| n as isize)
    }
}

unsafe extern "C" fn bare_read(fd: i32, bytes: *mut u8, size: usize) -> isize {
    // SAFETY: as for `read`.
    unsafe {
        rustix::io::read(BorrowedFd::borrow_raw(fd), slice::from_raw_parts_mut(bytes, size)).map_or(-1, |n| n as isize)
    }
}

/// # Safety
///
/// `library` must be a handle that `dlsym` takes.
unsafe fn write_and_read(library: *mut c_void) -> Result<[Transfer; 2]> {
    // SAFETY: the caller answers for the handle. Both functions have the shape of `Transfer`, and null becomes `None`.
    let find = |name: &CStr| unsafe { transmute::<*mut c_void, Option<Transfer>>(libc::dlsym(library, name.as_ptr())) };
    Ok([find(c"write").context("no `write`")?, find(c"read").context("no `read`")?])
}

fn open(descriptor: Descriptor) -> Result<(File, File)> {
    Ok(match descriptor {
        Descriptor::File => {
            let writer = memfd_create("bench", MemfdFlags::empty())?;
            (File::open(format!("/proc/self/fd/{}", writer.as_raw_fd()))?, writer.into())
        }
        Descriptor::Pipe => {
            let (reader, writer) = io::pipe()?;
            (OwnedFd::from(reader).into(), OwnedFd::from(writer).into())
        }
    })
}

/// Nanoseconds for one call.
///
/// # Safety
///
/// The two functions must need no more of their arguments than `write` and `read` do.
#[inline(never)]
unsafe fn batch([write, read]: [Transfer; 2], writer: &File, reader: &File) -> Result<f64> {
    const PAIRS: u32 = 100;
    let mut byte = 0;
    let start = Instant::now();
    for _ in 0..PAIRS {
        // SAFETY: each call touches one byte, which is ours.
        let moved = unsafe { (write(writer.as_raw_fd(), &mut byte, 1), read(reader.as_raw_fd(), &mut byte, 1)) };
        ensure!(moved == (1, 1), io::Error::last_os_error());
    }
    Ok(start.elapsed().as_nanos() as f64 / f64::from(2 * PAIRS))
}
