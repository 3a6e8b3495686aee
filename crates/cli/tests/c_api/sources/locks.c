/* Locks of libc's that a parked fiber holds, or waits for: read-write locks, pthread_once, and those under stdio. */

#include <fcntl.h>
#include <pthread.h>
#include <sched.h>
#include <signal.h>
#include <stdatomic.h>
#include <sys/wait.h>
#include <time.h>

#include "check.h"

static void run_all(int count, tollfree_task *task) {
    tollfree_fiber *fibers[8];
    for (long index = 0; index < count; index++)
        fibers[index] = tollfree_spawn(task, (void *)index);
    for (int index = 0; index < count; index++)
        OK(tollfree_join(fibers[index], NULL));
}

static pthread_rwlock_t lock = PTHREAD_RWLOCK_INITIALIZER;
static int readers, writers, is_done;

static void *read_or_write(void *index) {
    int writes = (long)index % 2, *count = writes ? &writers : &readers;
    for (int round = 0; round < 3; round++) {
        OK(writes ? pthread_rwlock_wrlock(&lock) : pthread_rwlock_tryrdlock(&lock) && pthread_rwlock_rdlock(&lock));
        CHECK(!writers && !(writes && readers));
        CHECK(!writes || (pthread_rwlock_rdlock(&lock) == EDEADLK && pthread_rwlock_wrlock(&lock) == EDEADLK));
        ++*count;
        OK(usleep(500));
        --*count;
        OK(pthread_rwlock_unlock(&lock));
    }
    return NULL;
}

/* The first never parks without the lock. The second must get its turn all the same. */
static void *hog_or_ask(void *index) {
    struct timespec past = {0};
    CHECK(!index || pthread_rwlock_timedrdlock(&lock, &past) == ETIMEDOUT);
    while (!is_done) {
        OK(pthread_rwlock_wrlock(&lock) || usleep(100));
        is_done |= !!index;
        OK(pthread_rwlock_unlock(&lock));
    }
    return NULL;
}

static int initialised;

static void initialise(void) {
    OK(usleep(1000));
    initialised++;
}

static void *initialise_once(void *unused) {
    static pthread_once_t once = PTHREAD_ONCE_INIT;
    CHECK(!pthread_once(&once, initialise) && initialised == 1);
    return unused;
}

static pthread_once_t threads_once = PTHREAD_ONCE_INIT;
static atomic_int step;
static int is_asking;

/* Lets the fiber ask, and then gives it ample time to park. */
static void hold(void) {
    for (int asked = ++step + 1; step < asked;)
        OK(usleep(100));
    OK(usleep(20000));
}

static void *hold_both(void *unused) {
    OK(pthread_rwlock_wrlock(&lock));
    hold();
    OK(pthread_rwlock_unlock(&lock) || pthread_once(&threads_once, hold));
    return unused;
}

/* The first has not redirected locks, so it may hold one that would block the second. It must not give way. */
static void *ask_or_watch(void *index) {
    for (int round = 0; round < 2 && !index; round++) {
        while (step < 2 * round + 1)
            OK(usleep(100));
        is_asking = 1, step++;
        OK(round ? pthread_once(&threads_once, hold) : pthread_rwlock_rdlock(&lock) || pthread_rwlock_unlock(&lock));
        is_asking = 0;
    }
    while (CHECK(!is_asking), step < 4)
        OK(usleep(100));
    return NULL;
}

static int held[2], released[2];
static FILE *stream;

static void *hold_the_stream(void *unused) {
    flockfile(stream);
    CHECK(write(held[1], "", 1) == 1 && read(released[0], &(char){0}, 1) == 1);
    funlockfile(stream);
    return unused;
}

/* The thread lets go only when the second fiber has run, which is while the first waits for the stream. */
static void *use_or_release(void *index) {
    CHECK(index ? write(released[1], "", 1) == 1 : ftell(stream) >= -1);
    return NULL;
}

static void held_by_a_thread(FILE *file) {
    pthread_t thread;
    CHECK((stream = file) && !pthread_create(&thread, NULL, hold_the_stream, NULL) && read(held[0], &(char){0}, 1) == 1);
    run_all(2, use_or_release);
    OK(pthread_join(thread, NULL));
}

static int full[2], filled, asking;

/* The first parks in fflush(NULL). The second opens a zone's file under a lock that the next two ask for. */
static void *flush_ask_or_drain(void *index) {
    if (index == 0)
        return OK(fflush(NULL)), NULL;
    if ((long)index < 4)
        return asking++, CHECK(localtime_r(&(time_t){0}, &(struct tm){0})), NULL;
    CHECK(asking == 3);
    while (filled > 0) {
        char bytes[4096];
        filled -= read(full[0], bytes, sizeof bytes);
    }
    return NULL;
}

static void first(size_t client, void *arg) {
    (void)client, (void)arg;
    run_all(6, read_or_write);
    run_all(2, hog_or_ask);
    run_all(3, initialise_once);

    pthread_t thread;
    OK(pthread_create(&thread, NULL, hold_both, NULL));
    run_all(2, ask_or_watch);
    OK(pthread_join(thread, NULL));

    OK(pipe(held) || pipe(released));
    held_by_a_thread(stdout);
    held_by_a_thread(fopen("/dev/null", "w"));
    held_by_a_thread(fopencookie(NULL, "w", (cookie_io_functions_t){0}));

    static char page[4096];
    OK(pipe2(full, O_NONBLOCK));
    while (write(full[1], page, sizeof page) > 0)
        filled += sizeof page;
    CHECK(!fcntl(full[1], F_SETFL, 0) && fputc('x', fdopen(full[1], "w")) == 'x');
    run_all(5, flush_ask_or_drain);
}

/* Each parks under a lock that it took before its client had redirected anything. */
static void redirect_and_park(void) {
    OK(tollfree_redirect(TOLLFREE_SLEEPS) || usleep(20000));
}

static void *read_early_or_write(void *index) {
    OK(index ? pthread_rwlock_wrlock(&lock) : pthread_rwlock_rdlock(&lock));
    redirect_and_park();
    OK(pthread_rwlock_unlock(&lock));
    return NULL;
}

static void *redirect_once(void *unused) {
    static pthread_once_t once = PTHREAD_ONCE_INIT;
    OK(pthread_once(&once, redirect_and_park));
    return unused;
}

static void run_two(size_t client, void *task) {
    (void)client;
    run_all(2, *(tollfree_task **)task);
}

static void *run_on_new_client(void *task) {
    OK(tollfree_group_run(tollfree_group_new(), run_two, task));
    return NULL;
}

static int do_nothing(void *unused) {
    return !!unused;
}

int main(int argc, char **argv) {
    (void)argv;
    alarm(60);
    /* libc cannot be patched once another process may be running in this memory. */
    static _Alignas(16) char stack[1 << 16];
    CHECK(argc == 1 || waitpid(clone(do_nothing, stack + sizeof stack, CLONE_VM | SIGCHLD, NULL), NULL, 0) > 0);
    /* Any file will do, since libc has to open it to find that it describes no zone. */
    OK(setenv("TZ", ":/dev/null", 1));
    tollfree_group *group = tollfree_group_new();
    OK(tollfree_group_set(group, "redirect", "stdio+sleeps"));
    OK(tollfree_group_run(group, first, NULL));

    tollfree_task *early[] = {read_early_or_write, redirect_once};
    for (int at = 0; at < 2; at++) {
        pthread_t thread;
        OK(pthread_create(&thread, NULL, run_on_new_client, &early[at]) || pthread_join(thread, NULL));
    }
}
