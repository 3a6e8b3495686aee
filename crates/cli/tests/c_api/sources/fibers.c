/* Spawning, joining, cancelling and time-outs. */

#include "check.h"

static char order[8];
static tollfree_fiber *target;
static int detached_ended;

static void *take_turns(void *letter) {
    strcat(order, letter);
    OK(tollfree_yield());
    strcat(order, letter);
    return letter;
}

static void *sleep_until(void *reason) {
    FAILS(tollfree_sleep(FOR_EVER), (long)reason, "");
    return reason;
}

static void *cancel_while_joined(void *arg) {
    OK(tollfree_sleep(MILLISECOND));
    FAILS(tollfree_join(target, NULL), EINVAL, "joining");
    FAILS(tollfree_detach(target), EINVAL, "joining");
    OK(tollfree_cancel(target));
    return arg;
}

static void *join_itself(void *arg) {
    FAILS(tollfree_join(target, NULL), EDEADLK, "itself");
    return arg;
}

static void *meddle(void *arg) {
    FAILS(tollfree_cancel(target), EPERM, "client");
    FAILS(tollfree_join(target, NULL), EPERM, "client");
    FAILS(tollfree_detach(target), EPERM, "client");
    return arg;
}

static void meddle_from_another_group(size_t client, void *arg) {
    (void)client;
    meddle(arg);
}

static void *end_late(void *arg) {
    OK(tollfree_sleep(10 * MILLISECOND));
    detached_ended = 1;
    return arg;
}

static void *join_late_one(void *arg) {
    void *result = NULL;
    OK(tollfree_join(tollfree_spawn(end_late, arg), &result));
    return result;
}

static void *read_byte(void *fd) {
    char byte;
    CHECK(read(*(int *)fd, &byte, 1) == 1);
    return NULL;
}

static void *block(void *fd) {
    OK(tollfree_blocking(read_byte, fd, NULL));
    return NULL;
}

static void first(size_t client, void *arg) {
    (void)client, (void)arg;
    void *result;
    tollfree_fiber *a = tollfree_spawn(take_turns, "a"), *b = tollfree_spawn(take_turns, "b");
    CHECK(tollfree_join(b, &result) == 0 && !strcmp(result, "b"));
    CHECK(tollfree_join(a, &result) == 0 && !strcmp(result, "a"));
    CHECK(!strcmp(order, "abab"));

    target = tollfree_spawn(sleep_until, (void *)ECANCELED);
    OK(tollfree_blocking(meddle, NULL, NULL));
    on_fiber(meddle_from_another_group);
    OK(tollfree_detach(tollfree_spawn(cancel_while_joined, NULL)));
    CHECK(tollfree_join(target, &result) == 0 && result == (void *)ECANCELED);

    target = tollfree_spawn(join_itself, NULL);
    OK(tollfree_yield());
    OK(tollfree_join(target, NULL));

    OK(tollfree_with_timeout(MILLISECOND, sleep_until, (void *)ETIMEDOUT, NULL));
    CHECK(tollfree_with_timeout(0, join_late_one, order, &result) == 0 && result == order);

    /* This fiber runs while its sibling's task is blocked. */
    int ends[2];
    OK(pipe(ends));
    a = tollfree_spawn(block, ends);
    OK(tollfree_sleep(MILLISECOND));
    CHECK(write(ends[1], "x", 1) == 1);
    OK(tollfree_join(a, NULL));

    detached_ended = 0;
    OK(tollfree_detach(tollfree_spawn(end_late, NULL)));
}

int main(void) {
    on_fiber(first);
    CHECK(detached_ended);
    OK(tollfree_yield());
    OK(tollfree_with_timeout(MILLISECOND, sleep_until, (void *)ETIMEDOUT, NULL));
}
