//! All that depends on the processor. A port adds the same items.

#![allow(unsafe_code)] // It makes system calls by number, and some without a stack.

#[cfg(not(target_arch = "x86_64"))]
compile_error!("tollfree supports only x86-64");

use core::arch::asm;
use core::ffi::{CStr, c_int, c_long};

use rustix::io::Result;
use tollfree_sys::arch::syscall;

/// The `e_machine` of the programs that the library can enter.
pub const ELF_MACHINE: u16 = libc::EM_X86_64;

/// The system calls of the library's that newer architectures lack.
pub const LEGACY_CALLS: &[c_long] = &[libc::SYS_access, libc::SYS_epoll_wait];

/// The calls that only the image makes, and that newer architectures lack.
pub const IMAGE_CALLS: &[c_long] = &[libc::SYS_arch_prctl];

/// What marks the library and the command, whose code gets no jumps at all. It starts like a `syscall`, so the search for those
/// finds it.
pub const SIGNATURE: &[u8] = b"\x0f\x05tollfree";

#[used]
static SIGNED: unsafe extern "C" fn() = {
    #[unsafe(naked)]
    unsafe extern "C" fn signature() {
        // SAFETY: nothing calls it.
        core::arch::naked_asm!("syscall", ".ascii \"tollfree\"", ".skip 16, 0xcc")
    }
    signature
};

/// `access`, by the system call that glibc's loader uses here. It judges by the real user, and without the capabilities
/// that an `exec` would drop.
pub fn access(path: &CStr, mode: c_int) -> Result<()> {
    // SAFETY: the kernel only reads the path.
    unsafe { syscall(libc::SYS_access, [path.as_ptr() as usize, mode as usize]) }.map(drop)
}

/// Starts a process that runs `body` below `top`, which is also its argument. `progress` is cleared when it ends.
///
/// # Safety
///
/// `top` must be the aligned end of a stack that nothing else uses, and `body` must be fit to run with these flags.
pub unsafe fn spawn(
    flags: c_int,
    top: usize,
    progress: *mut u32,
    body: unsafe extern "C" fn(*const ()) -> !,
) -> Result<usize> {
    let result: isize;
    // SAFETY: the child never comes back to this frame, and the caller answers for the rest.
    unsafe {
        asm!(
            "syscall", "test rax, rax", "jnz 2f", "mov rdi, rsp", "call r9", "2:",
            inlateout("rax") libc::SYS_clone => result,
            in("rdi") flags as usize, in("rsi") top, in("rdx") 0, in("r10") progress, in("r8") 0, in("r9") body,
            lateout("rcx") _, lateout("r11") _,
        );
    }
    tollfree_sys::decode(result)
}

/// Ends such a process. Given its stack, it unmaps that, and then the kernel clears nothing there.
///
/// # Safety
///
/// Nothing else may use that memory.
pub unsafe fn exit_without_stack(start: usize, size: usize) -> ! {
    // SAFETY: no instruction from here on touches memory, and the caller answers for the rest.
    unsafe {
        if size != 0 {
            let _ = syscall(libc::SYS_set_tid_address, [0]);
        }
        asm!(
            "syscall", "mov eax, {exit}", "xor edi, edi", "syscall",
            exit = const libc::SYS_exit, in("rax") libc::SYS_munmap, in("rdi") start, in("rsi") size, options(noreturn),
        )
    }
}

/// What the image is told at its entry point, in `r12`, `r13` and `r14`. The stack is as the program would have found it.
#[derive(Debug)]
#[repr(C)]
pub struct Arrival {
    /// The program's own entry point, or zero if the kernel has started the image as a program.
    pub entry: usize,
    /// The descriptor from which the image was mapped.
    pub file: usize,
    /// The tracer.
    pub tracer: usize,
}

/// A stopped thread's registers.
#[derive(Clone, Copy)]
#[repr(transparent)]
pub struct Registers(libc::user_regs_struct);

impl Registers {
    /// An aligned word of code that is sure to be mapped, unless the thread is not in 64-bit mode.
    pub fn place_for_call(&self) -> Option<usize> {
        (self.0.cs == 0x33).then_some(self.0.rip as usize & !7)
    }

    /// The word to put there, and the registers with which it makes a system call.
    pub fn calling(&self, number: c_long, arguments: [usize; 6]) -> (usize, Self) {
        // The kernel has yet to put the result of `exec` in `rax`, so the code loads the number itself.
        let [a, b, c, d] = (number as u32).to_le_bytes();
        let ([rdi, rsi, rdx, r10, r8, r9], rip) = (arguments.map(|it| it as u64), self.0.rip & !7);
        let registers = libc::user_regs_struct { rip, rdi, rsi, rdx, r10, r8, r9, ..self.0 };
        (usize::from_le_bytes([0xb8, a, b, c, d, 0x0f, 0x05, 0xcc]), Self(registers))
    }

    /// The result of that call, if these are the registers at its end.
    pub fn result_of_call(&self, before: &Self) -> Option<isize> {
        let has_ended = self.0.rip == (before.0.rip & !7) + 7 && self.0.rax as i64 != -i64::from(libc::ENOSYS);
        has_ended.then_some(self.0.rax as isize)
    }

    /// These, as the `exec` would have left them.
    pub fn after_exec(&self) -> Self {
        Self(libc::user_regs_struct { rax: 0, ..self.0 })
    }

    /// Those with which the image starts: see [`Arrival`].
    pub fn arriving(&self, image_entry: usize, file: usize, tracer: c_int) -> Self {
        let (rip, r12, r13, r14) = (image_entry as u64, self.0.rip, file as u64, tracer as u64);
        Self(libc::user_regs_struct { rip, r12, r13, r14, ..self.after_exec().0 })
    }
}
