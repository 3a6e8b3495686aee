/* Two starts that leave little room for a look at the new program.
 *
 * cramped stack PROGRAM executes a program from a handler on a stack of the classic SIGSTKSZ.
 * cramped lock locks its own file, executes itself, and prints whether it still has the lock. */
#include <err.h>
#include <fcntl.h>
#include <signal.h>
#include <stdio.h>
#include <string.h>
#include <sys/mman.h>
#include <unistd.h>

static char **program;

static void start(int signal)
{
    execv(program[0], program);
    _exit(signal);
}

int main(int count, char **words)
{
    struct flock lock = {.l_type = F_RDLCK};
    if (count == 3) {
        char *guard = mmap(NULL, 65536 + 8192, PROT_NONE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
        stack_t stack = {.ss_sp = guard + 65536, .ss_size = 8192};
        struct sigaction action = {.sa_handler = start, .sa_flags = SA_ONSTACK};
        program = words + 2;
        if (mprotect(stack.ss_sp, stack.ss_size, PROT_READ | PROT_WRITE) || sigaltstack(&stack, NULL))
            err(1, "stack");
        return sigaction(SIGUSR1, &action, NULL) || raise(SIGUSR1);
    }
    if (strcmp(words[1], "lock") == 0 && fcntl(open(words[0], O_RDONLY), F_SETLK, &lock) == 0)
        execl(words[0], words[0], "check", (char *)NULL);
    lock.l_type = F_WRLCK;
    if (fcntl(open(words[0], O_RDONLY), F_OFD_GETLK, &lock))
        err(1, "lock");
    puts(lock.l_type == F_UNLCK ? "lost" : "held");
}
