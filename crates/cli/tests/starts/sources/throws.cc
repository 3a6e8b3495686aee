// Leaves a blocked call on a promoted socket by an exception from a signal handler, in each way to block. Then it closes
// the socket, and prints whether the peer sees that.
#include <poll.h>
#include <pthread.h>
#include <signal.h>
#include <stdio.h>
#include <sys/epoll.h>
#include <sys/time.h>

#include "busy.h"

// A pointer hides from the compiler that libc's functions are declared not to throw.
static void (*volatile const BLOCKERS[])(int) = {
    [](int fd) {
        char byte;
        recv(fd, &byte, 1, 0);
    },
    [](int fd) {
        pollfd entry = { fd, POLLIN, 0 };
        poll(&entry, 1, -1);
    },
    [](int fd) {
        epoll_event event = { EPOLLIN };
        int epoll = epoll_create1(0);
        epoll_ctl(epoll, EPOLL_CTL_ADD, fd, &event);
        epoll_wait(epoll, &event, 1, -1);
    },
};

int main()
{
    struct sigaction action = {};
    action.sa_handler = [](int number) { throw number; };
    action.sa_flags = SA_NODEFER;
    sigaction(SIGALRM, &action, nullptr);
    for (auto block : BLOCKERS) {
        int pair[2];
        char byte;
        itimerval soon = { {}, { 0, 200000 } };
        if (!make_busy(pair))
            return 1;
        try {
            setitimer(ITIMER_REAL, &soon, nullptr);
            block(pair[0]);
        } catch (int) {
            printf("%s ", takes_ring(pair) ? "ring" : "kernel");
        }
        close(pair[0]);
        puts(recv(pair[1], &byte, 1, MSG_DONTWAIT) == 0 ? "closed" : "open");
    }
    // This runs whatever is left on the thread's list of clean-up handlers.
    pthread_exit(nullptr);
}
