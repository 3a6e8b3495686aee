/* Once a program whose redirected calls were in flight has been waited for, its ports and its file lock are free. */

#include <netinet/in.h>
#include <poll.h>
#include <signal.h>
#include <sys/file.h>
#include <sys/socket.h>
#include <sys/wait.h>

#include "check.h"

enum { ACCEPTED, POLLED, RECEIVED, SOCKETS };

static struct sockaddr_in addresses[SOCKETS];
static int sockets[SOCKETS], log_file, ending;
static char path[] = "/var/tmp/tollfree-successor-XXXXXX";

static void take_everything(void) {
    log_file = open(path, O_RDWR | O_APPEND);
    OK(flock(log_file, LOCK_EX | LOCK_NB));
    for (int i = 0; i < SOCKETS; i++) {
        sockets[i] = socket(AF_INET, i == RECEIVED ? SOCK_DGRAM : SOCK_STREAM, 0);
        OK(bind(sockets[i], (struct sockaddr *)&addresses[i], sizeof *addresses));
        OK(getsockname(sockets[i], (struct sockaddr *)&addresses[i], &(socklen_t){sizeof *addresses}));
        CHECK(i == RECEIVED || listen(sockets[i], 1) == 0);
    }
}

static void *stay_in_call(void *which) {
    OK(tollfree_redirect(TOLLFREE_ALL));
    switch ((intptr_t)which) {
    case ACCEPTED:
        accept(sockets[ACCEPTED], NULL, NULL);
        break;
    case POLLED:
        poll(&(struct pollfd){sockets[POLLED], POLLIN, 0}, 1, -1);
        break;
    case RECEIVED:
        recv(sockets[RECEIVED], &(char){0}, 1, 0);
        break;
    default:
        while (write(log_file, "x", 1) == 1)
            continue;
    }
    abort();
}

static void live_and_die(size_t client, void *arg) {
    (void)client, (void)arg;
    for (intptr_t which = 0; which <= SOCKETS; which++)
        OK(tollfree_detach(tollfree_spawn(stay_in_call, (void *)which)));
    OK(tollfree_sleep(10 * MILLISECOND));
    if (ending)
        kill(getpid(), ending);
    else
        exit(0);
}

int main(void) {
    OK(close(mkstemp(path)));
    for (int i = 0; i < SOCKETS; i++)
        addresses[i] = (struct sockaddr_in){.sin_family = AF_INET, .sin_addr.s_addr = htonl(INADDR_LOOPBACK)};
    take_everything();
    for (int round = 0, status; round < 9; round++) {
        ending = (int[]){0, SIGKILL, SIGTERM}[round % 3];
        if (fork() == 0)
            on_fiber(live_and_die);
        OK(close(log_file));
        for (int i = 0; i < SOCKETS; i++)
            OK(close(sockets[i]));
        CHECK(wait(&status) > 0 && status == ending);
        take_everything();
    }
    OK(unlink(path));
}
