#include "actors.h"

#include <pthread.h>

#ifdef FIBERS
#include <tollfree.h>
#endif

struct actor {
    void (*act)(long);
    long argument;
#ifdef FIBERS
    tollfree_fiber *fiber;
#else
    pthread_t thread;
#endif
};

static struct actor *new_actor(void (*act)(long), long argument)
{
    struct actor *actor = malloc(sizeof *actor);
    MUST(actor);
    *actor = (struct actor){.act = act, .argument = argument};
    return actor;
}

#ifdef FIBERS

static pid_t client_thread;

static void *enter(void *argument)
{
    struct actor *actor = argument;
    MUST(tollfree_redirect(TOLLFREE_ALL) == 0);
    actor->act(actor->argument);
    MUST(gettid() == client_thread);
    return NULL;
}

static void enter_first(size_t client, void *first)
{
    client_thread = gettid();
    MUST(tollfree_redirect(TOLLFREE_ALL) == 0);
    ((void (*)(void))first)();
}

void perform(void (*first)(void))
{
    tollfree_group *group = tollfree_group_new();
    MUST(tollfree_group_run(group, enter_first, first) == 0 && tollfree_group_free(group) == 0);
}

struct actor *start(void (*act)(long), long argument)
{
    struct actor *actor = new_actor(act, argument);
    MUST((actor->fiber = tollfree_spawn(enter, actor)));
    return actor;
}

void finish(struct actor *actor)
{
    MUST(tollfree_join(actor->fiber, NULL) == 0);
    free(actor);
}

void rest(int milliseconds)
{
    MUST(tollfree_sleep(milliseconds * 1000000L) == 0);
}

#else

static void *enter(void *argument)
{
    struct actor *actor = argument;
    actor->act(actor->argument);
    return NULL;
}

void perform(void (*first)(void))
{
    first();
}

struct actor *start(void (*act)(long), long argument)
{
    struct actor *actor = new_actor(act, argument);
    MUST(pthread_create(&actor->thread, NULL, enter, actor) == 0);
    return actor;
}

void finish(struct actor *actor)
{
    MUST(pthread_join(actor->thread, NULL) == 0);
    free(actor);
}

void rest(int milliseconds)
{
    usleep(milliseconds * 1000);
}

#endif

void together(int count, void (*act)(long), void (*in_between)(void))
{
    struct actor *actors[count];
    for (int index = 0; index < count; index++)
        actors[index] = start(act, index);
    if (in_between)
        in_between();
    for (int index = 0; index < count; index++)
        finish(actors[index]);
}

bool sleeps_in_kernel(pid_t thread)
{
    char path[64], state = 0;
    snprintf(path, sizeof path, "/proc/self/task/%d/stat", thread);
    FILE *file = fopen(path, "r");
    MUST(file && fscanf(file, "%*d %*s %c", &state) == 1);
    fclose(file);
    return state == 'S';
}
