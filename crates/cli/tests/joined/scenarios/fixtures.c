/* The sockets and the bytes that scenarios use. */
#include "stage.h"

#include <netinet/tcp.h>
#include <sys/ioctl.h>
#include <sys/syscall.h>
#include <sys/time.h>

#include "../../../../../conformance/native/unseen.h"

/* Promotion never waits and is paced, so it can take several tries. */
enum { EXCHANGES = 20, TRIES = 500 };

int near, far;

int bound_socket(int type, struct address *address)
{
    int fd = socket(family, type, 0);
    *address = (struct address){.any.sa_family = family, .length = sizeof address->local};
    if (family == AF_INET)
        address->inet.sin_addr.s_addr = htonl(INADDR_LOOPBACK);
    /* The kernel picks the port, or an abstract name. */
    MUST(bind(fd, &address->any, family == AF_INET ? sizeof address->inet : sizeof(sa_family_t)) == 0);
    MUST(getsockname(fd, &address->any, &address->length) == 0);
    return fd;
}

void set_timeout(int fd, int option, int milliseconds)
{
    struct timeval time = {milliseconds / 1000, milliseconds % 1000 * 1000};
    MUST(setsockopt(fd, SOL_SOCKET, option, &time, sizeof time) == 0);
}

void set_blocking(int fd, bool blocking)
{
    MUST(fcntl(fd, F_SETFL, blocking ? 0 : O_NONBLOCK) == 0);
}

/* The kernel's own answer to an `ioctl`, which even `syscall` would not give. */
static int ask_kernel(int fd, long request)
{
    int answer;
    MUST(unseen_syscall(SYS_ioctl, fd, request, (long)&answer, 0, 0) == 0);
    return answer;
}

static bool bypasses_kernel(int from, int to)
{
    char byte = 0;
    MUST(write(from, &byte, 1) == 1);
    bool bypasses = ask_kernel(from, TIOCOUTQ) == 0 && ask_kernel(to, FIONREAD) == 0;
    MUST(read(to, &byte, 1) == 1);
    return bypasses;
}

static void echo(long unused)
{
    char byte;
    for (int exchange = 0; exchange < EXCHANGES; exchange++)
        MUST(read(far, &byte, 1) == 1 && write(far, &byte, 1) == 1);
}

static void keep_busy(void)
{
    char byte = 0;
    struct actor *echoer = start(echo, 0);
    for (int exchange = 0; exchange < EXCHANGES; exchange++)
        MUST(write(near, &byte, 1) == 1 && read(near, &byte, 1) == 1);
    finish(echoer);
}

/* Left alone, TCP delays small writes and lets its buffers grow to many megabytes. */
static void tune(int fd)
{
    int yes = 1, room = 200000;
    MUST(setsockopt(fd, IPPROTO_TCP, TCP_NODELAY, &yes, sizeof yes) == 0);
    MUST(setsockopt(fd, SOL_SOCKET, SO_SNDBUF, &room, sizeof room) == 0);
    MUST(setsockopt(fd, SOL_SOCKET, SO_RCVBUF, &room, sizeof room) == 0);
}

void connect_ends(void)
{
    struct address address;
    int listener = bound_socket(SOCK_STREAM, &address);
    near = socket(family, SOCK_STREAM, 0);
    MUST(listen(listener, 1) == 0 && connect(near, &address.any, address.length) == 0);
    MUST((far = accept(listener, NULL, NULL)) >= 0);
    close(listener);
    if (family == AF_INET) {
        tune(near);
        tune(far);
    }
    for (int tries = 0;; rest(1)) {
        keep_busy();
        if (bypasses_kernel(near, far) == promoting && bypasses_kernel(far, near) == promoting)
            return;
        MUST(++tries < TRIES);
    }
}

const char *pattern(void)
{
    static unsigned words[LARGE / sizeof(unsigned)];
    if (!words[1])
        for (size_t index = 0; index < COUNT(words); index++)
            words[index] = index * 2654435761u;
    return (const char *)words;
}

size_t fill(int fd)
{
    size_t total = 0, before;
    set_blocking(fd, false);
    /* Late acknowledgements make room in a TCP socket that was full. */
    do {
        before = total;
        for (ssize_t count; (count = write(fd, pattern() + total, LARGE - total)) > 0;)
            total += count;
        MUST(errno == EAGAIN && total < LARGE);
        rest(family == AF_INET ? 60 : 1);
    } while (total > before);
    set_blocking(fd, true);
    return total;
}

size_t drain(int fd, size_t count)
{
    char buffer[1 << 16];
    size_t total = 0;
    while (total < count) {
        ssize_t got = read(fd, buffer, count - total < sizeof buffer ? count - total : sizeof buffer);
        if (got <= 0)
            break;
        MUST(memcmp(buffer, pattern() + total, got) == 0);
        total += got;
    }
    return total;
}
