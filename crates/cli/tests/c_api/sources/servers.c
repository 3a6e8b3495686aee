/* Stopping and joining groups, supervised scopes, select, batches, fiber-locals, time limits and signals. */

#include <pthread.h>
#include <signal.h>
#include <sys/syscall.h>
#include <sys/time.h>

#include "check.h"

static tollfree_group *group;

static int sleep_for_ever(void *arg) {
    (void)arg;
    return tollfree_sleep(FOR_EVER);
}

static int fail(void *arg) {
    (void)arg;
    errno = ENOSPC;
    return -1;
}

static int second_client_fails(size_t client, void *arg) {
    return client == 1 ? fail(arg) : sleep_for_ever(arg);
}

static void *own_thread(void *arg) {
    (void)arg;
    return (void *)pthread_self();
}

static void *until_cancelled(void *arg) {
    FAILS(sleep_for_ever(arg), ECANCELED, "");
    return arg;
}

static int look_and_stop(void *arg) {
    void *threads[2], *result;
    for (size_t client = 0; client < 2; client++)
        OK(tollfree_remote_join(tollfree_spawn_on(group, client, own_thread, NULL), &threads[client]));
    CHECK(threads[0] != threads[1] && threads[0] != own_thread(NULL));
    GIVES_NULL(tollfree_spawn_on(group, 2, own_thread, NULL), EINVAL, "no client 2");
    tollfree_remote *remote = tollfree_spawn_on(group, 1, until_cancelled, &result);
    CHECK(!tollfree_remote_cancel(remote) && !tollfree_remote_join(remote, &result) && result == &result);
    OK(tollfree_remote_detach(tollfree_spawn_on(group, 0, until_cancelled, NULL)));

    tollfree_monitor *monitor = tollfree_monitor_open(own_name("group"), getpid());
    CHECK(tollfree_monitor_count(monitor, "clients") == 3 && tollfree_monitor_count(monitor, "process") == getpid());
    FAILS(tollfree_monitor_count(monitor, "sheep"), EINVAL, "running");
    GIVES_NULL(tollfree_monitor_open(own_name("none"), 0), ENOENT, "named");
    *(tollfree_monitor **)arg = monitor;
    OK(tollfree_group_stop(group));
    return sleep_for_ever(NULL);
}

static pthread_t guest;

static void *attach(void *monitor) {
    FAILS(tollfree_group_attach(group, look_and_stop, monitor), ECANCELED, "");
    return NULL;
}

static void start_guest(size_t client, void *monitor) {
    if (client == 0)
        OK(pthread_create(&guest, NULL, attach, monitor));
    until_cancelled(NULL);
}

static void groups(void) {
    tollfree_monitor *monitor;
    group = tollfree_group_new();
    FAILS(tollfree_group_stop(group), ESRCH, "tollfree_group_run");
    CHECK(!tollfree_group_set(group, "clients", "2") && !tollfree_group_set(group, "name", own_name("group")));
    CHECK(!tollfree_group_set(group, "accept.pool", "threads:1") && !tollfree_group_set(group, "send+receive+close.pool", "threads:2"));
    FAILS(tollfree_group_set(group, "net.nice", "19"), EINVAL, "threads:COUNT");
    OK(tollfree_group_set(group, "net.wait", "any"));
    FAILS(tollfree_group_try_run(group, second_client_fails, NULL), ENOSPC, "");
    CHECK(!tollfree_group_run(group, start_guest, &monitor) && !pthread_join(guest, NULL));
    CHECK(tollfree_monitor_count(monitor, "running") == 0 && !tollfree_monitor_free(monitor));
    FAILS(tollfree_group_attach(group, fail, NULL), EPIPE, "ended");
    OK(tollfree_group_free(group));
}

static void count_failure(int error, const char *text, void *count) {
    CHECK(error == ENOSPC && strstr(text, "space"));
    ++*(int *)count;
}

static int drain_from_inside(void *scope) {
    FAILS(tollfree_scope_drain(scope, 0), EPERM, "body");
    return 0;
}

