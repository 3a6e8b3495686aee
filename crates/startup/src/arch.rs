//! All that depends on the processor. A port adds the same items.

#![allow(unsafe_code)] // It makes a system call by number.

#[cfg(not(target_arch = "x86_64"))]
compile_error!("tollfree supports only x86-64");

use std::ffi::{CStr, c_int, c_long};

use rustix::io::Result;
use tollfree_sys::arch::syscall;

/// The `e_machine` of the programs that the library can enter.
pub const ELF_MACHINE: u16 = libc::EM_X86_64;

/// The system calls of the library's that newer architectures lack.
pub const LEGACY_CALLS: &[c_long] = &[libc::SYS_access, libc::SYS_epoll_wait];

/// `access`, by the system call that glibc's loader uses here. It judges by the real user, and without the capabilities
/// that an `exec` would drop.
pub fn access(path: &CStr, mode: c_int) -> Result<()> {
    // SAFETY: the kernel only reads the path.
    unsafe { syscall(libc::SYS_access, [path.as_ptr() as usize, mode as usize]) }.map(drop)
}
