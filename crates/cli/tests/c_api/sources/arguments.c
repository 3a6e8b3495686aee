/* Each function refuses each null or out-of-range argument, names it, and leaves its handle fit for use. */

#include "check.h"

#define NO(call, name) FAILS(call, EINVAL, name " is null")
#define NO_HANDLE(call, name) GIVES_NULL(call, EINVAL, name " is null")

static void *task(void *arg) {
    return arg;
}

static int rule(uid_t user, pid_t process, void *arg) {
    (void)user, (void)process, (void)arg;
    return 1;
}

static void never(size_t client, void *arg) {
    (void)client, (void)arg;
    CHECK(!"a refused group ran");
}

static void fibers(size_t client, void *arg) {
    (void)client, (void)arg;
    NO_HANDLE(tollfree_spawn(NULL, NULL), "task");
    NO(tollfree_join(NULL, NULL), "fiber");
    NO(tollfree_detach(NULL), "fiber");
    NO(tollfree_cancel(NULL), "fiber");
    FAILS(tollfree_sleep(-1), EINVAL, "negative");
    FAILS(tollfree_with_timeout(INT64_MIN, task, NULL, NULL), EINVAL, "negative");
    NO(tollfree_with_timeout(0, NULL, NULL, NULL), "task");
    NO(tollfree_shielded(NULL, NULL, NULL), "task");
    OK(tollfree_with_timeout(INT64_MAX, task, NULL, NULL));
    NO(tollfree_blocking(NULL, NULL, NULL), "task");
    FAILS(tollfree_redirect(TOLLFREE_ALL + 1), EINVAL, "TOLLFREE_ALL");
    FAILS(tollfree_redirect(-1u), EINVAL, "TOLLFREE_ALL");
}

static void groups(void) {
    tollfree_group *group = tollfree_group_new();
    NO(tollfree_group_free(NULL), "group");
    NO(tollfree_group_run(NULL, never, NULL), "group");
    NO(tollfree_group_run(group, NULL, NULL), "first");
    NO(tollfree_group_count(NULL, "calls"), "group");
    NO(tollfree_group_count(group, NULL), "key");
    FAILS(tollfree_group_count(group, "sheep"), EINVAL, "sheep");
    NO(tollfree_group_set(NULL, "name", "x"), "group");
    NO(tollfree_group_set(group, NULL, "x"), "key");
    NO(tollfree_group_set(group, "name", NULL), "value");
    static const char *const refused[][3] = {
        {"", "1", "the keys are"},
        {"client", "1", "the keys are"},
        {"net.colour", "red", "the keys are"},
        {"name", "\xff", "not UTF-8"},
        {"clients", "0", "1 to 4096"},
        {"clients", "-1", "1 to 4096"},
        {"clients", "2x", "1 to 4096"},
        {"clients", "18446744073709551617", "1 to 4096"},
        {"cpus", "", "such as 0,2-3"},
        {"cpus", "3-1", "such as 0,2-3"},
        {"stack_size", "256", "16K to 1G"},
        {"stack_size", "2G", "16K to 1G"},
        {"stack_size", "1,500K", "16K to 1G"},
        {"wait", "some", "some:COUNT:TIME"},
        {"wait", "all:250", "unit"},
        {"schedule", "fair", "round_robin, priority"},
        {"schedule", "shares", "1 to 256 weights"},
        {"schedule", "shares:4:0", "1 to 4294967295"},
        {"schedule", "shares:4,1", "whole number"},
        {"schedule", "random", "random:SEED"},
        {"schedule", "random:-1", "whole number"},
        {"disk.pool", "inline", "net, file or blocking"},
        {"net+file.nice", "1", "net, file or blocking"},
        {"net.pool", "threads", "threads:COUNT"},
        {"net.pool", "threads:0", "whole number"},
        {"net+blocking.pool", "polled", "only threads"},
        {"net.nice", "5", "threads:COUNT"},
        {"blocking.nice", "20", "-20 to 19"},
        {"blocking.concurrency", "0", "1 to 65536"},
    };
    for (size_t i = 0; i < sizeof refused / sizeof *refused; i++)
        FAILS(tollfree_group_set(group, refused[i][0], refused[i][1]), EINVAL, refused[i][2]);
    OK(tollfree_group_run(group, fibers, NULL));

    OK(tollfree_group_set(group, "net.pool", "polled"));
    OK(tollfree_group_set(group, "net.cpus", "0-1"));
    FAILS(tollfree_group_run(group, never, NULL), EINVAL, "exactly one CPU");
    OK(tollfree_group_free(group));
    GIVES_NULL(tollfree_spawn(task, NULL), EPERM, "only a fiber");
    FAILS(tollfree_redirect(TOLLFREE_ALL), EPERM, "only a fiber");
}

