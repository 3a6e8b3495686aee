//! The environment of each new image, which has the library only if that is known to fit.
//!
//! [`tollfree_startup`] decides. This module supplies what that needs to know about the process.

use std::ffi::{CStr, c_char, c_int};
use std::sync::OnceLock;

use tollfree_socket::settings::Settings;
use tollfree_startup::environment::{ASAN_OPTION, Environment, List};
use tollfree_startup::preload;
use tollfree_startup::program::{self, Linkage, Loader, Target};
use tollfree_sys::{Errno, Result};

use crate::traces::traces;
use crate::{glibc, sandbox};

/// The device and inode of this library's file, if `LD_PRELOAD` named it. An upgrade puts another file at its path.
static OWN_FILE: OnceLock<(u64, u64)> = OnceLock::new();

/// Call this with the entry of `LD_PRELOAD` that loaded this library.
pub fn note_own_entry(entry: &[u8]) {
    file_at(entry).map(|file| OWN_FILE.set(file));
}

fn file_at(path: &[u8]) -> Option<(u64, u64)> {
    // The loader searches for a bare name. A long path would need the heap, which a `vfork` child must not use.
    let status = (path.contains(&b'/') && path.len() < 256).then(|| rustix::fs::stat(path).ok())??;
    Some((status.st_dev, status.st_ino))
}

unsafe extern "C" {
    static environ: List;
}

/// The process's own environment.
pub fn own_variables() -> List {
    // SAFETY: this reads it as `execv` does, so a program that changes it meanwhile has that race already.
    unsafe { environ }
}

/// Calls `start` with the environment for a program of this linkage: `variables` itself, or an edited copy.
///
/// # Safety
///
/// `variables` must be valid for `execve`.
pub unsafe fn with_variables<T>(
    variables: List,
    linkage: impl FnOnce() -> Result<Linkage>,
    start: impl FnOnce(List) -> T,
) -> Result<T> {
    // SAFETY: the caller answers for it.
    let environment = unsafe { Environment::new(variables) };
    // Under the program's own filter even a look at the file could be fatal.
    let linkage = || if sandbox::is_confined() { Err(Errno::PERM) } else { linkage() };
    // Closing the file would be a cancellation point, which `exec` is not.
    match glibc::without_cancellation(|| environment.edit_for(linkage)) {
        None => Ok(start(variables)),
        Some(edit) => environment.with_edit(edit, &traces().environment, start),
    }
}

/// Whether a program of this linkage, given these variables, is sure to load this very library and to use it.
///
/// # Safety
///
/// `variables` must be valid for `execve`.
pub unsafe fn is_launched(program: Target<'_>, linkage: Option<Linkage>, variables: List) -> bool {
    // SAFETY: the caller answers for it.
    let environment = unsafe { Environment::new(variables) };
    let library = environment.get(preload::VARIABLE).and_then(preload::first_of_ours);
    let get = |name: &CStr| environment.get(name.to_str().ok()?);
    let settings = Settings::from_variables(get).ok().filter(|settings| !settings.off);
    matches!(linkage, Some(Linkage::Dynamic { loader: Loader::Ours, .. }))
        && library.and_then(file_at).is_some_and(|file| OWN_FILE.get() == Some(&file))
        && settings.is_some_and(|settings| sandbox::would_admit_library(&settings))
        && !program.is_privileged()
}

/// The linkage of the program that `execveat` would start.
///
/// # Safety
///
/// As for [`Target::at`].
pub unsafe fn at(folder: c_int, path: *const c_char, flags: c_int) -> Result<Linkage> {
    // SAFETY: the caller answers for it.
    unsafe { Target::at(folder, path, flags) }.linkage()
}

/// The linkage of the program that `execvp` would find. Like `execvpe`, it goes by the caller's `PATH`, not the child's.
///
/// # Safety
///
/// `name` must be a string.
pub unsafe fn search(name: *const c_char) -> Result<Linkage> {
    // SAFETY: the caller answers for the name, and the process's environment is always valid.
    unsafe { program::search(CStr::from_ptr(name), Environment::new(own_variables()).get("PATH")) }
}

/// AddressSanitizer asks for this before it reads `ASAN_OPTIONS`, so a program starts even if it was preloaded by hand.
/// A definition in the program itself takes precedence.
#[unsafe(no_mangle)]
extern "C" fn __asan_default_options() -> *const c_char {
    ASAN_OPTION.as_ptr()
}
