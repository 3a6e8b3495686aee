/* Writing a stream socket. */
#include "forms.h"

#include <sys/mman.h>
#include <sys/sendfile.h>

static size_t drained;

static void drain_far(void)
{
    drained = drain(far, LARGE);
}

static void note_drained(void)
{
    rejoin();
    note("%zu bytes arrived", drained);
}

static void hang_up(void)
{
    MUST(close(far) == 0);
    far = -1;
}

static void every_form_waits_until_all_is_written(void)
{
    connect_ends();
    char *bytes = (char *)pattern();
    EACH(form, writes) {
        meanwhile(drain_far);
        WAITS(form->call(near, bytes, LARGE));
        note_drained();
    }
}

static void sendfile_waits_until_all_is_written(void)
{
    int file = memfd_create("pattern", 0);
    off_t offset = 0;
    MUST(write(file, pattern(), LARGE) == LARGE);
    connect_ends();
    meanwhile(drain_far);
    WAITS(sendfile(near, file, &offset, LARGE));
    note_drained();
    note("the offset is %ld", offset);
    close(file);
}

static void a_write_that_may_not_wait_is_short(void)
{
    connect_ends();
    char *bytes = (char *)pattern();
    size_t count = SEE_THAT(send(near, bytes, LARGE, MSG_DONTWAIT), 0 < result_ && result_ < LARGE);
    MUST(drain(far, count) == count);
    set_blocking(near, false);
    EACH(form, writes) {
        count = SEE_THAT(form->call(near, bytes, LARGE), 0 < result_ && result_ < LARGE);
        MUST(drain(far, count) == count);
    }
    SEE(recv(far, &count, 1, MSG_DONTWAIT));
}

static void a_time_out_cuts_a_write_short(void)
{
    connect_ends();
    char *bytes = (char *)pattern();
    set_timeout(near, SO_SNDTIMEO, BRIEF_MS);
    EACH(form, writes) {
        size_t count = WAITS_THAT(form->call(near, bytes, LARGE), 0 < result_ && result_ < LARGE);
        note_duration();
        MUST(drain(far, count) == count);
    }
    SEE(recv(far, &drained, 1, MSG_DONTWAIT));
}

/* Only over Unix: TCP finds a little more room whenever it probes the window. */
static void a_full_socket_takes_nothing(void)
{
    connect_ends();
    fill(near);
    set_timeout(near, SO_SNDTIMEO, BRIEF_MS);
    EACH(form, writes) {
        WAITS(form->call(near, "more", 4));
        note_duration();
    }
    SEE(send(near, "more", 4, MSG_DONTWAIT));
    SEE(write(near, "", 0));
}

static void every_form_raises_sigpipe_unless_told_not_to(void)
{
    connect_ends();
    SEE(shutdown(near, SHUT_WR));
    EACH(form, writes) {
        SEE(form->call(near, "late", 4));
        note("%d signals", broken_pipes);
    }
    SEE(send(near, "late", 4, MSG_NOSIGNAL));
    SEE(sendmsg(near, &MESSAGE("late", 4), MSG_NOSIGNAL));
    note("%d signals", broken_pipes);
}

static void assert_cut_by(void (*cut)(void))
{
    connect_ends();
    const char *bytes = pattern();
    meanwhile(cut);
    WAITS_THAT(write(near, bytes, LARGE), 0 < result_ && result_ < LARGE);
    note("%d signals", broken_pipes);
    for (int again = 0; again < 2; again++) {
        SEE(write(near, "late", 4));
        note("%d signals", broken_pipes);
    }
}

static void a_close_cuts_a_write_short(void)
{
    assert_cut_by(hang_up);
}

static void end_near_writes(void)
{
    MUST(shutdown(near, SHUT_WR) == 0);
}

static void its_own_shutdown_cuts_a_write_short(void)
{
    assert_cut_by(end_near_writes);
}

static void its_own_shutdown_wakes_a_writer_that_has_written_nothing(void)
{
    connect_ends();
    fill(near);
    meanwhile(end_near_writes);
    WAITS(write(near, "more", 4));
}

static void write_all(long fd)
{
    MUST(write(fd, pattern(), LARGE) == LARGE);
}

static void read_all(long fd)
{
    MUST(drain(fd, LARGE) == LARGE);
}

static void both_ends_read_and_write_at_once(void)
{
    connect_ends();
    pattern();
    struct actor *actors[] = {start(write_all, near), start(write_all, far), start(read_all, far)};
    SEE(drain(near, LARGE));
    for (size_t index = 0; index < COUNT(actors); index++)
        finish(actors[index]);
}

static _Atomic bool enough;

static void have_enough(long unused)
{
    rest(20);
    enough = true;
}

/* None of its calls ever has to wait. */
static void a_busy_actor_does_not_starve_another(void)
{
    char byte = 0;
    connect_ends();
    struct actor *other = start(have_enough, enough = false);
    while (!enough)
        MUST(write(near, &byte, 1) == 1 && read(far, &byte, 1) == 1);
    finish(other);
    note("the other had its turn");
}

union rights {
    struct cmsghdr header;
    char room[CMSG_SPACE(sizeof(int))];
};

static int descriptors_received;

static void count_descriptors(void)
{
    static char buffer[1 << 16];
    for (drained = 0; drained < LARGE;) {
        union rights rights;
        struct msghdr message = MESSAGE(buffer, sizeof buffer);
        message.msg_control = &rights;
        message.msg_controllen = sizeof rights;
        ssize_t count = recvmsg(far, &message, 0);
        MUST(count > 0 && memcmp(buffer, pattern() + drained, count) == 0);
        drained += count;
        if (message.msg_controllen > 0)
            descriptors_received += close(*(int *)CMSG_DATA(&rights.header)) == 0;
    }
}

static void a_large_message_carries_its_descriptor_once(void)
{
    union rights rights = {{CMSG_LEN(sizeof(int)), SOL_SOCKET, SCM_RIGHTS}};
    int null = *(int *)CMSG_DATA(&rights.header) = open("/dev/null", O_RDONLY);
    char *bytes = (char *)pattern();
    struct msghdr message = MESSAGE(bytes, LARGE);
    message.msg_control = &rights;
    message.msg_controllen = sizeof rights;
    connect_ends();
    meanwhile(count_descriptors);
    WAITS(sendmsg(near, &message, 0));
    note_drained();
    note("%d descriptors arrived", descriptors_received);
    close(null);
}

const struct scenario scenarios[] = {
    ON_BOTH(every_form_waits_until_all_is_written),
    ON_BOTH(sendfile_waits_until_all_is_written),
    ON_BOTH(a_write_that_may_not_wait_is_short),
    ON_BOTH(a_time_out_cuts_a_write_short),
    ON_UNIX(a_full_socket_takes_nothing),
    ON_BOTH(every_form_raises_sigpipe_unless_told_not_to),
    ON_BOTH(a_close_cuts_a_write_short),
    ON_BOTH(its_own_shutdown_cuts_a_write_short),
    ON_UNIX(its_own_shutdown_wakes_a_writer_that_has_written_nothing),
    ON_BOTH(both_ends_read_and_write_at_once),
    ON_BOTH(a_busy_actor_does_not_starve_another),
    ON_UNIX(a_large_message_carries_its_descriptor_once),
    {0},
};
