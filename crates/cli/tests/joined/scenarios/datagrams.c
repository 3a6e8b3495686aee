/* UDP, and Unix datagram sockets. */
#include "forms.h"

static struct address near_address, far_address;
static char text[32];

static void bind_ends(void)
{
    near = bound_socket(SOCK_DGRAM, &near_address);
    far = bound_socket(SOCK_DGRAM, &far_address);
}

static void send_near(const char *words)
{
    MUST(sendto(far, words, strlen(words), 0, &near_address.any, near_address.length) == (ssize_t)strlen(words));
}

static void greet(void)
{
    send_near("hello");
}

static void greet_twice(void)
{
    greet();
    let_it_settle();
    send_near("again!");
}

static void send_nothing(void)
{
    send_near("");
}

static void every_form_waits_or_times_out(void)
{
    bind_ends();
    EACH(form, reads) {
        set_timeout(near, SO_RCVTIMEO, 0);
        meanwhile(greet);
        WAITS(form->call(near, text, sizeof text));
        set_timeout(near, SO_RCVTIMEO, BRIEF_MS);
        WAITS(form->call(near, text, sizeof text));
        note_duration();
    }
    SEE(recv(near, text, sizeof text, MSG_DONTWAIT));
}

static void the_sender_is_named(void)
{
    struct address seen = {.length = sizeof seen.local};
    bind_ends();
    meanwhile(greet);
    WAITS(recvfrom(near, text, sizeof text, 0, &seen.any, &seen.length));
    note("the name has %d bytes, and differs by %d", seen.length, memcmp(&seen, &far_address, far_address.length));
}

static void boundaries_are_kept(void)
{
    struct msghdr message = MESSAGE(text, 3);
    bind_ends();
    meanwhile(greet);
    WAITS(recvmsg(near, &message, MSG_PEEK));
    note("flags %#x", message.msg_flags);
    SEE(recv(near, text, 3, MSG_TRUNC));
    meanwhile(greet);
    WAITS(recv(near, text, sizeof text, MSG_WAITALL));
    meanwhile(send_nothing);
    WAITS(recv(near, text, sizeof text, 0));
    SEE(sendto(near, pattern(), LARGE, 0, &far_address.any, far_address.length));
    SEE(send(near, "nowhere", 7, 0));
}

static void recvmmsg_waits_for_all_or_for_one(void)
{
    struct mmsghdr messages[] = {{MESSAGE(text, 16), 0}, {MESSAGE(text + 16, 16), 0}};
    bind_ends();
    meanwhile(greet_twice);
    WAITS(recvmmsg(near, messages, 2, 0, NULL));
    note("lengths %u and %u", messages[0].msg_len, messages[1].msg_len);
    meanwhile(greet);
    WAITS(recvmmsg(near, messages, 2, MSG_WAITFORONE, NULL));
}

static void end_near_reads(void)
{
    MUST(shutdown(near, SHUT_RD) == 0);
}

static void shutdown_wakes_the_reader(void)
{
    bind_ends();
    SEE(connect(near, &far_address.any, far_address.length));
    meanwhile(end_near_reads);
    WAITS(by_recvmsg(near, text, sizeof text));
    EACH(form, reads)
        SEE(form->call(near, text, sizeof text));
}

static void ask_far(void)
{
    MUST(send(near, "anyone?", 7, 0) == 7);
}

static void a_refusal_wakes_the_reader(void)
{
    bind_ends();
    /* The far socket keeps its port, and hears only itself. */
    MUST(connect(far, &far_address.any, far_address.length) == 0);
    SEE(connect(near, &far_address.any, far_address.length));
    meanwhile(ask_far);
    WAITS(recv(near, text, sizeof text, 0));
}

static void empty_far(void)
{
    while (recv(far, text, sizeof text, MSG_DONTWAIT) > 0) {}
}

static void a_sender_waits_for_room(void)
{
    bind_ends();
    while (sendto(near, "x", 1, MSG_DONTWAIT, &far_address.any, far_address.length) == 1) {}
    set_timeout(near, SO_SNDTIMEO, BRIEF_MS);
    WAITS(sendto(near, "x", 1, 0, &far_address.any, far_address.length));
    note_duration();
    set_timeout(near, SO_SNDTIMEO, 0);
    meanwhile(empty_far);
    WAITS(sendto(near, "x", 1, 0, &far_address.any, far_address.length));
}

const struct scenario scenarios[] = {
    ON_BOTH(every_form_waits_or_times_out),
    ON_BOTH(the_sender_is_named),
    ON_BOTH(boundaries_are_kept),
    ON_BOTH(recvmmsg_waits_for_all_or_for_one),
    ON_BOTH(shutdown_wakes_the_reader),
    ON_IP(a_refusal_wakes_the_reader),
    ON_UNIX(a_sender_waits_for_room),
    {0},
};