static void synchronisation(void) {
    tollfree_mutex *mutex = tollfree_mutex_new();
    tollfree_cond *cond = tollfree_cond_new();
    NO(tollfree_mutex_free(NULL), "mutex");
    NO(tollfree_mutex_lock(NULL), "mutex");
    NO(tollfree_mutex_trylock(NULL), "mutex");
    NO(tollfree_mutex_unlock(NULL), "mutex");
    NO(tollfree_cond_free(NULL), "cond");
    NO(tollfree_cond_signal(NULL), "cond");
    NO(tollfree_cond_broadcast(NULL), "cond");
    FAILS(tollfree_mutex_unlock(mutex), EPERM, "does not hold");
    FAILS(tollfree_cond_wait(cond, mutex), EPERM, "does not hold");
    OK(tollfree_mutex_lock(mutex));
    NO(tollfree_cond_wait(NULL, mutex), "cond");
    NO(tollfree_cond_wait(cond, NULL), "mutex");
    FAILS(tollfree_mutex_lock(mutex), EDEADLK, "already");
    FAILS(tollfree_mutex_free(mutex), EBUSY, "locked");
    OK(tollfree_mutex_unlock(mutex));
    OK(tollfree_mutex_free(mutex));
    OK(tollfree_cond_free(cond));

    void *value;
    tollfree_channel *channel = tollfree_channel_new(1);
    GIVES_NULL(tollfree_channel_new(0), EINVAL, "capacity");
    GIVES_NULL(tollfree_channel_new((size_t)-1), EINVAL, "capacity");
    NO(tollfree_channel_free(NULL), "channel");
    NO(tollfree_channel_close(NULL), "channel");
    NO(tollfree_channel_send(NULL, &value), "channel");
    OK(tollfree_channel_send(channel, &value));
    NO(tollfree_channel_receive(NULL, &value), "channel");
    NO(tollfree_channel_receive(channel, NULL), "value");
    CHECK(tollfree_channel_receive(channel, &value) == 0 && value == &value);
    OK(tollfree_channel_free(channel));
}

static int work(void *arg) {
    return arg != NULL;
}

static int chunk(size_t begin, size_t end, void *arg) {
    return end <= begin || arg;
}

static int body(tollfree_scope *scope, void *arg) {
    NO(tollfree_scope_spawn(scope, NULL, arg), "work");
    return 0;
}

