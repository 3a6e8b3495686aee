/* A group's settings reach its threads, and a lack of resources is told by its own errno. */

#include <pthread.h>
#include <sched.h>
#include <stdatomic.h>
#include <sys/resource.h>

#include "check.h"

static atomic_int seen;

static void *check_worker(void *arg) {
    CHECK(getpriority(PRIO_PROCESS, gettid()) == 19);
    return arg;
}

static void check_client(size_t client, void *cpu) {
    char name[16], expected[32];
    snprintf(expected, sizeof expected, "web-%zu", client);
    CHECK(!pthread_getname_np(pthread_self(), name, sizeof name) && !strcmp(name, expected));
    cpu_set_t cpus;
    CHECK(!sched_getaffinity(0, sizeof cpus, &cpus) && CPU_COUNT(&cpus) == 1 && CPU_ISSET(*(int *)cpu, &cpus));

    /* This is more than the default stack holds. */
    volatile char large[1 << 20];
    for (size_t i = sizeof large; i > 0; i -= 1024)
        large[i - 1] = 1;

    void *result = NULL;
    CHECK(tollfree_blocking(check_worker, cpu, &result) == 0 && result == cpu);
    seen += 1 << client;
}

static void count(size_t client, void *arg) {
    (void)client, (void)arg;
    seen++;
}

int main(void) {
    int cpu = sched_getcpu();
    char cpus[16];
    snprintf(cpus, sizeof cpus, "%d", cpu);
    tollfree_group *group = tollfree_group_new();
    CHECK(tollfree_group_count(group, "calls") == 0);
    const char *const settings[][2] = {
        {"name", "web"},
        {" Clients ", " 3\r\n"},
        {"cpus", cpus},
        {"stack_size", "1.5 MiB"},
        {"wait", "some:32:250us"},
        {"net.pool", "polled"},
        {"NET + file + blocking.pool", "Threads: 2"},
        {"net.pool", "inline"},
        {"net.wait", "all:1ms"},
        /* The pool that carries these is the one that carries blocking calls. */
        {"file.nice", "19"},
        {"blocking.concurrency", "1"},
    };
    for (size_t i = 0; i < sizeof settings / sizeof *settings; i++)
        OK(tollfree_group_set(group, settings[i][0], settings[i][1]));
    OK(tollfree_group_run(group, check_client, &cpu));
    CHECK(seen == 7);

    seen = 0;
    OK(tollfree_group_set(group, "clients", "2"));
    OK(tollfree_group_run(group, count, NULL));
    CHECK(seen == 2);

    OK(setrlimit(RLIMIT_NOFILE, &(struct rlimit){3, 3}));
    FAILS(tollfree_group_run(group, count, NULL), EMFILE, "cannot set up client");
    CHECK(seen == 2);
    OK(tollfree_group_free(group));
}
