// Either end of many connections, each with its own content, which both ends check.
//
//   peer serve|connect ADDRESS [NAME=NUMBER]...
//
// An address is IP:PORT, [IPv6]:PORT or a path. A client takes several with commas, and makes its connections to each.
// It prints "ready", works until its input ends, and exits with 1 at the first wrong byte.
// For each line of input it prints the fewest bytes that a connection has carried, and the first connection's own address,
// its peer's and its original destination. After the line "rest" it makes no socket call until the next line. If that
// is "last", it writes one more message, prints how many bytes it has written, and exits.
#include <arpa/inet.h>
#include <errno.h>
#include <netinet/tcp.h>
#include <poll.h>
#include <signal.h>
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/epoll.h>
#include <sys/resource.h>
#include <sys/socket.h>
#include <sys/stat.h>
#include <sys/un.h>
#include <unistd.h>

enum { ORIGINAL_DST = 80, MOST_CONNECTIONS = 4096, LARGEST = 1 << 17, INPUT = -1, LISTENER = -2 };

// Both ends must agree on the last three.
static long connections = 1, size = 64, depth = 1, pause_us, blocking;
// What tells this client's streams from another's.
static long tag;
// The server only reads.
static long one_way;
// So many bytes of every stream are the same. Only the client's port then says what follows.
static long anonymous;
// It waits in poll, and not in epoll.
static long polling;
// The end of a stream is an error for the server too.
static long strict;
// It starts as after the line "rest".
static long resting;

static struct stream {
    int fd;
    uint64_t id, sent, received;
} streams[MOST_CONNECTIONS];
static int count, is_server;

static void require(int holds, const char *what) {
    if (!holds) {
        fprintf(stderr, "peer: %s (%s)\n", what, strerror(errno));
        exit(1);
    }
}

// Unless it is anonymous, a stream opens with its id.
static unsigned char byte_at(const struct stream *stream, uint64_t offset) {
    if (offset < (uint64_t)anonymous) return (unsigned char)"PING"[offset % 4];
    if (offset < 8) return (unsigned char)(stream->id >> 8 * offset);
    return (unsigned char)((stream->id * 0xD6E8FEB86659FD93u + offset) * 0x9E3779B97F4A7C15u >> 56);
}

static socklen_t parse(char *text, struct sockaddr_storage *address) {
    char *colon = strrchr(text, ':');
    if (text[0] == '/') {
        struct sockaddr_un *path = (struct sockaddr_un *)address;
        path->sun_family = AF_UNIX;
        strncpy(path->sun_path, text, sizeof path->sun_path - 1);
        return sizeof *path;
    }
    struct sockaddr_in *four = (struct sockaddr_in *)address;
    struct sockaddr_in6 *six = (struct sockaddr_in6 *)address;
    four->sin_port = htons((uint16_t)atoi(colon + 1));
    four->sin_family = text[0] == '[' ? AF_INET6 : AF_INET;
    colon[text[0] == '[' ? -1 : 0] = 0;
    int is_parsed = text[0] == '[' ? inet_pton(AF_INET6, text + 1, &six->sin6_addr) : inet_pton(AF_INET, text, &four->sin_addr);
    require(is_parsed == 1, "a bad address");
    return sizeof *six;
}

static void print_address(const struct sockaddr_storage *address) {
    char text[INET6_ADDRSTRLEN];
    const struct sockaddr_in *four = (const struct sockaddr_in *)address;
    const struct sockaddr_in6 *six = (const struct sockaddr_in6 *)address;
    if (address->ss_family == AF_INET) printf(" %s:%d", inet_ntop(AF_INET, &four->sin_addr, text, sizeof text), ntohs(four->sin_port));
    else if (address->ss_family == AF_INET6) printf(" [%s]:%d", inet_ntop(AF_INET6, &six->sin6_addr, text, sizeof text), ntohs(six->sin6_port));
    else printf(" -");
}

static void transmit(struct stream *stream, size_t length);

// Returns the line's first letter. One byte at a time leaves the next line unread.
static char read_line(void) {
    char first = 0;
    for (char letter = 0; letter != '\n'; first = first ? first : letter) {
        if (read(0, &letter, 1) <= 0) exit(0);
    }
    return first;
}

