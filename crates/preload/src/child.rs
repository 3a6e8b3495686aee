//! The environment of each new image, which has the library only if that is known to fit.
//!
//! [`tollfree_startup`] decides. This module supplies what that needs to know about the process.

use std::cell::Cell;
use std::ffi::{CStr, c_char, c_int};

use rustix::io::{Errno, Result};
use tollfree_startup::environment::{ASAN_OPTION, Environment, Leftover, List};
use tollfree_startup::program::{self, Linkage, Target};

use crate::{cancellation, sandbox, thread};

unsafe extern "C" {
    static environ: List;
}

/// What a child on this thread's memory leaves in the thread's block. All zeros is nothing.
pub struct Traces {
    /// It has installed a seccomp filter, which its parent is not under.
    pub is_confined: Cell<bool>,
    environment: Leftover,
}

/// Clears up after the last child that ran on this thread's memory.
pub fn clear_traces() {
    let thread = thread::current();
    thread.child.environment.release();
    // A confined child may have children of its own.
    if thread.child.is_confined.get() && !thread.is_vfork_child() {
        thread.child.is_confined.set(false);
    }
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
    match cancellation::disabled(|| environment.edit_for(linkage)) {
        None => Ok(start(variables)),
        Some(edit) => environment.with_edit(edit, &thread::current().child.environment, start),
    }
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
