/* What redirection must leave alone. Each line of output says which calls let a sibling run.
 *
 *     scope PART
 */
#include <netdb.h>
#include <pthread.h>
#include <signal.h>
#include <sys/wait.h>
#include <tollfree.h>

#include "scenarios/stage.h"

int family = AF_INET;
bool promoting = true;

static _Atomic bool sibling_ran;

static void be_a_sibling(long unused)
{
    sibling_ran = true;
}

static bool parks(void (*call)(void))
{
    sibling_ran = false;
    struct actor *sibling = start(be_a_sibling, 0);
    call();
    bool parked = sibling_ran;
    finish(sibling);
    return parked;
}

/* Every call below has to wait, and ends with no help from a fiber. */

struct helper_task {
    pid_t caller;
    int fd;
    _Atomic bool begun;
};

static char bulk[1 << 20];

static void await_caller(struct helper_task *helper_task)
{
    while (!helper_task->begun || !(sibling_ran || sleeps_in_kernel(helper_task->caller)))
        usleep(1000);
}

static void *feed(void *helper_task)
{
    await_caller(helper_task);
    MUST(write(((struct helper_task *)helper_task)->fd, "x", 1) == 1);
    return NULL;
}

static void *swallow(void *helper_task)
{
    await_caller(helper_task);
    for (ssize_t total = 0, count; total < (ssize_t)sizeof bulk; total += count)
        MUST((count = read(((struct helper_task *)helper_task)->fd, bulk, sizeof bulk)) > 0);
    return NULL;
}

/* Reads a new pipe or socket, or writes to it if `number` is 1 or 2. It has that number unless that is negative. */
static void transfer(bool on_socket, int number)
{
    int ends[2], saved = dup(number);
    bool writes = number > 0;
    MUST((on_socket ? socketpair(AF_UNIX, SOCK_STREAM, 0, ends) : pipe(ends)) == 0);
    int own = number < 0 ? ends[writes] : dup2(ends[writes], number);
    struct helper_task helper_task = {gettid(), ends[!writes], false};
    pthread_t helper;
    MUST(pthread_create(&helper, NULL, writes ? swallow : feed, &helper_task) == 0);
    helper_task.begun = true;
    ssize_t count = writes ? write(own, bulk, sizeof bulk) : read(own, bulk, 1);
    dup2(saved, number);
    MUST(count == (writes ? (ssize_t)sizeof bulk : 1) && pthread_join(helper, NULL) == 0);
    close(saved);
    close(ends[0]);
    close(ends[1]);
}

static int standard_number = -1;

static void use_socket(void)
{
    transfer(true, standard_number);
}

static void use_pipe(void)
{
    transfer(false, standard_number);
}

static void wait_briefly(void)
{
    int ends[2];
    MUST(socketpair(AF_UNIX, SOCK_STREAM, 0, ends) == 0 && poll(&(struct pollfd){ends[0], POLLIN, 0}, 1, 50) == 0);
    close(ends[0]);
    close(ends[1]);
}

static void use_ring(void)
{
    char byte;
    MUST(read(near, &byte, 1) == -1 && errno == EAGAIN);
}

static void wait_for_ring(void)
{
    MUST(poll(&(struct pollfd){near, POLLIN, 0}, 1, 50) == 0);
}

static void sleep_briefly(void)
{
    MUST(usleep(50000) == 0);
}

static void look_up(void)
{
    struct addrinfo *found;
    MUST(getaddrinfo("localhost", "80", &(struct addrinfo){.ai_family = AF_INET}, &found) == 0);
    freeaddrinfo(found);
}

static const struct {
    const char *name;
    unsigned set;
    void (*call)(void);
} kinds[] = {
    {"sockets", TOLLFREE_SOCKETS, use_socket},
    {"promoted-sockets", 0, use_ring},
    {"waits", TOLLFREE_WAITS, wait_briefly},
    {"promoted-waits", 0, wait_for_ring},
    {"sleeps", TOLLFREE_SLEEPS, sleep_briefly},
    {"files", TOLLFREE_FILES, use_pipe},
    {"names", TOLLFREE_NAMES, look_up},
};

static void promote_ends(void)
{
    connect_ends();
    set_timeout(near, SO_RCVTIMEO, 50);
}

static void report(const char *title)
{
    printf("%s:", title);
    for (size_t index = 0; index < COUNT(kinds); index++)
        if (parks(kinds[index].call))
            printf(" %s", kinds[index].name);
    printf("\n");
}

