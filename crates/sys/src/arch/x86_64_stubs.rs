//! Entry points that Rust cannot declare, for x86-64. Each macro defines unsafe code in the crate that uses it.

/// Defines a function that calls `$prepare`, and then jumps to the address that it returns with the caller's arguments
/// and stack untouched. That suits variadic functions, and `vfork`, which cannot return through a frame.
#[macro_export]
macro_rules! detour {
    ($(#[$linkage:meta])? $name:ident, $prepare:path) => {
        $(#[$linkage])?
        #[unsafe(naked)]
        pub unsafe extern "C-unwind" fn $name() {
            // SAFETY: seven pushes align the stack, and no detoured function takes a float.
            core::arch::naked_asm!(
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
#[macro_export]
macro_rules! syscall_with_caller {
    ($wrapper:path) => {
        #[unsafe(naked)]
        #[unsafe(export_name = "syscall")]
        unsafe extern "C-unwind" fn with_caller() {
            // SAFETY: that system call takes only two arguments, and the stack is untouched.
            core::arch::naked_asm!(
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

/// Defines `vfork`. It calls `$prepare`, makes the system call if that gave zero, and ends in `$finish` with the result.
#[macro_export]
macro_rules! vfork_between {
    ($name:ident, $prepare:path, $finish:path) => {
        #[unsafe(naked)]
        unsafe extern "C-unwind" fn $name() {
            // SAFETY: the child overwrites the stack below its caller's frame, so the return address waits in a register,
            // of which each process has its own.
            core::arch::naked_asm!(
                ".cfi_startproc",
                "push rax; .cfi_adjust_cfa_offset 8",
                "call {prepare}",
                "pop rcx; .cfi_adjust_cfa_offset -8",
                "test rax, rax",
                "jnz 2f",
                "pop rdi; .cfi_adjust_cfa_offset -8; .cfi_register rip, rdi",
                "mov eax, {vfork}",
                "syscall",
                "push rdi; .cfi_adjust_cfa_offset 8; .cfi_restore rip",
                "2: mov rdi, rax",
                "jmp {finish}",
                ".cfi_endproc",
                prepare = sym $prepare,
                vfork = const libc::SYS_vfork,
                finish = sym $finish,
            )
        }
    };
}

/// Defines libc's `clone`, for a function and a stack that are not null. The parent ends in `$finish` with the kernel's result.
#[macro_export]
macro_rules! clone_then {
    ($name:ident, $finish:path) => {
        #[unsafe(naked)]
        unsafe extern "C-unwind" fn $name() {
            // SAFETY: the child's stack may lie just below its caller's frame, so the parent keeps nothing there. The child
            // takes its function and that function's argument from its own stack, and never returns.
            core::arch::naked_asm!(
                ".cfi_startproc",
                "and rsi, -16; sub rsi, 16",
                "mov [rsi], rdi; mov [rsi + 8], rcx",
                "mov edi, edx; mov rdx, r8; mov r8, r9; mov r10, [rsp + 8]",
                "mov eax, {clone}",
                "syscall",
                "mov rdi, rax",
                "test rax, rax",
                "jnz {finish}",
                ".cfi_undefined rip",
                "xor ebp, ebp",
                "pop rax; pop rdi",
                "call rax",
                "mov edi, eax; mov eax, {exit}",
                "syscall",
                ".cfi_endproc",
                clone = const libc::SYS_clone,
                exit = const libc::SYS_exit,
                finish = sym $finish,
            )
        }
    };
}

/// Exports a function like `execl`. It calls `$target` with its first argument, and an array of all the others.
#[macro_export]
macro_rules! with_list {
    ($name:ident, $target:path) => {
        #[unsafe(naked)]
        #[unsafe(no_mangle)]
        unsafe extern "C-unwind" fn $name() {
            // SAFETY: the five registers go directly below the arguments that are on the stack, and the return address
            // below those, which aligns the stack. It is put back before the return.
            core::arch::naked_asm!(
                ".cfi_startproc",
                "pop r11; .cfi_adjust_cfa_offset -8; .cfi_register rip, r11",
                ".irp register, r9, r8, rcx, rdx, rsi, r11",
                "push \\register; .cfi_adjust_cfa_offset 8",
                ".endr",
                ".cfi_offset rip, -48",
                "lea rsi, [rsp + 8]",
                "call {target}",
                "mov r11, [rsp]",
                "mov [rsp + 40], r11",
                "add rsp, 40; .cfi_adjust_cfa_offset -40; .cfi_restore rip",
                "ret",
                ".cfi_endproc",
                target = sym $target,
            )
        }
    };
}

/// Defines the global symbol `$symbol` as a jump to a Rust function. With `hidden`, other objects cannot bind to it.
///
/// `no_mangle` would also put the name in the list of exports that rustc gives the linker, which has no versions and
/// takes precedence over a version script.
///
/// The caller writes `unsafe` to promise that whoever refers to the symbol expects this function's signature.
#[macro_export]
macro_rules! jump_symbol {
    (unsafe hidden $symbol:expr => $function:path) => {
        $crate::jump_symbol!(@define $symbol, $function, concat!(".hidden ", $symbol));
    };
    (unsafe $symbol:expr => $function:path) => {
        $crate::jump_symbol!(@define $symbol, $function, "");
    };
    (@define $symbol:expr, $function:path, $visibility:expr) => {
        core::arch::global_asm!(
            ".pushsection .text.tollfree_jumps, \"ax\", @progbits",
            concat!(".globl ", $symbol),
            $visibility,
            concat!(".type ", $symbol, ", @function"),
            concat!($symbol, ": jmp {}"),
            concat!(".size ", $symbol, ", . - ", $symbol),
            ".popsection",
            sym $function,
        );
    };
}
