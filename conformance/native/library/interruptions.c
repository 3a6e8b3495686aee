/* Cancellation and real signal handlers, which Python does not have. */
#define _GNU_SOURCE
#include <errno.h>
#include <poll.h>
#include <pthread.h>
#include <setjmp.h>
#include <signal.h>
#include <sys/epoll.h>
#include <sys/mman.h>
#include <sys/sendfile.h>
#include <sys/socket.h>
#include <sys/syscall.h>
#include <unistd.h>

static void *receive_byte(void *fd)
{
    char byte;
    return (void *)recv((long)fd, &byte, 1, 0);
}

struct call {
    int (*wait)(int, int), fd, epoll;
};

static void *make_call(void *argument)
{
    struct call *call = argument;
    return (void *)(long)(call->wait(call->fd, call->epoll) == 0);
}

/* Returns 1 if a thread blocked in `wait` ended by being cancelled. */
int cancel_blocked(int (*wait)(int, int), int fd, int epoll)
{
    struct call call = { wait, fd, epoll };
    pthread_t thread;
    void *result;
    if (pthread_create(&thread, NULL, make_call, &call))
        return 0;
    usleep(30000);
    pthread_cancel(thread);
    pthread_join(thread, &result);
    return result == PTHREAD_CANCELED;
}

struct chat {
    int fd, computes;
    volatile int trips;
};

static void *chat_until_cancelled(void *argument)
{
    struct chat *chat = argument;
    char byte = 0;
    pthread_setcanceltype(PTHREAD_CANCEL_ASYNCHRONOUS, NULL);
    while (!(chat->computes && chat->trips >= 100)) {
        if (write(chat->fd, &byte, 1) != 1 || read(chat->fd, &byte, 1) != 1)
            return NULL;
        chat->trips++;
    }
    for (;;)
        continue;
}

/* Returns 1 if a thread that talks to an echoing peer ended by asynchronous cancellation. If it `computes`, it is making
 * no calls by then. */
int cancel_anywhere(int fd, int computes)
{
    struct chat chat = { fd, computes, 0 };
    pthread_t thread;
    void *result;
    if (pthread_create(&thread, NULL, chat_until_cancelled, &chat))
        return 0;
    while (chat.trips < 100)
        usleep(200);
    pthread_cancel(thread);
    pthread_join(thread, &result);
    return result == PTHREAD_CANCELED;
}

static sigjmp_buf landing;

static void jump(int number)
{
    siglongjmp(landing, number);
}

/* Returns 1 if a blocked recv was left by a jump out of a signal handler. */
int jump_out_of_recv(long fd)
{
    if (sigsetjmp(landing, 1))
        return 1;
    signal(SIGALRM, jump);
    ualarm(30000, 0);
    receive_byte((void *)fd);
    return 0;
}

/* Polls without waiting until a signal handler has jumped out this many times, at moments that nobody chooses. */
void jump_out_of_polls(int fd, int times)
{
    volatile int jumps = 0;
    if (sigsetjmp(landing, 1) && ++jumps == times)
        return;
    signal(SIGALRM, jump);
    ualarm(50, 0);
    for (;;)
        poll(&(struct pollfd){ fd, POLLIN, 0 }, 1, 0);
}

static int alarm_fd;
volatile sig_atomic_t marks_written;

static void write_mark(int number)
{
    if (write(alarm_fd, "!", 1) != 1)
        _exit(number);
    marks_written++;
}

/* From now on SIGALRM writes "!" to fd, and interrupted calls restart. */
int write_on_alarm(int fd)
{
    struct sigaction action = { .sa_handler = write_mark, .sa_flags = SA_RESTART };
    alarm_fd = fd;
    return sigaction(SIGALRM, &action, NULL);
}

volatile sig_atomic_t noted_number, noted_sender, noted_context;

/* A handler for SA_SIGINFO that keeps what it was given. */
void note_signal(int number, siginfo_t *info, void *context)
{
    noted_number = number == info->si_signo ? number : -1;
    noted_sender = info->si_pid;
    noted_context = context != NULL;
}

static volatile sig_atomic_t alarms;

static void count_alarm(int number)
{
    alarms++;
}

int wait_in_recv(int fd, int epoll)
{
    return (long)receive_byte((void *)(long)fd);
}

int wait_in_send(int fd, int epoll)
{
    static char zeros[1 << 16];
    while (send(fd, zeros, sizeof zeros, 0) > 0)
        continue;
    return -1;
}

/* This and the next are no cancellation points. */
int wait_in_sendfile(int fd, int epoll)
{
    int file = memfd_create("zeros", 0);
    pthread_setcanceltype(PTHREAD_CANCEL_ASYNCHRONOUS, NULL);
    return ftruncate(file, 1 << 26) ? -1 : sendfile64(fd, file, NULL, 1 << 26);
}

int wait_in_syscall(int fd, int epoll)
{
    pthread_setcanceltype(PTHREAD_CANCEL_ASYNCHRONOUS, NULL);
    return syscall(SYS_pause);
}

int wait_in_poll(int fd, int epoll)
{
    return poll(&(struct pollfd){ .fd = fd, .events = POLLIN }, 1, -1);
}

int wait_in_epoll(int fd, int epoll)
{
    return epoll_wait(epoll, &(struct epoll_event){ 0 }, 1, -1);
}

/* Talks to an echoing peer, so that spinning looks worthwhile, then waits for nothing with an alarm due in `micros`.
 * More alarms follow at long intervals. Returns how many it took to end the wait with EINTR: 0 if the first came
 * before the wait, and -1 for any other outcome. */
int alarms_to_interrupt(int (*wait)(int, int), int fd, int epoll, int micros)
{
    char byte = 0;
    sigaction(SIGALRM, &(struct sigaction){ .sa_handler = count_alarm }, NULL);
    for (int trip = 0; trip < 20; trip++)
        if (write(fd, &byte, 1) != 1 || read(fd, &byte, 1) != 1)
            return -1;
    alarms = 0;
    ualarm(micros, 20000);
    int taken = alarms ? 0 : wait(fd, epoll) == -1 && errno == EINTR ? alarms : -1;
    ualarm(0, 0);
    return taken;
}