static int serve(tollfree_scope *scope, void *failures) {
    CHECK(!tollfree_scope_spawn(scope, fail, NULL) && !tollfree_scope_spawn(scope, sleep_for_ever, NULL));
    CHECK(!tollfree_scope_spawn(scope, drain_from_inside, scope) && !tollfree_scope_spawn(scope, fail, NULL));
    while (*(int *)failures < 2)
        OK(tollfree_sleep(MILLISECOND));
    CHECK(tollfree_scope_drain(scope, MILLISECOND) == 1);
    return 0;
}

static char key;

static void increment(void *count) {
    ++*(int *)count;
}

static void *use_locals(void *count) {
    void *value = &value;
    CHECK(!tollfree_local_get(&key, &value) && !value && !*tollfree_name());
    CHECK(!tollfree_local_set(&key, count, increment) && !tollfree_set_name("worker") && !tollfree_set_timeout(0));
    tollfree_yield();
    CHECK(!tollfree_local_get(&key, &value) && value == count && !strcmp(tollfree_name(), "worker"));
    return NULL;
}

static int pipe_ends[2];
static tollfree_channel *channel;
static tollfree_import *import;
static tollfree_rpc_client *caller;
static tollfree_rpc_request *request;
static tollfree_rpc_pending *pending;

static void *act(void *step) {
    usleep(2000);
    switch ((size_t)step) {
    case 0: CHECK(write(pipe_ends[1], "x", 1) == 1); break;
    case 1: OK(tollfree_channel_send(channel, &key)); break;
    case 2: OK(tollfree_import_notify(import, 3, "ab", 2, 9)); break;
    case 3: CHECK(pending = tollfree_rpc_start(caller, "ask", 3)); break;
    case 4: OK(tollfree_rpc_reply(request, "told", 4)); break;
    default: OK(tollfree_channel_close(channel));
    }
    return NULL;
}

static void *receive_late(void *value) {
    pthread_t actor;
    OK(pthread_create(&actor, NULL, act, (void *)1));
    CHECK(!tollfree_channel_receive(channel, &value) && !pthread_join(actor, NULL));
    return NULL;
}

static void selects(void) {
    tollfree_region *region = tollfree_region_new(64, TOLLFREE_READ_WRITE);
    tollfree_rpc_server *server = tollfree_rpc_bind(own_name("select"), NULL, NULL);
    tollfree_region_event event;
    CHECK(!pipe(pipe_ends) && !tollfree_region_export(region, own_name("select")));
    channel = tollfree_channel_new(1), import = tollfree_import_open(own_name("select"));
    caller = tollfree_rpc_connect_when_bound(own_name("select"));
    tollfree_source sources[] = {
        {.kind = TOLLFREE_READABLE, .fd = pipe_ends[0]},
        {.kind = TOLLFREE_CHANNEL, .handle = channel},
        {.kind = TOLLFREE_REGION, .handle = region, .value = &event},
        {.kind = TOLLFREE_RPC_SERVER, .handle = server},
        {.kind = TOLLFREE_RPC_PENDING},
    };
    CHECK(!tollfree_set_timeout(0) && !tollfree_shielded(receive_late, NULL, NULL));
    FAILS(tollfree_select(sources, 4, -1), ETIMEDOUT, "");
    OK(tollfree_set_timeout(-1));
    FAILS(tollfree_select(sources, 4, MILLISECOND), ETIMEDOUT, "in time");
    for (size_t step = 0; step < 6; step++) {
        pthread_t actor;
        OK(pthread_create(&actor, NULL, act, (void *)step));
        CHECK(tollfree_select(sources, step == 4 ? 5 : 4, -1) == (ssize_t)(step < 5 ? step : 1));
        OK(pthread_join(actor, NULL));
        char byte;
        CHECK(step != 0 || read(pipe_ends[0], &byte, 1) == 1);
        request = sources[3].value, sources[4].handle = pending;
    }
    void *reply;
    CHECK(sources[1].value == &key && sources[1].error == EPIPE && event.word == 9 && event.process == getpid());
    CHECK(tollfree_rpc_pending_wait(pending, &reply) == 4 && !strcmp(reply, "told"));
    free(reply);
    CHECK(tollfree_select(&(tollfree_source){.kind = TOLLFREE_WRITABLE, .fd = pipe_ends[1]}, 1, 0) == 0);

    char word[4] = "";
    tollfree_syscall calls[] = {
        {SYS_read, {pipe_ends[0], (long)word, 3}, 0}, {SYS_write, {pipe_ends[1], (long)"hey", 3}, 0},
        {SYS_getppid, {0}, 0}, {SYS_fsync, {-1}, 0},
    };
    CHECK(!tollfree_batch(calls, 4) && !strcmp(word, "hey") && calls[2].result == getppid() && calls[3].result == -EBADF);

    OK(tollfree_set_timeout(MILLISECOND));
    FAILS(tollfree_region_wait(region, NULL, NULL, NULL), ETIMEDOUT, "");
    FAILS(tollfree_rpc_call(caller, "", 0, &reply), ETIMEDOUT, "");
    CHECK(!tollfree_sleep(2 * MILLISECOND) && !tollfree_set_timeout(-1));
    CHECK(!tollfree_rpc_pending_free(pending) && !tollfree_rpc_client_free(caller) && !tollfree_rpc_server_free(server));
    CHECK(!tollfree_import_free(import) && !tollfree_region_free(region) && !tollfree_channel_free(channel));
    pending = NULL;
}