static void parallelism(void) {
    NO(tollfree_scope_run(NULL, NULL), "body");
    OK(tollfree_scope_run(body, NULL));
    NO(tollfree_scope_spawn(NULL, work, NULL), "scope");
    NO(tollfree_scope_cancel(NULL), "scope");
    NO(tollfree_sequentially(NULL, NULL), "work");
    NO(tollfree_parallel_for(1, TOLLFREE_BLOCKED, 0, NULL, NULL), "chunk");
    FAILS(tollfree_parallel_for(1, 3, 1, chunk, NULL), EINVAL, "how is 3");
    FAILS(tollfree_parallel_for(1, TOLLFREE_BLOCKED, 1, chunk, NULL), EINVAL, "must be 0");
    FAILS(tollfree_parallel_for(1, TOLLFREE_DYNAMIC, 0, chunk, NULL), EINVAL, "size of 0");
    OK(tollfree_parallel_for(SIZE_MAX, TOLLFREE_CYCLIC, SIZE_MAX / 2, chunk, NULL));

    tollfree_flag *flag = tollfree_flag_new();
    NO(tollfree_flag_free(NULL), "flag");
    NO(tollfree_flag_set(NULL, NULL), "flag");
    NO(tollfree_flag_wait(NULL, NULL), "flag");
    NO(tollfree_flag_fail(NULL, ""), "flag");
    NO(tollfree_flag_fail(flag, NULL), "why");
    OK(tollfree_flag_set(flag, NULL));
    OK(tollfree_flag_free(flag));

    tollfree_counter *counter = tollfree_counter_new();
    NO(tollfree_counter_free(NULL), "counter");
    NO(tollfree_counter_add(NULL, 1), "counter");
    NO(tollfree_counter_wait(NULL, 1), "counter");
    NO(tollfree_counter_fail(NULL, ""), "counter");
    NO(tollfree_counter_fail(counter, NULL), "why");
    OK(tollfree_counter_add(counter, UINT64_MAX));
    FAILS(tollfree_counter_add(counter, 1), EINVAL, "overflow");
    OK(tollfree_counter_free(counter));

    tollfree_barrier *barrier = tollfree_barrier_new(1);
    GIVES_NULL(tollfree_barrier_new(0), EINVAL, "0 parties");
    GIVES_NULL(tollfree_barrier_new((size_t)-1), EINVAL, "parties");
    NO(tollfree_barrier_free(NULL), "barrier");
    NO(tollfree_barrier_wait(NULL), "barrier");
    NO(tollfree_barrier_fail(NULL, ""), "barrier");
    NO(tollfree_barrier_fail(barrier, NULL), "why");
    OK(tollfree_barrier_wait(barrier));
    OK(tollfree_barrier_free(barrier));
}

static void scheduling(void) {
    tollfree_group *group = tollfree_group_new();
    NO(tollfree_group_policy(NULL, NULL, NULL), "group");
    NO(tollfree_group_policy(group, NULL, NULL), "policy");
    FAILS(tollfree_setting(TOLLFREE_PICK, 0), EINVAL, "kind is 18");
    FAILS(tollfree_setting(TOLLFREE_PRIORITY, INT64_C(1) << 31), EINVAL, "32 bits");
    FAILS(tollfree_setting(TOLLFREE_DEADLINE, -2), EINVAL, "or -1");
    FAILS(tollfree_setting(TOLLFREE_SHARE, -1), EINVAL, "negative");
    OK(tollfree_group_free(group));
}

static void file_streams(void) {
    const void *bytes;
    GIVES_NULL(tollfree_reader_new(-1), EBADF, "Bad file");
    NO(tollfree_reader_next(NULL, &bytes), "reader");
    NO(tollfree_reader_free(NULL), "reader");
    GIVES_NULL(tollfree_writer_new(-1), EBADF, "Bad file");
    NO(tollfree_writer_write(NULL, "x", 1), "writer");
    NO(tollfree_writer_flush(NULL), "writer");
    NO(tollfree_writer_finish(NULL), "writer");
}

