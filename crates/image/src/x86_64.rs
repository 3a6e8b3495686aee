//! The entry point, and the functions that the compiler expects of libc, for x86-64.
//!
//! They use no vector register beyond SSE's, which are all that a site's entry saves.

use core::arch::global_asm;

// The tracer has mapped the whole file as code, and left an `Arrival` in three registers.
global_asm!(
    ".globl tollfree_image_entry; .hidden tollfree_image_entry",
    "tollfree_image_entry:",
    "mov r15, rsp",
    "push r14; push r14; push r13; push r12",
    // Make the data writable, and map the zeros.
    "lea rdi, [rip + data_start]; lea rsi, [rip + zeros_start]; sub rsi, rdi; mov edx, {access}",
    "mov eax, {mprotect}; syscall",
    "test rax, rax; jnz 4f",
    "lea rdi, [rip + zeros_start]; lea rsi, [rip + zeros_end]; sub rsi, rdi; mov r10d, {fixed}; mov r8, -1; xor r9d, r9d",
    "mov eax, {mmap}; syscall",
    "test rax, rax; js 4f",
    // Every relocation is relative: a place, a type and an addend.
    "lea rdi, [rip + image_start]; lea rsi, [rip + relocations_start]; lea rdx, [rip + relocations_end]",
    "2: cmp rsi, rdx; jae 3f",
    "mov rax, [rsi + 16]; add rax, rdi; mov rcx, [rsi]; mov [rdi + rcx], rax",
    "add rsi, 24; jmp 2b",
    "3: mov rdi, rsp; mov rsi, r15",
    "call {start}",
    "jmp 5f",
    "4: mov rdi, r13; mov eax, {close}; syscall",
    // The program starts with the registers that the kernel would have given it.
    "5: mov rsp, r15; mov [rsp - 8], r12",
    ".irp r, eax, ebx, ecx, edx, esi, edi, ebp, r8d, r9d, r10d, r11d, r12d, r13d, r14d, r15d", "xor \\r, \\r", ".endr",
    "jmp [rsp - 8]",
    start = sym crate::start,
    access = const libc::PROT_READ | libc::PROT_WRITE,
    fixed = const libc::MAP_PRIVATE | libc::MAP_ANONYMOUS | libc::MAP_FIXED,
    mprotect = const libc::SYS_mprotect, mmap = const libc::SYS_mmap, close = const libc::SYS_close,
);

// `memmove` has no frame and saves no register, which is how a fault in it is recovered from.
global_asm!(
    ".irp name, memmove, memcpy, memset, memcmp, bcmp, strlen, rust_eh_personality",
    ".globl \\name; .hidden \\name; .type \\name, @function",
    ".endr",
    ".balign 64",
    "memcpy:",
    "memmove:",
    "mov rax, rdi",
    "cmp rdx, 16; jb 4f",
    // Up to 128 bytes, all is loaded from both ends before anything is stored.
    "movups xmm0, [rsi]; movups xmm1, [rsi + rdx - 16]",
    "cmp rdx, 32; jbe 3f",
    "movups xmm2, [rsi + 16]; movups xmm3, [rsi + rdx - 32]",
    "cmp rdx, 64; jbe 2f",
    "cmp rdx, 128; ja 7f",
    "movups xmm4, [rsi + 32]; movups xmm5, [rsi + 48]; movups xmm6, [rsi + rdx - 64]; movups xmm7, [rsi + rdx - 48]",
    "movups [rdi + 32], xmm4; movups [rdi + 48], xmm5; movups [rdi + rdx - 64], xmm6; movups [rdi + rdx - 48], xmm7",
    "2: movups [rdi + 16], xmm2; movups [rdi + rdx - 32], xmm3",
    "3: movups [rdi], xmm0; movups [rdi + rdx - 16], xmm1; ret",
    "4: cmp edx, 8; jb 5f",
    "mov rcx, [rsi]; mov rsi, [rsi + rdx - 8]; mov [rdi], rcx; mov [rdi + rdx - 8], rsi; ret",
    "5: cmp edx, 4; jb 6f",
    "mov ecx, [rsi]; mov esi, [rsi + rdx - 4]; mov [rdi], ecx; mov [rdi + rdx - 4], esi; ret",
    "6: test edx, edx; jz 9f",
    "mov ecx, edx; shr ecx, 1",
    "mov r8b, [rsi]; mov r9b, [rsi + rcx]; mov sil, [rsi + rdx - 1]",
    "mov [rdi], r8b; mov [rdi + rcx], r9b; mov [rdi + rdx - 1], sil",
    "9: ret",
    // Beyond that it goes backwards if the target starts inside the source, and else forwards.
    "7: mov rcx, rdi; sub rcx, rsi; cmp rcx, rdx; jb 8f",
    "cmp rdx, 2048; jae 12f",
    "lea r8, [rdx - 32]; xor ecx, ecx",
    "21: movups xmm4, [rsi + rcx]; movups xmm5, [rsi + rcx + 16]; movups [rdi + rcx], xmm4; movups [rdi + rcx + 16], xmm5",
    "add rcx, 32; cmp rcx, r8; jb 21b",
    "movups [rdi + rdx - 32], xmm3; movups [rdi + rdx - 16], xmm1; ret",
    "12: mov rcx, rdx; rep movsb; ret",
    "8: movups xmm1, [rsi + rdx - 16]; movups [rdi + rdx - 16], xmm1",
    "sub rdx, 16; cmp rdx, 16; ja 8b",
    "movups [rdi], xmm0; ret",
    "memset:",
    "mov r8, rdi; mov eax, esi; mov rcx, rdx; rep stosb; mov rax, r8; ret",
    "bcmp:",
    "memcmp:",
    "xor eax, eax; xor ecx, ecx",
    "2: cmp rcx, rdx; je 3f",
    "movzx eax, byte ptr [rdi + rcx]; movzx r8d, byte ptr [rsi + rcx]; inc rcx; sub eax, r8d; jz 2b",
    "3: ret",
    "strlen:",
    "mov rax, -1",
    "2: inc rax; cmp byte ptr [rdi + rax], 0; jne 2b",
    "ret",
    // `core` comes compiled for unwinding, and names this.
    "rust_eh_personality:",
    "ud2",
);
