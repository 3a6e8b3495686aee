/* stdio, children and libc's locks, redirected for a whole group. Each wait here can be ended only by a sibling. */

#include <fcntl.h>
#include <pthread.h>
#include <semaphore.h>
#include <signal.h>
#include <sys/mman.h>
#include <sys/wait.h>
#include <threads.h>
#include <time.h>

#include "check.h"

static void join(tollfree_fiber *fiber) {
    OK(tollfree_join(fiber, NULL));
}

static struct timespec in_ms(clockid_t clock, long ms) {
    struct timespec time;
    clock_gettime(clock, &time);
    time.tv_nsec += ms * MILLISECOND;
    return (struct timespec){time.tv_sec + time.tv_nsec / 1000000000, time.tv_nsec % 1000000000};
}

enum { WRITERS = 8, LINES = 40, WIDTH = 3000 };
static FILE *output;

static void *write_lines(void *letter) {
    char text[WIDTH + 1] = "";
    memset(text, (int)(size_t)letter, WIDTH);
    for (int line = 0; line < LINES; line++) {
        CHECK(fprintf(output, "%s%.*s\n", text, WIDTH, text) == 2 * WIDTH + 1);
        if (line % 10 == 0)
            OK(fflush(output));
    }
    return NULL;
}

static void *read_lines(void *input) {
    char *line = NULL;
    size_t room = 0, count = 0;
    for (ssize_t length; (length = getline(&line, &room, input)) > 0; count++)
        CHECK(length == 2 * WIDTH + 1 && strspn(line, (char[]){line[0], 0}) == 2 * WIDTH);
    free(line);
    return (void *)count;
}

/* Siblings share one stream at each end of a pipe that is far too small, and each line stays whole. */
static void through_a_pipe(FILE *input, FILE *to) {
    tollfree_fiber *writers[WRITERS], *readers[] = {tollfree_spawn(read_lines, input), tollfree_spawn(read_lines, input)};
    output = to;
    for (size_t i = 0; i < WRITERS; i++)
        writers[i] = tollfree_spawn(write_lines, (void *)('a' + i));
    for (size_t i = 0; i < WRITERS; i++)
        join(writers[i]);
    OK(fclose(output));
    void *counts[2];
    CHECK(!tollfree_join(readers[0], &counts[0]) && !tollfree_join(readers[1], &counts[1]));
    CHECK((size_t)counts[0] + (size_t)counts[1] == WRITERS * LINES);
    OK(fclose(input));
}

static void *flush_all(void *arg) {
    OK(fflush(NULL));
    return arg;
}

static void *open_and_close(void *has_closed) {
    OK(fclose(fopen("/dev/null", "r")));
    *(int *)has_closed = 1;
    return NULL;
}

static void stdio(void) {
    int ends[2], has_closed = 0;
    OK(pipe(ends));
    through_a_pipe(fdopen(ends[0], "r"), fdopen(ends[1], "w"));

    /* The list of streams stays locked against siblings while a flush of them all is parked. */
    static char page[4096];
    CHECK(!pipe(ends) && fcntl(ends[1], F_SETPIPE_SZ, 4096) == 4096 && write(ends[1], page, 4096) == 4096);
    FILE *full = fdopen(ends[1], "w");
    fputs("x", full);
    tollfree_fiber *flusher = tollfree_spawn(flush_all, NULL), *opener = tollfree_spawn(open_and_close, &has_closed);
    usleep(10000);
    CHECK(!has_closed && read(ends[0], page, 4096) == 4096);
    join(flusher), join(opener);
    CHECK(!fclose(full) && !close(ends[0]));

    FILE *file = tmpfile();
    CHECK(fputs("hello", file) >= 0 && !fflush(file) && ftell(file) == 5 && !fseek(file, 1, SEEK_SET) && getc(file) == 'e');
    OK(fclose(file));
    file = fopen("/dev/full", "w");
    CHECK(fputs("lost", file) >= 0 && fflush(file) == EOF && errno == ENOSPC && ferror(file));
    fclose(file);

    CHECK(!pipe(ends) && dup2(ends[0], 0) == 0 && dup2(ends[1], 1) == 1 && !close(ends[0]) && !close(ends[1]));
    through_a_pipe(stdin, stdout);
    CHECK(open("/dev/null", O_RDONLY) == 0 && open("/dev/null", O_WRONLY) == 1);
}

static int gate[2];

static void *open_gate(void *arg) {
    usleep(2000);
    CHECK(write(gate[1], "\n", 1) == 1);
    return arg;
}

