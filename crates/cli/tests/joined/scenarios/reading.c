/* Reading a stream socket. */
#include "forms.h"

#include <sys/ioctl.h>

static char text[32];

static void note_text(void)
{
    note("it holds \"%s\"", text);
    memset(text, 0, sizeof text);
}

static void greet(void)
{
    MUST(write(far, "hello", 5) == 5);
}

static void greet_thrice(void)
{
    for (int turn = 0; turn < 3; turn++) {
        let_it_settle();
        greet();
    }
}

static void hang_up(void)
{
    MUST(close(far) == 0);
    far = -1;
}

static void greet_and_hang_up(void)
{
    greet();
    let_it_settle();
    hang_up();
}

static void every_form_waits_for_bytes(void)
{
    connect_ends();
    EACH(form, reads) {
        meanwhile(greet);
        WAITS(form->call(near, text, sizeof text));
        note_text();
    }
}

static void every_form_fails_at_once_when_not_blocking(void)
{
    connect_ends();
    set_blocking(near, false);
    EACH(form, reads)
        SEE(form->call(near, text, sizeof text));
}

static void every_form_times_out(void)
{
    connect_ends();
    set_timeout(near, SO_RCVTIMEO, BRIEF_MS);
    EACH(form, reads) {
        WAITS(form->call(near, text, sizeof text));
        note_duration();
    }
}

static void a_time_out_can_be_beaten_changed_and_removed(void)
{
    int times[] = {AMPLE_MS, BRIEF_MS, 0, BRIEF_MS};
    connect_ends();
    for (size_t index = 0; index < COUNT(times); index++) {
        set_timeout(near, SO_RCVTIMEO, times[index]);
        if (times[index] != BRIEF_MS)
            meanwhile(greet);
        WAITS(read(near, text, sizeof text));
        note_text();
    }
}

static void blocking_follows_the_latest_word_on_any_copy(void)
{
    connect_ends();
    int copy = dup(near), yes = 1, no = 0;
    SEE(recv(near, text, sizeof text, MSG_DONTWAIT));
    meanwhile(greet);
    WAITS(read(near, text, sizeof text));
    SEE(fcntl(near, F_GETFL));
    SEE(ioctl(copy, FIONBIO, &yes));
    SEE(read(near, text, sizeof text));
    SEE(ioctl(near, FIONBIO, &no));
    set_timeout(near, SO_RCVTIMEO, BRIEF_MS);
    WAITS(read(copy, text, sizeof text));
    set_blocking(near, false);
    SEE(read(copy, text, sizeof text));
    note_text();
    close(copy);
}

static void waitall_gathers_pieces(void)
{
    connect_ends();
    meanwhile(greet_thrice);
    WAITS(recv(near, text, 15, MSG_WAITALL));
    note_text();
    meanwhile(greet_thrice);
    WAITS(recvmsg(near, &MESSAGE(text, 12), MSG_WAITALL));
    note_text();
    SEE(recv(near, text, 15, MSG_WAITALL | MSG_DONTWAIT));
    note_text();
}

static void waitall_gives_what_came_before_a_time_out_or_the_end(void)
{
    connect_ends();
    set_timeout(near, SO_RCVTIMEO, BRIEF_MS);
    greet();
    WAITS(recv(near, text, 15, MSG_WAITALL));
    note_duration();
    note_text();
    set_timeout(near, SO_RCVTIMEO, 0);
    meanwhile(greet_and_hang_up);
    WAITS(recv(near, text, 15, MSG_WAITALL));
    note_text();
    SEE(recv(near, text, 15, MSG_WAITALL));
}

static void peek_waits_and_takes_nothing(void)
{
    connect_ends();
    meanwhile(greet);
    WAITS(recv(near, text, 3, MSG_PEEK));
    note_text();
    SEE(read(near, text, sizeof text));
    note_text();
}

static void peek_can_wait_for_all(void)
{
    connect_ends();
    meanwhile(greet_thrice);
    WAITS(recv(near, text, 15, MSG_PEEK | MSG_WAITALL));
    note_text();
    SEE(read(near, text, sizeof text));
    note_text();
}

/* TCP wakes a reader only when the unread bytes reach the mark, whatever it has taken already. */
static void greet_below_and_above_the_mark(void)
{
    greet();
    let_it_settle();
    MUST(write(far, "and hello again", 15) == 15);
}