static void regions(void) {
    char bytes[16] = "";
    tollfree_region *region = tollfree_region_new(10, TOLLFREE_READ_WRITE);
    GIVES_NULL(tollfree_region_new(0, TOLLFREE_READ), EINVAL, "0 bytes");
    GIVES_NULL(tollfree_region_new(SIZE_MAX, TOLLFREE_READ), EINVAL, "bytes");
    GIVES_NULL(tollfree_region_new((size_t)1 << 60, TOLLFREE_READ), ENOMEM, "cannot make a region");
    GIVES_NULL(tollfree_region_new(10, 0), EINVAL, "access");
    GIVES_NULL(tollfree_region_new(10, 2), EINVAL, "access");
    NO(tollfree_region_free(NULL), "region");
    NO(tollfree_region_allow(NULL, rule, NULL), "region");
    NO(tollfree_region_allow(region, NULL, NULL), "rule");
    NO(tollfree_region_export(NULL, "x"), "region");
    NO(tollfree_region_export(region, NULL), "name");
    FAILS(tollfree_region_export(region, ""), EINVAL, "name");
    FAILS(tollfree_region_export(region, "two words"), EINVAL, "two words");
    NO(tollfree_region_unexport(NULL), "region");
    NO_HANDLE(tollfree_region_data(NULL), "region");
    NO(tollfree_region_read(NULL, 0, bytes, 1), "region");
    NO(tollfree_region_read(region, 0, NULL, 1), "buffer");
    NO(tollfree_region_write(NULL, 0, bytes, 1), "region");
    NO(tollfree_region_write(region, 0, NULL, 1), "bytes");
    NO(tollfree_region_wait(NULL, NULL, NULL, NULL), "region");
    NO(tollfree_region_poll(NULL, NULL, NULL, NULL), "region");
    NO(tollfree_region_fd(NULL), "region");
    tollfree_region_event event;
    NO(tollfree_region_watch_importers(NULL), "region");
    NO(tollfree_region_wait_event(NULL, &event), "region");
    NO(tollfree_region_wait_event(region, NULL), "event");
    NO(tollfree_region_poll_event(NULL, &event), "region");
    NO(tollfree_region_poll_event(region, NULL), "event");
    FAILS(tollfree_region_wait_event(region, &event), EINVAL, "tollfree_region_watch_importers");

    OK(tollfree_region_export(region, own_name("region")));
    FAILS(tollfree_region_export(region, own_name("region")), EADDRINUSE, "c-api");
    tollfree_import *imported = tollfree_import_open(own_name("region"));
    NO_HANDLE(tollfree_import_open(NULL), "address");
    GIVES_NULL(tollfree_import_open("a/b/c"), EINVAL, "");
    GIVES_NULL(tollfree_import_open(own_name("none")), ENOENT, "c-api");
    NO(tollfree_import_free(NULL), "imported");
    NO(tollfree_import_size(NULL), "imported");
    NO(tollfree_import_fetch(NULL, 0, bytes, 1), "imported");
    NO(tollfree_import_fetch(imported, 0, NULL, 1), "buffer");
    NO(tollfree_import_send(NULL, 0, bytes, 1), "imported");
    NO(tollfree_import_send(imported, 0, NULL, 1), "bytes");
    NO(tollfree_import_notify(NULL, 0, bytes, 1, 0), "imported");
    NO(tollfree_import_notify(imported, 0, NULL, 1, 0), "bytes");

    static const size_t outside[][2] = {{0, 11}, {10, 1}, {11, 0}, {SIZE_MAX, 2}, {2, SIZE_MAX}};
    memset(bytes, 'x', sizeof bytes);
    for (size_t i = 0; i < sizeof outside / sizeof *outside; i++) {
        size_t offset = outside[i][0], length = outside[i][1];
        const char *cause = length == SIZE_MAX ? "length" : "out of bounds";
        FAILS(tollfree_region_read(region, offset, bytes, length), EINVAL, cause);
        FAILS(tollfree_region_write(region, offset, bytes, length), EINVAL, cause);
        FAILS(tollfree_import_fetch(imported, offset, bytes, length), EINVAL, cause);
        FAILS(tollfree_import_send(imported, offset, bytes, length), EINVAL, cause);
        FAILS(tollfree_import_notify(imported, offset, bytes, length, 0), EINVAL, cause);
    }
    CHECK(!memchr(bytes, 0, sizeof bytes) && !memchr(tollfree_region_data(region), 'x', 10));
    FAILS(tollfree_region_poll(region, NULL, NULL, NULL), EAGAIN, "no notification");
    OK(tollfree_import_free(imported));
    OK(tollfree_region_free(region));
}

