/* Two threads take turns at one variable, ordered only by a promoted socket pair. The arguments name the pair of calls
 * that move the bytes, and the way to wait. With "race" for that, the variable is also changed out of turn. */
#include <poll.h>
#include <pthread.h>
#include <stdio.h>
#include <string.h>
#include <sys/epoll.h>
#include <sys/select.h>
#include <sys/uio.h>

#include "busy.h"

enum { ROUNDS = 1000 };
static int pair[2], turns;
static const char *calls, *waits;

static ssize_t move_byte(int fd, int out)
{
    char byte = 0;
    struct iovec part = { &byte, 1 };
    struct msghdr message = { .msg_iov = &part, .msg_iovlen = 1 };
    if (!strcmp(calls, "read"))
        return out ? write(fd, &byte, 1) : read(fd, &byte, 1);
    if (!strcmp(calls, "recv"))
        return out ? send(fd, &byte, 1, 0) : recv(fd, &byte, 1, 0);
    if (!strcmp(calls, "readv"))
        return out ? writev(fd, &part, 1) : readv(fd, &part, 1);
    return out ? sendmsg(fd, &message, 0) : recvmsg(fd, &message, 0);
}

static int await_byte(int fd, int epoll)
{
    struct pollfd entry = { fd, POLLIN, 0 };
    struct epoll_event event;
    fd_set set;
    FD_ZERO(&set);
    FD_SET(fd, &set);
    if (!strcmp(waits, "poll"))
        return poll(&entry, 1, -1);
    if (!strcmp(waits, "select"))
        return select(fd + 1, &set, NULL, NULL, NULL);
    return strcmp(waits, "epoll") ? 1 : epoll_wait(epoll, &event, 1, -1);
}

static void *take_turns(void *end)
{
    int fd = *(int *)end, epoll = epoll_create1(0);
    struct epoll_event event = { EPOLLIN };
    if (!strcmp(waits, "epoll") && epoll_ctl(epoll, EPOLL_CTL_ADD, fd, &event))
        abort();
    for (int round = 0; round < ROUNDS; round++) {
        if (await_byte(fd, epoll) != 1 || move_byte(fd, 0) != 1)
            abort();
        turns++;
        if (move_byte(fd, 1) != 1)
            abort();
        if (!strcmp(waits, "race"))
            turns++;
    }
    return NULL;
}

int main(int count, char **arguments)
{
    pthread_t other;
    if (count != 3 || !make_busy(pair))
        return 1;
    calls = arguments[1], waits = arguments[2];
    move_byte(pair[1], 1);
    pthread_create(&other, NULL, take_turns, &pair[1]);
    take_turns(&pair[0]);
    pthread_join(other, NULL);
    move_byte(pair[0], 0);
    printf("%d %s\n", turns, takes_ring(pair) ? "ring" : "kernel");
    return 0;
}
