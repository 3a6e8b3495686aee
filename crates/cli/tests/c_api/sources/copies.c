/* Runs a fiber, which prints the process's mappings. */

#include "check.h"

static void first(size_t client, void *arg) {
    (void)client, (void)arg;
    OK(tollfree_sleep(MILLISECOND));
    FILE *maps = fopen("/proc/self/maps", "r");
    for (int byte; (byte = getc(maps)) != EOF;)
        putchar(byte);
}

int main(void) {
    on_fiber(first);
    return 0;
}
