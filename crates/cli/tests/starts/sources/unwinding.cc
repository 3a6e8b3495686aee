// Leaves a read on a busy socket by cancellation and by an exception from a signal handler, and prints the destructors
// that ran. libgcc_s does the unwinding, through frames of the library's own.
#include <csignal>
#include <cstdio>
#include <pthread.h>
#include <sys/socket.h>
#include <unistd.h>

static int pair[2];

struct Guard {
    const char *name;
    ~Guard() { std::puts(name); }
};

static void *read_for_ever(void *)
{
    Guard guard{"cancelled"};
    for (char byte;;)
        (void)!read(pair[0], &byte, 1);
}

int main()
{
    char byte = 0;
    if (socketpair(AF_UNIX, SOCK_STREAM, 0, pair))
        return 1;
    for (int turn = 0; turn < 4000; turn++)
        if (write(pair[turn % 2], &byte, 1) != 1 || read(pair[1 - turn % 2], &byte, 1) != 1)
            return 1;
    pthread_t reader;
    pthread_create(&reader, nullptr, read_for_ever, nullptr);
    usleep(50000);
    pthread_cancel(reader);
    pthread_join(reader, nullptr);

    std::signal(SIGPIPE, [](int) { throw 7; });
    int broken[2];
    if (pipe(broken) || close(broken[0]))
        return 1;
    try {
        Guard guard{"thrown"};
        (void)!write(broken[1], &byte, 1);
    } catch (int) {
        std::puts("caught");
    }
}
