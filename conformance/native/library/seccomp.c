/* A seccomp filter, as a program installs once it has all the descriptors it needs. */
#include <linux/filter.h>
#include <linux/seccomp.h>
#include <stddef.h>
#include <sys/prctl.h>
#include <sys/syscall.h>
#include <unistd.h>

#define FORBID(call) \
    BPF_JUMP(BPF_JMP | BPF_JEQ | BPF_K, SYS_##call, 0, 1), BPF_STMT(BPF_RET | BPF_K, SECCOMP_RET_KILL_PROCESS)

/* From now on the process dies of any call that a layer under its sockets might want, and that it never makes. */
int forbid_unused_calls(int by_prctl)
{
    struct sock_filter rules[] = {
        BPF_STMT(BPF_LD | BPF_W | BPF_ABS, offsetof(struct seccomp_data, nr)),
        FORBID(socket), FORBID(socketpair), FORBID(bind), FORBID(listen), FORBID(connect), FORBID(accept4),
        FORBID(sendmsg), FORBID(recvmsg), FORBID(memfd_create), FORBID(ftruncate), FORBID(eventfd2),
        FORBID(epoll_create1), FORBID(ppoll), FORBID(sched_yield), FORBID(membarrier), FORBID(clone),
        BPF_STMT(BPF_RET | BPF_K, SECCOMP_RET_ALLOW),
    };
    struct sock_fprog filter = { .len = sizeof rules / sizeof *rules, .filter = rules };
    if (prctl(PR_SET_NO_NEW_PRIVS, 1, 0, 0, 0))
        return -1;
    return by_prctl ? prctl(PR_SET_SECCOMP, SECCOMP_MODE_FILTER, &filter)
                    : syscall(SYS_seccomp, SECCOMP_SET_MODE_FILTER, 0, &filter);
}
