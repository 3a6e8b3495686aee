/* Plays a program's scenarios, and writes down what they observe. */
#include "stage.h"

#include <signal.h>
#include <stdarg.h>

/* A call that blocks the client waits for a sibling that can never run. */
enum { WATCHDOG_SECONDS = 40 };

int family;
bool promoting;
_Atomic int broken_pipes;

static const char *chosen;
static pid_t observer;
static _Atomic bool in_call, witnessed;
static struct actor *witness, *helper;
static double began_ms, took_ms;

void note(const char *format, ...)
{
    va_list arguments;
    va_start(arguments, format);
    printf("  ");
    vprintf(format, arguments);
    printf("\n");
    va_end(arguments);
}

#ifdef FIBERS
static const bool on_fibers = true;
#else
static const bool on_fibers = false;
#endif

/* Gets its turn during the call only if that parks. */
static void bear_witness(long unused)
{
    witnessed = in_call;
    errno = EDOM;
}

void before_call(void)
{
    witness = on_fibers ? start(bear_witness, 0) : NULL;
    began_ms = now_ms();
    in_call = true;
    errno = UNTOUCHED;
}

long after_call(long result, bool must_park, const char *label, long shown)
{
    int error = errno;
    in_call = false;
    took_ms = now_ms() - began_ms;
    note("%s: %ld%s%s", label, shown, error == UNTOUCHED ? "" : " ", error == UNTOUCHED ? "" : strerrorname_np(error));
    if (witness) {
        finish(witness);
        if (must_park && !witnessed)
            note("THE FIBER DID NOT PARK");
    }
    return result;
}

void note_duration(void)
{
    /* The kernel counts a socket's time-out in ticks, the first of which has already begun. */
    note(took_ms >= BRIEF_MS - 10 ? "it took its time" : "IT CAME BACK EARLY");
}

void let_it_settle(void)
{
    /* A fiber is parked, or this sibling would not be running. */
    do
        rest(3);
    while (!on_fibers && !sleeps_in_kernel(observer));
}

static void help(long action)
{
    while (!in_call)
        rest(1);
    let_it_settle();
    ((void (*)(void))action)();
}

void meanwhile(void (*action)(void))
{
    rejoin();
    helper = start(help, (long)action);
}

void rejoin(void)
{
    if (helper)
        finish(helper);
    helper = NULL;
}

static void play(const struct scenario *scenario)
{
    printf("%s%s\n", scenario->name, family == AF_INET ? ", over IP" : family == AF_UNIX ? ", over Unix" : "");
    alarm(WATCHDOG_SECONDS);
    broken_pipes = 0;
    near = far = -1;
    scenario->play();
    rejoin();
    close(near);
    close(far);
}

static void play_all(void)
{
    observer = gettid();
    for (const struct scenario *scenario = scenarios; scenario->name; scenario++) {
        if (chosen && strcmp(chosen, scenario->name) != 0)
            continue;
        family = scenario->families[0];
        play(scenario);
        if ((family = scenario->families[1]))
            play(scenario);
    }
}

static void count_broken_pipe(int signal)
{
    broken_pipes++;
}

int main(int count, char **arguments)
{
    MUST(count >= 2);
    promoting = strcmp(arguments[1], "promoted") == 0;
    chosen = arguments[2];
    setlinebuf(stdout);
    signal(SIGPIPE, count_broken_pipe);
    /* Every thread inherits this, so only a wait with a mask of its own gets that signal. */
    sigset_t blocked = {0};
    sigaddset(&blocked, SIGUSR2);
    sigprocmask(SIG_BLOCK, &blocked, NULL);
    perform(play_all);
}
