/* Calls that are no cancellation points, made by a thread that has been cancelled already. */
#include <pthread.h>
#include <stdio.h>
#include <sys/socket.h>
#include <unistd.h>

static int returned;

static void *make_calls(void *argument)
{
    const int *fds = argument;
    int listener = socket(AF_INET, SOCK_STREAM, 0);
    FILE *stream = fdopen(fds[0], "r");
    char byte;
    pthread_cancel(pthread_self());
    returned += listen(listener, 1) == 0;
    returned += fclose(stream) == 0;
    returned += dup2(listener, fds[1]) == fds[1];
    returned += read(listener, &byte, 1) != 1;
    return NULL;
}

/* Closes both sockets. Gives how many calls returned: all but the last, which is a cancellation point. */
int close_while_cancelled(int first, int second)
{
    pthread_t thread;
    pthread_create(&thread, NULL, make_calls, (int[]) { first, second });
    pthread_join(thread, NULL);
    return returned;
}
