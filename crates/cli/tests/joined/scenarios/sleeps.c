/* Sleeps. */
#include "stage.h"

#include <threads.h>

static const struct timespec brief = {0, BRIEF_MS * 1000000};

static void every_form_takes_its_time(void)
{
    struct timespec left = {7, 7};
    WAITS(usleep(BRIEF_MS * 1000));
    note_duration();
    WAITS(nanosleep(&brief, &left));
    note_duration();
    note("what is left reads %ld and %ld", left.tv_sec, left.tv_nsec);
    WAITS(thrd_sleep(&brief, NULL));
    note_duration();
    WAITS(poll(NULL, 0, BRIEF_MS));
    note_duration();
    WAITS(sleep(1));
    note_duration();
}

static void every_clock_reaches_the_time(void)
{
    clockid_t clocks[] = {CLOCK_MONOTONIC, CLOCK_REALTIME, CLOCK_BOOTTIME};
    for (size_t index = 0; index < COUNT(clocks); index++) {
        struct timespec until, woke;
        WAITS(clock_nanosleep(clocks[index], 0, &brief, NULL));
        note_duration();
        clock_gettime(clocks[index], &until);
        /* Long enough not to be over before the call, however crowded the machine. */
        until.tv_nsec += 300000000;
        until = (struct timespec){until.tv_sec + until.tv_nsec / 1000000000, until.tv_nsec % 1000000000};
        WAITS(clock_nanosleep(clocks[index], TIMER_ABSTIME, &until, NULL));
        clock_gettime(clocks[index], &woke);
        note("reached: %d", woke.tv_sec != until.tv_sec ? woke.tv_sec > until.tv_sec : woke.tv_nsec >= until.tv_nsec);
        SEE(clock_nanosleep(clocks[index], TIMER_ABSTIME, &until, NULL));
    }
}

static _Atomic bool flag;

static void raise_flag(void)
{
    flag = true;
}

static int nap_until_flagged(int microseconds)
{
    while (!flag)
        usleep(microseconds);
    return flag = false;
}

static void even_the_shortest_lets_others_run(void)
{
    for (int microseconds = 0; microseconds < 2; microseconds++) {
        meanwhile(raise_flag);
        WAITS(nap_until_flagged(microseconds));
    }
}

static void empty_and_wrong_requests_do_not_wait(void)
{
    SEE(usleep(0));
    SEE(sleep(0));
    SEE(nanosleep(NULL, NULL));
    SEE(nanosleep(&(struct timespec){-1, 0}, NULL));
    SEE(nanosleep(&(struct timespec){0, 1000000000}, NULL));
    SEE(clock_nanosleep(CLOCK_MONOTONIC, 0, &(struct timespec){0, -1}, NULL));
    SEE(clock_nanosleep(CLOCK_THREAD_CPUTIME_ID, 0, &brief, NULL));
    SEE(clock_nanosleep(99, 0, &brief, NULL));
}

const struct scenario scenarios[] = {
    ONCE(every_form_takes_its_time),
    ONCE(every_clock_reaches_the_time),
    ONCE(even_the_shortest_lets_others_run),
    ONCE(empty_and_wrong_requests_do_not_wait),
    {0},
};
