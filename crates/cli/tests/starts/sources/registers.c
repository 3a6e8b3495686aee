/* Makes calls by an instruction of its own, on a promoted pair and in a storm of signals. It prints "ring" if no call
 * changed a register that the kernel keeps, and no handler saw the thread anywhere but in this program. */
#include <err.h>
#include <errno.h>
#include <pthread.h>
#include <signal.h>
#include <stdio.h>
#include <string.h>
#include <sys/time.h>
#include <ucontext.h>

#include "busy.h"

enum { SIGNALS = 30000, ARITHMETIC_FLAGS = 0x8d5 };

struct registers {
    long rax, rdi, rsi, rdx, r10, r8, r9, rbx, rbp, r12, r13, r14, r15, flags, red_zone[16];
    char vectors[16][32];
};

/* Loads them all, makes the call, and stores them again. */
void call_with(struct registers *, int has_avx);
extern char call_starts[], call_ends[];
asm(".macro general loads\n"
    ".set at, 0\n"
    ".irp r, rax, rdi, rsi, rdx, r10, r8, r9, rbx, rbp, r12, r13, r14, r15\n"
    ".if \\loads; mov at(%r11), %\\r; .else; mov %\\r, at(%r11); .endif\n"
    ".set at, at + 8\n"
    ".endr\n"
    ".endm\n"
    ".macro each instruction:vararg\n"
    ".irp n, 0, 1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 12, 13, 14, 15\n"
    "\\instruction\n"
    ".endr\n"
    ".endm\n"
    ".text; call_with: push %rbx; push %rbp; push %r12; push %r13; push %r14; push %r15; push %rdi; push %rsi\n"
    "mov %rdi, %r11\n"
    "each movdqu 240 + 32 * \\n(%r11), %xmm\\n\n"
    "test %esi, %esi; jz 1f\n"
    "each vmovdqu 240 + 32 * \\n(%r11), %ymm\\n\n"
    "1: push 104(%r11); popf\n"
    ".set at, 0; .rept 16; mov 112 + at(%r11), %rcx; mov %rcx, at - 128(%rsp); .set at, at + 8; .endr\n"
    "general 1; mov (%r11), %rax; mov 8(%r11), %rdi; mov 16(%r11), %rsi\n"
    "call_starts: syscall\n"
    "call_ends: mov 8(%rsp), %r11; general 0\n"
    ".set at, 0; .rept 16; mov at - 128(%rsp), %rcx; mov %rcx, 112 + at(%r11); .set at, at + 8; .endr\n"
    "pushf; pop 104(%r11)\n"
    "each movdqu %xmm\\n, 240 + 32 * \\n(%r11)\n"
    "pop %rsi; test %esi, %esi; jz 2f\n"
    "each vmovdqu %ymm\\n, 240 + 32 * \\n(%r11)\n"
    "vzeroupper\n"
    "2: pop %rdi; pop %r15; pop %r14; pop %r13; pop %r12; pop %rbp; pop %rbx; ret\n");

extern char __executable_start[], etext[];
static volatile int handled, is_calling, misplaced, at_site;
static int pair[2], others[2];

static void check(long number, long fd, void *buffer, long size, long expected)
{
    static __thread unsigned seed;
    struct registers before, after;
    for (size_t index = 0; index < sizeof before; index++)
        ((char *)&before)[index] = (seed = seed * 1103515245 + 12345) >> 16;
    before.rax = number, before.rdi = fd, before.rsi = (long)buffer, before.rdx = size, before.flags &= ARITHMETIC_FLAGS;
    after = before;
    int has_avx = __builtin_cpu_supports("avx"), was_calling = is_calling;
    is_calling = 1;
    call_with(&after, has_avx);
    is_calling = was_calling;
    before.rax = expected, after.flags &= ARITHMETIC_FLAGS;
    for (size_t index = 0; index < sizeof before; index++)
        if (((char *)&before)[index] != ((char *)&after)[index])
            errx(1, "call %ld gave %ld, and changed byte %zu", number, after.rax, index);
}

static void handle(int number, siginfo_t *info, void *context)
{
    char *at = (char *)((ucontext_t *)context)->uc_mcontext.gregs[REG_RIP], byte = 0;
    /* A real-time signal that has been held is shown no site. */
    misplaced += is_calling && number != SIGRTMIN && (at < __executable_start || at >= etext);
    at_site += at == call_starts || at == call_ends;
    check(SYS_write, others[0], &byte, 1, 1);
    check(SYS_read, others[1], &byte, 1, 1);
    handled++;
}

static void *send_signals(void *thread)
{
    for (int turn = 0; handled < SIGNALS; turn++, usleep(10))
        pthread_kill(*(pthread_t *)thread, turn % 2 ? SIGUSR1 : SIGRTMIN);
    return NULL;
}

int main(void)
{
    static char sent[300], received[sizeof sent];
    struct sigaction action = {.sa_sigaction = handle, .sa_flags = SA_SIGINFO};
    pthread_t self = pthread_self(), sender;
    sigset_t mask;
    int is_promoted = make_busy(pair) && make_busy(others), pid = getpid();
    sigfillset(&action.sa_mask);
    pthread_sigmask(SIG_BLOCK, &action.sa_mask, &mask);
    pthread_create(&sender, NULL, send_signals, &self);
    if (sigaction(SIGALRM, &action, NULL) || sigaction(SIGUSR1, &action, NULL) || sigaction(SIGRTMIN, &action, NULL))
        err(1, "sigaction");
    pthread_sigmask(SIG_SETMASK, &mask, NULL);
    ualarm(70, 70);
    for (int round = 0; handled < SIGNALS; round++) {
        long size = 1 + round % sizeof sent;
        memset(sent, round, size);
        check(SYS_write, pair[0], sent, size, size);
        check(SYS_getpid, 0, NULL, 0, pid);
        check(SYS_read, pair[1], received, sizeof received, size);
        check(SYS_close, -1, NULL, 0, -EBADF);
        if (memcmp(sent, received, size))
            errx(1, "round %d brought other bytes", round);
    }
    ualarm(0, 0);
    pthread_join(sender, NULL);
    pthread_sigmask(SIG_BLOCK, &action.sa_mask, &mask);
    if (misplaced || !at_site || sigismember(&mask, SIGALRM) || sigismember(&mask, SIGUSR1) || sigismember(&mask, SIGRTMIN))
        errx(1, "%d handlers were misplaced and %d at the site, or a signal stayed blocked", misplaced, at_site);
    puts(is_promoted && takes_ring(pair) ? "ring" : "kernel");
}
