/* Copies its input to its output, a line at a time, by way of a child at the far end of a TCP connection. */
#include <netinet/in.h>
#include <stdio.h>
#include <string.h>
#include <unistd.h>

int main(void) {
    static char line[4096];
    struct sockaddr_in address = {.sin_family = AF_INET, .sin_addr.s_addr = htonl(INADDR_LOOPBACK)};
    struct sockaddr *name = (struct sockaddr *)&address;
    socklen_t size = sizeof address;
    int listener = socket(AF_INET, SOCK_STREAM, 0);
    if (bind(listener, name, size) || listen(listener, 1) || getsockname(listener, name, &size))
        return 1;
    if (fork() == 0) {
        int client = accept(listener, NULL, NULL);
        for (ssize_t count; (count = read(client, line, sizeof line)) > 0;)
            if (write(client, line, count) != count)
                return 1;
        return 0;
    }
    int server = socket(AF_INET, SOCK_STREAM, 0);
    if (connect(server, name, size))
        return 1;
    while (fgets(line, sizeof line, stdin)) {
        ssize_t length = strlen(line);
        if (write(server, line, length) != length || recv(server, memset(line, 0, length), length, MSG_WAITALL) != length)
            return 1;
        fputs(line, stdout);
    }
}