static void rest(void) {
    if (read_line() != 'l') return;
    transmit(streams, (size_t)size);
    printf("%llu\n", (unsigned long long)streams->sent);
    fflush(stdout);
    exit(0);
}

static void answer_input(void) {
    char request = read_line();
    uint64_t fewest = count ? UINT64_MAX : 0;
    for (int at = 0; at < count; at++) {
        uint64_t carried = one_way && !is_server ? streams[at].sent : streams[at].received;
        if (carried < fewest) fewest = carried;
    }
    printf("%llu", (unsigned long long)fewest);
    struct sockaddr_storage names[3] = {{0}};
    socklen_t sizes[3] = {sizeof *names, sizeof *names, sizeof *names};
    getsockname(streams->fd, (struct sockaddr *)&names[0], &sizes[0]);
    getpeername(streams->fd, (struct sockaddr *)&names[1], &sizes[1]);
    getsockopt(streams->fd, names[0].ss_family == AF_INET6 ? IPPROTO_IPV6 : IPPROTO_IP, ORIGINAL_DST, &names[2], &sizes[2]);
    for (int at = 0; at < 3; at++) print_address(&names[at]);
    printf("\n");
    fflush(stdout);
    if (request == 'r') rest();
}

static struct stream *add(int fd) {
    struct sockaddr_in6 client = {0};
    socklen_t length = sizeof client;
    if (is_server) getpeername(fd, (struct sockaddr *)&client, &length);
    else getsockname(fd, (struct sockaddr *)&client, &length);
    int on = 1;
    setsockopt(fd, IPPROTO_TCP, TCP_NODELAY, &on, sizeof on);
    require(count < MOST_CONNECTIONS, "too many connections");
    uint64_t id = anonymous ? client.sin6_port : is_server ? 0 : (uint64_t)count;
    streams[count] = (struct stream){.fd = fd, .id = id | (anonymous || !is_server ? (uint64_t)tag << 32 : 0)};
    return &streams[count++];
}

static void transmit(struct stream *stream, size_t length) {
    static unsigned char bytes[LARGEST];
    for (size_t at = 0; at < length; at++) bytes[at] = byte_at(stream, stream->sent + at);
    if (pause_us) usleep((useconds_t)pause_us);
    ssize_t sent = send(stream->fd, bytes, length, 0);
    require(sent == (ssize_t)length || (sent < 0 && is_server && !strict), "a write failed");
    stream->sent += length;
}

// Returns whether the stream goes on. It also checks that nothing of the library's shows.
static int receive(struct stream *stream) {
    static unsigned char bytes[LARGEST];
    char control[64];
    struct iovec part = {bytes, sizeof bytes};
    struct msghdr message = {.msg_iov = &part, .msg_iovlen = 1, .msg_control = control, .msg_controllen = sizeof control};
    ssize_t length = recvmsg(stream->fd, &message, 0);
    if (length <= 0) {
        char words[64];
        if (length == 0) errno = 0;
        snprintf(words, sizeof words, "the stream has ended after %llu bytes", (unsigned long long)stream->received);
        require(is_server && !strict, words);
        return 0;
    }
    require(message.msg_controllen == 0 && message.msg_flags == 0, "a read brought control data");
    for (ssize_t at = 0; at < length; at++, stream->received++) {
        if (is_server && !anonymous && stream->received < 8) stream->id |= (uint64_t)bytes[at] << 8 * stream->received;
        require(bytes[at] == byte_at(stream, stream->received), "a wrong byte");
    }
    if (stream->received < 1 << 16) {
        int stamps = 0;
        getsockopt(stream->fd, SOL_SOCKET, SO_TIMESTAMPNS, &stamps, &(socklen_t){sizeof stamps});
        require(!stamps, "time stamps are on");
    }
    if (is_server && !one_way) transmit(stream, (size_t)length);
    while (!is_server && stream->sent + (uint64_t)size <= stream->received + (uint64_t)(depth * size)) transmit(stream, (size_t)size);
    return 1;
}

static struct pollfd polled[MOST_CONNECTIONS - LISTENER];
static int polled_index[MOST_CONNECTIONS - LISTENER], polled_count;

