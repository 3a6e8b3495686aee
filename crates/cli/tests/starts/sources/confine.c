/* confine HOW RULE NUMBERS PROGRAM [ARG]... runs a program under a seccomp filter.
 *
 * RULE is "kill" or "refuse" for the system calls in the comma-separated list, or "allow" to kill for all others.
 * HOW is "prctl", "syscall", "raw" for an instruction that tollfree cannot see, or "vfork" to confine only a child, after which this
 * process runs the program again. */
#include <err.h>
#include <errno.h>
#include <linux/filter.h>
#include <linux/seccomp.h>
#include <stddef.h>
#include <stdlib.h>
#include <string.h>
#include <sys/prctl.h>
#include <sys/syscall.h>
#include <sys/wait.h>
#include <unistd.h>

#include "../../../../../conformance/native/unseen.h"

static long install(const char *how, const struct sock_fprog *filter)
{
    if (prctl(PR_SET_NO_NEW_PRIVS, 1, 0, 0, 0))
        return -1;
    if (strcmp(how, "syscall") == 0)
        return syscall(SYS_seccomp, SECCOMP_SET_MODE_FILTER, 0, filter);
    if (strcmp(how, "raw") != 0)
        return prctl(PR_SET_SECCOMP, SECCOMP_MODE_FILTER, filter);
    return unseen_syscall(SYS_seccomp, SECCOMP_SET_MODE_FILTER, 0, (long)filter, 0, 0);
}

static void become(char **words, const struct sock_fprog *filter)
{
    if (!install(words[1], filter))
        execv(words[4], words + 4);
    _exit(2);
}

int main(int count, char **words)
{
    static struct sock_filter steps[1024];
    if (count < 5)
        errx(2, "too few arguments");
    int allows = strcmp(words[2], "allow") == 0, status;
    unsigned denial = strcmp(words[2], "refuse") == 0 ? SECCOMP_RET_ERRNO | EPERM : SECCOMP_RET_KILL_PROCESS;
    struct sock_fprog filter = {0, steps};
    steps[filter.len++] = (struct sock_filter)BPF_STMT(BPF_LD | BPF_W | BPF_ABS, offsetof(struct seccomp_data, nr));
    for (char *number = strtok(words[3], ","); number; number = strtok(NULL, ",")) {
        steps[filter.len++] = (struct sock_filter)BPF_JUMP(BPF_JMP | BPF_JEQ | BPF_K, atoi(number), 0, 1);
        steps[filter.len++] = (struct sock_filter)BPF_STMT(BPF_RET | BPF_K, allows ? SECCOMP_RET_ALLOW : denial);
    }
    steps[filter.len++] = (struct sock_filter)BPF_STMT(BPF_RET | BPF_K, allows ? denial : SECCOMP_RET_ALLOW);
    if (strcmp(words[1], "vfork") != 0 || vfork() == 0)
        become(words, &filter);
    if (wait(&status) < 0 || status != 0)
        errx(1, "the child failed");
    execv(words[4], words + 4);
    err(2, "execv");
}
