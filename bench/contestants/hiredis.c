/* Blocking hiredis clients that each repeat a GET: fibers under -DFIBERS, and otherwise threads.
 *
 *     hiredis PORT CLIENTS SECONDS REDIS-PID
 *
 * It prints requests per second of its own CPU time, of that and Redis's together, and of real time; and then the bytes
 * that crossed the loopback device for each request.
 */
#include <errno.h>
#include <hiredis/hiredis.h>
#include <pthread.h>
#include <stdatomic.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/resource.h>
#include <time.h>
#include <unistd.h>

/* Measuring begins once the average client has made this many requests. Fibers must be well past promotion. */
#ifdef FIBERS
enum { WARM_UP = 200 };
#else
enum { WARM_UP = 20 };
#endif

static int port, clients;
/* Each client's count of replies. Only it writes there. */
static _Atomic long *replies;

static void must(int condition, const char *what)
{
    if (!condition) {
        fprintf(stderr, "cannot %s (errno: %s)\n", what, strerror(errno));
        _exit(1);
    }
}

static void *ask_for_ever(void *own_count)
{
    redisContext *connection = redisConnect("127.0.0.1", port);
    must(connection && !connection->err, "connect");
    freeReplyObject(redisCommand(connection, "SET key xxx"));
    for (long count = 1;; count++) {
        redisReply *reply = redisCommand(connection, "GET key");
        must(reply && reply->type == REDIS_REPLY_STRING && strcmp(reply->str, "xxx") == 0, "get the value");
        freeReplyObject(reply);
        atomic_store_explicit((_Atomic long *)own_count, count, memory_order_relaxed);
    }
    return NULL;
}

#ifdef FIBERS
#include <tollfree.h>

static void *redirect_and_ask(void *own_count)
{
    must(tollfree_redirect(TOLLFREE_ALL) == 0, "redirect");
    return ask_for_ever(own_count);
}

static void spawn_all(size_t client, void *unused)
{
    for (int index = 0; index < clients; index++)
        must(tollfree_spawn(redirect_and_ask, &replies[index]) != NULL, "start a fiber");
}

static void run_clients(void)
{
    must(tollfree_group_run(tollfree_group_new(), spawn_all, NULL) == 0, "run the group");
}
#else
static void run_clients(void)
{
    pthread_t thread;
    for (int index = 0; index < clients; index++)
        must(pthread_create(&thread, NULL, ask_for_ever, &replies[index]) == 0, "start a thread");
    pthread_join(thread, NULL);
}
#endif

struct reading {
    double requests, own_cpu, redis_cpu, time, kernel_bytes;
};

static double seconds_on(clockid_t clock)
{
    struct timespec time;
    must(clock_gettime(clock, &time) == 0, "read a clock");
    return time.tv_sec + time.tv_nsec / 1e9;
}

static struct reading take_reading(clockid_t redis_clock)
{
    struct reading now = {.own_cpu = seconds_on(CLOCK_PROCESS_CPUTIME_ID), .redis_cpu = seconds_on(redis_clock)};
    now.time = seconds_on(CLOCK_MONOTONIC);
    for (int index = 0; index < clients; index++)
        now.requests += replies[index];
    char line[512];
    FILE *devices = fopen("/proc/net/dev", "r");
    while (devices && fgets(line, sizeof line, devices) && sscanf(line, " lo: %lf", &now.kernel_bytes) != 1) {}
    must(devices && !feof(devices), "find the loopback device");
    fclose(devices);
    return now;
}

static void *measure(void *arguments)
{
    clockid_t redis_clock;
    double seconds = atof(((char **)arguments)[3]);
    must(clock_getcpuclockid(atoi(((char **)arguments)[4]), &redis_clock) == 0, "find Redis");
    struct reading before;
    while ((before = take_reading(redis_clock)).requests < WARM_UP * clients)
        usleep(50000);
    nanosleep(&(struct timespec){seconds, (seconds - (long)seconds) * 1e9}, NULL);
    struct reading after = take_reading(redis_clock);
    double requests = after.requests - before.requests, cpu = after.own_cpu - before.own_cpu;
    printf("%f %f %f %f\n", requests / cpu, requests / (cpu + after.redis_cpu - before.redis_cpu),
           requests / (after.time - before.time), (after.kernel_bytes - before.kernel_bytes) / requests);
    fflush(stdout);
    _exit(0);
}

int main(int count, char **arguments)
{
    struct rlimit limit;
    pthread_t measurer;
    must(count == 5, "understand the arguments");
    getrlimit(RLIMIT_NOFILE, &limit);
    setrlimit(RLIMIT_NOFILE, &(struct rlimit){limit.rlim_max, limit.rlim_max});
    port = atoi(arguments[1]);
    replies = calloc(clients = atoi(arguments[2]), sizeof *replies);
    must(replies && pthread_create(&measurer, NULL, measure, arguments) == 0, "start measuring");
    run_clients();
}
