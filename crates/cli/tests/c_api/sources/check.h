/* What the C tests share. A failed check names its line and ends the program. */

#include <errno.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#include <tollfree.h>

#define MILLISECOND INT64_C(1000000)
#define FOR_EVER INT64_MAX

static inline void check(int ok, const char *what, int line) {
    if (!ok) {
        fprintf(stderr, "line %d: %s\n  errno: %s\n  text: %s\n", line, what, strerror(errno), tollfree_error());
        exit(1);
    }
}

#define CHECK(condition) check(!!(condition), #condition, __LINE__)
#define OK(call) CHECK((call) == 0)
#define REFUSED(failed, number, cause) (errno = 0, CHECK((failed) && errno == (number) && strstr(tollfree_error(), cause)))
#define FAILS(call, number, cause) REFUSED((call) == -1, number, cause)
#define GIVES_NULL(call, number, cause) REFUSED((call) == NULL, number, cause)

/* Runs a group of one client. */
static inline void on_fiber(void (*first)(size_t, void *)) {
    tollfree_group *group = tollfree_group_new();
    OK(tollfree_group_run(group, first, NULL));
    OK(tollfree_group_free(group));
}

/* A name that no other process uses. It lasts until the next call. */
static inline const char *own_name(const char *ending) {
    static char name[64];
    snprintf(name, sizeof name, "c-api-%d-%s", (int)getpid(), ending);
    return name;
}
