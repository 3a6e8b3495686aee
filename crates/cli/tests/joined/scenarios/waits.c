/* `poll`, `select` and epoll, on a stream socket and a pipe together. */
#include "forms.h"

#include <signal.h>
#include <sys/epoll.h>
#include <sys/select.h>

static int pipe_ends[2];
static size_t filled;

#define TIMESPEC(ms) (ms < 0 ? NULL : &(struct timespec){ms / 1000, ms % 1000 * 1000000})
#define TIMEVAL(ms) (ms < 0 ? NULL : &(struct timeval){ms / 1000, ms % 1000 * 1000})

enum way { POLL, PPOLL, SELECT, PSELECT, EPOLL_WAIT, EPOLL_PWAIT, EPOLL_PWAIT2 };
static const struct {
    const char *name;
    enum way way;
} ways[] = {
    {"poll", POLL},
    {"ppoll", PPOLL},
    {"select", SELECT},
    {"pselect", PSELECT},
    {"epoll_wait", EPOLL_WAIT},
    {"epoll_pwait", EPOLL_PWAIT},
    {"epoll_pwait2", EPOLL_PWAIT2},
};

static void watch(int set, int operation, int fd, unsigned events)
{
    MUST(epoll_ctl(set, operation, fd, &(struct epoll_event){events, {.fd = fd}}) == 0);
}

/* Waits for `events` on the near socket, or input on the pipe. The result is the call's own, then three
 * digits of events for the socket and three for the pipe. */
static long await(enum way way, short events, int ms)
{
    struct pollfd entries[] = {{near, events, 0}, {-1, POLLIN, 0}, {pipe_ends[0], POLLIN, 0}};
    long count, of_socket = 0, of_pipe = 0;
    sigset_t mask;
    sigemptyset(&mask);
    if (way <= PPOLL) {
        count = way == POLL ? poll(entries, 3, ms) : ppoll(entries, 3, TIMESPEC(ms), &mask);
        of_socket = entries[0].revents, of_pipe = entries[2].revents;
    } else if (way <= PSELECT) {
        fd_set in = {0}, out = {0};
        FD_SET(near, events == POLLIN ? &in : &out);
        FD_SET(pipe_ends[0], &in);
        count = way == SELECT ? select(FD_SETSIZE, &in, &out, NULL, TIMEVAL(ms))
                              : pselect(FD_SETSIZE, &in, &out, NULL, TIMESPEC(ms), &mask);
        of_socket = FD_ISSET(near, &in) * POLLIN | FD_ISSET(near, &out) * POLLOUT;
        of_pipe = FD_ISSET(pipe_ends[0], &in) * POLLIN;
    } else {
        struct epoll_event ready[2];
        int set = epoll_create1(0);
        watch(set, EPOLL_CTL_ADD, near, events);
        watch(set, EPOLL_CTL_ADD, pipe_ends[0], EPOLLIN);
        count = way == EPOLL_WAIT    ? epoll_wait(set, ready, 2, ms)
                : way == EPOLL_PWAIT ? epoll_pwait(set, ready, 2, ms, &mask)
                                     : epoll_pwait2(set, ready, 2, TIMESPEC(ms), &mask);
        for (int index = 0; index < count; index++)
            *(ready[index].data.fd == near ? &of_socket : &of_pipe) = ready[index].events;
        close(set);
    }
    return count < 0 ? count : count * 1000000 + of_socket * 1000 + of_pipe;
}

static void set_up(void)
{
    if (!pipe_ends[0])
        MUST(pipe(pipe_ends) == 0);
    connect_ends();
}

static void poke_socket(void)
{
    MUST(write(far, "x", 1) == 1);
}

static void poke_pipe(void)
{
    MUST(write(pipe_ends[1], "x", 1) == 1);
}

static void take(int fd)
{
    char byte;
    MUST(read(fd, &byte, 1) == 1);
}

static void every_way_wakes_for_either_descriptor(void)
{
    set_up();
    EACH(by, ways) {
        meanwhile(poke_socket);
        WAITS(await(by->way, POLLIN, -1));
        poke_pipe();
        SEE(await(by->way, POLLIN, AMPLE_MS));
        take(near);
        take(pipe_ends[0]);
        meanwhile(poke_pipe);
        WAITS(await(by->way, POLLIN, AMPLE_MS));
        take(pipe_ends[0]);
    }
}

static void every_way_times_out(void)
{
    set_up();
    EACH(by, ways) {
        SEE(await(by->way, POLLIN, 0));
        WAITS(await(by->way, POLLIN, BRIEF_MS));
        note_duration();
    }
}

static void drain_far(void)
{
    MUST(drain(far, filled) == filled);
}

static void every_way_wakes_for_room(void)
{
    set_up();
    EACH(by, ways) {
        filled = fill(near);
        meanwhile(drain_far);
        WAITS(await(by->way, POLLOUT, -1));
        rejoin();
    }
}

