/* The echo program in C, with a thread for each connection. Its command line is described in ../echo.rs. */
#include <arpa/inet.h>
#include <err.h>
#include <fcntl.h>
#include <poll.h>
#include <pthread.h>
#include <stdlib.h>
#include <string.h>
#include <sys/socket.h>
#include <unistd.h>

enum { LONGEST_PIECE = 4099 };

static long must(long result)
{
    if (result < 0)
        err(1, NULL);
    return result;
}

static void *echo(void *accepted)
{
    char buffer[LONGEST_PIECE];
    int sock = (long)accepted;
    for (long count; (count = must(read(sock, buffer, sizeof buffer)));)
        must(write(sock, buffer, count));
    close(sock);
    return NULL;
}

static void server(int listener)
{
    must(listen(listener, 8));
    for (pthread_t thread;; pthread_detach(thread))
        if (pthread_create(&thread, NULL, echo, (void *)must(accept(listener, NULL, NULL))))
            errx(1, "cannot start a thread");
}

static void client(int sock, int input, int output)
{
    char buffer[LONGEST_PIECE];
    for (long offset = 0, count; (count = must(read(input, buffer, 1 + offset % sizeof buffer))); offset += count) {
        must(write(sock, buffer, count));
        must(poll(&(struct pollfd){ sock, POLLIN }, 1, -1));
        must(write(output, buffer, must(recv(sock, buffer, count, MSG_WAITALL))));
    }
    must(write(1, "done\n", 5));
    must(read(0, buffer, 1));
}

int main(int argc, char **argv)
{
    struct sockaddr_in address = { AF_INET, htons(atoi(argv[2])), { htonl(INADDR_LOOPBACK) } };
    int sock = must(socket(AF_INET, SOCK_STREAM, 0));
    if (!strcmp(argv[1], "server")) {
        must(setsockopt(sock, SOL_SOCKET, SO_REUSEADDR, &(int){ 1 }, sizeof(int)));
        must(bind(sock, (struct sockaddr *)&address, sizeof address));
        server(sock);
    } else {
        must(connect(sock, (struct sockaddr *)&address, sizeof address));
        client(sock, must(open(argv[3], O_RDONLY)), must(creat(argv[4], 0600)));
    }
}
