/* Files in the current folder, pipes and the like. The near end of a pipe is the one that the first actor uses. */
#include "forms.h"

#include <signal.h>
#include <sys/eventfd.h>
#include <sys/stat.h>
#include <sys/time.h>

static char text[32];
static _Atomic size_t drained;

static void note_text(void)
{
    note("it holds \"%s\"", text);
    memset(text, 0, sizeof text);
}

static void make_pipe(int *reader, int *writer)
{
    int ends[2];
    MUST(pipe(ends) == 0);
    *reader = ends[0], *writer = ends[1];
}

static void greet(void)
{
    MUST(write(far, "hello...", 8) == 8);
}

static void hang_up(void)
{
    MUST(close(far) == 0);
    far = -1;
}

static void drain_far(void)
{
    drained = drain(far, LARGE);
}

static void a_pipe_is_read_until_its_end(void)
{
    make_pipe(&near, &far);
    meanwhile(greet);
    WAITS(read(near, text, sizeof text));
    note_text();
    meanwhile(greet);
    WAITS(readv(near, PARTS(text, sizeof text), 3));
    note_text();
    SEE(fcntl(near, F_GETFL));
    SEE(pread(near, text, 1, 0));
    SEE(read(far, text, 1));
    SEE(read(near, text, 0));
    set_blocking(near, false);
    SEE(read(near, text, sizeof text));
    set_blocking(near, true);
    meanwhile(hang_up);
    WAITS(read(near, text, sizeof text));
}

static void a_pipe_takes_all_of_a_large_write(void)
{
    char *bytes = (char *)pattern();
    make_pipe(&far, &near);
    meanwhile(drain_far);
    WAITS(write(near, bytes, LARGE));
    meanwhile(drain_far);
    WAITS(writev(near, PARTS(bytes, LARGE), 3));
    rejoin();
    note("%zu bytes arrived", drained);
    set_blocking(near, false);
    SEE(write(near, bytes, LARGE));
    SEE(write(near, bytes, LARGE));
}

static void hang_up_once_begun(void)
{
    MUST(poll(&(struct pollfd){far, POLLIN, 0}, 1, -1) == 1);
    let_it_settle();
    hang_up();
}

static void a_broken_pipe_raises_sigpipe(void)
{
    const char *bytes = pattern();
    make_pipe(&far, &near);
    meanwhile(hang_up_once_begun);
    WAITS(write(near, bytes, LARGE));
    note("%d signals", broken_pipes);
    SEE(write(near, bytes, 1));
    note("%d signals", broken_pipes);
}

static void poke_far(int signal)
{
    greet();
}

static void a_signal_handler_can_write_to_a_pipe(void)
{
    make_pipe(&near, &far);
    signal(SIGUSR1, poke_far);
    SEE(raise(SIGUSR1));
    SEE(read(near, text, sizeof text));
    signal(SIGPROF, poke_far);
    setitimer(ITIMER_PROF, &(struct itimerval){.it_interval = {0, 1000}, .it_value = {0, 1000}}, NULL);
    /* These signals come at any point: on a fiber, between fibers, and in the midst of a call. */
    set_blocking(near, false);
    for (int signals = 0; signals < 20; usleep(0))
        signals += read(near, text, 8) == 8;
    setitimer(ITIMER_PROF, &(struct itimerval){0}, NULL);
    signal(SIGPROF, SIG_IGN);
    note_text();
}

static void open_far(void)
{
    MUST((far = open("fifo", O_WRONLY)) >= 0);
}

static void opening_a_fifo_waits_for_its_other_end(void)
{
    MUST(mkfifo("fifo", 0600) == 0);
    SEE(open("fifo", O_WRONLY | O_NONBLOCK));
    meanwhile(open_far);
    near = WAITS_THAT(open("fifo", O_RDONLY), result_ >= 0);
    SEE(fcntl(near, F_GETFL));
    meanwhile(greet);
    WAITS(read(near, text, sizeof text));
    note_text();
    unlink("fifo");
}

static void a_blocked_sigpipe_stays_pending(void)
{
    sigset_t signals = {0};
    sigaddset(&signals, SIGPIPE);
    MUST(mkfifo("fifo", 0600) == 0 && (far = open("fifo", O_RDWR)) >= 0 && (near = open("fifo", O_WRONLY)) >= 0);
    hang_up();
    pthread_sigmask(SIG_BLOCK, &signals, NULL);
    SEE(write(near, "late", 4));
    note("%d signals", broken_pipes);
    pthread_sigmask(SIG_UNBLOCK, &signals, NULL);
    note("%d signals", broken_pipes);
    unlink("fifo");
}

