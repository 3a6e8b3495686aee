//! Whether a child could, and should, get the library or its image from a path.

#![allow(unsafe_code)] // It maps a page of the file, as the loader will.

use core::ffi::CStr;
use core::ptr;

use rustix::io::{Errno, Result};
use rustix::mm::{self, MapFlags, ProtFlags};
use tollfree_sys::fd::Owned;

use crate::arch;
use crate::elf::Elf;
use crate::file::{self, File};
use crate::program::Loader;

/// The start of the name of the folder in which the launcher keeps a user's copy. The user's id follows.
pub const FOLDER_PREFIX: &str = "tollfree-";

/// The section in which the library holds the image, and the command holds the library. See [`embed`](crate::embed).
const EMBEDDED: &CStr = c".tollfree_embedded";

/// Defines a static with the bytes of a file, where they can be found by name and mapped.
#[macro_export]
macro_rules! embed {
    ($(#[$doc:meta])* $visibility:vis $name:ident = $path:expr) => {
        $(#[$doc])*
        #[allow(unsafe_code)]
        $visibility static $name: &[u8] = {
            #[repr(C, align(4096))]
            struct Pages([u8; include_bytes!($path).len()]);

            #[used]
            // SAFETY: the section is plain data, which the loader gives no meaning.
            #[unsafe(link_section = ".tollfree_embedded")]
            static PAGES: Pages = Pages(*include_bytes!($path));
            &PAGES.0
        };
    };
}

/// What a user namespace shows as the owner of a file whose user it does not map.
const OVERFLOW_USER: u32 = 65534;

/// Whether this entry of `LD_PRELOAD` is known to load, in a child of this process that has this loader.
pub fn fits(entry: &[u8], loader: Loader) -> bool {
    // Only the loader knows where a bare name or a `$LIB` leads. Ours has found it once.
    if !entry.contains(&b'/') || entry.contains(&b'$') {
        return loader == Loader::Ours;
    }
    open_as_child(entry).is_ok_and(|library| match loader {
        Loader::Ours => true,
        Loader::Glibc(version) => Elf::read(&library).and_then(|it| it.newest_glibc()).is_ok_and(|it| it <= version),
        Loader::Unknown => false,
    })
}

/// The image, as it lies in a file.
pub(crate) struct Image {
    pub file: Owned,
    pub offset: u64,
    pub file_size: u64,
    /// Its size in memory, its entry point, and the start of its data.
    pub size: u64,
    pub entry: u64,
    pub data: u64,
}

/// Finds the image in the library, or in the command, which holds the library.
pub(crate) fn image(path: &[u8]) -> Result<Image> {
    let mut file = open_as_child(path.starts_with(b"/").then_some(path).ok_or(Errno::NOENT)?)?;
    let embedded = |file: &File| Elf::read(file).map(|elf| elf.section(EMBEDDED).map(|section| section.sh_offset));
    let first = embedded(&file)?.ok_or(Errno::NOEXEC)?;
    file = file.inner(first);
    if let Some(second) = embedded(&file)? {
        file = file.inner(second);
    }
    let (elf, [mut file_size, mut size, mut data]) = (Elf::read(&file)?, [0; 3]);
    // The data is the last segment that is loaded.
    elf.for_each_segment(|it| {
        if it.p_type == libc::PT_LOAD {
            [file_size, size, data] = [it.p_filesz, it.p_memsz, 0].map(|length| it.p_vaddr.saturating_add(length));
        }
    })?;
    let (entry, (file, offset)) = (elf.header().e_entry, file.into_parts());
    Ok(Image { file, offset, file_size, size, entry, data })
}

#[inline(never)]
fn open_as_child(path: &[u8]) -> Result<File> {
    let mut buffer = [0; 1024];
    is_still_ours(path, &mut buffer).then_some(()).ok_or(Errno::PERM)?;
    let path = file::join(&mut buffer, &[path])?;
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
