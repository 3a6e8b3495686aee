/* Two threads take turns at one variable, ordered only by a busy socket pair. */
#include <pthread.h>
#include <stdio.h>
#include <stdlib.h>
#include <sys/socket.h>
#include <unistd.h>

enum { ROUNDS = 1000 };
static int pair[2], turns;

static void *take_turns(void *end)
{
    char byte;
    for (int round = 0; round < ROUNDS; round++) {
        if (read(*(int *)end, &byte, 1) != 1)
            abort();
        turns++;
        if (write(*(int *)end, &byte, 1) != 1)
            abort();
    }
    return NULL;
}

int main(void)
{
    pthread_t other;
    if (socketpair(AF_UNIX, SOCK_STREAM, 0, pair) || write(pair[1], "", 1) != 1)
        return 1;
    pthread_create(&other, NULL, take_turns, &pair[1]);
    take_turns(&pair[0]);
    pthread_join(other, NULL);
    printf("%d\n", turns);
    return 0;
}
