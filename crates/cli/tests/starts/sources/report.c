/* Keeps a socket pair busy, then prints who carries its bytes ("ring" or "kernel") and the value of LD_PRELOAD. */
#include <fcntl.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/socket.h>
#include <unistd.h>

#ifdef OWN_ASAN_OPTIONS
const char *__asan_default_options(void) { return "detect_leaks=1"; }
#endif

/* The bytes that this process has given to the kernel's write, or -1 without /proc. */
static long kernel_written(void)
{
    char text[512] = "";
    int file = open("/proc/self/io", O_RDONLY);
    const char *line = file >= 0 && read(file, text, sizeof text - 1) > 0 ? strstr(text, "wchar:") : NULL;
    if (file >= 0)
        close(file);
    return line ? atol(line + strlen("wchar:")) : -1;
}

static void talk(const int pair[2], int rounds)
{
    for (int turn = 0; turn < 2 * rounds; turn++) {
        char sent = (char)turn, received;
        if (write(pair[turn % 2], &sent, 1) != 1 || read(pair[1 - turn % 2], &received, 1) != 1 || received != sent)
            exit(1);
    }
}

int main(void)
{
    int pair[2];
    if (socketpair(AF_UNIX, SOCK_STREAM, 0, pair))
        return 1;
    const char *preload = getenv("LD_PRELOAD");
    int by_ring = 0;
    /* On a crowded machine a promotion may have to be tried again. */
    for (int batches = preload || getenv("TOLLFREE_LIBRARY") ? 600 : 10; batches > 0 && !by_ring; batches--) {
        long before = kernel_written();
        talk(pair, 100);
        by_ring = before >= 0 && kernel_written() - before < 100;
    }
    printf("%s %s\n", by_ring ? "ring" : "kernel", preload ? preload : "unset");
    return 0;
}
