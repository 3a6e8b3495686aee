/* A thousand fibers on one thread each sleep, and then pass a number through a channel to a fiber that adds them up. */

#include <stdio.h>
#include <stdlib.h>

#include <tollfree.h>

enum { WORKERS = 1000 };

static tollfree_channel *numbers;

static void check(int ok) {
    if (!ok) {
        fprintf(stderr, "pipeline: %s\n", tollfree_error());
        exit(1);
    }
}

static void *work(void *number) {
    check(tollfree_sleep(100 * 1000 * 1000) == 0);
    check(tollfree_channel_send(numbers, number) == 0);
    return NULL;
}

static void *add_up(void *total) {
    for (void *number; tollfree_channel_receive(numbers, &number) == 0;)
        *(long *)total += (long)number;
    return NULL;
}

static void first(size_t client, void *total) {
    (void)client;
    tollfree_fiber *workers[WORKERS], *adder = tollfree_spawn(add_up, total);
    check(adder != NULL);
    for (long i = 0; i < WORKERS; i++)
        check((workers[i] = tollfree_spawn(work, (void *)(i + 1))) != NULL);
    for (long i = 0; i < WORKERS; i++)
        check(tollfree_join(workers[i], NULL) == 0);
    check(tollfree_channel_close(numbers) == 0);
    check(tollfree_join(adder, NULL) == 0);
}

int main(void) {
    long total = 0;
    tollfree_group *group = tollfree_group_new();
    check((numbers = tollfree_channel_new(16)) != NULL);
    check(tollfree_group_set(group, "stack_size", "64K") == 0);
    check(tollfree_group_run(group, first, &total) == 0);
    printf("the total is %ld\n", total);
    tollfree_channel_free(numbers);
    tollfree_group_free(group);
}
