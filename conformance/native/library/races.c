/* Threads that really run at once, which Python's do not. Each function returns how many things went wrong. */
#define _GNU_SOURCE
#include <errno.h>
#include <fcntl.h>
#include <pthread.h>
#include <stdatomic.h>
#include <sys/epoll.h>
#include <sys/socket.h>
#include <sys/wait.h>
#include <unistd.h>

static atomic_int finished, faults, number, epoll;

static int echoes(int fd, char byte)
{
    char reply;
    return write(fd, &byte, 1) == 1 && read(fd, &reply, 1) == 1 && reply == byte;
}

/* Talks to an echoing peer on fd, while two threads do `first` and `second` again and again. */
static int race(int fd, int trips, void *(*first)(void *), void *(*second)(void *))
{
    pthread_t threads[2];
    pthread_create(&threads[0], NULL, first, (void *)(long)fd);
    pthread_create(&threads[1], NULL, second, (void *)(long)fd);
    for (int trip = 0; trip < trips; trip++)
        faults += !echoes(fd, trip);
    finished = 1;
    pthread_join(threads[0], NULL);
    pthread_join(threads[1], NULL);
    return faults;
}

enum { CONTESTED = 100 };

static void *open_and_close(void *fd)
{
    while (!finished)
        faults += dup2((long)fd, CONTESTED) != CONTESTED || close(CONTESTED);
    return NULL;
}

/* A copy that succeeds is the socket, and once it is closed its number can be a pipe's. */
static void *copy_it(void *unused)
{
    while (!finished) {
        int copy = dup(CONTESTED), ends[2];
        char byte;
        if (copy < 0) {
            faults += errno != EBADF;
            continue;
        }
        faults += send(copy, "", 0, 0) || close(copy) || pipe2(ends, O_NONBLOCK);
        faults += write(ends[1], "p", 1) != 1 || read(ends[0], &byte, 1) != 1 || byte != 'p';
        faults += close(ends[0]) || close(ends[1]);
    }
    return NULL;
}

int race_dup_with_close(int fd, int trips)
{
    return race(fd, trips, open_and_close, copy_it);
}

static void *register_it(void *unused)
{
    struct epoll_event event = { .events = EPOLLIN, .data.u64 = CONTESTED };
    int operations[] = { EPOLL_CTL_ADD, EPOLL_CTL_MOD, EPOLL_CTL_DEL };
    for (unsigned turn = 0; !finished; turn++) {
        if (epoll_ctl(epoll, operations[turn % 3], CONTESTED, &event))
            faults += errno != EBADF && errno != EEXIST && errno != ENOENT;
        faults += epoll_wait(epoll, &event, 1, 0) < 0 || event.data.u64 != CONTESTED;
        event.events = EPOLLIN;
    }
    return NULL;
}

int race_epoll_ctl_with_close(int fd, int trips)
{
    epoll = epoll_create1(0);
    return race(fd, trips, open_and_close, register_it);
}

static void *fork_and_wait(void *unused)
{
    while (!finished) {
        int status, child = fork();
        if (child == 0)
            _exit(close(socket(AF_INET, SOCK_STREAM, 0)));
        faults += waitpid(child, &status, 0) != child || status;
    }
    return NULL;
}

int race_fork_with_close(int fd, int trips)
{
    return race(fd, trips, open_and_close, fork_and_wait);
}

static void *serve(void *mode)
{
    struct epoll_event event;
    while (epoll_wait(epoll, &event, 1, -1) == 1 && event.data.fd >= 0) {
        char byte;
        /* A level-triggered event can wake several threads, and then all but one find nothing. */
        while (recv(event.data.fd, &byte, 1, MSG_DONTWAIT) == 1)
            faults += write(event.data.fd, &byte, 1) != 1;
        faults += errno != EAGAIN;
        event.events = EPOLLIN | (long)mode;
        if (event.events & EPOLLONESHOT)
            faults += epoll_ctl(epoll, EPOLL_CTL_MOD, event.data.fd, &event) != 0;
    }
    return NULL;
}

static void *converse(void *fd)
{
    for (int trip = 0; trip < number; trip++) {
        faults += !echoes((long)fd, trip);
        if (trip % 64 == 0)
            usleep(trip % 300); /* so that the servers fall asleep, too */
    }
    return NULL;
}

/* Three threads echo on one epoll set for `count` clients. `pairs` holds each one's two ends. A lost wake-up hangs. */
int stress_epoll(int (*pairs)[2], int count, long mode, int trips)
{
    pthread_t servers[3], clients[count];
    int stop[2];
    epoll = epoll_create1(0);
    number = trips;
    faults += pipe(stop) || epoll_ctl(epoll, EPOLL_CTL_ADD, stop[0], &(struct epoll_event){ EPOLLIN, { .fd = -1 } });
    for (int index = 0; index < 3; index++)
        pthread_create(&servers[index], NULL, serve, (void *)mode);
    for (int index = 0; index < count; index++) {
        struct epoll_event event = { EPOLLIN | mode, { .fd = pairs[index][0] } };
        faults += epoll_ctl(epoll, EPOLL_CTL_ADD, event.data.fd, &event) != 0;
        pthread_create(&clients[index], NULL, converse, (void *)(long)pairs[index][1]);
    }
    for (int index = 0; index < count; index++)
        pthread_join(clients[index], NULL);
    faults += write(stop[1], "", 1) != 1;
    for (int index = 0; index < 3; index++)
        pthread_join(servers[index], NULL);
    return faults;
}
