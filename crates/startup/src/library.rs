//! Whether a child's loader could, and should, load the library from a path.

#![allow(unsafe_code)] // It maps a page of the file, as the loader will.

use std::ffi::CStr;
use std::ptr;

use rustix::io::{Errno, Result};
use rustix::mm::{self, MapFlags, ProtFlags};

use crate::arch;
use crate::elf::Elf;
use crate::file::{self, File};
use crate::program::Loader;

/// The start of the name of the folder in which the launcher keeps a user's copy. The user's id follows.
pub const FOLDER_PREFIX: &str = "tollfree-";

/// What a user namespace shows as the owner of a file whose user it does not map.
const OVERFLOW_USER: u32 = 65534;

/// Whether this entry of `LD_PRELOAD` is known to load, in a child of this process that has this loader.
pub fn fits(entry: &[u8], loader: Loader) -> bool {
    // Only the loader knows where a bare name or a `$LIB` leads. Ours has found it once.
    if !entry.contains(&b'/') || entry.contains(&b'$') {
        return loader == Loader::Ours;
    }
    let mut buffer = [0; 1024];
    is_still_ours(entry, &mut buffer)
        && file::join(&mut buffer, &[entry]).and_then(open_as_child).is_ok_and(|library| match loader {
            Loader::Ours => true,
            Loader::Glibc(version) => glibc_needed(&library).is_ok_and(|needed| needed <= version),
            Loader::Unknown => false,
        })
}

/// The N of the oldest glibc 2.N that can load it.
fn glibc_needed(library: &File) -> Result<u32> {
    Elf::new(library, library.read(0, &mut [0; 64])?)?.ok_or(Errno::NOEXEC)?.newest_glibc()
}

fn open_as_child(path: &CStr) -> Result<File> {
    // A program that has changed user may keep capabilities until its `exec`, and then `open` would prove nothing.
    arch::access(path, libc::R_OK)?;
    let library = File::open(libc::AT_FDCWD, path)?;
    // A `noexec` mount or a security module refuses this.
    // SAFETY: the kernel chooses the address, and nothing touches the page before it is unmapped.
    unsafe {
        let page = mm::mmap(ptr::null_mut(), 1, ProtFlags::READ | ProtFlags::EXEC, MapFlags::PRIVATE, &library, 0)?;
        mm::munmap(page, 1)?;
    }
    Ok(library)
}

/// Whether no other user can have taken the path of the launcher's copy, as anyone can once a cleaner has removed it
/// from a temporary folder. Any other path is the operator's own choice.
fn is_still_ours(path: &[u8], buffer: &mut [u8]) -> bool {
    let Some(user) = owner_by_name(path) else { return true };
    // In a user namespace the same users have other numbers. Asking who we are is the last resort: the loader does not.
    let is_us = |owner| owner == 0 || owner == user || (owner != OVERFLOW_USER && owner == effective_user());
    let owns_root = |owner| file::status(libc::AT_FDCWD, c"/".as_ptr(), 0).is_ok_and(|root| root.st_uid == owner);
    let own_folder = path.iter().rposition(|&byte| byte == b'/');
    // From the top down, so that a folder cannot be swapped once those above it have passed.
    (1..path.len()).filter(|&end| path[end] == b'/').all(|end| {
        let status = |folder: &CStr| file::status(libc::AT_FDCWD, folder.as_ptr(), libc::AT_SYMLINK_NOFOLLOW);
        file::join(buffer, &[&path[..end]]).and_then(status).is_ok_and(|folder| {
            let is_above = Some(end) != own_folder;
            let others_write = folder.st_mode & (libc::S_IWGRP | libc::S_IWOTH) != 0;
            let is_sticky = folder.st_mode & libc::S_ISVTX != 0;
            folder.st_mode & libc::S_IFMT == libc::S_IFDIR
                && (!others_write || (is_above && is_sticky))
                && ((is_above && folder.st_uid != 0 && owns_root(folder.st_uid)) || is_us(folder.st_uid))
        })
    })
}

fn effective_user() -> u32 {
    rustix::process::geteuid().as_raw()
}

/// The user in a path that ends in `tollfree-UID/libtollfree-…` or `tollfree-UID-N/libtollfree-…`.
fn owner_by_name(path: &[u8]) -> Option<u32> {
    let mut names = path.rsplit(|&byte| byte == b'/');
    names.next().filter(|name| name.starts_with(b"libtollfree-"))?;
    let user = names.next()?.strip_prefix(FOLDER_PREFIX.as_bytes())?.split(|&byte| byte == b'-').next()?;
    str::from_utf8(user).ok()?.parse().ok()
}
