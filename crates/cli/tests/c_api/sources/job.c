/* Every function of tollfree_job.h. Node 0 starts two more, of which the first runs on a fiber. The arguments, if there
 * are any, are a login that leads to another host. */

#include <signal.h>
#include <sys/wait.h>

#include <tollfree_job.h>

#include "check.h"

#define NO(call) FAILS(call, EINVAL, "is null")
#define NO_HANDLE(call) GIVES_NULL(call, EINVAL, "is null")

enum { NODES = 3, LONG = 200000 };

static tollfree_job *job;
static tollfree_team *all;
static int own;

static void null_handles(void) {
    NO(tollfree_job_leave(NULL)), NO(tollfree_job_node(NULL)), NO(tollfree_job_count(NULL));
    NO(tollfree_job_wait_for(NULL, 1)), NO(tollfree_job_wait_event(NULL, NULL)), NO(tollfree_job_poll_event(NULL, NULL));
    NO(tollfree_job_name(job, NULL, NULL, 0)), NO(tollfree_job_address(job, 0, "name", NULL, 128));
    NO_HANDLE(tollfree_job_open(job, 0, NULL)), NO_HANDLE(tollfree_import_open_waiting(NULL));
    NO(tollfree_job_traffic(job, NULL)), NO_HANDLE(tollfree_job_spawn(job, NULL, NULL));
    NO(tollfree_spawned_node(NULL)), NO(tollfree_spawned_kill(NULL)), NO(tollfree_spawned_wait(NULL));
    NO(tollfree_spawned_free(NULL)), NO(tollfree_job_send(job, 0, 0, NULL, 1));
    NO(tollfree_job_receive(job, 0, 0, NULL, 1, NULL)), NO(tollfree_job_probe(NULL, 0, 0, NULL));
    NO(tollfree_job_try_probe(NULL, 0, 0, NULL)), NO_HANDLE(tollfree_job_start_send(job, 0, 0, NULL, 1));
    NO_HANDLE(tollfree_job_start_receive(job, 0, 0, NULL, 1)), NO(tollfree_pending_wait(NULL, NULL));
    NO(tollfree_pending_poll(NULL, NULL)), NO(tollfree_pending_cancel(NULL, NULL)), NO(tollfree_pending_free(NULL));
    NO_HANDLE(tollfree_team_new(NULL, NULL, 0)), NO(tollfree_team_free(NULL)), NO(tollfree_team_barrier(NULL));
    NO(tollfree_team_broadcast(all, 0, NULL, 1)), NO(tollfree_team_reduce(all, 0, NULL, 1, TOLLFREE_FLOAT, TOLLFREE_SUM));
    NO(tollfree_team_all_reduce(NULL, NULL, 0, 1, 1)), NO(tollfree_team_gather(all, 0, NULL, 1, NULL, 0));
    NO(tollfree_team_all_to_all(all, NULL, 3, NULL, 0)), NO(tollfree_import_update(NULL, 0, TOLLFREE_ADD, 0, 0, NULL));
    NO(tollfree_region_update(NULL, 0, TOLLFREE_ADD, 0, 0, NULL)), NO_HANDLE(tollfree_publisher_new(NULL, 1, 1, 1));
    NO(tollfree_publisher_free(NULL)), NO_HANDLE(tollfree_publisher_loan(NULL)), NO(tollfree_publisher_publish(NULL, 0));
    NO(tollfree_publisher_wait_for_readers(NULL, 0)), NO(tollfree_publisher_flush(NULL));
    NO_HANDLE(tollfree_subscriber_open(NULL)), NO_HANDLE(tollfree_subscriber_open_waiting(NULL));
    NO(tollfree_subscriber_free(NULL)), NO(tollfree_subscriber_receive(NULL, NULL));
    NO(tollfree_subscriber_poll(NULL, NULL)), NO(tollfree_subscriber_release(NULL));
    NO_HANDLE(tollfree_space_new(all, NULL, 1)), NO(tollfree_space_close(NULL)), NO_HANDLE(tollfree_space_part(NULL, 0));
    NO(tollfree_space_lock(NULL, 0)), NO(tollfree_space_unlock(NULL, 0)), NO(tollfree_space_barrier(NULL));
    NO(tollfree_space_count(NULL, "read_faults"));
}

