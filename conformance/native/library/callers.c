/* Socket calls from unusual places: fork handlers, a tiny stack, and straight after another call. */
#include <errno.h>
#include <poll.h>
#include <pthread.h>
#include <signal.h>
#include <sys/epoll.h>
#include <sys/eventfd.h>
#include <sys/select.h>
#include <sys/socket.h>
#include <unistd.h>

static int talker;

static void say(const char *letter)
{
    struct pollfd entry = { .fd = dup(talker), .events = POLLOUT };
    if (poll(&entry, 1, -1) != 1 || write(entry.fd, letter, 1) != 1 || close(entry.fd))
        _exit(1);
    close(socket(AF_INET, SOCK_STREAM, 0));
}

static void before(void) { say("b"); }
static void after(void) { say("a"); }

/* From now on a fork writes "b" to fd, and then "a" from both processes. */
int talk_in_fork_handlers(int fd)
{
    talker = fd;
    return pthread_atfork(before, after, after);
}

static void *converse(void *trips)
{
    int epoll = epoll_create1(0);
    long done = 0;
    struct epoll_event event = { .events = EPOLLIN };
    epoll_ctl(epoll, EPOLL_CTL_ADD, talker, &event);
    for (char byte = 0; done < (long)trips && write(talker, &byte, 1) == 1; done++) {
        fd_set set = { 0 };
        FD_SET(talker, &set);
        if (done % 4 == 1)
            poll(&(struct pollfd){ .fd = talker, .events = POLLIN }, 1, -1);
        if (done % 4 == 2)
            select(talker + 1, &set, NULL, NULL, NULL);
        if (done % 4 == 3)
            epoll_wait(epoll, &event, 1, -1);
        if (read(talker, &byte, 1) != 1)
            break;
    }
    close(epoll);
    return (void *)done;
}

/* Returns how many round trips it made with an echoing peer. */
int converse_on_a_small_stack(int fd, int trips)
{
    pthread_attr_t attributes;
    pthread_t thread;
    void *done = NULL;
    talker = fd;
    pthread_attr_init(&attributes);
    pthread_attr_setstacksize(&attributes, 16384);
    if (!pthread_create(&thread, &attributes, converse, (void *)(long)trips))
        pthread_join(thread, &done);
    return (long)done;
}

/* Returns how many of the round trips, all successful, changed errno. */
int trips_that_change_errno(int fd, int trips)
{
    int changes = 0;
    for (char byte = 0; trips--; changes += errno != EDOM) {
        errno = EDOM;
        if (write(fd, &byte, 1) != 1 || poll(&(struct pollfd){ fd, POLLIN }, 1, -1) != 1 || read(fd, &byte, 1) != 1)
            return -1;
    }
    return changes;
}

/* Each of these makes `other` readable, or idle again. */
void by_eventfd_write(int other, int on)
{
    on ? eventfd_write(other, 1) : eventfd_read(other, &(eventfd_t){ 0 });
}

void by_connect(int other, int on)
{
    struct sockaddr_storage name;
    socklen_t length = sizeof name;
    static int caller;
    if (!on) {
        close(accept(other, NULL, NULL));
        close(caller);
    } else if (!getsockname(other, (struct sockaddr *)&name, &length)) {
        caller = socket(name.ss_family, SOCK_STREAM, 0);
        connect(caller, (struct sockaddr *)&name, length);
    }
}

/* With fd always readable, returns how often a wait missed what this thread had just done to `other`. */
int waits_that_miss(void (*change)(int, int), int fd, int other, int by_epoll)
{
    struct pollfd entries[] = { { fd, POLLIN }, { other, POLLIN } };
    struct epoll_event events[2] = { { EPOLLIN } };
    int misses = 0, epoll = epoll_create1(0);
    epoll_ctl(epoll, EPOLL_CTL_ADD, fd, events);
    epoll_ctl(epoll, EPOLL_CTL_ADD, other, events);
    for (int turn = 0; turn < 400; turn++) {
        int on = turn % 4 == 3;
        if (on)
            change(other, 1);
        misses += (by_epoll ? epoll_wait(epoll, events, 2, 0) : poll(entries, 2, 0)) != 1 + on;
        if (on)
            change(other, 0);
    }
    close(epoll);
    return misses;
}
