/* What redirected siblings do to each other: share pthread mutexes, close descriptors, and cancel. */

#include <netinet/in.h>
#include <poll.h>
#include <pthread.h>
#include <sys/socket.h>
#include <time.h>

#include "check.h"

static pthread_mutex_t mutex;
static int is_recursive, inside, entries;

static void *sleep_under_lock(void *arg) {
    OK(tollfree_redirect(TOLLFREE_ALL));
    for (int i = 0; i < 3; i++) {
        CHECK(!inside || pthread_mutex_trylock(&mutex) == EBUSY);
        OK(pthread_mutex_lock(&mutex));
        CHECK(inside++ == 0);
        CHECK(!is_recursive || (pthread_mutex_lock(&mutex) == 0 && pthread_mutex_unlock(&mutex) == 0));
        OK(usleep(1000));
        inside--, entries++;
        OK(pthread_mutex_unlock(&mutex));
    }
    return arg;
}

static struct timespec after(long seconds) {
    struct timespec time;
    OK(clock_gettime(CLOCK_REALTIME, &time));
    time.tv_sec += seconds;
    return time;
}

static void *sleep_under_timed_lock(void *arg) {
    struct timespec now = after(0), later = after(30);
    OK(tollfree_redirect(TOLLFREE_ALL));
    CHECK(!inside || pthread_mutex_timedlock(&mutex, &now) == ETIMEDOUT);
    OK(pthread_mutex_timedlock(&mutex, &later));
    CHECK(inside++ == 0);
    OK(usleep(1000));
    inside--, entries++;
    OK(pthread_mutex_unlock(&mutex));
    return arg;
}

/* Not redirected, so a sibling that ran under the lock would block the thread. */
static void *send_under_lock(void *channel) {
    static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;
    for (int i = 0; i < 100000; i++)
        OK(pthread_mutex_lock(&lock) || tollfree_channel_send(channel, NULL) || pthread_mutex_unlock(&lock));
    return NULL;
}

static void share_mutex(int kind) {
    pthread_mutexattr_t attributes;
    tollfree_fiber *fibers[5];
    OK(pthread_mutexattr_init(&attributes) | pthread_mutexattr_settype(&attributes, kind));
    OK(pthread_mutex_init(&mutex, &attributes));
    is_recursive = kind == PTHREAD_MUTEX_RECURSIVE, entries = 0;
    for (int i = 0; i < 5; i++)
        fibers[i] = tollfree_spawn(i % 2 ? sleep_under_timed_lock : sleep_under_lock, NULL);
    for (int i = 0; i < 5; i++)
        OK(tollfree_join(fibers[i], NULL));
    CHECK(entries == 3 * 3 + 2);
    OK(pthread_mutex_destroy(&mutex));
}

static int parked_on, ends[2];

static void *reading(void *arg) {
    OK(tollfree_redirect(TOLLFREE_ALL));
    CHECK(read(parked_on, &(char){0}, 1) == -1 && errno == EBADF);
    /* The fiber itself is not cancelled. */
    OK(usleep(1));
    return arg;
}

static void *polling(void *arg) {
    struct pollfd entry = {parked_on, POLLIN, 0};
    OK(tollfree_redirect(TOLLFREE_ALL));
    CHECK(poll(&entry, 1, -1) == 1 && entry.revents == POLLNVAL);
    return arg;
}

static void *accepting(void *arg) {
    OK(tollfree_redirect(TOLLFREE_ALL));
    CHECK(accept(parked_on, NULL, NULL) == -1 && (errno == EBADF || errno == EINVAL));
    return arg;
}

static void *closing(void *arg) {
    OK(close(parked_on));
    return arg;
}

/* The reader is woken for a byte, but finds its descriptor's number given to another socket. */
static void *waking_and_replacing(void *arg) {
    int next[2];
    CHECK(dup2(-1, parked_on) == -1 && write(ends[1], "x", 1) == 1);
    for (long turns = (long)arg; turns > 0; turns--) {
        for (clock_t start = clock(); clock() - start < 400;)
            continue;
        tollfree_yield();
    }
    OK(close(parked_on) || socketpair(AF_UNIX, SOCK_DGRAM, 0, next));
    CHECK(next[0] == parked_on && write(next[1], "y", 1) == 1);
    return arg;
}

