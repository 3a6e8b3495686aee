/* Rights, rules, notifications, events and the end of an export. */

#include <poll.h>
#include <stdatomic.h>
#include <sys/wait.h>

#include "check.h"

static int rule(uid_t user, pid_t process, void *admits) {
    CHECK(user == geteuid() && process == getpid());
    return *(atomic_int *)admits;
}

static void *wait_for_seven(void *region) {
    uint64_t word;
    CHECK(tollfree_region_wait(region, NULL, NULL, &word) == 0 && word == 7);
    return NULL;
}

static void first(size_t client, void *arg) {
    (void)client, (void)arg;
    atomic_int admits = 0;
    tollfree_region *region = tollfree_region_new(5000, TOLLFREE_READ_WRITE);
    char text[6] = "", *data = tollfree_region_data(region);
    OK(tollfree_region_allow(region, rule, &admits));
    OK(tollfree_region_export(region, own_name("open")));
    GIVES_NULL(tollfree_import_open(own_name("open")), EACCES, "");
    admits = 1;
    tollfree_import *imported = tollfree_import_open(own_name("open"));
    CHECK(tollfree_import_size(imported) == 5000);

    OK(tollfree_region_write(region, 4995, "hello", 5));
    CHECK(tollfree_import_fetch(imported, 4995, text, 5) == 0 && !strcmp(text, "hello"));
    CHECK(tollfree_import_send(imported, 10, "world", 5) == 0 && !strcmp(data + 10, "world"));

    tollfree_fiber *waiter = tollfree_spawn(wait_for_seven, region);
    OK(tollfree_sleep(MILLISECOND));
    OK(tollfree_import_notify(imported, 0, NULL, 0, 7));
    OK(tollfree_join(waiter, NULL));

    size_t offset, length;
    uint64_t word;
    struct pollfd event = {tollfree_region_fd(region), POLLIN, 0};
    FAILS(tollfree_region_poll(region, &offset, &length, &word), EAGAIN, "");
    OK(tollfree_import_notify(imported, 20, "ring", 4, UINT64_MAX));
    CHECK(poll(&event, 1, -1) == 1);
    OK(tollfree_region_poll(region, &offset, &length, &word));
    CHECK(offset == 20 && length == 4 && word == UINT64_MAX);

    OK(tollfree_region_unexport(region));
    FAILS(tollfree_import_send(imported, 10, "later", 5), EPIPE, "unexported");
    FAILS(tollfree_region_wait(region, NULL, NULL, NULL), EPIPE, "unexported");
    CHECK(tollfree_region_read(region, 10, text, 5) == 0 && !strcmp(text, "world"));
    OK(tollfree_import_free(imported));
    OK(tollfree_region_free(region));

    region = tollfree_region_new(1, TOLLFREE_READ);
    OK(tollfree_region_export(region, own_name("shut")));
    imported = tollfree_import_open(own_name("shut"));
    FAILS(tollfree_import_send(imported, 0, "x", 1), EROFS, "read-only");
    OK(tollfree_import_free(imported));
    OK(tollfree_region_free(region));
}

/* A child imports the region and notifies. It then frees its import, or just exits. */
static void events(int frees) {
    char name[80];
    snprintf(name, sizeof name, "%s", own_name("events"));
    tollfree_region_event arrival, event;
    tollfree_region *region = tollfree_region_new(10, TOLLFREE_READ_WRITE);
    OK(tollfree_region_watch_importers(region));
    FAILS(tollfree_region_poll_event(region, &event), EAGAIN, "no event");
    /* The fork comes before the export, which starts a thread. */
    pid_t child = fork();
    if (child == 0) {
        tollfree_import *imported;
        for (int tries = 0; !(imported = tollfree_import_open(name)) && tries < 60000; tries++)
            OK(tollfree_sleep(MILLISECOND));
        OK(tollfree_import_notify(imported, 2, "abc", 3, 9));
        _exit(frees ? tollfree_import_free(imported) : 0);
    }
    OK(tollfree_region_export(region, name));

    OK(tollfree_region_wait_event(region, &arrival));
    CHECK(arrival.kind == TOLLFREE_ARRIVED && arrival.process == child && arrival.user == geteuid());
    OK(tollfree_region_wait_event(region, &event));
    CHECK(event.kind == TOLLFREE_NOTIFIED && event.importer == arrival.importer);
    CHECK(event.offset == 2 && event.length == 3 && event.word == 9);
    OK(tollfree_region_wait_event(region, &event));
    CHECK(event.kind == TOLLFREE_LEFT && event.importer == arrival.importer && event.error == (frees ? 0 : ECONNRESET));
    int status;
    CHECK(waitpid(child, &status, 0) == child && status == 0);
    OK(tollfree_region_free(region));
}

int main(void) {
    events(1);
    events(0);
    on_fiber(first);
}
