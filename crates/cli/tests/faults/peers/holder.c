// Inherits a socket, whose number is its argument. It prints the socket's inode and addresses, and then echoes.
// It is linked statically, so only the kernel can give it bytes.

#include <arpa/inet.h>
#include <stdio.h>
#include <stdlib.h>
#include <sys/stat.h>
#include <sys/un.h>
#include <unistd.h>

union address {
    struct sockaddr any;
    struct sockaddr_in inet;
    struct sockaddr_un local;
};

static void print_address(union address address) {
    if (address.any.sa_family == AF_INET)
        printf(" [%s:%d]", inet_ntoa(address.inet.sin_addr), ntohs(address.inet.sin_port));
    else
        printf(" [%s]", address.local.sun_path);
}

int main(int argc, char **argv) {
    static union address near, far;
    socklen_t near_size = sizeof near, far_size = sizeof far;
    struct stat status;
    int fd = argc == 2 ? atoi(argv[1]) : -1;
    if (fstat(fd, &status) || getsockname(fd, &near.any, &near_size) || getpeername(fd, &far.any, &far_size))
        return 1;
    printf("%lu", status.st_ino);
    print_address(near);
    print_address(far);
    puts("");
    fflush(stdout);

    char buffer[4096];
    ssize_t size;
    while ((size = read(fd, buffer, sizeof buffer)) > 0)
        if (write(fd, buffer, size) != size)
            return 1;
    return size < 0;
}