static void a_low_water_mark_is_awaited(void)
{
    int mark = 12;
    connect_ends();
    SEE(setsockopt(near, SOL_SOCKET, SO_RCVLOWAT, &mark, sizeof mark));
    meanwhile(greet_below_and_above_the_mark);
    WAITS(read(near, text, sizeof text));
    note_text();
}

static void end_far_writes(void)
{
    MUST(shutdown(far, SHUT_WR) == 0);
}

static void end_near_reads(void)
{
    MUST(shutdown(near, SHUT_RD) == 0);
}

static void assert_ended_by(void (*end)(void))
{
    meanwhile(end);
    WAITS(read(near, text, sizeof text));
    SEE(read(near, text, sizeof text));
}

static void a_close_wakes_the_reader(void)
{
    connect_ends();
    assert_ended_by(hang_up);
}

static void the_peers_shutdown_wakes_the_reader(void)
{
    connect_ends();
    assert_ended_by(end_far_writes);
}

static void its_own_shutdown_wakes_the_reader(void)
{
    connect_ends();
    assert_ended_by(end_near_reads);
}

static void a_close_with_bytes_unread_resets_the_reader(void)
{
    connect_ends();
    SEE(write(near, "unread", 6));
    assert_ended_by(hang_up);
}

static _Atomic int sum;

static void take_a_byte(long unused)
{
    char byte;
    MUST(read(near, &byte, 1) == 1);
    sum += byte;
}

static void each_of_several_readers_gets_a_byte(void)
{
    struct actor *readers[4];
    connect_ends();
    sum = 0;
    for (size_t index = 0; index < COUNT(readers); index++)
        readers[index] = start(take_a_byte, 0);
    rest(5);
    SEE(write(far, "\1", 1));
    rest(5);
    SEE(write(far, "\2\4\10", 3));
    for (size_t index = 0; index < COUNT(readers); index++)
        finish(readers[index]);
    note("together they read %d", sum);
}

static void nothing_waits_for_an_empty_or_wrong_request(void)
{
    volatile int too_many = 5000;
    static struct iovec parts[5000];
    connect_ends();
    int unconnected = socket(family, SOCK_STREAM, 0), null = open("/dev/null", O_RDONLY);
    SEE(read(near, text, 0));
    SEE(readv(near, parts, 0));
    SEE(readv(near, parts, too_many));
    SEE(recv(near, text, 1, MSG_OOB));
    SEE(read(unconnected, text, 1));
    SEE(recv(null, text, 1, 0));
    close(unconnected);
    close(null);
    SEE(read(unconnected, text, 1));
    SEE(read(-1, text, 1));
}

static void keep_own_errno(long number)
{
    char byte;
    errno = number;
    MUST(read(near, &byte, 1) == 1 && errno == number);
    MUST(usleep(1000) == 0 && errno == number);
    MUST(poll(NULL, 0, 1) == 0 && errno == number);
    MUST(read(-1, &byte, 1) == -1 && usleep(1000) == 0 && errno == EBADF);
    sum++;
}

static void each_actor_has_its_own_errno(void)
{
    struct actor *actors[5];
    connect_ends();
    sum = 0;
    for (size_t index = 0; index < COUNT(actors); index++)
        actors[index] = start(keep_own_errno, 100 + index);
    rest(5);
    greet();
    for (size_t index = 0; index < COUNT(actors); index++)
        finish(actors[index]);
    note("%d kept theirs", sum);
}

const struct scenario scenarios[] = {
    ON_BOTH(every_form_waits_for_bytes),
    ON_BOTH(every_form_fails_at_once_when_not_blocking),
    ON_BOTH(every_form_times_out),
    ON_BOTH(a_time_out_can_be_beaten_changed_and_removed),
    ON_BOTH(blocking_follows_the_latest_word_on_any_copy),
    ON_BOTH(waitall_gathers_pieces),
    ON_BOTH(waitall_gives_what_came_before_a_time_out_or_the_end),
    ON_BOTH(peek_waits_and_takes_nothing),
    ON_IP(peek_can_wait_for_all),
    ON_BOTH(a_low_water_mark_is_awaited),
    ON_BOTH(a_close_wakes_the_reader),
    ON_BOTH(the_peers_shutdown_wakes_the_reader),
    ON_BOTH(its_own_shutdown_wakes_the_reader),
    ON_BOTH(a_close_with_bytes_unread_resets_the_reader),
    ON_BOTH(each_of_several_readers_gets_a_byte),
    ON_BOTH(nothing_waits_for_an_empty_or_wrong_request),
    ON_BOTH(each_actor_has_its_own_errno),
    {0},
};