static void messages(void) {
    static char out[LONG], in[LONG];
    int next = (own + 1) % NODES, previous = (own + NODES - 1) % NODES;
    tollfree_envelope envelope;
    FAILS(tollfree_job_send(job, TOLLFREE_ANY, 0, NULL, 0), EINVAL, "to is -1");
    FAILS(tollfree_job_receive(job, 0, -2, NULL, 0, NULL), EINVAL, "tag is -2");
    FAILS(tollfree_job_try_probe(job, TOLLFREE_ANY, 99, NULL), EAGAIN, "nothing yet");
    tollfree_pending *never = tollfree_job_start_receive(job, TOLLFREE_ANY, 99, NULL, 0);
    FAILS(tollfree_pending_poll(never, NULL), EAGAIN, "nothing yet");
    OK(tollfree_pending_cancel(never, NULL)), OK(tollfree_pending_free(never));

    memset(out, own + 1, LONG);
    tollfree_pending *sending = tollfree_job_start_send(job, next, 7, out, LONG);
    OK(tollfree_job_send(job, next, 8, "short", 5));
    OK(tollfree_job_probe(job, TOLLFREE_ANY, TOLLFREE_ANY, &envelope));
    CHECK(envelope.node == previous && envelope.tag == 7 && envelope.length == LONG);
    FAILS(tollfree_job_receive(job, previous, 7, in, LONG - 1, NULL), EINVAL, "has 200000 bytes");
    OK(tollfree_job_receive(job, previous, 7, in, LONG, NULL));
    CHECK(in[0] == previous + 1 && in[LONG - 1] == previous + 1);
    tollfree_pending *receiving = tollfree_job_start_receive(job, previous, TOLLFREE_ANY, in, LONG);
    OK(tollfree_pending_wait(receiving, &envelope)), OK(tollfree_pending_wait(sending, NULL));
    CHECK(envelope.tag == 8 && memcmp(in, "short", 5) == 0 && tollfree_pending_cancel(receiving, NULL) == 1);
    OK(tollfree_pending_free(sending)), OK(tollfree_pending_free(receiving));
    CHECK(tollfree_job_traffic(job, "messages") == 2 && tollfree_job_traffic(job, "bytes") == LONG + 5);
    FAILS(tollfree_job_traffic(job, "cars"), EINVAL, "copied_bytes");
}

static void collectives(void) {
    int32_t values[] = {own + 1, -own};
    double real = own + 0.5;
    char letter = (char)('a' + own), letters[NODES], blocks[NODES] = {letter, letter, letter};
    OK(tollfree_team_all_reduce(all, values, 2, TOLLFREE_INT32, TOLLFREE_MIN));
    OK(tollfree_team_reduce(all, 2, &real, 1, TOLLFREE_DOUBLE, TOLLFREE_SUM));
    CHECK(values[0] == 1 && values[1] == -2 && real == (own == 2 ? 4.5 : own + 0.5));
    OK(tollfree_team_gather(all, 1, &letter, 1, letters, NODES)), OK(tollfree_team_broadcast(all, 1, letters, NODES));
    CHECK(memcmp(letters, "abc", NODES) == 0);
    blocks[0] = 'z', OK(tollfree_team_all_to_all(all, blocks, NODES, letters, NODES));
    CHECK(memcmp(letters, own == 0 ? "zzz" : "abc", NODES) == 0);
    FAILS(tollfree_team_gather(all, 1, blocks, 1, blocks, own == 1 ? NODES : 0), EINVAL, "overlaps");
    FAILS(tollfree_team_all_reduce(all, values, 2, 0, TOLLFREE_MIN), EINVAL, "type is 0");
    FAILS(own == 1 ? tollfree_team_barrier(all) : tollfree_team_broadcast(all, 0, NULL, 0), EINVAL, "called a barrier");
}

static void atomics(void) {
    char name[128];
    uint64_t old;
    tollfree_region *region = tollfree_region_new(8, TOLLFREE_READ_WRITE);
    FAILS(tollfree_job_name(job, "word", name, 4), ERANGE, "size is 4");
    OK(tollfree_job_name(job, "word", name, sizeof name)), OK(tollfree_region_export(region, name));
    OK(tollfree_job_address(job, 1, "word", name, sizeof name));
    tollfree_import *word = own == 0 ? tollfree_import_open_waiting(name) : tollfree_job_open(job, 1, "word");
    OK(tollfree_import_update(word, 0, TOLLFREE_ADD, 5, 0, NULL)), OK(tollfree_team_barrier(all));
    OK(tollfree_region_update(region, 0, TOLLFREE_COMPARE_SWAP, 1, 15, &old));
    CHECK(old == (own == 1 ? 15 : 0));
    OK(tollfree_region_update(region, 0, TOLLFREE_XOR, 0, 0, &old));
    CHECK(old == (own == 1));
    FAILS(tollfree_import_update(word, 0, TOLLFREE_MAX, 0, 0, NULL), EINVAL, "update is 4");
    OK(tollfree_import_free(word)), OK(tollfree_region_free(region));
}

