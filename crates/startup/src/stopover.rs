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

use crate::{arch, library};

/// The room for the program's path, at the start of the image's data.
pub const PATH_SIZE: usize = 4096;

/// Whether this process needs one.
pub(crate) fn is_needed() -> bool {
    // SAFETY: the call takes no pointer.
    unsafe { syscall(libc::SYS_prctl, [libc::PR_GET_DUMPABLE as usize]) }.is_ok_and(|dumpable| dumpable != 1)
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
