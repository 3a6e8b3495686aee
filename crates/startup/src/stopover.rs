//! Starting a program that needs a tracer, from a process that no tracer may attach to.
//!
//! A process that has changed user is not dumpable until its next `exec`, since its memory may hold the last user's secrets.
//! That is how `gosu`, `su-exec` and `setpriv` start nearly every server in a container. So such a process first executes a
//! copy of the image, the **stopover**, which is dumpable and holds nothing. That starts the program in the usual way.

#![allow(unsafe_code)] // It makes system calls by number.

use core::ffi::CStr;

use rustix::fs::{MemfdFlags, memfd_create, sendfile};
use rustix::io::{Errno, Result, pwrite};
use rustix::process::{Resource, getrlimit};
use tollfree_sys::arch::syscall;
use tollfree_sys::fd::Owned;
use tollfree_sys::text;

use crate::{arch, library};

/// The room for the program's path, at the start of the image's data.
pub const PATH_SIZE: usize = 4096;

/// Whether this process needs one, and nothing else is in a tracer's way.
#[inline(never)]
pub(crate) fn is_needed() -> bool {
    let mut is_traced = false;
    let read = |line: &[u8]| is_traced |= line.strip_prefix(b"TracerPid:").is_some_and(|pid| pid.trim_ascii() != b"0");
    // SAFETY: the call takes no pointer.
    let is_dumpable = unsafe { syscall(libc::SYS_prctl, [libc::PR_GET_DUMPABLE as usize]) } == Ok(1);
    !is_dumpable && text::for_each_line(c"/proc/thread-self/status", &mut [0; 512], read).is_ok() && !is_traced
}

/// Makes one that will start the program at `path`. An error of that `exec` could only be its exit status, so the program
/// must be known to be well formed.
#[inline(never)]
pub(crate) fn make(library: &[u8], path: &CStr) -> Result<Owned> {
    arch::access(path, libc::X_OK)?;
    let image = library::image(library)?;
    // Growing a file past this limit would raise SIGXFSZ.
    if path.count_bytes() >= PATH_SIZE || getrlimit(Resource::Fsize).current.is_some_and(|it| it < image.file_size) {
        return Err(Errno::FBIG);
    }
    let copy = Owned::from(memfd_create(c"tollfree-stopover", MemfdFlags::CLOEXEC)?);
    let copied = sendfile(&copy, &image.file, Some(&mut { image.offset }), image.file_size as usize)?;
    let is_whole =
        copied as u64 == image.file_size && pwrite(&copy, path.to_bytes(), image.data)? == path.count_bytes();
    if is_whole { Ok(copy) } else { Err(Errno::NOSPC) }
}