static char too_long[TOLLFREE_RPC_MAX + 1];

static void *call_in_vain(void *client) {
    void *reply = NULL;
    FAILS(tollfree_rpc_call(client, "x", 1, &reply), EREMOTEIO, "without a reply");
    return reply;
}

static void rpc(size_t index, void *arg) {
    (void)index, (void)arg;
    const void *bytes;
    void *reply;
    size_t length;
    tollfree_rpc_server *server = tollfree_rpc_bind(own_name("rpc"), NULL, NULL);
    tollfree_rpc_client *client = tollfree_rpc_connect(own_name("rpc"));
    NO_HANDLE(tollfree_rpc_bind(NULL, NULL, NULL), "name");
    GIVES_NULL(tollfree_rpc_bind("a/b", NULL, NULL), EINVAL, "a/b");
    GIVES_NULL(tollfree_rpc_bind(own_name("rpc"), NULL, NULL), EADDRINUSE, "c-api");
    NO(tollfree_rpc_server_free(NULL), "server");
    NO_HANDLE(tollfree_rpc_receive(NULL, &bytes, &length), "server");
    NO_HANDLE(tollfree_rpc_receive(server, NULL, &length), "bytes");
    NO_HANDLE(tollfree_rpc_receive(server, &bytes, NULL), "length");
    NO(tollfree_rpc_reply(NULL, "x", 1), "request");
    NO(tollfree_rpc_fail(NULL, "x"), "request");
    NO_HANDLE(tollfree_rpc_connect(NULL), "address");
    GIVES_NULL(tollfree_rpc_connect(own_name("none")), ENOENT, "c-api");
    NO(tollfree_rpc_client_free(NULL), "client");
    NO(tollfree_rpc_call(NULL, "x", 1, &reply), "client");
    NO(tollfree_rpc_call(client, NULL, 1, &reply), "bytes");
    NO(tollfree_rpc_call(client, "x", 1, NULL), "reply");
    FAILS(tollfree_rpc_call(client, too_long, sizeof too_long, &reply), EMSGSIZE, "at most");

    /* A refused answer still ends its call. */
    for (int way = 0; way < 3; way++) {
        tollfree_fiber *caller = tollfree_spawn(call_in_vain, client);
        tollfree_rpc_request *request = tollfree_rpc_receive(server, &bytes, &length);
        if (way == 0)
            NO(tollfree_rpc_reply(request, NULL, 1), "bytes");
        else if (way == 1)
            FAILS(tollfree_rpc_reply(request, too_long, sizeof too_long), EMSGSIZE, "at most");
        else
            NO(tollfree_rpc_fail(request, NULL), "why");
        CHECK(tollfree_join(caller, &reply) == 0 && reply == NULL);
    }
    OK(tollfree_rpc_client_free(client));
    OK(tollfree_rpc_server_free(server));
}

static int body_of_nothing(tollfree_scope *scope, void *arg) {
    (void)arg;
    FAILS(tollfree_scope_drain(scope, -1), EINVAL, "negative");
    return 0;
}

