/* starter WAY PROGRAM starts a program in one of the ways that libc offers. If that fails, it prints the error. If it
 * returns, it checks that its own environment and its memory are as before. */
#include <err.h>
#include <errno.h>
#include <fcntl.h>
#include <spawn.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/syscall.h>
#include <sys/wait.h>
#include <unistd.h>

static const char *way;

static int is(const char *name) { return strcmp(way, name) == 0; }

static int status_of(pid_t child)
{
    int status;
    if (waitpid(child, &status, 0) != child)
        err(1, "waitpid");
    return status;
}

static int by_vfork(char **arguments)
{
    pid_t child = vfork();
    if (child == 0) {
        execve(arguments[0], arguments, environ);
        _exit(127);
    }
    return status_of(child);
}

static int by_popen(const char *command)
{
    FILE *output = popen(command, "r");
    for (int byte; (byte = getc(output)) != EOF;)
        putchar(byte);
    return pclose(output);
}

/* The child's wait status, or -1 with errno set. */
static int start(char *path)
{
    char *arguments[] = {path, NULL};
    pid_t child;
    if (is("posix_spawn") || is("posix_spawnp")) {
        errno = (is("posix_spawn") ? posix_spawn : posix_spawnp)(&child, path, NULL, NULL, arguments, environ);
        return errno ? -1 : status_of(child);
    }
    /* With seven arguments, some of a list are passed on the stack. */
    return is("execve")     ? execve(path, arguments, environ)
           : is("execv")    ? execv(path, arguments)
           : is("execvp")   ? execvp(path, arguments)
           : is("execvpe")  ? execvpe(path, arguments, environ)
           : is("execl")    ? execl(path, path, "1", "2", "3", "4", "5", "6", (char *)NULL)
           : is("execlp")   ? execlp(path, path, "1", "2", "3", "4", "5", "6", (char *)NULL)
           : is("execle")   ? execle(path, path, "1", "2", "3", "4", "5", "6", (char *)NULL, environ)
           : is("fexecve")  ? fexecve(open(path, O_PATH), arguments, environ)
           : is("execveat") ? (int)syscall(SYS_execveat, open("/", O_PATH), path + 1, arguments, environ, 0)
           : is("syscall")  ? (int)syscall(SYS_execve, path, arguments, environ)
           : is("bad_path") ? execve((char *)strlen(way), arguments, environ)
           : is("vfork")    ? by_vfork(arguments)
           : is("system")   ? system(path)
           : is("popen")    ? by_popen(path)
                            : (errno = ENOSYS, -1);
}

static unsigned long hash_of_environment(void)
{
    unsigned long hash = 0;
    for (char **variable = environ; *variable; variable++)
        for (const char *byte = *variable; *byte; byte++)
            hash = hash * 31 + (unsigned char)*byte;
    return hash;
}

static long pages(void)
{
    char text[64] = "";
    int file = open("/proc/self/statm", O_RDONLY);
    if (read(file, text, sizeof text - 1) <= 0 || close(file))
        err(1, "statm");
    return atol(text);
}

int main(int count, char **words)
{
    const char *repeats = getenv("REPEATS");
    unsigned long environment = hash_of_environment();
    way = words[1];
    int status = count == 3 ? start(words[2]) : -1;
    if (status == -1)
        printf("%s\n", strerror(errno));
    long size = repeats ? pages() : 0;
    for (int left = repeats ? atoi(repeats) : 0; left > 0; left--)
        status |= start(words[2]);
    if (repeats && pages() != size)
        errx(1, "it grew from %ld to %ld pages", size, pages());
    if (hash_of_environment() != environment)
        errx(1, "its environment changed");
    return status > 0;
}
