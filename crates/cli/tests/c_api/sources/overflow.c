/* A frame that is larger than the whole stack and its guard, and of which only the far end is touched. */

#include <sys/resource.h>

#include "check.h"

static void *leap(void *arg) {
    volatile char frame[330 << 10];
    frame[0] = 1;
    return frame[0] ? arg : NULL;
}

static void *nothing(void *arg) {
    return arg;
}

static void first(size_t client, void *arg) {
    (void)client;
    /* Stacks on both sides. */
    tollfree_task *const tasks[] = {nothing, nothing, leap, nothing, nothing};
    for (size_t i = 0; i < sizeof tasks / sizeof *tasks; i++)
        OK(tollfree_detach(tollfree_spawn(tasks[i], arg)));
}

int main(void) {
    OK(setrlimit(RLIMIT_CORE, &(struct rlimit){0, 0}));
    on_fiber(first);
}
