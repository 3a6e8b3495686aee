/* threads cancel|many prints "ring" if its pair is still promoted afterwards.
 *
 * "cancel" cancels threads at every moment on their way into a read, and while they sleep in it.
 * "many" starts thousands that each use the pair once, and fails if the process has grown with them. */
#include <err.h>
#include <pthread.h>
#include <stdio.h>
#include <string.h>

#include "busy.h"

static int pair[2], cleaned;

static void clean_up(void *unused)
{
    cleaned++;
}

static void *read_for_ever(void *has_started)
{
    pthread_cleanup_push(clean_up, NULL);
    *(volatile int *)has_started = 1;
    for (char byte;;)
        (void)!read(pair[0], &byte, 1);
    pthread_cleanup_pop(0);
    return NULL;
}

static void *use_once(void *unused)
{
    long result = SYS_write;
    char byte = 0;
    __asm__ volatile("syscall" : "+a"(result) : "D"((long)pair[0]), "S"(&byte), "d"(1L) : "rcx", "r11", "memory");
    return (void *)(long)(result == 1 && read(pair[1], &byte, 1) == 1);
}

static long pages(void)
{
    long count = 0;
    FILE *file = fopen("/proc/self/statm", "r");
    return fscanf(file, "%ld", &count) == 1 && !fclose(file) ? count : -1;
}

int main(int count, char **words)
{
    int is_promoted = make_busy(pair);
    long before = 0;
    for (int round = 0; round < 2000; round++) {
        pthread_t thread;
        volatile int has_started = 0;
        void *result;
        if (!strcmp(words[1], "many")) {
            before = round == 100 ? pages() : before;
            if (pthread_create(&thread, NULL, use_once, NULL) || pthread_join(thread, &result) || !result)
                errx(1, "round %d failed", round);
            continue;
        }
        pthread_create(&thread, NULL, read_for_ever, (void *)&has_started);
        while (!has_started)
            sched_yield();
        if (round % 100 == 0)
            usleep(2000);
        for (volatile int delay = 0; delay < round;)
            delay++;
        if (pthread_cancel(thread) || pthread_join(thread, &result) || result != PTHREAD_CANCELED || cleaned != round + 1)
            errx(1, "round %d was not cancelled", round);
    }
    if (before && pages() > before + 2000)
        errx(1, "it grew from %ld to %ld pages", before, pages());
    /* A reader that was cancelled in the kernel's own read has withdrawn its invitation to the ring. */
    for (int round = 0; round < 100; round++)
        takes_ring(pair);
    puts(is_promoted && takes_ring(pair) ? "ring" : "kernel");
}