static void servers(void) {
    tollfree_group *group = tollfree_group_new();
    NO(tollfree_group_try_run(group, NULL, NULL), "first");
    NO(tollfree_group_stop(NULL), "group");
    NO(tollfree_group_attach(group, NULL, NULL), "first");
    NO_HANDLE(tollfree_spawn_on(group, 0, NULL, NULL), "task");
    OK(tollfree_group_free(group));
    NO(tollfree_remote_join(NULL, NULL), "remote");
    NO(tollfree_remote_detach(NULL), "remote");
    NO(tollfree_remote_cancel(NULL), "remote");
    NO_HANDLE(tollfree_monitor_open(NULL, 0), "name");
    GIVES_NULL(tollfree_monitor_open("any", -1), EINVAL, "negative");
    NO(tollfree_monitor_count(NULL, "calls"), "monitor");
    NO(tollfree_monitor_free(NULL), "monitor");
    NO(tollfree_set_name(NULL), "name");
    NO(tollfree_local_set(NULL, NULL, NULL), "key");
    NO(tollfree_local_get("key", NULL), "value");
    FAILS(tollfree_set_timeout(-2), EINVAL, "negative");
    NO(tollfree_batch(NULL, 1), "calls");
    OK(tollfree_batch(NULL, 0));
    NO(tollfree_scope_supervise(body_of_nothing, NULL, NULL), "failed");
    NO(tollfree_scope_drain(NULL, 0), "scope");
    OK(tollfree_scope_run(body_of_nothing, NULL));
    NO(tollfree_select(NULL, 1, 0), "sources");
    FAILS(tollfree_select(&(tollfree_source){.kind = 0}, SIZE_MAX, 0), EINVAL, "too many");
    FAILS(tollfree_select(&(tollfree_source){.kind = 99}, 1, 0), EINVAL, "kind");
    FAILS(tollfree_select(&(tollfree_source){.kind = TOLLFREE_READABLE, .fd = -1}, 1, 0), EBADF, "fd");
    for (int kind = TOLLFREE_CHANNEL; kind <= TOLLFREE_RPC_PENDING; kind++)
        NO(tollfree_select(&(tollfree_source){.kind = kind}, 1, 0), "handle");
}

static void transfers(void) {
    NO(tollfree_region_wait_from(NULL, NULL), "region");
    NO(tollfree_region_poll_from(NULL, NULL), "region");
    NO_HANDLE(tollfree_region_redirect(NULL, 0, 1, NULL, 0), "region");
    NO(tollfree_redirection_finish(NULL, NULL, NULL), "redirection");
    NO(tollfree_redirection_gather(NULL, 0, 0), "redirection");
    NO(tollfree_redirection_free(NULL), "redirection");
    NO_HANDLE(tollfree_import_start_fetch(NULL, 0, NULL, 0), "imported");
    NO_HANDLE(tollfree_import_start_send(NULL, 0, NULL, 0), "imported");
    NO_HANDLE(tollfree_import_start_notify(NULL, 0, NULL, 0, 0), "imported");
    NO(tollfree_transfer_done(NULL), "transfer");
    NO(tollfree_transfer_wait(NULL), "transfer");
    NO(tollfree_transfer_free(NULL), "transfer");
    NO_HANDLE(tollfree_rpc_poll(NULL, NULL, NULL), "server");
    NO(tollfree_rpc_server_fd(NULL), "server");
    NO(tollfree_rpc_bytes(NULL, NULL), "request");
    NO(tollfree_rpc_sender(NULL, NULL), "request");
    NO(tollfree_rpc_watch_clients(NULL, NULL, NULL), "server");
    NO_HANDLE(tollfree_rpc_connect_when_bound(NULL), "address");
    NO_HANDLE(tollfree_rpc_start(NULL, NULL, 0), "client");
    NO_HANDLE(tollfree_rpc_try_start(NULL, NULL, 0), "client");
    NO(tollfree_rpc_pending_done(NULL), "pending");
    NO(tollfree_rpc_pending_wait(NULL, NULL), "pending");
    NO(tollfree_rpc_pending_free(NULL), "pending");
    NO(tollfree_rpc_client_fd(NULL), "client");
    NO(tollfree_rpc_client_poll(NULL), "client");
}

int main(void) {
    CHECK(!strcmp(tollfree_error(), ""));
    groups();
    synchronisation();
    parallelism();
    scheduling();
    file_streams();
    regions();
    servers();
    transfers();
    on_fiber(rpc);
}
