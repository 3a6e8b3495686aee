/* Each bit redirects its own set of calls and no other. A call was redirected if a sibling ran during it. */

#include <fcntl.h>
#include <netdb.h>
#include <poll.h>
#include <sys/socket.h>
#include <sys/syscall.h>

#include "check.h"

static int ends[2], sibling_ran;

static void on_socket(void) {
    char byte;
    struct timeval limit = {0, 20000};
    OK(setsockopt(ends[0], SOL_SOCKET, SO_RCVTIMEO, &limit, sizeof limit));
    CHECK(read(ends[0], &byte, 1) == -1 && errno == EAGAIN);
}

static void on_wait(void) {
    OK(poll(&(struct pollfd){ends[0], POLLIN, 0}, 1, 20));
}

static void on_socket_by_number(void) {
    char byte;
    CHECK(syscall(SYS_read, ends[0], &byte, 1) == -1 && errno == EAGAIN);
}

static void on_wait_by_number(void) {
    OK(syscall(SYS_ppoll, &(struct pollfd){ends[0], POLLIN, 0}, 1, &(struct timespec){0, 20 * MILLISECOND}, NULL, 0));
}

static void on_sleep(void) {
    OK(usleep(20000));
}

static void on_file(void) {
    char magic[4];
    int file = open("/proc/self/exe", O_RDONLY);
    CHECK(read(file, magic, 4) == 4 && !memcmp(magic, "\177ELF", 4));
    OK(close(file));
}

static void on_name(void) {
    struct addrinfo *found;
    OK(getaddrinfo("localhost", NULL, &(struct addrinfo){.ai_family = AF_INET}, &found));
    freeaddrinfo(found);
}

static void *note(void *arg) {
    sibling_ran = 1;
    return arg;
}

static int parks(void (*call)(void), unsigned sets) {
    OK(tollfree_redirect(sets));
    sibling_ran = 0;
    tollfree_fiber *sibling = tollfree_spawn(note, NULL);
    call();
    int parked = sibling_ran;
    OK(tollfree_join(sibling, NULL));
    return parked;
}

static void first(size_t client, void *group) {
    (void)client;
    void (*const calls[])(void) = {on_socket, on_wait, on_sleep, on_file, on_name, on_socket_by_number, on_wait_by_number};
    const unsigned sets[] = {TOLLFREE_SOCKETS, TOLLFREE_WAITS, TOLLFREE_SLEEPS, TOLLFREE_FILES, TOLLFREE_NAMES,
                             TOLLFREE_SOCKETS, TOLLFREE_WAITS};
    for (size_t i = 0; i < sizeof sets / sizeof *sets; i++) {
        fprintf(stderr, "set %u\n", sets[i]);
        CHECK(parks(calls[i], sets[i]));
        CHECK(!parks(calls[i], TOLLFREE_ALL & ~sets[i]));
        CHECK(!parks(calls[i], 0));
    }
    CHECK(tollfree_group_count(group, "calls") > 0 && tollfree_group_count(group, "crossings") > 0);
}

int main(void) {
    tollfree_group *group = tollfree_group_new();
    OK(socketpair(AF_UNIX, SOCK_STREAM, 0, ends));
    OK(tollfree_group_run(group, first, group));
}
