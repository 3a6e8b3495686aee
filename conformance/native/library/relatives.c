/* What a process's children and other threads see of it, at moments that Python is too slow to meet. */
#define _GNU_SOURCE
#include <pthread.h>
#include <signal.h>
#include <stdatomic.h>
#include <sys/resource.h>
#include <sys/socket.h>
#include <sys/wait.h>
#include <unistd.h>

/* Each round kills a child while it closes its copies of the sockets, and then has another child close its own. */
void kill_closing_children(const int *fds, int count, int rounds)
{
    for (int round = 0; round < 2 * rounds; round++) {
        pid_t child = fork();
        if (child == 0) {
            /* The timer interrupts it wherever it is, on any number of CPUs. */
            if (round % 2 == 0)
                ualarm(1 + round % 200, 0);
            for (int index = 0; index < count; index++)
                close(fds[index]);
            _exit(0);
        }
        waitpid(child, NULL, 0);
    }
}

static atomic_int finished;

static void *promote_pairs(void *count)
{
    for (long made = 0; made < (long)count; made++) {
        int ends[2];
        char byte = 0;
        socketpair(AF_UNIX, SOCK_STREAM | SOCK_CLOEXEC, 0, ends);
        for (int call = 0; call < 400 && write(ends[call % 2], &byte, 1) == 1; call++)
            if (read(ends[!(call % 2)], &byte, 1) != 1)
                break;
        close(ends[0]);
        close(ends[1]);
    }
    finished = 1;
    return NULL;
}

/* Gives how often this thread saw another soft limit on descriptors, while a second one made connections busy. */
int watch_the_descriptor_limit(long connections)
{
    struct rlimit first, now;
    pthread_t thread;
    int changes = 0;
    getrlimit(RLIMIT_NOFILE, &first);
    pthread_create(&thread, NULL, promote_pairs, (void *)connections);
    while (!finished)
        changes += getrlimit(RLIMIT_NOFILE, &now) || now.rlim_cur != first.rlim_cur;
    pthread_join(thread, NULL);
    return changes;
}
