/* dispatch PID has Syscall User Dispatch trap each call that a launched process makes from outside tollfree's code. It
 * prints "watching", and at the end of its input how many were trapped. It prints each of those that made a socket or
 * used one, since tollfree should have made that call itself.
 *
 * A tracer can switch this on for another process since Linux 6.4. A trapped call is then made again with it off. */
#define _GNU_SOURCE
#include <dirent.h>
#include <err.h>
#include <errno.h>
#include <fcntl.h>
#include <signal.h>
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/ptrace.h>
#include <sys/stat.h>
#include <sys/syscall.h>
#include <sys/user.h>
#include <sys/wait.h>
#include <unistd.h>

enum { SET_DISPATCH = 0x4210, SYS_USER_DISPATCH_CODE = 2 };

static int pid;
static uint64_t own_start, own_end;

static void find_tollfree(void)
{
    char path[64], line[4096], access[5];
    snprintf(path, sizeof path, "/proc/%d/maps", pid);
    FILE *maps = fopen(path, "r");
    while (fgets(line, sizeof line, maps))
        if (sscanf(line, "%lx-%lx %4s", &own_start, &own_end, access) == 3 && access[2] == 'x' && strstr(line, "/libtollfree"))
            return;
    errx(1, "tollfree is not mapped");
}

static void set_dispatch(int thread, int is_on)
{
    uint64_t setting[4] = {is_on, 0, is_on ? own_start : 0, is_on ? own_end - own_start : 0};
    if (ptrace(SET_DISPATCH, thread, sizeof setting, setting) && errno != ESRCH)
        err(1, "Syscall User Dispatch");
}

static int is_socket(int fd)
{
    char path[64];
    struct stat status;
    snprintf(path, sizeof path, "/proc/%d/fd/%d", pid, fd);
    return !stat(path, &status) && S_ISSOCK(status.st_mode);
}

static int is_missed(const struct user_regs_struct *registers)
{
    switch (registers->orig_rax) {
    case SYS_socket: case SYS_socketpair: case SYS_accept: case SYS_accept4: case SYS_epoll_create1:
    case SYS_epoll_wait: case SYS_epoll_pwait:
        return 1;
    case SYS_read: case SYS_readv: case SYS_recvfrom: case SYS_recvmsg: case SYS_write: case SYS_writev: case SYS_sendto:
    case SYS_sendmsg: case SYS_sendfile: case SYS_splice: case SYS_close: case SYS_shutdown: case SYS_dup: case SYS_dup2:
    case SYS_dup3: case SYS_fcntl: case SYS_ioctl: case SYS_setsockopt:
        return is_socket(registers->rdi);
    case SYS_epoll_ctl:
        return is_socket(registers->rdx);
    }
    return 0;
}

static int trapped;

static void finish(int signal)
{
    dprintf(1, "trapped %d\n", trapped);
    _exit(0);
}

int main(int count, char **words)
{
    char path[64];
    int waiting = 0, status;
    pid = atoi(words[1]);
    find_tollfree();
    signal(SIGIO, finish);
    if (fcntl(0, F_SETOWN, getpid()) || fcntl(0, F_SETFL, O_ASYNC))
        err(1, "input");
    snprintf(path, sizeof path, "/proc/%d/task", pid);
    DIR *tasks = opendir(path);
    long options = PTRACE_O_TRACECLONE | PTRACE_O_TRACESYSGOOD | PTRACE_O_EXITKILL;
    for (struct dirent *task; (task = readdir(tasks));)
        if (atoi(task->d_name) && !ptrace(PTRACE_SEIZE, atoi(task->d_name), 0, options))
            waiting += !ptrace(PTRACE_INTERRUPT, atoi(task->d_name), 0, 0);
    for (int thread; (thread = waitpid(-1, &status, __WALL)) > 0;) {
        int signal = WSTOPSIG(status), how = PTRACE_CONT;
        struct user_regs_struct registers;
        siginfo_t info;
        if (!WIFSTOPPED(status) || ptrace(PTRACE_GETREGS, thread, 0, &registers))
            continue;
        if (status >> 16 == PTRACE_EVENT_STOP) {
            set_dispatch(thread, 1);
            if (--waiting == 0)
                dprintf(1, "watching\n");
        } else if (signal == SIGSYS && !ptrace(PTRACE_GETSIGINFO, thread, 0, &info) && info.si_code == SYS_USER_DISPATCH_CODE) {
            trapped++;
            registers.orig_rax = info.si_syscall;
            if (waiting <= 0 && is_missed(&registers))
                dprintf(1, "missed %d at %llx\n", info.si_syscall, registers.rip);
            registers.rip -= 2, registers.rax = info.si_syscall, registers.orig_rax = -1;
            ptrace(PTRACE_SETREGS, thread, 0, &registers);
            set_dispatch(thread, 0);
            how = PTRACE_SYSCALL, signal = 0;
        } else if (signal == (SIGTRAP | 0x80)) {
            /* The call has begun, so the next can be trapped. */
            set_dispatch(thread, 1);
            signal = 0;
        } else if (status >> 16 == 0) {
            set_dispatch(thread, 1);
        }
        ptrace(how, thread, 0, status >> 16 ? 0 : signal);
    }
    errx(1, "the process has ended");
}