static void *wait_for_any(void *arg) {
    CHECK(wait(NULL) == -1 && errno == ECANCELED);
    return arg;
}

static void children(void) {
    OK(pipe(gate));
    char command[64];
    snprintf(command, sizeof command, "read line </dev/fd/%d; echo said; exit 7", gate[0]);
    for (int way = 0; way < 5; way++) {
        int status = 0;
        pid_t child = way < 3 ? fork() : 1;
        if (child == 0)
            _exit(read(gate[0], &status, 1) + 6);
        if (way == 0) {
            tollfree_fiber *waiter = tollfree_spawn(wait_for_any, NULL);
            tollfree_yield();
            OK(tollfree_cancel(waiter));
            join(waiter);
        }
        tollfree_detach(tollfree_spawn(open_gate, NULL));
        siginfo_t record;
        if (way < 2)
            CHECK((way ? wait(&status) : waitpid(child, &status, 0)) == child);
        else if (way == 2)
            status = waitid(P_PID, child, &record, WEXITED) ? 0 : record.si_status << 8;
        else if (way == 3)
            status = system(command);
        else {
            char said[8];
            FILE *stream = popen(command, "r");
            CHECK(fgets(said, sizeof said, stream) && !strcmp(said, "said\n"));
            status = pclose(stream);
        }
        CHECK(WIFEXITED(status) && WEXITSTATUS(status) == 7);
    }
    CHECK(wait(NULL) == -1 && errno == ECHILD);
}

enum { PLAYERS = 5, ROUNDS = 100 };
static pthread_mutex_t mutex = PTHREAD_MUTEX_INITIALIZER;
static pthread_cond_t changed = PTHREAD_COND_INITIALIZER;
static sem_t batons[PLAYERS];
static size_t turn;

/* Players go in turn: first by a condition variable, and then by semaphores. */
static void *play(void *arg) {
    size_t player = (size_t)arg;
    for (int round = 0; round < ROUNDS; round++) {
        OK(pthread_mutex_lock(&mutex));
        while (turn % PLAYERS != player)
            OK(pthread_cond_wait(&changed, &mutex));
        turn++;
        OK(pthread_cond_broadcast(&changed));
        OK(pthread_mutex_unlock(&mutex));
    }
    for (int round = 0; round < ROUNDS; round++) {
        OK(sem_wait(&batons[player]));
        CHECK(turn++ % PLAYERS == player);
        OK(sem_post(&batons[(player + 1) % PLAYERS]));
    }
    return NULL;
}

static sem_t held, may_release;

static void *hold(void *own) {
    OK(pthread_mutex_lock(own));
    CHECK(!sem_post(&held) && !sem_wait(&may_release));
    OK(pthread_mutex_unlock(own));
    return NULL;
}

static void *lock_and_count(void *own) {
    OK(pthread_mutex_lock(own));
    size_t before = turn;
    usleep(100);
    turn = before + 1;
    OK(pthread_mutex_unlock(own));
    return NULL;
}

static void held_by_a_thread(int type, int robustness) {
    pthread_mutexattr_t attributes;
    pthread_mutex_t own;
    pthread_t holder;
    pthread_mutexattr_init(&attributes);
    pthread_mutexattr_settype(&attributes, type), pthread_mutexattr_setrobust(&attributes, robustness);
    CHECK(!pthread_mutex_init(&own, &attributes) && !pthread_create(&holder, NULL, hold, &own) && !sem_wait(&held));
    tollfree_fiber *lockers[PLAYERS];
    turn = 0;
    for (int i = 0; i < PLAYERS; i++)
        lockers[i] = tollfree_spawn(lock_and_count, &own);
    struct timespec soon = in_ms(CLOCK_REALTIME, 5);
    CHECK(pthread_mutex_trylock(&own) == EBUSY && pthread_mutex_timedlock(&own, &soon) == ETIMEDOUT);
    tollfree_yield();
    OK(sem_post(&may_release));
    /* After a spin this blocks the thread, behind siblings that are parked in the kernel's queue. */
    if (pthread_mutex_trylock(&own) && pthread_mutex_trylock(&own))
        OK(pthread_mutex_lock(&own));
    OK(pthread_mutex_unlock(&own));
    for (int i = 0; i < PLAYERS; i++)
        join(lockers[i]);
    CHECK(turn == PLAYERS && !pthread_join(holder, NULL) && !pthread_mutex_destroy(&own));
}

static void *never_posted(void *arg) {
    CHECK(sem_wait(&held) == -1 && errno == ECANCELED);
    return arg;
}

