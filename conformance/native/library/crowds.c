/* The warm-up of many connections at once. */
#include <unistd.h>

/* Makes round trips of one byte on every socket. One end asks, and the other answers. Gives 0, or else -1. */
int exchange_on_all(const int *fds, int count, int rounds, int asks)
{
    char byte = 0;
    for (int pass = 0; pass < 2 * rounds; pass++)
        for (int index = 0; index < count; index++)
            if ((pass % 2 != asks ? write(fds[index], &byte, 1) : read(fds[index], &byte, 1)) != 1)
                return -1;
    return 0;
}
