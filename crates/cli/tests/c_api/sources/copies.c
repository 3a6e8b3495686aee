/* Runs a fiber, which prints whether it can redirect, and then the process's mappings. */

#include "check.h"

static void first(size_t client, void *arg) {
    (void)client, (void)arg;
    int redirected = tollfree_redirect(TOLLFREE_SLEEPS) == 0;
    CHECK(redirected || errno == ENOTSUP);
    puts(redirected ? "redirected" : "refused");
    OK(usleep(1000));
    FILE *maps = fopen("/proc/self/maps", "r");
    for (int byte; (byte = getc(maps)) != EOF;)
        putchar(byte);
}

int main(void) {
    on_fiber(first);
    return 0;
}
