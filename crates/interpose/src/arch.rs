//! What depends on the processor: the thread's block, and entry points that Rust cannot declare.

use std::arch::{asm, global_asm};

use crate::thread::Thread;

// `thread_local!` in a shared library goes through `__tls_get_addr`, which may call `malloc`. This block lies at a
// fixed distance from the thread pointer instead, and starts as zeros.
global_asm!(
    ".pushsection .tbss, \"awT\", @nobits",
    ".balign 64",
    ".globl tollfree_thread",
    ".hidden tollfree_thread",
    "tollfree_thread: .zero {size}",
    ".popsection",
    size = const size_of::<Thread>(),
);

/// The address of this thread's block.
#[inline(always)]
pub fn thread_block() -> *const Thread {
    let address;
    // SAFETY: this is the ABI's initial-exec sequence, and it only loads.
    unsafe {
        asm!(
            "mov {0}, qword ptr fs:[0]",
            "add {0}, qword ptr [rip + tollfree_thread@GOTTPOFF]",
            out(reg) address,
            options(nostack, pure, readonly),
        );
    }
    address
}

/// Defines a function that calls `$prepare`, and then jumps to the address that it returns with the caller's arguments
/// and stack untouched. That suits variadic functions, and `vfork`, which cannot return through a frame.
macro_rules! detour {
    ($name:ident, $prepare:path) => {
        #[unsafe(naked)]
        pub unsafe extern "C-unwind" fn $name() {
            // SAFETY: seven pushes align the stack, and no detoured function takes a float.
            std::arch::naked_asm!(
                ".cfi_startproc",
                ".irp register, rdi, rsi, rdx, rcx, r8, r9, rax",
                "push \\register; .cfi_adjust_cfa_offset 8",
                ".endr",
                "call {prepare}",
                "mov r11, rax",
                ".irp register, rax, r9, r8, rcx, rdx, rsi, rdi",
                "pop \\register; .cfi_adjust_cfa_offset -8",
                ".endr",
                "jmp r11",
                ".cfi_endproc",
                prepare = sym $prepare,
            )
        }
    };
}

/// Exports `syscall`. Before it jumps to `$wrapper`, it gives `io_uring_setup` the caller's address as a third argument.
macro_rules! syscall_with_caller {
    ($wrapper:path) => {
        #[unsafe(naked)]
        #[unsafe(export_name = "syscall")]
        unsafe extern "C-unwind" fn with_caller() {
            // SAFETY: that system call takes only two arguments, and the stack is untouched.
            std::arch::naked_asm!(
                ".cfi_startproc",
                "cmp rdi, {setup}",
                "cmove rcx, [rsp]",
                "jmp {wrapper}",
                ".cfi_endproc",
                setup = const libc::SYS_io_uring_setup,
                wrapper = sym $wrapper,
            )
        }
    };
}

pub(crate) use {detour, syscall_with_caller};
