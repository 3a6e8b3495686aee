/* protect HOW... -- PROGRAM [ARG]... runs a program that may not change its code by "mprotect", by "mem", or by either. */
#include <err.h>
#include <errno.h>
#include <linux/filter.h>
#include <linux/seccomp.h>
#include <stddef.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/prctl.h>
#include <sys/syscall.h>
#include <unistd.h>

/* Makes a system call fail if its third argument has one of these bits. */
static void refuse(int number, unsigned bits, int error)
{
    struct sock_filter steps[] = {
        BPF_STMT(BPF_LD | BPF_W | BPF_ABS, offsetof(struct seccomp_data, nr)),
        BPF_JUMP(BPF_JMP | BPF_JEQ | BPF_K, number, 0, 3),
        BPF_STMT(BPF_LD | BPF_W | BPF_ABS, offsetof(struct seccomp_data, args[2])),
        BPF_JUMP(BPF_JMP | BPF_JSET | BPF_K, bits, 0, 1),
        BPF_STMT(BPF_RET | BPF_K, SECCOMP_RET_ERRNO | error),
        BPF_STMT(BPF_RET | BPF_K, SECCOMP_RET_ALLOW),
    };
    struct sock_fprog filter = { sizeof steps / sizeof *steps, steps };
    if (prctl(PR_SET_NO_NEW_PRIVS, 1, 0, 0, 0) || prctl(PR_SET_SECCOMP, SECCOMP_MODE_FILTER, &filter))
        err(1, "seccomp");
}

int main(int argc, char **argv)
{
    int word = 1;
    for (; word < argc && strcmp(argv[word], "--"); word++) {
        /* The first is what systemd's MemoryDenyWriteExecute does, and the second what a hardened kernel does. */
        if (!strcmp(argv[word], "mprotect"))
            refuse(SYS_mprotect, PROT_EXEC, EPERM);
        else
            refuse(SYS_pwrite64, ~0u, EIO);
    }
    execvp(argv[word + 1], argv + word + 1);
    err(1, "%s", argv[word + 1]);
}
