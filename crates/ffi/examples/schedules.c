/* Three fibers each write their letter twice, under two built-in schedules and under a policy of this program's. */

#include <stdio.h>
#include <stdlib.h>

#include <tollfree.h>

static void check(int outcome) {
    if (outcome < 0) {
        fprintf(stderr, "schedules: %s\n", tollfree_error());
        exit(1);
    }
}

static int write_twice(void *letter) {
    putchar(*(char *)letter);
    tollfree_yield();
    putchar(*(char *)letter);
    return 0;
}

/* A new fiber starts with its parent's setting. */
static int spawn_three(tollfree_scope *scope, void *letters) {
    const int priorities[] = {1, 3, 2};
    for (int i = 0; i < 3; i++)
        if (tollfree_setting(TOLLFREE_PRIORITY, priorities[i]) < 0 ||
            tollfree_scope_spawn(scope, write_twice, (char *)letters + i) < 0)
            return -1;
    return 0;
}

static void first(size_t client, void *name) {
    (void)client;
    char letters[] = "abc";
    printf("%s: ", (char *)name);
    check(tollfree_scope_run(spawn_three, letters));
    putchar('\n');
}

/* Runs the fiber that became ready last. Whatever it leaves undecided, the client decides. */
static int64_t newest_first(size_t client, int event, size_t fiber, int64_t value, void *arg) {
    (void)client, (void)value, (void)arg;
    static size_t stack[16], depth;
    if (event == TOLLFREE_READY && depth < 16)
        stack[depth++] = fiber;
    return event == TOLLFREE_PICK && depth > 0 ? (int64_t)stack[--depth] : -1;
}

int main(void) {
    tollfree_group *group = tollfree_group_new();
    check(tollfree_group_run(group, first, "round robin"));
    check(tollfree_group_set(group, "schedule", "priority"));
    check(tollfree_group_run(group, first, "priority"));
    check(tollfree_group_policy(group, newest_first, NULL));
    check(tollfree_group_run(group, first, "newest first"));
    return tollfree_group_free(group);
}
