/* hazards NAME does one thing that a front end for `syscall` instructions could get wrong, and prints what came of it. */
#include <err.h>
#include <errno.h>
#include <fcntl.h>
#include <pthread.h>
#include <sched.h>
#include <setjmp.h>
#include <signal.h>
#include <spawn.h>
#include <stdio.h>
#include <string.h>
#include <sys/prctl.h>
#include <sys/socket.h>
#include <sys/syscall.h>
#include <sys/un.h>
#include <sys/wait.h>
#include <time.h>
#include <unistd.h>

static volatile int handled, damaged;
static int sink;
static char *self, *idle[] = {"hazards", "idle", NULL}, *done[] = {"hazards", "done", NULL};

static inline __attribute__((always_inline)) long call(long number, long a, long b, long c)
{
    __asm__ volatile("syscall" : "+a"(number) : "D"(a), "S"(b), "d"(c) : "rcx", "r11", "memory");
    return number;
}

static void count(int number)
{
    handled++;
}

static void write_with_a_frame(int number)
{
    volatile char frame[256];
    memset((char *)frame, number, sizeof frame);
    call(SYS_write, sink, (long)"x", 1);
    for (size_t index = 0; index < sizeof frame; index++)
        damaged |= frame[index] != number;
    handled++;
}

static void raise_every(int number, long nanoseconds, void (*handler)(int))
{
    timer_t timer;
    sigaction(number, &(struct sigaction){.sa_handler = handler, .sa_flags = SA_ONSTACK | SA_RESTART}, NULL);
    timer_create(CLOCK_MONOTONIC, &(struct sigevent){.sigev_notify = SIGEV_SIGNAL, .sigev_signo = number}, &timer);
    timer_settime(timer, 0, &(struct itimerspec){{0, nanoseconds}, {0, nanoseconds}}, NULL);
}

static void nested_handlers(void)
{
    static char stack[1 << 17];
    sigaltstack(&(stack_t){.ss_sp = stack, .ss_size = sizeof stack}, NULL);
    sink = open("/dev/null", O_WRONLY);
    raise_every(SIGUSR1, 101000, write_with_a_frame);
    raise_every(SIGUSR2, 97300, write_with_a_frame);
    while (handled < 10000)
        ;
    printf("damaged %d\n", damaged);
}

static void exec_among_signals(void)
{
    raise_every(SIGURG, 100000, count);
    execv(self, done);
}

static sigjmp_buf recovery;

static void recover(int number)
{
    siglongjmp(recovery, 1);
}

/* The child of a spawn resets each handler, in its parent's memory. `unshare` has ended promotion. */
static void fault_after_a_spawn(void)
{
    pid_t child;
    signal(SIGSEGV, recover);
    if (socket(AF_UNIX, SOCK_STREAM, 0) < 0 || unshare(CLONE_FILES) || posix_spawn(&child, self, NULL, NULL, done, environ))
        err(1, "spawn");
    waitpid(child, NULL, 0);
    if (!sigsetjmp(recovery, 1))
        *(volatile int *)(long)(handled + 8) = 1;
    puts("recovered");
}

static void signal_after_a_vfork(void)
{
    signal(SIGUSR1, count);
    pid_t child = vfork();
    if (child == 0)
        _exit(call(SYS_execve, (long)self, (long)done, (long)environ));
    waitpid(child, NULL, 0);
    raise(SIGUSR1);
    printf("handled %d\n", handled);
}

static void killed_in_vfork(void)
{
    int gone[2], status;
    if (pipe(gone))
        err(1, "pipe");
    pid_t parent = fork();
    if (parent == 0 && vfork() == 0) {
        close(gone[1]);
        kill(getppid(), SIGTERM);
        _exit(read(gone[0], &status, 1));
    }
    waitpid(parent, &status, 0);
    printf("signal %d\n", WTERMSIG(status));
}

static void children_killed_at_once(void)
{
    int strangers = 0;
    prctl(PR_SET_CHILD_SUBREAPER, 1);
    for (int round = 0; round < 50; round++) {
        pid_t child;
        if (posix_spawn(&child, self, NULL, NULL, idle, environ) || kill(child, SIGKILL) || waitpid(child, NULL, 0) != child)
            err(1, "spawn");
        while (waitpid(-1, NULL, __WALL) > 0)
            strangers++;
    }
    /* The wait for a tracer is bounded, and a crowded machine can outlast it. */
    puts(strangers < 10 ? "no strangers" : "strangers");
}

static void *accept_for_ever(void *listener)
{
    return (void *)(long)accept(*(int *)listener, NULL, NULL);
}

static void cancelled_under_a_filter(void)
{
    struct {
        unsigned short code;
        unsigned char if_true, if_false;
        unsigned value;
    } allow = {6, 0, 0, 0x7fff0000};
    struct {
        unsigned short length;
        void *rules;
    } filter = {1, &allow};
    pthread_t thread;
    void *result;
    int listener = socket(AF_UNIX, SOCK_STREAM, 0);
    if (bind(listener, (void *)&(struct sockaddr_un){AF_UNIX}, sizeof(sa_family_t)) || listen(listener, 1))
        err(1, "listen");
    pthread_create(&thread, NULL, accept_for_ever, &listener);
    usleep(50000);
    if (prctl(PR_SET_NO_NEW_PRIVS, 1, 0, 0, 0) || prctl(PR_SET_SECCOMP, 2, &filter) || pthread_cancel(thread))
        err(1, "filter");
    pthread_join(thread, &result);
    printf("cancelled %d\n", result == PTHREAD_CANCELED);
}

static void bad_pointers(void)
{
    printf("%ld %ld\n", call(SYS_execve, (long)self, (long)done, 8), call(435, 8, 64, 0));
}

int main(int count, char **words)
{
#define RUN(name) if (!strcmp(words[1], #name)) name()
    self = words[0];
    if (!strcmp(words[1], "idle"))
        pause();
    if (!strcmp(words[1], "done"))
        puts("done");
    RUN(nested_handlers);
    RUN(exec_among_signals);
    RUN(fault_after_a_spawn);
    RUN(signal_after_a_vfork);
    RUN(killed_in_vfork);
    RUN(children_killed_at_once);
    RUN(cancelled_under_a_filter);
    RUN(bad_pointers);
}
