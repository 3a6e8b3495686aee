//! Calling a signal handler as the kernel would, and following a jump out of one, for x86-64.

use core::arch::{asm, naked_asm};
use core::ffi::{c_int, c_void};
use core::mem::{self, offset_of};

use libc::{mcontext_t, siginfo_t, stack_t, ucontext_t};

/// A signal handler. One that takes fewer arguments ignores the rest.
pub type Handler = unsafe extern "C-unwind" fn(c_int, *mut siginfo_t, *mut c_void);

/// The flag of an action that says where its handler returns to. The kernel runs no handler without.
pub const SA_RESTORER: c_int = 0x0400_0000;

/// The address of code that returns from a signal's frame.
pub fn restorer() -> usize {
    #[unsafe(naked)]
    unsafe extern "C" fn sigreturn() {
        // SAFETY: only a handler's return comes here, with the kernel's frame on the stack.
        naked_asm!("mov rax, {}; syscall", const libc::SYS_rt_sigreturn)
    }
    sigreturn as *const () as usize
}

/// The first word of a context's signal mask, which holds all 64 signals.
pub fn mask_of(context: *mut ucontext_t) -> *mut u64 {
    context.wrapping_byte_add(offset_of!(ucontext_t, uc_sigmask)).cast()
}

/// The address of the instruction at which a context goes on.
pub fn next_instruction(context: &mut ucontext_t) -> &mut i64 {
    &mut context.uc_mcontext.gregs[libc::REG_RIP as usize]
}

/// Calls a handler with a context that describes the caller, which has this `mask` and this `alternate` stack. The handler
/// runs below `top`, or on the caller's stack if that is zero. Returns the mask that it has left in the context.
///
/// # Safety
///
/// The handler must be fit to run for this signal, and `top` must be zero or the end of a stack that is not in use.
pub unsafe fn call_handler(handler: Handler, info: &mut siginfo_t, mask: u64, alternate: stack_t, top: usize) -> u64 {
    #[repr(C, align(64))]
    struct Frame([u8; 512], ucontext_t);

    // SAFETY: zeros are valid in each field, `fxsave` gets 512 aligned bytes, and the caller answers for the rest.
    unsafe {
        let Frame(floats, context) = &mut Frame([0; 512], mem::zeroed());
        asm!("fxsave64 [{}]", in(reg) floats.as_mut_ptr(), options(nostack, preserves_flags));
        (context.uc_stack, context.uc_mcontext.fpregs) = (alternate, floats.as_mut_ptr().cast());
        mask_of(context).write(mask);
        enter_handler(info.si_signo, info, context, handler, top);
        mask_of(context).read()
    }
}

/// Puts the registers that a call preserves into the context, as they will be on return, and calls the handler.
#[unsafe(naked)]
unsafe extern "C-unwind" fn enter_handler(_: c_int, _: *mut siginfo_t, _: *mut ucontext_t, _: Handler, _top: usize) {
    const fn register(number: c_int) -> usize {
        offset_of!(ucontext_t, uc_mcontext) + offset_of!(mcontext_t, gregs) + 8 * number as usize
    }
    // SAFETY: the handler's arguments are in place already. `rbp` keeps the caller's stack, for the return and for unwinders.
    naked_asm!(
        ".cfi_startproc",
        "mov [rdx + {r12}], r12; mov [rdx + {r13}], r13; mov [rdx + {r14}], r14; mov [rdx + {r15}], r15",
        "mov [rdx + {rbx}], rbx; mov [rdx + {rbp}], rbp",
        "mov rax, [rsp]; mov [rdx + {rip}], rax",
        "lea rax, [rsp + 8]; mov [rdx + {rsp}], rax",
        "push rbp; .cfi_adjust_cfa_offset 8; .cfi_offset rbp, -16",
        "mov rbp, rsp; .cfi_def_cfa_register rbp",
        "and r8, -16",
        "cmovnz rsp, r8",
        "call rcx",
        "leave; .cfi_def_cfa rsp, 8; .cfi_restore rbp",
        "ret",
        ".cfi_endproc",
        r12 = const register(libc::REG_R12), r13 = const register(libc::REG_R13), r14 = const register(libc::REG_R14),
        r15 = const register(libc::REG_R15), rbx = const register(libc::REG_RBX), rbp = const register(libc::REG_RBP),
        rip = const register(libc::REG_RIP), rsp = const register(libc::REG_RSP),
    )
}

/// The stack pointer that a jump to one of glibc's `jmp_buf`s restores.
///
/// # Safety
///
/// `setjmp` must have filled the buffer.
pub unsafe fn jump_target(buffer: *const c_void) -> usize {
    let guard: usize;
    // SAFETY: glibc keeps the pointer in the seventh word, mangled with the guard in the thread's control block.
    unsafe {
        asm!("mov {}, qword ptr fs:[0x30]", out(reg) guard, options(nostack, pure, readonly, preserves_flags));
        buffer.cast::<usize>().add(6).read().rotate_right(17) ^ guard
    }
}