static mtx_t c11_mutex;
static cnd_t c11_changed;

static void *c11_signal(void *is_set) {
    CHECK(mtx_lock(&c11_mutex) == thrd_success);
    *(int *)is_set = 1;
    CHECK(cnd_signal(&c11_changed) == thrd_success && mtx_unlock(&c11_mutex) == thrd_success);
    return NULL;
}

static void locks(void) {
    for (int i = 0; i < PLAYERS; i++)
        OK(sem_init(&batons[i], i == 2, 0));
    tollfree_fiber *players[PLAYERS - 1];
    pthread_t thread;
    for (size_t i = 0; i < PLAYERS - 1; i++)
        players[i] = tollfree_spawn(play, (void *)i);
    OK(pthread_create(&thread, NULL, play, (void *)(PLAYERS - 1)));
    OK(pthread_mutex_lock(&mutex));
    while (turn < PLAYERS * ROUNDS)
        OK(pthread_cond_wait(&changed, &mutex));
    CHECK(!pthread_mutex_unlock(&mutex) && !sem_post(&batons[0]));
    for (size_t i = 0; i < PLAYERS - 1; i++)
        join(players[i]);
    CHECK(!pthread_join(thread, NULL) && turn == 2 * PLAYERS * ROUNDS);

    CHECK(!sem_init(&held, 0, 0) && !sem_init(&may_release, 0, 0));
    held_by_a_thread(PTHREAD_MUTEX_NORMAL, PTHREAD_MUTEX_STALLED);
    held_by_a_thread(PTHREAD_MUTEX_RECURSIVE, PTHREAD_MUTEX_STALLED);
    held_by_a_thread(PTHREAD_MUTEX_ERRORCHECK, PTHREAD_MUTEX_ROBUST);

    /* A time limit is on the variable's own clock. */
    pthread_condattr_t attributes;
    pthread_cond_t monotonic;
    pthread_condattr_init(&attributes), pthread_condattr_setclock(&attributes, CLOCK_MONOTONIC);
    CHECK(!pthread_cond_init(&monotonic, &attributes) && !pthread_mutex_lock(&mutex));
    struct timespec soon = in_ms(CLOCK_MONOTONIC, 5);
    CHECK(pthread_cond_timedwait(&monotonic, &mutex, &soon) == ETIMEDOUT);
    struct timespec now = in_ms(CLOCK_MONOTONIC, 0);
    CHECK(now.tv_sec > soon.tv_sec || (now.tv_sec == soon.tv_sec && now.tv_nsec >= soon.tv_nsec));
    soon = in_ms(CLOCK_REALTIME, 2);
    CHECK(pthread_cond_timedwait(&changed, &mutex, &soon) == ETIMEDOUT && !pthread_mutex_unlock(&mutex));
    CHECK(sem_timedwait(&held, &soon) == -1 && errno == ETIMEDOUT);
    tollfree_fiber *waiter = tollfree_spawn(never_posted, NULL);
    tollfree_yield();
    OK(tollfree_cancel(waiter));
    join(waiter);

    int is_set = 0;
    CHECK(!mtx_init(&c11_mutex, mtx_plain) && !cnd_init(&c11_changed) && mtx_lock(&c11_mutex) == thrd_success);
    tollfree_detach(tollfree_spawn(c11_signal, &is_set));
    while (!is_set)
        CHECK(cnd_wait(&c11_changed, &c11_mutex) == thrd_success);
    CHECK(cnd_timedwait(&c11_changed, &c11_mutex, &soon) == thrd_timedout && mtx_unlock(&c11_mutex) == thrd_success);
}

static void lock_the_stream(void) {
    flockfile(output);
    funlockfile(output);
}

static void first(size_t client, void *arg) {
    (void)client, (void)arg;
    locks();
    stdio();
    children();
    /* A fiber that exits does not wait for a sibling that is parked under a stream's lock. */
    OK(pipe(gate));
    output = fdopen(gate[0], "r");
    tollfree_detach(tollfree_spawn(read_lines, output));
    usleep(1000);
    OK(atexit(lock_the_stream));
    fputs("unflushed", fopen("/dev/null", "w"));
    exit(0);
}

int main(void) {
    tollfree_group *group = tollfree_group_new();
    FAILS(tollfree_group_set(group, "redirect", "stdio+sheep"), EINVAL, "children");
    OK(tollfree_group_set(group, "redirect", " Locks + stdio+children+sleeps+files"));
    OK(tollfree_group_run(group, first, NULL));
    return 1;
}
