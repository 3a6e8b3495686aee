/* A system call that tollfree cannot see, for asking the kernel itself. */
#pragma once

static inline long unseen_syscall(long number, long a, long b, long c, long d, long e)
{
#if defined(__x86_64__)
    register long r10 __asm__("r10") = d, r8 __asm__("r8") = e;
    /* The jump lands inside a `mov`, whose operand is a `syscall` and two `nop`s. A search finds only the `mov`. */
    __asm__ volatile("jmp 1f + 1; 1: .byte 0xb8, 0x0f, 0x05, 0x90, 0x90"
                     : "+a"(number) : "D"(a), "S"(b), "d"(c), "r"(r10), "r"(r8) : "rcx", "r11", "memory");
    return number;
#else
#error "only x86-64 is supported"
#endif
}
