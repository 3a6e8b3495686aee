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

/// Defines an entry point that calls `$hook()`, and then jumps to the address that it returns with the caller's
/// arguments and stack untouched. That suits variadic functions, and `vfork`, which cannot return through a frame.
macro_rules! detour {
    ($name:ident, $hook:path) => {
        #[unsafe(naked)]
        #[unsafe(no_mangle)]
        unsafe extern "C-unwind" fn $name() {
            // SAFETY: seven pushes align the stack, and no detoured function takes a float.
            std::arch::naked_asm!(
                "push rdi; push rsi; push rdx; push rcx; push r8; push r9; push rax",
                "call {hook}",
                "mov r11, rax",
                "pop rax; pop r9; pop r8; pop rcx; pop rdx; pop rsi; pop rdi",
                "jmp r11",
                hook = sym $hook,
            )
        }
    };
}

/// Defines a variadic entry point with `$fixed` integer arguments, which calls `$target` with those and a `va_list`
/// in the register `$list`.
macro_rules! variadic {
    ($name:ident, $fixed:literal, $list:literal, $target:path) => {
        #[unsafe(naked)]
        #[unsafe(no_mangle)]
        unsafe extern "C-unwind" fn $name() {
            // SAFETY: 216 bytes align the stack. They hold the list, and then the registers in the order that the ABI
            // gives for its save area.
            std::arch::naked_asm!(
                ".cfi_startproc",
                "sub rsp, 216",
                ".cfi_adjust_cfa_offset 216",
                "mov [rsp + 48], rdx; mov [rsp + 56], rcx; mov [rsp + 64], r8; mov [rsp + 72], r9",
                "movaps [rsp + 80], xmm0; movaps [rsp + 96], xmm1; movaps [rsp + 112], xmm2; movaps [rsp + 128], xmm3",
                "movaps [rsp + 144], xmm4; movaps [rsp + 160], xmm5; movaps [rsp + 176], xmm6; movaps [rsp + 192], xmm7",
                "mov dword ptr [rsp], {used}; mov dword ptr [rsp + 4], 48",
                "lea rax, [rsp + 224]; mov [rsp + 8], rax",
                "lea rax, [rsp + 32]; mov [rsp + 16], rax",
                concat!("mov ", $list, ", rsp"),
                "call {target}",
                "add rsp, 216",
                ".cfi_adjust_cfa_offset -216",
                "ret",
                ".cfi_endproc",
                used = const 8 * $fixed,
                target = sym $target,
            )
        }
    };
}

pub(crate) use {detour, variadic};
