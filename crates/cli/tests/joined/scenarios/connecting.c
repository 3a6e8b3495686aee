/* `accept` and `connect`. The listener is the far socket. */
#include "stage.h"

static struct address address;
static int caller;

static void listen_with(int backlog)
{
    far = bound_socket(SOCK_STREAM, &address);
    MUST(listen(far, backlog) == 0);
    near = socket(family, SOCK_STREAM, 0);
}

static int dial(int fd)
{
    return connect(fd, &address.any, address.length);
}

static void call(void)
{
    MUST(dial(near) == 0);
}

static void answer(void)
{
    MUST(close(accept(far, NULL, NULL)) == 0);
}

static void stop_listening(void)
{
    MUST(shutdown(far, SHUT_RDWR) == 0);
}

static void close_listener(void)
{
    MUST(close(far) == 0);
    far = -1;
}

/* The next `connect` has to wait. */
static void fill_backlog(void)
{
    listen_with(0);
    caller = socket(family, SOCK_STREAM, 0);
    MUST(dial(caller) == 0 && poll(&(struct pollfd){far, POLLIN, 0}, 1, -1) == 1);
}

static void accept_waits_and_names_the_caller(void)
{
    struct address seen = {.length = sizeof seen.local}, own = seen;
    listen_with(1);
    meanwhile(call);
    int accepted = WAITS_THAT(accept(far, &seen.any, &seen.length), result_ >= 0);
    rejoin();
    MUST(getsockname(near, &own.any, &own.length) == 0);
    note("the name has %d bytes, and differs by %d", seen.length, memcmp(&seen, &own, own.length));
    SEE(fcntl(accepted, F_GETFL));
    SEE(fcntl(accepted, F_GETFD));
    SEE(fcntl(far, F_GETFL));
    SEE(fcntl(near, F_GETFL));
    close(accepted);
}

static void accept4_sets_its_flags(void)
{
    char byte;
    listen_with(1);
    SEE(accept4(far, NULL, NULL, 1));
    meanwhile(call);
    int accepted = WAITS_THAT(accept4(far, NULL, NULL, SOCK_NONBLOCK | SOCK_CLOEXEC), result_ >= 0);
    SEE(fcntl(accepted, F_GETFL));
    SEE(fcntl(accepted, F_GETFD));
    SEE(read(accepted, &byte, 1));
    close(accepted);
}

static void accept_times_out_or_fails_at_once(void)
{
    listen_with(1);
    set_timeout(far, SO_RCVTIMEO, BRIEF_MS);
    WAITS(accept(far, NULL, NULL));
    note_duration();
    set_timeout(far, SO_RCVTIMEO, 0);
    set_blocking(far, false);
    SEE(accept(far, NULL, NULL));
    SEE(accept(near, NULL, NULL));
}

static void an_accepted_socket_inherits_the_time_out(void)
{
    char byte;
    listen_with(1);
    set_timeout(far, SO_RCVTIMEO, BRIEF_MS);
    call();
    int accepted = accept(far, NULL, NULL);
    WAITS(read(accepted, &byte, 1));
    note_duration();
    close(accepted);
}

static void shutdown_wakes_accept(void)
{
    listen_with(1);
    meanwhile(stop_listening);
    WAITS(accept(far, NULL, NULL));
}

static void accept_one(long unused)
{
    answer();
}

static void each_of_several_acceptors_gets_a_caller(void)
{
    listen_with(8);
    struct actor *acceptors[] = {start(accept_one, 0), start(accept_one, 0), start(accept_one, 0)};
    for (size_t index = 0; index < COUNT(acceptors); index++) {
        rest(3);
        caller = socket(family, SOCK_STREAM, 0);
        SEE(dial(caller));
        close(caller);
    }
    for (size_t index = 0; index < COUNT(acceptors); index++)
        finish(acceptors[index]);
}

static void connect_is_refused_and_can_be_tried_again(void)
{
    far = bound_socket(SOCK_STREAM, &address);
    near = socket(family, SOCK_STREAM, 0);
    SEE(dial(near));
    SEE(dial(near));
    SEE(listen(far, 4));
    SEE(dial(near));
    SEE(dial(near));
    SEE(fcntl(near, F_GETFL));
}

static void connect_rejects_a_wrong_request(void)
{
    listen_with(1);
    SEE(connect(near, &address.any, 1));
    SEE(dial(-1));
    address.any.sa_family = family == AF_INET ? AF_UNIX : AF_INET;
    SEE(dial(near));
    address.local = (struct sockaddr_un){AF_UNIX, "missing"};
    SEE(connect(near, &address.any, sizeof address.local));
}

static void a_connect_that_may_not_wait_reports_later(void)
{
    int error;
    struct pollfd entry = {near = socket(family, SOCK_STREAM | SOCK_NONBLOCK, 0), POLLOUT, 0};
    far = bound_socket(SOCK_STREAM, &address);
    SEE(dial(near));
    SEE(poll(&entry, 1, -1));
    SEE(getsockopt(near, SOL_SOCKET, SO_ERROR, &error, &(socklen_t){sizeof error}));
    note("events %#x, error %d", entry.revents, error);
}

static void connect_times_out(void)
{
    fill_backlog();
    set_timeout(near, SO_SNDTIMEO, BRIEF_MS);
    for (int again = 0; again < 2; again++) {
        WAITS(dial(near));
        note_duration();
    }
    set_blocking(near, false);
    SEE(dial(near));
    close(caller);
}

static void connect_waits_for_room(void)
{
    fill_backlog();
    meanwhile(answer);
    WAITS(dial(near));
    SEE(write(near, "hello", 5));
    close(caller);
}

static void a_waiting_connect_is_refused(void)
{
    fill_backlog();
    meanwhile(family == AF_INET ? stop_listening : close_listener);
    WAITS(dial(near));
    close(caller);
}

const struct scenario scenarios[] = {
    ON_BOTH(accept_waits_and_names_the_caller),
    ON_BOTH(accept4_sets_its_flags),
    ON_BOTH(accept_times_out_or_fails_at_once),
    ON_IP(an_accepted_socket_inherits_the_time_out),
    ON_BOTH(shutdown_wakes_accept),
    ON_BOTH(each_of_several_acceptors_gets_a_caller),
    ON_BOTH(connect_is_refused_and_can_be_tried_again),
    ON_BOTH(connect_rejects_a_wrong_request),
    ON_BOTH(a_connect_that_may_not_wait_reports_later),
    ON_BOTH(connect_times_out),
    ON_BOTH(connect_waits_for_room),
    ON_BOTH(a_waiting_connect_is_refused),
    {0},
};
