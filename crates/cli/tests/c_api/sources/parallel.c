/* Scopes, loops, flags, counters and barriers, and the way of a failure through them. */

#include <pthread.h>
#include <stdatomic.h>

#include "check.h"

static atomic_int ended;

static int linger(void *arg) {
    (void)arg;
    FAILS(tollfree_sleep(FOR_EVER), ECANCELED, "cancel");
    ended++;
    return -1;
}

static int fail_with(void *number) {
    errno = (int)(long)number;
    return -1;
}

static int fails_beside_a_sleeper(tollfree_scope *scope, void *number) {
    OK(tollfree_scope_spawn(scope, linger, NULL));
    OK(tollfree_scope_spawn(scope, fail_with, number));
    return linger(NULL);
}

/* This fiber uses the handle after the body has returned. */
static int win(void *scope) {
    OK(tollfree_sleep(MILLISECOND));
    OK(tollfree_scope_spawn(scope, linger, NULL));
    return tollfree_scope_cancel(scope);
}

static void *trespass(void *scope) {
    FAILS(tollfree_scope_spawn(scope, linger, NULL), EPERM, "only the thread");
    FAILS(tollfree_scope_cancel(scope), EPERM, "only the thread");
    return NULL;
}

static int race(tollfree_scope *scope, void *arg) {
    OK(tollfree_blocking(trespass, scope, NULL));
    OK(tollfree_scope_spawn(scope, linger, arg));
    return tollfree_scope_spawn(scope, win, scope);
}

static void scopes(void) {
    FAILS(tollfree_scope_run(fails_beside_a_sleeper, (void *)ENOSPC), ENOSPC, "No space");
    FAILS(tollfree_scope_run(fails_beside_a_sleeper, NULL), EIO, "without setting errno");
    CHECK(ended == 4);
    OK(tollfree_scope_run(race, NULL));
    CHECK(ended == 6);
    OK(tollfree_sleep(1));
}

static int mark(size_t begin, size_t end, void *marks) {
    char name[16];
    OK(pthread_getname_np(pthread_self(), name, sizeof name));
    for (size_t i = begin; i < end; i++) {
        CHECK(((char *)marks)[i] == 0);
        ((char *)marks)[i] = name[strlen(name) - 1];
    }
    return 0;
}

static int goes_to(int how, size_t size, const char *clients) {
    char marks[16] = {0};
    return tollfree_parallel_for(strlen(clients), how, size, mark, marks) == 0 && !strcmp(marks, clients);
}

static int meet(size_t begin, size_t end, void *barrier) {
    (void)begin, (void)end;
    for (int round = 0; round < 100; round++)
        OK(tollfree_barrier_wait(barrier));
    return 0;
}

/* The consumer fails first, and the loop still reports the producer's errno. */
static int produce_or_consume(size_t begin, size_t end, void *counter) {
    (void)end;
    if (begin == 1) {
        FAILS(tollfree_counter_wait(counter, 3), EOWNERDEAD, "the disk is full");
        return -1;
    }
    OK(tollfree_counter_add(counter, 2));
    OK(tollfree_counter_fail(counter, "the disk is full"));
    linger(NULL);
    return fail_with((void *)ENOSPC);
}

static void loops(void) {
    CHECK(goes_to(TOLLFREE_BLOCKED, 0, "00011") && goes_to(TOLLFREE_BLOCKED, 0, ""));
    CHECK(goes_to(TOLLFREE_CYCLIC, 2, "0011001") && goes_to(TOLLFREE_DYNAMIC, SIZE_MAX, "0000"));

    tollfree_barrier *barrier = tollfree_barrier_new(2);
    OK(tollfree_parallel_for(2, TOLLFREE_DYNAMIC, 1, meet, barrier));
    OK(tollfree_barrier_fail(barrier, "no legs"));
    FAILS(tollfree_barrier_wait(barrier), EOWNERDEAD, "no legs");
    OK(tollfree_barrier_free(barrier));

    tollfree_counter *counter = tollfree_counter_new();
    FAILS(tollfree_parallel_for(2, TOLLFREE_BLOCKED, 0, produce_or_consume, counter), ENOSPC, "No space");
    OK(tollfree_counter_wait(counter, 2));
    OK(tollfree_counter_free(counter));
}

static void *set_on_thread(void *flag) {
    OK(tollfree_flag_set(flag, &ended));
    return NULL;
}

static int await(void *flag) {
    return tollfree_flag_wait(flag, NULL);
}

static int backwards(tollfree_scope *scope, void *flag) {
    return tollfree_scope_spawn(scope, await, flag) < 0 ? -1 : tollfree_flag_set(flag, NULL);
}

static int run_backwards(void *flag) {
    return tollfree_scope_run(backwards, flag);
}

static void flags(void) {
    /* The waiter frees it while the setter may still be inside its call. */
    for (int i = 0; i < 100; i++) {
        tollfree_flag *flag = tollfree_flag_new();
        pthread_t setter;
        void *value = NULL;
        OK(pthread_create(&setter, NULL, set_on_thread, flag));
        CHECK(tollfree_flag_wait(flag, &value) == 0 && value == &ended);
        OK(tollfree_flag_free(flag));
        OK(pthread_join(setter, NULL));
    }
    tollfree_flag *in_sequence = tollfree_flag_new(), *in_parallel = tollfree_flag_new(), *failed = tollfree_flag_new();
    FAILS(tollfree_sequentially(run_backwards, in_sequence), EDEADLK, "a flag that is not set would block");
    OK(run_backwards(in_parallel));
    FAILS(tollfree_flag_set(in_parallel, NULL), EEXIST, "set already");
    OK(tollfree_flag_fail(failed, "no paper"));
    FAILS(run_backwards(failed), EOWNERDEAD, "no paper");
    OK(tollfree_flag_free(in_sequence) | tollfree_flag_free(in_parallel) | tollfree_flag_free(failed));
}

static void first(size_t client, void *arg) {
    (void)arg;
    if (client == 0) {
        scopes();
        loops();
        flags();
    }
}

int main(void) {
    FAILS(tollfree_scope_run(backwards, NULL), EPERM, "only a fiber");
    tollfree_group *group = tollfree_group_new();
    OK(tollfree_group_set(group, "clients", "2"));
    OK(tollfree_group_run(group, first, NULL));
    CHECK(ended == 7);
    OK(tollfree_group_free(group));
}