static void *reading_its_own(void *arg) {
    char byte = 0;
    OK(tollfree_redirect(TOLLFREE_ALL));
    CHECK(read(parked_on, &byte, 1) == 1 ? byte == 'x' : errno == EBADF && (long)arg < 8);
    return arg;
}

static void *stopping(void *arg) {
    OK(shutdown(parked_on, SHUT_RDWR));
    return closing(arg);
}

/* Stays away from the runtime meanwhile, so that the client cannot see the shutdown before the close. */
static void *stopping_on_thread(void *arg) {
    pthread_t thread;
    OK(pthread_create(&thread, NULL, stopping, arg) || pthread_join(thread, NULL));
    return arg;
}

static void close_under(tollfree_task *call, int fd, tollfree_task *closer) {
    parked_on = fd;
    tollfree_fiber *fiber = tollfree_spawn(call, NULL);
    OK(tollfree_sleep(10 * MILLISECOND));
    closer(NULL);
    OK(tollfree_join(fiber, NULL));
}

static int listener(void) {
    int fd = socket(AF_INET, SOCK_STREAM, 0);
    struct sockaddr_in address = {.sin_family = AF_INET, .sin_addr.s_addr = htonl(INADDR_LOOPBACK)};
    OK(bind(fd, (struct sockaddr *)&address, sizeof address) || listen(fd, 1));
    return fd;
}

/* One end of a connection, which is promoted after enough exchanges. */
static int connection(int exchanges) {
    OK(socketpair(AF_UNIX, SOCK_STREAM, 0, ends));
    for (int i = 0; i < exchanges; i++)
        CHECK(write(ends[i % 2], "x", 1) == 1 && read(ends[!(i % 2)], &(char){0}, 1) == 1);
    return ends[0];
}

static void *exchange_until_late(void *arg) {
    OK(tollfree_redirect(TOLLFREE_ALL));
    while (write(ends[1], "x", 1) == 1 && read(ends[0], &(char){0}, 1) == 1)
        continue;
    CHECK(errno == ETIMEDOUT);
    OK(tollfree_redirect(0));
    return arg;
}

static void *sleep_briefly(void *arg) {
    OK(tollfree_sleep(MILLISECOND));
    return arg;
}

static void *clean_up(void *arg) {
    void *result;
    OK(tollfree_shielded(sleep_briefly, &result, &result));
    CHECK(result == &result && tollfree_sleep(FOR_EVER) == -1 && errno == ECANCELED);
    return arg;
}

static void first(size_t client, void *arg) {
    (void)client, (void)arg;
    tollfree_channel *channel = tollfree_channel_new(200000);
    tollfree_fiber *sender = tollfree_spawn(send_under_lock, channel);
    send_under_lock(channel);
    OK(tollfree_join(sender, NULL));

    share_mutex(PTHREAD_MUTEX_NORMAL);
    share_mutex(PTHREAD_MUTEX_RECURSIVE);
    share_mutex(PTHREAD_MUTEX_ERRORCHECK);

    for (int exchanges = 0; exchanges <= 5000; exchanges += 5000) {
        close_under(reading, connection(exchanges), closing);
        close_under(polling, connection(exchanges), closing);
        connection(exchanges);
        OK(tollfree_with_timeout(20 * MILLISECOND, exchange_until_late, NULL, NULL));
    }
    OK(pipe(ends));
    close_under(reading, ends[0], closing);
    OK(socketpair(AF_UNIX, SOCK_DGRAM, 0, ends));
    close_under(reading, ends[0], closing);
    for (long turns = 0; turns <= 8; turns++) {
        OK(socketpair(AF_UNIX, SOCK_DGRAM, 0, ends));
        parked_on = ends[0];
        tollfree_fiber *reader = tollfree_spawn(reading_its_own, (void *)turns);
        OK(tollfree_sleep(5 * MILLISECOND));
        waking_and_replacing((void *)turns);
        OK(tollfree_join(reader, NULL));
    }
    close_under(accepting, listener(), closing);
    close_under(accepting, listener(), stopping_on_thread);

    tollfree_fiber *cancelled = tollfree_spawn(clean_up, NULL);
    OK(tollfree_cancel(cancelled) || tollfree_join(cancelled, NULL));
}

int main(void) {
    alarm(60);
    on_fiber(first);
}
