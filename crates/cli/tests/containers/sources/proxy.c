// Copies the bytes of one connection to port 7000, both ways, to that port of another address.
//
//   proxy IP spin|sleep
#include <arpa/inet.h>
#include <netinet/tcp.h>
#include <poll.h>
#include <stdio.h>
#include <string.h>
#include <sys/socket.h>
#include <unistd.h>

int main(int argc, char **argv) {
    struct sockaddr_in address = {.sin_family = AF_INET, .sin_port = htons(7000)};
    int listener = socket(AF_INET, SOCK_STREAM, 0), on = 1;
    if (argc != 3 || bind(listener, (struct sockaddr *)&address, sizeof address) || listen(listener, 1)) return 1;
    puts("ready");
    fflush(stdout);
    struct pollfd legs[2] = {{accept(listener, NULL, NULL), POLLIN, 0}, {socket(AF_INET, SOCK_STREAM, 0), POLLIN, 0}};
    inet_pton(AF_INET, argv[1], &address.sin_addr);
    if (connect(legs[1].fd, (struct sockaddr *)&address, sizeof address)) return 1;
    for (int at = 0; at < 2; at++) setsockopt(legs[at].fd, IPPROTO_TCP, TCP_NODELAY, &on, sizeof on);
    for (int timeout = strcmp(argv[2], "spin") ? -1 : 0; poll(legs, 2, timeout) >= 0;) {
        for (int at = 0; at < 2; at++) {
            char bytes[4096];
            ssize_t length = legs[at].revents ? read(legs[at].fd, bytes, sizeof bytes) : -2;
            if (length != -2 && (length <= 0 || write(legs[!at].fd, bytes, (size_t)length) != length)) return 0;
        }
    }
    return 1;
}
