/* Actors: the fibers of one client, with every set redirected, under -DFIBERS, and otherwise threads. */
#pragma once

#include <errno.h>
#include <stdbool.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <time.h>
#include <unistd.h>

/* Ends the program unless `condition` holds. */
#define MUST(condition)                                                                                                \
    do {                                                                                                               \
        if (!(condition)) {                                                                                            \
            fprintf(stderr, "%s:%d: not so: %s (errno: %s)\n", __FILE__, __LINE__, #condition, strerror(errno));       \
            _exit(1);                                                                                                  \
        }                                                                                                              \
    } while (0)

struct actor;

/* Runs `first` as an actor. */
void perform(void (*first)(void));
struct actor *start(void (*act)(long), long argument);
void finish(struct actor *actor);
/* Starts `count` actors, numbered from 0, calls `in_between` if there is one, and waits for them all. */
void together(int count, void (*act)(long), void (*in_between)(void));
/* Lets the others run for a while, without a call that could be redirected. */
void rest(int milliseconds);
bool sleeps_in_kernel(pid_t thread);

static inline double now_ms(void)
{
    struct timespec time;
    clock_gettime(CLOCK_MONOTONIC, &time);
    return time.tv_sec * 1e3 + time.tv_nsec / 1e6;
}
