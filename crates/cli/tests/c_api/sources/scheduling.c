/* Each built-in schedule can be named, and a policy in C gets every event. */

#include <sys/socket.h>
#include <time.h>

#include "check.h"

static char order[32];

static int64_t now(void) {
    struct timespec time;
    OK(clock_gettime(CLOCK_MONOTONIC, &time));
    return time.tv_sec * 1000 * MILLISECOND + time.tv_nsec;
}

static void *write_letter(void *letter) {
    order[strlen(order)] = (char)(long)letter;
    return NULL;
}

static void spawn_five(size_t client, void *arg) {
    (void)client, (void)arg;
    const int64_t priorities[] = {0, INT32_MIN, 5, INT32_MAX, 5}, deadlines[] = {-1, INT64_MAX, 1, 2, 0};
    tollfree_fiber *fibers[5];
    for (long i = 0; i < 5; i++) {
        OK(tollfree_setting(TOLLFREE_PRIORITY, priorities[i]));
        OK(tollfree_setting(TOLLFREE_DEADLINE, deadlines[i]));
        fibers[i] = tollfree_spawn(write_letter, (void *)('a' + i));
    }
    for (int i = 0; i < 5; i++)
        OK(tollfree_join(fibers[i], NULL));
}

static const char *order_under(tollfree_group *group, const char *schedule) {
    memset(order, 0, sizeof order);
    OK(tollfree_group_set(group, "schedule", schedule));
    OK(tollfree_group_run(group, spawn_five, NULL));
    return order;
}

static void join_shares(size_t client, void *arg) {
    (void)client, (void)arg;
    OK(tollfree_setting(TOLLFREE_SHARE, 2));
    FAILS(tollfree_setting(TOLLFREE_SHARE, 3), EINVAL, "no share 3");
}

static int64_t counts[32], values[32], alarm_at = -1;
static tollfree_flag *woken;

static int64_t policy(size_t client, int event, size_t fiber, int64_t value, void *arg) {
    CHECK(client == 0 && fiber < 2 && arg == counts);
    counts[event]++;
    values[event] = value;
    switch (event) {
    case TOLLFREE_CUSTOM:
        GIVES_NULL(tollfree_spawn(write_letter, NULL), EPERM, "only a fiber");
        return value < 0 ? ERANGE : 0;
    case TOLLFREE_DEADLINE:
        alarm_at = value;
        return -1;
    case TOLLFREE_WAKE_AT:
        return alarm_at;
    case TOLLFREE_WOKEN:
        CHECK(value >= alarm_at && now() >= alarm_at);
        alarm_at = -1;
        return tollfree_flag_set(woken, NULL);
    case TOLLFREE_PICK:
        return INT64_MAX;
    default:
        return 1;
    }
}

static void exercise(size_t client, void *arg) {
    (void)client, (void)arg;
    FAILS(tollfree_setting(TOLLFREE_CUSTOM, INT64_MIN), ERANGE, "refused");
    OK(tollfree_setting(TOLLFREE_CUSTOM, INT64_MAX));
    int64_t deadline = now() + 5 * MILLISECOND;
    OK(tollfree_setting(TOLLFREE_DEADLINE, deadline));
    OK(tollfree_flag_wait(woken, NULL));
    CHECK(values[TOLLFREE_CUSTOM] == INT64_MAX && values[TOLLFREE_DEADLINE] == deadline);

    int ends[2];
    OK(socketpair(AF_UNIX, SOCK_DGRAM, 0, ends));
    OK(tollfree_redirect(TOLLFREE_ALL));
    tollfree_fiber *other = tollfree_spawn(write_letter, NULL);
    CHECK(write(ends[0], "x", 1) == 1);
    OK(tollfree_join(other, NULL));
}

int main(void) {
    tollfree_group *group = tollfree_group_new();
    CHECK(!strcmp(order_under(group, " Priority "), "dceab"));
    CHECK(!strcmp(order_under(group, "earliest_deadline"), "ecdba"));
    char seeded[sizeof order];
    strcpy(seeded, order_under(group, "random:7"));
    CHECK(!strcmp(order_under(group, "random: 7"), seeded) && strcmp(order_under(group, "random:8"), seeded));
    CHECK(!strcmp(order_under(group, "shares:4:1:4294967295"), "abcde"));
    OK(tollfree_group_run(group, join_shares, NULL));

    woken = tollfree_flag_new();
    OK(tollfree_group_policy(group, policy, counts));
    OK(tollfree_group_run(group, exercise, NULL));
    CHECK(counts[TOLLFREE_SPAWNED] == 2 && values[TOLLFREE_SPAWNED] == 0 && counts[TOLLFREE_ENDED] == 2);
    CHECK(counts[TOLLFREE_READY] == counts[TOLLFREE_PICK] && counts[TOLLFREE_PICK] == counts[TOLLFREE_STOPPED] + 2);
    CHECK(counts[TOLLFREE_WOKEN] == 1 && values[TOLLFREE_BATCH] == 1);

    CHECK(!strcmp(order_under(group, "round_robin"), "abcde") && counts[TOLLFREE_SPAWNED] == 2);
    OK(tollfree_flag_free(woken));
    OK(tollfree_group_free(group));
}
