/* Talks to itself through stdio until the connection is busy. It prints how many bytes the kernel had of the last line,
 * and how many writes another library saw. With an argument, it then waits for its input to end. */
#define _GNU_SOURCE
#include <dlfcn.h>
#include <stdio.h>
#include <string.h>
#include <sys/ioctl.h>
#include <sys/socket.h>
#include <sys/syscall.h>
#include <unistd.h>

#include "../../../../../conformance/native/unseen.h"

static int queued_in_kernel(int fd)
{
    int count = -1;
    unseen_syscall(SYS_ioctl, fd, FIONREAD, (long)&count, 0, 0);
    return count;
}

int main(int argc, char **argv)
{
    int ends[2], queued = -1;
    char line[8], byte;
    if (!argv || socketpair(AF_UNIX, SOCK_STREAM, 0, ends))
        return 1;
    FILE *out = fdopen(ends[0], "w"), *in = fdopen(ends[1], "r");
    for (int trip = 0; trip < 1000; trip++) {
        if (fputs("line\n", out) < 0 || fflush(out))
            return 1;
        queued = queued_in_kernel(ends[1]);
        if (!fgets(line, sizeof line, in) || strcmp(line, "line\n") || write(ends[1], "!", 1) != 1 || read(ends[0], &byte, 1) != 1)
            return 1;
    }
    long *seen = dlsym(RTLD_DEFAULT, "writes_seen");
    printf("in the kernel %d, seen %ld\n", queued, seen ? *seen : 0);
    fflush(stdout);
    return argc > 1 && getchar() != EOF;
}