static void watch(int set, int fd, int index) {
    polled_index[polled_count] = index;
    polled[polled_count++] = (struct pollfd){fd, POLLIN, 0};
    require(polling || epoll_ctl(set, EPOLL_CTL_ADD, fd, &(struct epoll_event){EPOLLIN, {.fd = index}}) == 0, "epoll_ctl");
}

static int await_events(int set, struct epoll_event *events, int most) {
    if (!polling) return epoll_wait(set, events, most, -1);
    int ready = 0;
    if (poll(polled, (nfds_t)polled_count, -1) < 0) return 0;
    for (int at = 0; at < polled_count && ready < most; at++) {
        if (polled[at].revents & POLLNVAL) polled[at].fd = -1;
        else if (polled[at].revents) events[ready++].data.fd = polled_index[at];
    }
    return ready;
}

// A blocking server gives each connection to a child.
static void take(int set, int listener) {
    int fd = accept(listener, NULL, NULL);
    require(fd >= 0, "accept");
    if (!blocking) {
        add(fd);
        watch(set, fd, count - 1);
    } else if (fork() == 0) {
        for (struct stream *stream = add(fd); receive(stream);) {}
        exit(0);
    } else {
        close(fd);
    }
}

static int listen_at(char *text) {
    struct sockaddr_storage address = {0};
    socklen_t length = parse(text, &address);
    int listener = socket(address.ss_family, SOCK_STREAM, 0);
    require(bind(listener, (struct sockaddr *)&address, length) == 0 && listen(listener, MOST_CONNECTIONS) == 0, "listen");
    if (address.ss_family == AF_UNIX) chmod(text, 0666);
    return listener;
}

static void connect_to(char *text) {
    struct sockaddr_storage address = {0};
    socklen_t length = parse(text, &address);
    for (long made = 0; made < connections; made++) {
        int fd = socket(address.ss_family, SOCK_STREAM, 0);
        require(connect(fd, (struct sockaddr *)&address, length) == 0, "connect");
        add(fd);
    }
}

static void read_options(char **words) {
    const struct { const char *name; long *value; } options[] = {
        {"connections=", &connections}, {"size=", &size}, {"depth=", &depth}, {"pause_us=", &pause_us},
        {"blocking=", &blocking}, {"tag=", &tag}, {"one_way=", &one_way}, {"anonymous=", &anonymous},
        {"polling=", &polling}, {"strict=", &strict}, {"resting=", &resting}, {NULL, NULL},
    };
    for (; *words; words++) {
        int at = 0;
        while (options[at].name && strncmp(*words, options[at].name, strlen(options[at].name))) at++;
        require(options[at].name != NULL, "an unknown option");
        *options[at].value = atol(strchr(*words, '=') + 1);
    }
}

int main(int argc, char **argv) {
    require(argc >= 3, "usage");
    is_server = !strcmp(argv[1], "serve");
    read_options(argv + 3);
    struct rlimit limit;
    getrlimit(RLIMIT_NOFILE, &limit);
    limit.rlim_cur = limit.rlim_max;
    setrlimit(RLIMIT_NOFILE, &limit);
    signal(SIGPIPE, SIG_IGN);

    int listener = is_server ? listen_at(argv[2]) : -1;
    for (char *address; !is_server && (address = strsep(&argv[2], ","));) connect_to(address);
    puts("ready");
    fflush(stdout);
    if (resting) rest();

    for (int at = 0; at < count * depth; at++) transmit(&streams[at % count], (size_t)size);
    for (unsigned turn = 0; !is_server && (blocking || one_way); turn++) {
        if (one_way) transmit(streams, (size_t)size);
        else receive(streams);
        if ((pause_us || turn % 64 == 0) && poll(&(struct pollfd){0, POLLIN, 0}, 1, 0) > 0) answer_input();
    }
    int set = epoll_create1(0);
    watch(set, 0, INPUT);
    if (is_server) watch(set, listener, LISTENER);
    for (int at = 0; at < count; at++) watch(set, streams[at].fd, at);
    for (;;) {
        struct epoll_event events[256];
        for (int at = 0, ready = await_events(set, events, 256); at < ready; at++) {
            int index = events[at].data.fd;
            if (index == INPUT) answer_input();
            else if (index == LISTENER) take(set, listener);
            else if (!receive(&streams[index])) close(streams[index].fd);
        }
    }
}