static void fan_out(void) {
    char name[128];
    if (own == 0) {
        OK(tollfree_job_name(job, "frames", name, sizeof name));
        tollfree_publisher *publisher = tollfree_publisher_new(name, 100, 2, TOLLFREE_HOLDS_BACK);
        CHECK(tollfree_publisher_wait_for_readers(publisher, 2) == 2);
        FAILS(tollfree_publisher_publish(publisher, 1), EINVAL, "no buffer on loan");
        for (int number = 0; number < 20; number++) {
            *(int *)tollfree_publisher_loan(publisher) = number;
            CHECK(tollfree_publisher_publish(publisher, sizeof number) == number);
        }
        OK(tollfree_publisher_flush(publisher)), OK(tollfree_team_barrier(all)), OK(tollfree_publisher_free(publisher));
        return;
    }
    tollfree_frame frame;
    GIVES_NULL(tollfree_subscriber_open(own_name("none")), ENOENT, "there is no");
    OK(tollfree_job_address(job, 0, "frames", name, sizeof name));
    tollfree_subscriber *subscriber = tollfree_subscriber_open_waiting(name);
    for (unsigned number = 0; number < 20; number++) {
        OK(tollfree_subscriber_receive(subscriber, &frame));
        CHECK(frame.sequence == number && !frame.missed && frame.length == 4 && *(const unsigned *)frame.bytes == number);
    }
    OK(tollfree_subscriber_release(subscriber));
    FAILS(tollfree_subscriber_poll(subscriber, &frame), EAGAIN, "nothing yet");
    OK(tollfree_team_barrier(all));
    FAILS(tollfree_subscriber_receive(subscriber, &frame), EPIPE, "has ended its frames");
    OK(tollfree_subscriber_free(subscriber));
}

static void space(void) {
    tollfree_space *shared = tollfree_space_new(all, (size_t[]){sizeof(int), NODES}, 2);
    int *counter = tollfree_space_part(shared, 0);
    char *letters = tollfree_space_part(shared, 1);
    GIVES_NULL(tollfree_space_part(shared, 2), EINVAL, "has 2 parts");
    FAILS(tollfree_space_unlock(shared, 4), EPERM, "does not hold lock 4");
    letters[own] = (char)('a' + own);
    for (int round = 0; round < 20; round++) OK(tollfree_space_lock(shared, 4)), ++*counter, OK(tollfree_space_unlock(shared, 4));
    OK(tollfree_space_barrier(shared));
    CHECK(*counter == 20 * NODES && memcmp(letters, "abc", NODES) == 0 && tollfree_space_count(shared, "write_faults") > 0);
    OK(tollfree_space_close(shared));
}

static void together(size_t client, void *arg) {
    (void)client, (void)arg;
    OK(tollfree_job_wait_for(job, NODES));
    all = tollfree_team_new(job, own == 0 ? NULL : (int[]){2, 0, 1}, NODES);
    CHECK(tollfree_job_count(job) == NODES);
    null_handles(), messages(), collectives(), atomics(), fan_out(), space();
}

int main(int argc, char **argv) {
    alarm(120);
    CHECK(job = tollfree_job_join());
    own = tollfree_job_node(job);
    tollfree_spawned *spawned[NODES] = {NULL};
    const char *const program[] = {argv[0], NULL};
    for (int node = 1; own == 0 && node < NODES; node++) {
        spawned[node] = tollfree_job_spawn(job, argc > 1 && node == 1 ? (const char *const *)argv + 1 : NULL, program);
        CHECK(tollfree_spawned_node(spawned[node]) == node);
    }
    own == 1 ? on_fiber(together) : together(0, NULL);

    /* Node 0 kills node 2, and node 1 leaves when it hears of that. */
    int node, other = own == 2 ? 0 : 2;
    if (own == 0) {
        for (node = 1; node < NODES; node++) OK(tollfree_job_receive(job, node, 1, NULL, 0, NULL));
        OK(tollfree_spawned_kill(spawned[2]));
        CHECK(WTERMSIG(tollfree_spawned_wait(spawned[2])) == SIGKILL);
    } else {
        OK(tollfree_job_send(job, 0, 1, NULL, 0));
    }
    FAILS(tollfree_job_receive(job, other, 0, NULL, 0, NULL), ECONNRESET, "node 2 died");
    CHECK(tollfree_failed_node() == 2);
    NO(tollfree_job_node(NULL)), CHECK(tollfree_failed_node() == -1);
    if (own == 0) {
        OK(tollfree_job_send(job, 1, 2, NULL, 0));
        const int events[][2] = {{TOLLFREE_NODE_JOINED, 1}, {TOLLFREE_NODE_JOINED, 2}, {TOLLFREE_NODE_DIED, 2}, {TOLLFREE_NODE_LEFT, 1}};
        for (int index = 0; index < 4; index++) CHECK(tollfree_job_wait_event(job, &node) == events[index][0] && node == events[index][1]);
        FAILS(tollfree_job_poll_event(job, NULL), EAGAIN, "nothing yet");
        OK(tollfree_spawned_wait(spawned[1])), OK(tollfree_spawned_free(spawned[1])), OK(tollfree_spawned_free(spawned[2]));
    } else {
        OK(tollfree_job_receive(job, 0, 2, NULL, 0, NULL));
    }
    OK(tollfree_team_free(all)), OK(tollfree_job_leave(job));
    return 0;
}