static void hang_up(void)
{
    MUST(close(far) == 0);
    far = -1;
}

static void every_way_wakes_for_a_close(void)
{
    EACH(by, ways) {
        close(near);
        set_up();
        meanwhile(hang_up);
        WAITS(await(by->way, POLLIN, -1));
        rejoin();
    }
}

static void do_nothing(int signal) {}

static void signal_the_process(void)
{
    MUST(kill(getpid(), SIGUSR2) == 0);
}

static void a_mask_lets_a_blocked_signal_in(void)
{
    enum way masked[] = {PPOLL, PSELECT, EPOLL_PWAIT, EPOLL_PWAIT2};
    set_up();
    signal(SIGUSR2, do_nothing);
    for (size_t index = 0; index < COUNT(masked); index++) {
        meanwhile(signal_the_process);
        WAITS(await(masked[index], POLLIN, -1));
    }
}

static void select_says_how_long_is_left(void)
{
    struct timeval left = {AMPLE_MS / 1000, 0};
    fd_set in = {0};
    set_up();
    FD_SET(near, &in);
    meanwhile(poke_socket);
    WAITS(select(near + 1, &in, NULL, NULL, &left));
    note("some is left: %d", 0 < left.tv_sec && left.tv_sec < AMPLE_MS / 1000);
    left = (struct timeval){0, BRIEF_MS * 1000};
    WAITS(select(0, NULL, NULL, NULL, &left));
    note("%ld s and %ld us are left", left.tv_sec, left.tv_usec);
}

static void wrong_requests_do_not_wait(void)
{
    struct epoll_event event;
    int set = epoll_create1(0), file = open("/proc/self/exe", O_RDONLY), closed = dup(file);
    struct pollfd entries[] = {{closed, POLLIN, 0}, {file, POLLIN, 0}};
    fd_set in = {0};
    FD_SET(closed, &in);
    close(closed);
    SEE(poll(entries, 2, -1));
    note("events %#x and %#x", entries[0].revents, entries[1].revents);
    SEE(select(closed + 1, &in, NULL, NULL, NULL));
    SEE(select(-1, NULL, NULL, NULL, NULL));
    SEE(select(0, NULL, NULL, NULL, &(struct timeval){-1, 0}));
    SEE(ppoll(NULL, 0, &(struct timespec){0, -1}, NULL));
    SEE(epoll_wait(file, &event, 1, -1));
    SEE(epoll_wait(closed, &event, 1, -1));
    SEE(epoll_wait(set, &event, 0, -1));
    close(set);
    close(file);
}

static int shared_set;

static void watch_near(void)
{
    watch(shared_set, EPOLL_CTL_ADD, near, EPOLLIN | EPOLLET);
}

static void arm_near(void)
{
    watch(shared_set, EPOLL_CTL_MOD, near, EPOLLIN | EPOLLONESHOT);
}

static void epoll_follows_changes_edges_and_single_shots(void)
{
    struct epoll_event event;
    set_up();
    shared_set = epoll_create1(0);
    poke_socket();
    meanwhile(watch_near);
    WAITS(epoll_wait(shared_set, &event, 1, -1));
    WAITS(epoll_wait(shared_set, &event, 1, BRIEF_MS));
    meanwhile(poke_socket);
    WAITS(epoll_wait(shared_set, &event, 1, -1));
    meanwhile(arm_near);
    WAITS(epoll_wait(shared_set, &event, 1, -1));
    poke_socket();
    WAITS(epoll_wait(shared_set, &event, 1, BRIEF_MS));
    close(shared_set);
}

static void await_input(long by_epoll)
{
    struct epoll_event event;
    MUST((by_epoll ? epoll_wait(shared_set, &event, 1, -1) : poll(&(struct pollfd){near, POLLIN, 0}, 1, -1)) == 1);
}

static void one_byte_wakes_every_waiter(void)
{
    set_up();
    watch(shared_set = epoll_create1(0), EPOLL_CTL_ADD, near, EPOLLIN);
    struct actor *waiters[4];
    for (size_t index = 0; index < COUNT(waiters); index++)
        waiters[index] = start(await_input, index % 2);
    meanwhile(poke_socket);
    WAITS(await(SELECT, POLLIN, -1));
    for (size_t index = 0; index < COUNT(waiters); index++)
        finish(waiters[index]);
    close(shared_set);
}

const struct scenario scenarios[] = {
    ON_BOTH(every_way_wakes_for_either_descriptor),
    ON_IP(every_way_times_out),
    ON_BOTH(every_way_wakes_for_room),
    ON_BOTH(every_way_wakes_for_a_close),
    ON_IP(a_mask_lets_a_blocked_signal_in),
    ON_IP(select_says_how_long_is_left),
    ONCE(wrong_requests_do_not_wait),
    ON_BOTH(epoll_follows_changes_edges_and_single_shots),
    ON_BOTH(one_byte_wakes_every_waiter),
    {0},
};