/* Also called on a Rust program's fiber. */
void on_a_fiber(size_t client, void *arg) {
    (void)client, (void)arg;
    int failures = 0, ended[2] = {0, 0};
    CHECK(!tollfree_scope_supervise(serve, count_failure, &failures) && failures == 2);
    tollfree_fiber *fibers[] = {tollfree_spawn(use_locals, &ended[0]), tollfree_spawn(use_locals, &ended[1])};
    CHECK(!tollfree_join(fibers[0], NULL) && !tollfree_join(fibers[1], NULL) && ended[0] == 1 && ended[1] == 1);
    selects();
}

static volatile sig_atomic_t signals;

static void count_signal(int number) {
    (void)number;
    signals++;
}

/* A signal every 2 ms, with these flags. Only this thread takes them. */
static void start_signals(int flags) {
    sigset_t alarms;
    sigemptyset(&alarms), sigaddset(&alarms, SIGALRM);
    OK(sigaction(SIGALRM, &(struct sigaction){.sa_handler = count_signal, .sa_flags = flags}, NULL));
    OK(pthread_sigmask(SIG_UNBLOCK, &alarms, NULL));
    OK(setitimer(ITIMER_REAL, &(struct itimerval){{0, 2000}, {0, 2000}}, NULL));
}

static void *sleep_briefly(void *arg) {
    OK(tollfree_sleep(10 * MILLISECOND));
    return arg;
}

static void waits_end_on_a_signal(void) {
    tollfree_region *region = tollfree_region_new(64, TOLLFREE_READ_WRITE);
    tollfree_rpc_server *server = tollfree_rpc_bind(own_name("signals"), NULL, NULL);
    tollfree_rpc_client *client = tollfree_rpc_connect(own_name("signals"));
    tollfree_source source = {.kind = TOLLFREE_CHANNEL, .handle = tollfree_channel_new(1)};
    void *value;
    OK(tollfree_region_export(region, own_name("signals")));
    start_signals(SA_RESTART);
    while (signals < 5)
        sleep_briefly(NULL);
    start_signals(0);
    FAILS(tollfree_region_wait(region, NULL, NULL, NULL), EINTR, "signal");
    FAILS(tollfree_rpc_call(client, "", 0, &value), EINTR, "signal");
    FAILS(tollfree_channel_receive(source.handle, &value), EINTR, "signal");
    FAILS(tollfree_select(&source, 1, -1), EINTR, "signal");
    FAILS(tollfree_sleep(FOR_EVER), EINTR, "signal");
    GIVES_NULL(tollfree_rpc_connect_when_bound(own_name("never")), EINTR, "signal");
    OK(setitimer(ITIMER_REAL, &(struct itimerval){{0, 0}, {0, 0}}, NULL));
    sleep_briefly(NULL);
    CHECK(!tollfree_rpc_client_free(client) && !tollfree_rpc_server_free(server) && !tollfree_region_free(region));
}

int main(void) {
    groups();
    on_fiber(on_a_fiber);
    selects();
    waits_end_on_a_signal();
    return 0;
}
