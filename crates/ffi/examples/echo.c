/* An echo server in plain blocking libc calls, with a fiber for each connection. It prints its port. */

#include <arpa/inet.h>
#include <stdio.h>
#include <stdlib.h>
#include <sys/socket.h>
#include <unistd.h>

#include <tollfree.h>

static void check(int ok) {
    if (!ok) {
        fprintf(stderr, "echo: %s\n", tollfree_error());
        exit(1);
    }
}

static void *echo(void *arg) {
    int connection = (int)(intptr_t)arg;
    char bytes[4096];
    check(tollfree_redirect(TOLLFREE_SOCKETS) == 0);
    for (ssize_t count; (count = read(connection, bytes, sizeof bytes)) > 0;)
        if (send(connection, bytes, count, MSG_NOSIGNAL) != count)
            break;
    close(connection);
    return NULL;
}

static void serve(size_t client, void *listener) {
    (void)client;
    check(tollfree_redirect(TOLLFREE_SOCKETS) == 0);
    for (intptr_t connection; (connection = accept(*(int *)listener, NULL, NULL)) >= 0;) {
        tollfree_fiber *fiber = tollfree_spawn(echo, (void *)connection);
        check(fiber && tollfree_detach(fiber) == 0);
    }
    perror("echo: accept");
    exit(1);
}

int main(void) {
    struct sockaddr_in address = {.sin_family = AF_INET, .sin_addr.s_addr = htonl(INADDR_LOOPBACK)};
    socklen_t size = sizeof address;
    int listener = socket(AF_INET, SOCK_STREAM, 0);
    if (bind(listener, (struct sockaddr *)&address, size) || listen(listener, SOMAXCONN) ||
        getsockname(listener, (struct sockaddr *)&address, &size)) {
        perror("echo");
        return 1;
    }
    printf("%d\n", ntohs(address.sin_port));
    fflush(stdout);
    check(tollfree_group_run(tollfree_group_new(), serve, &listener) == 0);
}
