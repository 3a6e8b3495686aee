//! The instructions that depend on the processor.

#![allow(unsafe_code)] // Inline assembly.

#[cfg(not(all(target_arch = "x86_64", target_os = "linux", target_env = "gnu")))]
compile_error!("tollfree supports only glibc Linux on x86-64");

use std::arch::asm;
use std::arch::x86_64::{_MM_HINT_T0, _mm_prefetch};

use rustix::io::{Errno, Result};

/// Enters the kernel without passing through libc. For calls, and caller-made arguments, that rustix has no form of.
///
/// # Safety
///
/// The arguments must be valid for that system call.
#[inline]
pub unsafe fn syscall<const N: usize>(number: i64, arguments: [usize; N]) -> Result<usize> {
    let argument = |index: usize| arguments.get(index).copied().unwrap_or(0);
    let result: isize;
    // SAFETY: these are the registers that the kernel reads and clobbers, and the caller answers for the call.
    unsafe {
        asm!(
            "syscall",
            inlateout("rax") number as isize => result,
            in("rdi") argument(0), in("rsi") argument(1), in("rdx") argument(2),
            in("r10") argument(3), in("r8") argument(4), in("r9") argument(5),
            lateout("rcx") _, lateout("r11") _,
            options(nostack),
        );
    }
    if (-4095..0).contains(&result) { Err(Errno::from_raw_os_error(-result as i32)) } else { Ok(result as usize) }
}

/// The address of the top of the stack.
#[inline(always)]
pub fn stack_pointer() -> usize {
    let address;
    // SAFETY: this only reads a register.
    unsafe { asm!("mov {}, rsp", out(reg) address, options(nomem, nostack, preserves_flags)) };
    address
}

/// Starts fetching a cache line.
#[inline]
pub fn prefetch(address: usize) {
    // SAFETY: a prefetch never faults, whatever the address.
    unsafe { _mm_prefetch::<_MM_HINT_T0>(address as *const i8) }
}
