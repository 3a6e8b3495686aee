/* Gives a promoted socket a bad buffer, prints what came of that, and then touches the buffer itself. */
#include <errno.h>
#include <stdio.h>
#include <sys/mman.h>

#include "busy.h"

static const char *outcome(ssize_t result)
{
    return result < 0 && errno == EFAULT ? "EFAULT" : "other";
}

int main(void)
{
    int pair[2];
    char byte = 0, *bad = mmap(NULL, 4096, PROT_NONE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    if (!make_busy(pair) || write(pair[0], &byte, 1) != 1)
        return 1;
    printf("%s ", outcome(read(pair[1], bad, 1)));
    printf("%s ", outcome(write(pair[1], bad, 100)));
    printf("%s\n", read(pair[1], &byte, 1) == 1 && takes_ring(pair) ? "ring" : "kernel");
    fflush(stdout);
    return *(volatile char *)bad;
}
