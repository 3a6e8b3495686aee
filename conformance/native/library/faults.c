/* Faults of the program's own, and handlers for them. */
#define _GNU_SOURCE
#include <setjmp.h>
#include <signal.h>
#include <stdint.h>
#include <stdlib.h>

/* What the last handler saw: its signal, the code, whether it had the address that was touched, whether it ran on the
 * alternate stack, and the first word of its mask. */
long fault_seen[5];

static sigjmp_buf after_fault;
static volatile char *touched;

void note_fault(int number, siginfo_t *info, void *context)
{
    stack_t stack;
    sigset_t mask;
    sigaltstack(NULL, &stack);
    sigprocmask(SIG_BLOCK, NULL, &mask);
    fault_seen[0] = number, fault_seen[1] = info->si_code, fault_seen[2] = info->si_addr == touched;
    fault_seen[3] = stack.ss_flags == SS_ONSTACK, fault_seen[4] = *(long *)&mask;
    if (info->si_code > 0)
        siglongjmp(after_fault, 1);
}

void use_alternate_stack(void)
{
    sigaltstack(&(stack_t){ malloc(1 << 16), 0, 1 << 16 }, NULL);
}

/* Returns 1 if writing there ran note_fault. */
int touch(char *address)
{
    if (sigsetjmp(after_fault, 1))
        return 1;
    touched = address;
    *touched = 1;
    return 0;
}

static long descend(volatile char *above, long depth)
{
    volatile char frame[256] = { *above };
    return depth == INTPTR_MAX ? 0 : descend(frame, depth + 1) + frame[1];
}

/* Returns 1 if running out of stack ran note_fault. */
int overflow_the_stack(void)
{
    char top = 0;
    return sigsetjmp(after_fault, 1) ? 1 : descend(&top, 0);
}
