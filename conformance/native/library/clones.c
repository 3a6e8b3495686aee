/* Children that run in their parent's memory. Each function returns how many things went wrong. */
#define _GNU_SOURCE
#include <errno.h>
#include <sched.h>
#include <signal.h>
#include <stdint.h>
#include <sys/socket.h>
#include <sys/wait.h>
#include <unistd.h>

static int has_failed(pid_t child)
{
    int status;
    return child < 0 || waitpid(child, &status, 0) != child || status;
}

struct count {
    int fd;
    uint32_t end;
};

static int send_count(void *argument)
{
    struct count *count = argument;
    for (uint32_t number = 0; number < count->end; number++)
        if (write(count->fd, &number, sizeof number) != sizeof number)
            return 1;
    return 0;
}

/* A child with its parent's descriptors and thread-local storage counts to an echoing peer, while the parent reads. */
int count_from_a_clone(int fd, uint32_t end)
{
    static char stack[1 << 18] __attribute__((aligned(16)));
    struct count count = { fd, end };
    int faults = 0;
    pid_t child = clone(send_count, stack + sizeof stack, CLONE_VM | CLONE_FILES | SIGCHLD, &count);
    for (uint32_t number = 0, heard; child > 0 && number < end; number++)
        faults += recv(fd, &heard, sizeof heard, MSG_WAITALL) != sizeof heard || heard != number;
    return faults + has_failed(child);
}

/* A vfork child closes all but its standard streams, as one does before it starts a program. */
int close_all_in_a_vfork_child(void)
{
    pid_t child = vfork();
    if (child == 0) {
        closefrom(3);
        _exit(0);
    }
    return has_failed(child);
}

static int alarm_fd;

static void copy_and_close(int number)
{
    int saved = errno;
    close(dup(alarm_fd));
    errno = saved;
}

/* Each vfork child closes its copy of fd. Some alarms land on the way into vfork, and their handler uses fd. */
int vfork_among_alarms(int fd, int children)
{
    int faults = 0;
    alarm_fd = fd;
    sigaction(SIGALRM, &(struct sigaction){ .sa_handler = copy_and_close, .sa_flags = SA_RESTART }, NULL);
    for (int turn = 0; turn < children; turn++) {
        ualarm(1 + turn % 50, 0);
        pid_t child = vfork();
        if (child == 0)
            _exit(close(fd));
        faults += has_failed(child);
    }
    ualarm(0, 0);
    return faults;
}
