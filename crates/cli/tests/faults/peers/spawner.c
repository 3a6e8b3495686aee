// Kills a child that runs in its parent's memory at many points, and checks that the parent goes on unharmed.
//
//     spawner vfork|clone|spawn TRIALS
//
// In each trial a new parent has both ends of a promoted connection, and one of them in an epoll set. Its child copies
// the set, which sends the connection back to the kernel, and then starts a program. This process traces the child, and
// kills it on the way into and out of each of its first system calls, and at some instructions in between.
//
// It prints how many trials it made. It names each on standard error as it starts, so the last one shown has failed.

#define _GNU_SOURCE
#include <sched.h>
#include <signal.h>
#include <spawn.h>
#include <stdbool.h>
#include <stddef.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/epoll.h>
#include <sys/ioctl.h>
#include <sys/ptrace.h>
#include <sys/socket.h>
#include <sys/syscall.h>
#include <sys/user.h>
#include <sys/wait.h>
#include <time.h>
#include <unistd.h>

#include "../../../../../conformance/native/unseen.h"

enum { WATCHDOG = 30, COPY = 100, MOST_STEPS = 300 };

#define CHECK(condition) ((condition) ? (void)0 : (fprintf(stderr, "failed: %s\n", #condition), _exit(1)))

static char *const program[] = {"/bin/true", NULL};
static int ends[2], set;

// Makes a round trip, and gives whether it came past the kernel.
static bool converse(void) {
    struct epoll_event event;
    int queued;
    char byte;
    CHECK(write(ends[0], "a", 1) == 1 && read(ends[1], &byte, 1) == 1 && byte == 'a' && write(ends[1], "b", 1) == 1);
    CHECK(epoll_wait(set, &event, 1, -1) == 1 && event.data.u64 == 42 && event.events == EPOLLIN);
    CHECK(!unseen_syscall(SYS_ioctl, ends[0], FIONREAD, (long)&queued, 0, 0));
    CHECK(read(ends[0], &byte, 1) == 1 && byte == 'b' && epoll_wait(set, &event, 1, 0) == 0);
    return queued == 0;
}

static int run_child(void *unused) {
    dup2(set, COPY);
    execv(program[0], program);
    _exit(1);
}

static pid_t start_child(const char *way) {
    static char stack[1 << 18] __attribute__((aligned(16)));
    posix_spawn_file_actions_t actions;
    pid_t child;
    if (!strcmp(way, "clone"))
        return clone(run_child, stack + sizeof stack, CLONE_VM | CLONE_VFORK | SIGCHLD, NULL);
    if (!strcmp(way, "vfork"))
        return (child = vfork()) ? child : run_child(NULL);
    CHECK(!posix_spawn_file_actions_init(&actions) && !posix_spawn_file_actions_adddup2(&actions, set, COPY));
    return posix_spawn(&child, program[0], &actions, NULL, program, environ) ? -1 : child;
}

static void run_parent(const char *way) {
    // A call that hangs may have every other signal held back.
    timer_t timer;
    CHECK(!timer_create(CLOCK_MONOTONIC, &(struct sigevent){.sigev_signo = SIGKILL}, &timer));
    CHECK(!timer_settime(timer, 0, &(struct itimerspec){.it_value = {.tv_sec = WATCHDOG}}, NULL));
    CHECK(!socketpair(AF_UNIX, SOCK_STREAM, 0, ends) && (set = epoll_create1(EPOLL_CLOEXEC)) >= 0);
    CHECK(!epoll_ctl(set, EPOLL_CTL_ADD, ends[0], &(struct epoll_event){EPOLLIN, {.u64 = 42}}));
    while (!converse())
        continue;
    CHECK(!ptrace(PTRACE_TRACEME, 0, NULL, NULL) && !raise(SIGSTOP));
    pid_t child = start_child(way);
    CHECK(child > 0 && waitpid(child, NULL, 0) == child);
    converse();
    converse();
    CHECK(!close(ends[0]) && read(ends[1], &(char){0}, 1) == 0 && !close(ends[1]) && !close(set));
    _exit(0);
}

static int reap(pid_t pid) {
    int status;
    CHECK(waitpid(pid, &status, __WALL) == pid);
    return status;
}

// Gives false once the child has its new program.
static bool resume(pid_t child, enum __ptrace_request request) {
    CHECK(!ptrace(request, child, NULL, NULL));
    int status = reap(child);
    CHECK(WIFSTOPPED(status));
    return status >> 16 != PTRACE_EVENT_EXEC;
}

// glibc's spawn begins by asking for the action of every signal, and the library often asks who it is.
static bool is_routine(pid_t child) {
    long call = ptrace(PTRACE_PEEKUSER, child, offsetof(struct user, regs.orig_rax), NULL);
    return call == SYS_rt_sigaction || call == SYS_getpid;
}

// Gives whether the child was killed before it had its new program.
static bool trial(const char *way, int stops, int steps) {
    fprintf(stderr, "after %d stops at system calls and %d instructions\n", stops, steps);
    unsigned long child;
    pid_t parent = fork();
    if (parent == 0)
        run_parent(way);
    CHECK(parent > 0 && WIFSTOPPED(reap(parent)));
    CHECK(!ptrace(PTRACE_SETOPTIONS, parent, NULL, PTRACE_O_EXITKILL | PTRACE_O_TRACEVFORK | PTRACE_O_TRACEEXEC));
    CHECK(!ptrace(PTRACE_CONT, parent, NULL, NULL) && reap(parent) >> 16 == PTRACE_EVENT_VFORK);
    CHECK(!ptrace(PTRACE_GETEVENTMSG, parent, NULL, &child) && !ptrace(PTRACE_DETACH, parent, NULL, NULL));
    bool is_early = WIFSTOPPED(reap(child));
    for (int done = 0; done < stops + steps && is_early; done += done >= stops || !is_routine(child))
        is_early = resume(child, done < stops ? PTRACE_SYSCALL : PTRACE_SINGLESTEP);
    CHECK(!kill(child, SIGKILL) && WIFSIGNALED(reap(child)) && reap(parent) == 0);
    return is_early;
}

int main(int argc, char **argv) {
    CHECK(argc == 3);
    int stops = 0;
    while (stops < atoi(argv[2]) && trial(argv[1], stops, stops % 2 ? 0 : stops * 37 % MOST_STEPS))
        stops++;
    printf("%d\n", stops);
}
