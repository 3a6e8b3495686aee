/* What an extension of PHP's does with a socket that the interpreter has used too. */
#include <stddef.h>
#include <sys/select.h>
#include <sys/socket.h>

/* Sends a byte, and gives the reply if select shows it within two seconds. */
int ask_and_select(int fd, char byte)
{
    fd_set readable;
    FD_ZERO(&readable);
    FD_SET(fd, &readable);
    if (send(fd, &byte, 1, 0) != 1 || select(fd + 1, &readable, NULL, NULL, &(struct timeval) { .tv_sec = 2 }) != 1)
        return -1;
    return recv(fd, &byte, 1, 0) == 1 ? byte : -1;
}
