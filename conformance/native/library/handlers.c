/* Handlers that run inside a call, and those that leave it in unusual ways. */
#define _GNU_SOURCE
#include <errno.h>
#include <poll.h>
#include <pthread.h>
#include <sched.h>
#include <setjmp.h>
#include <signal.h>
#include <stdlib.h>
#include <sys/mman.h>
#include <sys/resource.h>
#include <sys/socket.h>
#include <sys/syscall.h>
#include <sys/wait.h>
#include <ucontext.h>
#include <unistd.h>

static void install(int number, void *handler, int flags)
{
    struct sigaction action = { .sa_sigaction = handler, .sa_flags = flags | SA_SIGINFO };
    sigaddset(&action.sa_mask, SIGUSR2);
    sigaction(number, &action, NULL);
}

static struct {
    pthread_t target;
    int total, *pair;
    volatile int next, wrong;
} storm;

static void check_order(int number, siginfo_t *info, ucontext_t *context)
{
    int saved = errno;
    char byte = 0;
    stack_t stack;
    sigset_t mask;
    sigaltstack(NULL, &stack);
    sigprocmask(SIG_BLOCK, NULL, &mask);
    storm.wrong |= (info->si_value.sival_int != storm.next++) | (info->si_code != SI_QUEUE) << 1
        | (stack.ss_flags != SS_ONSTACK) << 2 | !(sigismember(&mask, number) && sigismember(&mask, SIGUSR2)) << 3
        | (sigismember(&context->uc_sigmask, number) || sigismember(&mask, number + 1)) << 4
        | (recv(storm.pair[0], &byte, 1, MSG_DONTWAIT) != 1 || write(storm.pair[1], &byte, 1) != 1) << 5;
    errno = saved;
}

static void *queue_signals(void *unused)
{
    for (int sent = 0; sent < storm.total; sent++) {
        while (pthread_sigqueue(storm.target, SIGRTMIN, (union sigval){ sent })) {
            /* The limit counts the signals of all this user's processes, so it is raised until one of these fits. */
            struct rlimit limit;
            if (storm.next == sent && !getrlimit(RLIMIT_SIGPENDING, &limit) && ++limit.rlim_cur)
                setrlimit(RLIMIT_SIGPENDING, &limit);
            sched_yield();
        }
        if (sent % 8 == 7)
            usleep(20);
    }
    return NULL;
}

/* Sends bytes through a pair while another thread queues numbered signals to this one. Returns a bit for each thing
 * that a handler found wrong. If `raw`, the handler is installed by `syscall`. */
int talk_in_a_real_time_storm(int near, int far, int total, int raw)
{
    static char bytes[8192];
    int pair[] = { near, far };
    unsigned long action[4];
    pthread_t sender;
    sigset_t mask;
    storm.target = pthread_self(), storm.total = total, storm.pair = pair;
    sigaltstack(&(stack_t){ malloc(1 << 18), 0, 1 << 18 }, NULL);
    install(SIGRTMIN, raw ? (void *)abort : check_order, SA_ONSTACK | SA_RESTART);
    if (raw) {
        syscall(SYS_rt_sigaction, SIGRTMIN, NULL, action, 8);
        action[0] = (unsigned long)check_order;
        syscall(SYS_rt_sigaction, SIGRTMIN, action, NULL, 8);
    }
    /* Each handler takes this byte, and sends it again. */
    if (write(far, bytes, 1) != 1)
        return -1;
    pthread_create(&sender, NULL, queue_signals, NULL);
    while (storm.next < total)
        if (write(near, bytes, sizeof bytes) != sizeof bytes || recv(far, bytes, sizeof bytes, MSG_WAITALL) != sizeof bytes)
            return -1;
    pthread_join(sender, NULL);
    sigprocmask(SIG_BLOCK, NULL, &mask);
    return storm.wrong | !sigisemptyset(&mask) << 6;
}

enum { TOGETHER = 5, EACH = 3 };

static struct {
    volatile int handled, wrong, next[TOGETHER];
} burst;

static void check_turn(int number, siginfo_t *info, void *context)
{
    burst.wrong += info->si_value.sival_int != burst.next[number - SIGRTMIN]++;
    burst.handled++;
}

/* Sends bytes through a pair while a child stops this process again and again, and queues several of each of several
 * signals meanwhile. Returns how many came out of turn. */
int talk_in_real_time_bursts(int near, int far, int bursts)
{
    static char bytes[8192];
    int status, ready[2];
    for (int index = 0; index < TOGETHER; index++)
        install(SIGRTMIN + index, check_turn, SA_RESTART);
    if (pipe(ready))
        return -1;
    pid_t thread = gettid(), child = fork();
    if (child == 0) {
        close(near), close(far), close(ready[1]);
        for (int sent = 0; read(ready[0], bytes, 1) == 1; sent += EACH) {
            usleep(200);
            kill(getppid(), SIGSTOP);
            for (int index = 0; index < TOGETHER * EACH; index++) {
                siginfo_t info = { .si_code = SI_QUEUE };
                info.si_value.sival_int = sent + index / TOGETHER;
                while (syscall(SYS_rt_tgsigqueueinfo, getppid(), thread, SIGRTMIN + index % TOGETHER, &info) && errno == EAGAIN)
                    sched_yield();
            }
            kill(getppid(), SIGCONT);
        }
        _exit(0);
    }
    for (int done = 0; done < bursts && write(ready[1], "", 1) == 1; done++)
        while (burst.handled < (done + 1) * TOGETHER * EACH)
            if (write(near, bytes, sizeof bytes) != sizeof bytes || recv(far, bytes, sizeof bytes, MSG_WAITALL) != sizeof bytes)
                return -1;
    close(ready[1]);
    return waitpid(child, &status, 0) == child && !status ? burst.wrong : -1;
}

