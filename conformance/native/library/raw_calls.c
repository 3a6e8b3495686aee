/* System calls that pass by tollfree. */
#include <errno.h>
#include <linux/filter.h>
#include <linux/seccomp.h>
#include <stddef.h>
#include <sys/prctl.h>
#include <sys/socket.h>
#include <sys/syscall.h>

#include "../unseen.h"

int raw_ioctl(int fd, int request, void *value)
{
    return unseen_syscall(SYS_ioctl, fd, request, (long)value, 0, 0);
}

int raw_getsockopt(int fd, int level, int option, void *value, socklen_t size)
{
    return unseen_syscall(SYS_getsockopt, fd, level, option, (long)value, (long)&size);
}

/* Makes close_range fail as it does before Linux 5.9. tollfree is not told of the filter. */
int remove_close_range(void)
{
    struct sock_filter rules[] = {
        BPF_STMT(BPF_LD | BPF_W | BPF_ABS, offsetof(struct seccomp_data, nr)),
        BPF_JUMP(BPF_JMP | BPF_JEQ | BPF_K, SYS_close_range, 0, 1),
        BPF_STMT(BPF_RET | BPF_K, SECCOMP_RET_ERRNO | ENOSYS),
        BPF_STMT(BPF_RET | BPF_K, SECCOMP_RET_ALLOW),
    };
    struct sock_fprog filter = { .len = sizeof rules / sizeof *rules, .filter = rules };
    return unseen_syscall(SYS_prctl, PR_SET_NO_NEW_PRIVS, 1, 0, 0, 0)
        || unseen_syscall(SYS_seccomp, SECCOMP_SET_MODE_FILTER, 0, (long)&filter, 0, 0);
}
