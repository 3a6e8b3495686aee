/* Keeping a socket pair busy, and finding out who carries its bytes. */
#include <stdlib.h>
#include <sys/ioctl.h>
#include <sys/socket.h>
#include <sys/syscall.h>
#include <unistd.h>

#include "../../../../../conformance/native/unseen.h"

/* The bytes in the kernel's queue. */
static int kernel_queue(int fd)
{
    int queued = -1;
    unseen_syscall(SYS_ioctl, fd, FIONREAD, (long)&queued, 0, 0);
    return queued;
}

/* Sends a byte each way, and returns whether both bypassed the kernel. */
static int takes_ring(const int pair[2])
{
    int queued = 0;
    for (int end = 0; end < 2; end++) {
        char byte = 0;
        if (write(pair[end], &byte, 1) != 1)
            abort();
        queued += kernel_queue(pair[1 - end]);
        if (read(pair[1 - end], &byte, 1) != 1)
            abort();
    }
    return queued == 0;
}

/* Makes a pair, and returns whether it has been promoted. On a crowded machine that may have to be tried again. */
static int make_busy(int pair[2])
{
    if (socketpair(AF_UNIX, SOCK_STREAM, 0, pair))
        abort();
    for (int round = 0; round < 60000; round++)
        if (takes_ring(pair))
            return 1;
    return 0;
}