/* Blocks in recv or in poll, and has SIGALRM arrive meanwhile. */
static int block_until_alarm(int fd, int polls)
{
    char byte;
    ualarm(100000, 0);
    return polls ? poll(&(struct pollfd){ fd, POLLIN }, 1, -1) : recv(fd, &byte, 1, 0);
}

static sigjmp_buf outside;

static void jump_outside(int number)
{
    siglongjmp(outside, 1);
}

static void jump_inside(int number)
{
    sigjmp_buf inside;
    if (!sigsetjmp(inside, 0))
        siglongjmp(inside, 1);
}

/* Blocks with an alternate stack that is a local array. Returns 1 if the handler `leaves`, and else the call's result. */
int jump_on_a_local_stack(int fd, int polls, int leaves)
{
    char stack[1 << 17];
    sigaltstack(&(stack_t){ stack, 0, sizeof stack }, NULL);
    install(SIGALRM, leaves ? jump_outside : jump_inside, SA_ONSTACK);
    int result = sigsetjmp(outside, 1) ? 1 : block_until_alarm(fd, polls);
    sigaltstack(&(stack_t){ NULL, SS_DISABLE, 0 }, NULL);
    return result;
}

/* Returns whether cancellation is still asynchronous after a handler has jumped out of a call. */
int jump_under_asynchronous_cancellation(int fd, int polls)
{
    int type;
    install(SIGALRM, jump_outside, 0);
    pthread_setcanceltype(PTHREAD_CANCEL_ASYNCHRONOUS, NULL);
    if (!sigsetjmp(outside, 1))
        block_until_alarm(fd, polls);
    pthread_setcanceltype(PTHREAD_CANCEL_DEFERRED, &type);
    return type == PTHREAD_CANCEL_ASYNCHRONOUS;
}

static ucontext_t start, scheduler, preempted;
static int coroutine_result;

static void preempt(int number)
{
    swapcontext(&preempted, &scheduler);
}

static void coroutine(int fd, int polls)
{
    coroutine_result = block_until_alarm(fd, polls) < 0 ? errno : 0;
}

/* Starts a coroutine, and returns once a handler has switched away from its blocked call. */
void preempt_a_blocked_coroutine(int fd, int polls)
{
    void *stack = mmap(NULL, 1 << 18, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    getcontext(&start);
    start.uc_stack = (stack_t){ stack, 0, 1 << 18 }, start.uc_link = &scheduler;
    makecontext(&start, (void (*)(void))coroutine, 2, fd, polls);
    install(SIGALRM, preempt, 0);
    swapcontext(&scheduler, &start);
}

/* Lets that handler return, and gives the call's errno. */
int resume_the_coroutine(void)
{
    swapcontext(&scheduler, &preempted);
    return coroutine_result;
}

/* Frees that coroutine's stack instead, and ends the thread, which runs whatever clean-up handlers it has. */
static void discard_the_coroutine_and_exit(void)
{
    mprotect(start.uc_stack.ss_sp, start.uc_stack.ss_size, PROT_NONE);
    pthread_exit(NULL);
}

static void *preempt_and_discard(void *call)
{
    sigset_t none;
    sigemptyset(&none);
    pthread_sigmask(SIG_SETMASK, &none, NULL);
    preempt_a_blocked_coroutine(((int *)call)[0], ((int *)call)[1]);
    discard_the_coroutine_and_exit();
    return NULL;
}

/* Does both on a new thread. The caller must block SIGALRM. */
int discard_a_blocked_coroutine(int fd, int polls)
{
    int call[] = { fd, polls };
    pthread_t thread;
    return pthread_create(&thread, NULL, preempt_and_discard, call) || pthread_join(thread, NULL);
}

static volatile pid_t forked;
static int child_closes, child_status;

static void fork_and_wait(int number)
{
    if ((forked = fork()))
        waitpid(forked, &child_status, 0);
    else if (child_closes >= 0)
        close(child_closes);
}

/* A handler forks during a blocked call, and waits for its child. That returns to the call, after closing the socket if it
 * `closes`, and else goes on to trade a byte with an echoing peer. Returns the child's status, or -1 if the parent's call
 * was not interrupted. */
int fork_in_a_handler(int fd, int polls, int closes)
{
    char byte = 0;
    child_closes = closes ? fd : -1;
    install(SIGALRM, fork_and_wait, 0);
    int interrupted = block_until_alarm(fd, polls) < 0 && errno == EINTR;
    if (!forked)
        _exit(!interrupted || (!closes && (write(fd, &byte, 1) != 1 || read(fd, &byte, 1) != 1)));
    return interrupted ? child_status : -1;
}