/* The siblings redirect everything, which must not show here. */
static void sets(void)
{
    promote_ends();
    report("all");
    for (size_t index = 0; index < COUNT(kinds); index++) {
        if (!kinds[index].set)
            continue;
        MUST(tollfree_redirect(kinds[index].set) == 0);
        report(kinds[index].name);
    }
    MUST(tollfree_redirect(0) == 0);
    report("none");
}

static void *make_every_call(void *unused)
{
    for (size_t index = 0; index < COUNT(kinds); index++)
        kinds[index].call();
    return NULL;
}

/* The client is stuck in `pthread_join`, so a call that had been handed to it would never end. */
static void make_every_call_on_a_thread(void)
{
    pthread_t thread;
    MUST(pthread_create(&thread, NULL, make_every_call, NULL) == 0 && pthread_join(thread, NULL) == 0);
}

static void make_every_call_on_a_worker(void)
{
    MUST(tollfree_blocking(make_every_call, NULL, NULL) == 0);
}

static void threads(void)
{
    promote_ends();
    printf("a thread's calls park its maker: %d\n", parks(make_every_call_on_a_thread));
    printf("a worker's job parks its maker: %d\n", parks(make_every_call_on_a_worker));
    report("afterwards");
}

static void standard(void)
{
    for (standard_number = -1; standard_number <= 2; standard_number++) {
        bool socket_parks = parks(use_socket), pipe_parks = parks(use_pipe);
        printf("%d:%s%s\n", standard_number, socket_parks ? " socket" : "", pipe_parks ? " pipe" : "");
    }
}

static void sleep_in_handler(int signal)
{
    sleep_briefly();
}

static void take_a_signal(void)
{
    raise(SIGUSR1);
}

static void handlers(void)
{
    printf("an earlier handler parks: %d\n", parks(take_a_signal));
    signal(SIGUSR1, sleep_in_handler);
    printf("a later handler parks: %d\n", parks(take_a_signal));
}

static void write_a_lot(void)
{
    while (send(near, bulk, sizeof bulk, MSG_DONTWAIT) > 0) {}
}

static void nonblocking(void)
{
    promote_ends();
    printf("filling a ring parks: %d\n", parks(write_a_lot));
}

static void *accept_or_be_cancelled(void *listener)
{
    MUST(tollfree_redirect(TOLLFREE_ALL) == 0);
    int accepted = accept(*(int *)listener, NULL, NULL);
    MUST(accepted >= 0 || errno == ECANCELED);
    near = accepted >= 0 ? accepted : near;
    return NULL;
}

static void acceptors(void)
{
    struct address address;
    tollfree_fiber *fibers[4];
    int listener = bound_socket(SOCK_STREAM, &address);
    MUST(listen(listener, 1) == 0);
    for (size_t index = 0; index < COUNT(fibers); index++)
        fibers[index] = tollfree_spawn(accept_or_be_cancelled, &listener);
    rest(5);
    MUST(connect(socket(family, SOCK_STREAM, 0), &address.any, address.length) == 0);
    while (!near)
        rest(1);
    for (size_t index = 0; index < COUNT(fibers); index++)
        MUST(tollfree_cancel(fibers[index]) == 0 && tollfree_join(fibers[index], NULL) == 0);
    puts("all have ended");
}

static void read_a_byte(long unused)
{
    char byte;
    MUST(read(near, &byte, 1) == 1);
}

/* The reader's doorbell holds a wake-up that the client has yet to read, when the child closes a descriptor. */
static void forking(void)
{
    connect_ends();
    struct actor *reader = start(read_a_byte, 0);
    rest(50);
    int spare = dup(1), status;
    MUST(write(far, "x", 1) == 1);
    pid_t child = fork();
    if (child == 0)
        _exit(close(spare));
    MUST(waitpid(child, &status, 0) == child && status == 0);
    finish(reader);
    puts("the reader woke");
}

static pthread_barrier_t barrier;

static void meet(long unused)
{
    pthread_barrier_wait(&barrier);
}

/* One fiber blocks the thread, and so the other can never come. */
static void stall(void)
{
    MUST(pthread_barrier_init(&barrier, NULL, 2) == 0);
    together(2, meet, NULL);
}

int main(int count, char **arguments)
{
    const struct {
        const char *name;
        void (*play)(void);
    } parts[] = {
        {"sets", sets},           {"threads", threads},         {"standard", standard}, {"handlers", handlers},
        {"acceptors", acceptors}, {"nonblocking", nonblocking}, {"stall", stall},       {"forking", forking},
    };
    signal(SIGUSR1, sleep_in_handler);
    setlinebuf(stdout);
    for (size_t index = 0; index < COUNT(parts); index++)
        if (count == 2 && strcmp(arguments[1], parts[index].name) == 0)
            perform(parts[index].play);
}