static void read_a_share(long unused)
{
    char share[1 << 16];
    for (ssize_t count; (count = read(near, share, sizeof share)) > 0;)
        drained += count;
}

static void readers_that_share_a_position_get_each_byte_once(void)
{
    near = open("shared", O_RDWR | O_CREAT, 0600);
    MUST(pwrite(near, pattern(), LARGE, 0) == LARGE && fsync(near) == 0);
    MUST(posix_fadvise(near, 0, 0, POSIX_FADV_DONTNEED) == 0);
    drained = 0;
    together(8, read_a_share, NULL);
    note("%zu bytes arrived", drained);
    unlink("shared");
}

static void an_eventfd_is_waited_for(void)
{
    far = dup(near = eventfd(0, 0));
    meanwhile(greet);
    WAITS(read(near, text, sizeof text));
    note_text();
    SEE(read(near, text, 7));
}

static void a_file_keeps_its_position_and_its_bytes(void)
{
    struct stat status;
    near = WAITS_THAT(open("file", O_RDWR | O_CREAT | O_EXCL | O_CLOEXEC, 0640), result_ >= 0);
    far = WAITS_THAT(openat(AT_FDCWD, "file", O_WRONLY | O_APPEND), result_ >= 0);
    SEE(write(near, "one ", 4));
    SEE(writev(near, PARTS("two ", 4), 3));
    SEE(write(far, "three", 5));
    SEE(pwrite(near, "ONE", 3, 0));
    SEE(pwritev(near, PARTS("TWO", 3), 3, 4));
    WAITS(fsync(near));
    WAITS(fdatasync(near));
    SEE(lseek(near, 0, SEEK_CUR));
    SEE(read(near, text, sizeof text));
    note_text();
    SEE(read(near, text, sizeof text));
    SEE(pread(near, text, sizeof text, 0));
    note_text();
    SEE(preadv(near, PARTS(text, 5), 3, 2));
    note_text();
    SEE(fcntl(near, F_GETFD));
    SEE(fcntl(far, F_GETFD));
    SEE(fcntl(far, F_GETFL));
    SEE(fstat(near, &status));
    note("mode %o, size %ld", status.st_mode, status.st_size);
    unlink("file");
}

static void a_large_file_that_is_not_cached_is_read_whole(void)
{
    static char copy[LARGE];
    near = open("large", O_RDWR | O_CREAT, 0600);
    SEE(write(near, pattern(), LARGE));
    WAITS(fsync(near));
    SEE(posix_fadvise(near, LARGE / 2, 0, POSIX_FADV_DONTNEED));
    SEE(lseek(near, 0, SEEK_SET));
    SEE(read(near, copy, LARGE));
    SEE(memcmp(copy, pattern(), LARGE));
    unlink("large");
}

static void wrong_requests_name_their_fault(void)
{
    near = open(".", O_RDONLY);
    far = open("/dev/full", O_WRONLY);
    SEE(open("missing", O_RDONLY));
    SEE(open(".", O_WRONLY));
    SEE(openat(-1, "file", O_RDONLY));
    SEE(read(near, text, 1));
    SEE(write(near, text, 1));
    SEE(write(far, text, 1));
    SEE(pwrite(far, text, 1, -1));
    SEE(fsync(far));
    SEE(fsync(-1));
}

const struct scenario scenarios[] = {
    ONCE(a_pipe_is_read_until_its_end),
    ONCE(a_pipe_takes_all_of_a_large_write),
    ONCE(a_broken_pipe_raises_sigpipe),
    ONCE(a_signal_handler_can_write_to_a_pipe),
    ONCE(opening_a_fifo_waits_for_its_other_end),
    ONCE(a_blocked_sigpipe_stays_pending),
    ONCE(readers_that_share_a_position_get_each_byte_once),
    ONCE(an_eventfd_is_waited_for),
    ONCE(a_file_keeps_its_position_and_its_bytes),
    ONCE(a_large_file_that_is_not_cached_is_read_whole),
    ONCE(wrong_requests_name_their_fault),
    {0},
};
