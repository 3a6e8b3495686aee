/* Threads serve one epoll set with EPOLLONESHOT, while clients in a child come, talk and close. When all have been served,
 * it prints "done" and waits for its input to end. */
#define _GNU_SOURCE
#include <arpa/inet.h>
#include <err.h>
#include <errno.h>
#include <netinet/tcp.h>
#include <pthread.h>
#include <stdio.h>
#include <sys/epoll.h>
#include <sys/wait.h>
#include <unistd.h>

enum { WORKERS = 4, BATCH = 16, BATCHES = 200, TRIPS = 12 };

static int set, listener;
static struct sockaddr_in address = { .sin_family = AF_INET };

static void arm(int operation, int fd)
{
    if (epoll_ctl(set, operation, fd, &(struct epoll_event) { EPOLLIN | EPOLLONESHOT, { .fd = fd } }))
        err(1, "epoll_ctl");
}

static void echo(int fd)
{
    char byte;
    ssize_t count;
    while ((count = read(fd, &byte, 1)) == 1)
        send(fd, &byte, 1, MSG_NOSIGNAL);
    if (count < 0 && errno == EAGAIN)
        arm(EPOLL_CTL_MOD, fd);
    else
        close(fd);
}

static void *serve(void *unused)
{
    for (struct epoll_event event; epoll_wait(set, &event, 1, -1) == 1;) {
        if (event.data.fd != listener) {
            echo(event.data.fd);
            continue;
        }
        arm(EPOLL_CTL_ADD, accept4(listener, NULL, NULL, SOCK_NONBLOCK));
        arm(EPOLL_CTL_MOD, listener);
    }
    return unused;
}

static void use_one_batch(void)
{
    int fds[BATCH], on = 1;
    for (int index = 0; index < BATCH; index++) {
        fds[index] = socket(AF_INET, SOCK_STREAM, 0);
        setsockopt(fds[index], IPPROTO_TCP, TCP_NODELAY, &on, sizeof on);
        if (connect(fds[index], (void *)&address, sizeof address))
            err(1, "connect");
        for (char trip = 0, reply; trip < TRIPS; trip++)
            if (write(fds[index], &trip, 1) != 1 || read(fds[index], &reply, 1) != 1 || reply != trip)
                err(1, "round trip");
    }
    for (int index = 0; index < BATCH; index++)
        if (write(fds[index], "", 1) != 1 || close(fds[index]))
            err(1, "farewell");
}

int main(void)
{
    socklen_t size = sizeof address;
    address.sin_addr.s_addr = htonl(INADDR_LOOPBACK);
    listener = socket(AF_INET, SOCK_STREAM, 0);
    if (bind(listener, (void *)&address, size) || listen(listener, 64) || getsockname(listener, (void *)&address, &size))
        err(1, "listen");
    if (fork() == 0) {
        alarm(120);
        for (int batch = 0; batch < BATCHES; batch++)
            use_one_batch();
        return 0;
    }
    set = epoll_create1(EPOLL_CLOEXEC);
    arm(EPOLL_CTL_ADD, listener);
    for (int worker = 0; worker < WORKERS; worker++)
        pthread_create(&(pthread_t) { 0 }, NULL, serve, NULL);
    int status;
    wait(&status);
    puts(status ? "the clients failed" : "done");
    fflush(stdout);
    return getchar() != EOF;
}
