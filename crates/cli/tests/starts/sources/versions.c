/* versions SCRIPT prints what each version of posix_spawn and posix_spawnp makes of a script with no "#!" line, and
 * whether each version of lio_listio signals the end of a request. */
#include <aio.h>
#include <signal.h>
#include <spawn.h>
#include <stdio.h>
#include <string.h>
#include <sys/wait.h>
#include <unistd.h>

__typeof__(posix_spawn) old_spawn, old_spawnp;
__typeof__(lio_listio) old_listio;
__asm__(".symver old_spawn, posix_spawn@GLIBC_2.2.5");
__asm__(".symver old_spawnp, posix_spawnp@GLIBC_2.2.5");
__asm__(".symver old_listio, lio_listio@GLIBC_2.2.5");

static void spawn_with(__typeof__(posix_spawn) *spawn, char *script)
{
    pid_t child;
    int status = -1, error = spawn(&child, script, NULL, NULL, (char *[]){script, NULL}, environ);
    if (!error)
        waitpid(child, &status, 0);
    printf("%s, status %d\n", strerror(error), status);
}

static void submit_with(__typeof__(lio_listio) *submit)
{
    int ends[2];
    char byte = 0;
    sigset_t signals;
    sigemptyset(&signals);
    sigaddset(&signals, SIGUSR1);
    if (sigprocmask(SIG_BLOCK, &signals, NULL) || pipe(ends))
        _exit(2);
    struct aiocb request = {.aio_fildes = ends[1], .aio_lio_opcode = LIO_WRITE, .aio_buf = &byte, .aio_nbytes = 1,
                            .aio_sigevent = {.sigev_notify = SIGEV_SIGNAL, .sigev_signo = SIGUSR1}};
    int result = submit(LIO_WAIT, (struct aiocb *[]){&request}, 1, NULL);
    /* libc signals before it wakes the waiter. */
    printf("result %d, signal %d\n", result, sigtimedwait(&signals, NULL, &(struct timespec){0, 0}));
}

int main(int count, char **words)
{
    if (count != 2)
        return 2;
    spawn_with(old_spawn, words[1]);
    spawn_with(posix_spawn, words[1]);
    spawn_with(old_spawnp, words[1]);
    spawn_with(posix_spawnp, words[1]);
    submit_with(old_listio);
    submit_with(lio_listio);
    return 0;
}
