/* A scenario is written once, and prints what it observes. Built with -DFIBERS its actors are the fibers of one
 * client, and otherwise threads in a program without tollfree. The two must print the same.
 *
 *     PROGRAM plain|promoted [SCENARIO]
 */
#pragma once

#include <errno.h>
#include <fcntl.h>
#include <netinet/in.h>
#include <poll.h>
#include <stdbool.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/socket.h>
#include <sys/uio.h>
#include <sys/un.h>
#include <unistd.h>

#include "../actors.h"

#define COUNT(array) (sizeof(array) / sizeof *(array))

enum {
    BRIEF_MS = 30,       /* A time-out that is meant to expire. */
    AMPLE_MS = 100000,   /* One that is not. */
    LARGE = 4 << 20,     /* More than a ring and the kernel hold together. */
    UNTOUCHED = ENOTBLK, /* What errno is before each observed call. */
};

/* A scenario is played once for each address family in `families`, or once if there is none. */
struct scenario {
    const char *name;
    void (*play)(void);
    int families[2];
};
#define ONCE(play) {#play, play, {0}}
#define ON_IP(play) {#play, play, {AF_INET}}
#define ON_UNIX(play) {#play, play, {AF_UNIX}}
#define ON_BOTH(play) {#play, play, {AF_INET, AF_UNIX}}

/* Each program defines this list, and ends it with an empty entry. */
extern const struct scenario scenarios[];
extern int family;
/* Whether `connect_ends` must give a promoted connection, or must not. */
extern bool promoting;
/* How many SIGPIPEs this scenario has had. */
extern _Atomic int broken_pipes;

/* Observing. Only a scenario's first actor may. */

void note(const char *format, ...) __attribute__((format(printf, 1, 2)));
void before_call(void);
long after_call(long result, bool must_park, const char *label, long shown);

/* Notes a call's result and errno. */
#define SEE(call) OBSERVE(false, call, result_)
/* The same for a call that has to wait. A fiber must let its siblings run meanwhile. */
#define WAITS(call) OBSERVE(true, call, result_)
/* As those, but notes only whether `test` holds of `result_`, for counts and numbers that vary from run to run. */
#define SEE_THAT(call, test) OBSERVE(false, call, test)
#define WAITS_THAT(call, test) OBSERVE(true, call, test)
#define OBSERVE(must_park, call, shown)                                                                                \
    ({                                                                                                                 \
        before_call();                                                                                                 \
        long result_ = (call);                                                                                         \
        after_call(result_, must_park, #call, (shown));                                                                \
    })

/* Has another actor run `action` once the next observed call has gone to sleep. */
void meanwhile(void (*action)(void));
/* Waits for the end of that action. */
void rejoin(void);
/* For such an action: waits until the observed call has dealt with what happened so far, and sleeps again. */
void let_it_settle(void);
/* Notes whether the last observed call took at least `BRIEF_MS`. */
void note_duration(void);

/* Sockets, of the scenario's family. */

struct address {
    union {
        struct sockaddr any;
        struct sockaddr_in inet;
        struct sockaddr_un local;
    };
    socklen_t length;
};

/* The two ends that `connect_ends` made. The first actor has the near one. */
extern int near, far;

int bound_socket(int type, struct address *address);
void connect_ends(void);
void set_timeout(int fd, int option, int milliseconds);
void set_blocking(int fd, bool blocking);
/* Writes to `fd` until it stays full, and says how much that took. */
size_t fill(int fd);
/* `LARGE` bytes in which a slip of any size shows. */
const char *pattern(void);
/* Reads until `count` bytes have come or the stream ends. Says how many came, which must be the pattern's first. */
size_t drain(int fd, size_t count);
