/* Locks and channels, between the fibers of two clients and a plain thread. */

#include <pthread.h>

#include "check.h"

enum { FIBERS = 20, ROUNDS = 100, PARTIES = 2 * FIBERS + 1 };

static tollfree_mutex *mutex;
static tollfree_cond *cond;
static tollfree_channel *channel;
static long count, arrived;

static void *take_part(void *arg) {
    for (int i = 0; i < ROUNDS; i++) {
        OK(tollfree_mutex_lock(mutex));
        long before = count;
        OK(tollfree_yield());
        count = before + 1;
        OK(tollfree_mutex_unlock(mutex));
    }
    OK(tollfree_mutex_lock(mutex));
    if (++arrived == PARTIES)
        OK(tollfree_cond_broadcast(cond));
    while (arrived < PARTIES)
        OK(tollfree_cond_wait(cond, mutex));
    CHECK(count == PARTIES * ROUNDS);
    OK(tollfree_mutex_unlock(mutex));
    return arg;
}

static void crowd(size_t client, void *arg) {
    (void)client;
    for (int i = 0; i < FIBERS; i++)
        OK(tollfree_detach(tollfree_spawn(take_part, arg)));
}

static void *wait_in_vain(void *arg) {
    FAILS(tollfree_cond_wait(cond, mutex), ETIMEDOUT, "");
    FAILS(tollfree_channel_receive(channel, &arg), ETIMEDOUT, "");
    return arg;
}

static void *signal_holder(void *arg) {
    FAILS(tollfree_mutex_trylock(mutex), EBUSY, "locked");
    FAILS(tollfree_mutex_unlock(mutex), EPERM, "does not hold");
    OK(tollfree_mutex_lock(mutex));
    OK(tollfree_cond_signal(cond));
    OK(tollfree_mutex_unlock(mutex));
    return arg;
}

static void *send_value(void *value) {
    OK(tollfree_channel_send(channel, value));
    return NULL;
}

static void alone(size_t client, void *value) {
    (void)client;
    OK(tollfree_mutex_trylock(mutex));
    OK(tollfree_with_timeout(MILLISECOND, wait_in_vain, NULL, NULL));
    OK(tollfree_detach(tollfree_spawn(signal_holder, NULL)));
    OK(tollfree_yield());
    OK(tollfree_cond_wait(cond, mutex));
    OK(tollfree_mutex_unlock(mutex));

    /* Closing loses neither a queued value nor one whose sender is waiting. */
    OK(tollfree_channel_send(channel, NULL));
    OK(tollfree_detach(tollfree_spawn(send_value, &count)));
    OK(tollfree_yield());
    OK(tollfree_channel_close(channel));
    FAILS(tollfree_channel_send(channel, NULL), EPIPE, "closed");
    CHECK(tollfree_channel_receive(channel, &value) == 0 && value == NULL);
    CHECK(tollfree_channel_receive(channel, &value) == 0 && value == &count);
    FAILS(tollfree_channel_receive(channel, &value), EPIPE, "closed");
}

static void *wait_once(void *arg) {
    OK(tollfree_mutex_lock(mutex));
    OK(tollfree_cond_wait(cond, mutex));
    OK(tollfree_mutex_unlock(mutex));
    return arg;
}

static void *receive_the_end(void *arg) {
    FAILS(tollfree_channel_receive(channel, &arg), EPIPE, "closed");
    return arg;
}

static void free_what_was_signalled(size_t client, void *arg) {
    (void)client;
    channel = tollfree_channel_new(1);
    OK(tollfree_detach(tollfree_spawn(wait_once, arg)));
    OK(tollfree_detach(tollfree_spawn(receive_the_end, arg)));
    OK(tollfree_yield());
    OK(tollfree_cond_broadcast(cond));
    OK(tollfree_cond_free(cond));
    OK(tollfree_channel_close(channel));
    OK(tollfree_channel_free(channel));
}

int main(void) {
    mutex = tollfree_mutex_new(), cond = tollfree_cond_new(), channel = tollfree_channel_new(1);
    tollfree_group *group = tollfree_group_new();
    pthread_t thread;
    OK(pthread_create(&thread, NULL, take_part, NULL));
    OK(tollfree_group_set(group, "clients", "2"));
    OK(tollfree_group_run(group, crowd, NULL));
    OK(pthread_join(thread, NULL));
    on_fiber(alone);
    OK(tollfree_group_free(group));
    OK(tollfree_channel_free(channel));
    on_fiber(free_what_was_signalled);
    OK(tollfree_mutex_free(mutex));
}
