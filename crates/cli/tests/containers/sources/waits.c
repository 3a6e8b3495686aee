// Blocking reads end as the kernel's do, also those before which a search waits for the bytes' time stamp.
//
// It serves `peer connect IP:7000 size=4 anonymous=1000`, and exits with 1 at the first read that ends otherwise.
#include <arpa/inet.h>
#include <errno.h>
#include <signal.h>
#include <stdio.h>
#include <stdlib.h>
#include <sys/socket.h>
#include <sys/time.h>
#include <unistd.h>

enum { ROUNDS = 100 };

static volatile sig_atomic_t signals;

static void count(int number) { signals += number == SIGALRM; }

static void require(int holds, const char *what) {
    if (!holds) {
        perror(what);
        exit(1);
    }
}

static void alarm_after(int flags, long first_us, long then_us) {
    sigaction(SIGALRM, &(struct sigaction){.sa_handler = count, .sa_flags = flags}, NULL);
    signals = 0;
    setitimer(ITIMER_REAL, &(struct itimerval){{0, then_us}, {0, first_us}}, NULL);
}

static void time_out_after(int fd, struct timeval time) { setsockopt(fd, SOL_SOCKET, SO_RCVTIMEO, &time, sizeof time); }

int main(void) {
    struct sockaddr_in address = {.sin_family = AF_INET, .sin_port = htons(7000)};
    int listener = socket(AF_INET, SOCK_STREAM, 0);
    require(bind(listener, (struct sockaddr *)&address, sizeof address) == 0 && listen(listener, 1) == 0, "listen");
    puts("ready");
    fflush(stdout);
    int fd = accept(listener, NULL, NULL), late = 0;
    char request[4];
    require(recv(fd, request, sizeof request, MSG_WAITALL) == 4, "the first request");
    for (int round = 0; round < ROUNDS; round++) {
        alarm_after(0, 2000, 100000);
        require(read(fd, request, sizeof request) == -1 && errno == EINTR, "a handler interrupts");
        late += signals > 1;

        time_out_after(fd, (struct timeval){60, 0});
        alarm_after(SA_RESTART, 2000, 100000);
        require(read(fd, request, sizeof request) == -1 && errno == EINTR, "a read with a time-out does not restart");
        late += signals > 1;

        alarm_after(SA_RESTART, 0, 0);
        time_out_after(fd, (struct timeval){0, 1000});
        require(read(fd, request, sizeof request) == -1 && errno == EAGAIN, "the time-out ends it");
        require(recv(fd, request, sizeof request, MSG_DONTWAIT) == -1 && errno == EAGAIN, "it does not wait");

        time_out_after(fd, (struct timeval){0, 0});
        require(write(fd, "PING", 4) == 4, "write");
        alarm_after(SA_RESTART, 300, 300);
        require(recv(fd, request, sizeof request, MSG_WAITALL) == 4, "a read restarts");
        alarm_after(SA_RESTART, 0, 0);
    }
    // A signal that comes just before its read is lost on the kernel too, but only if the thread is preempted there.
    require(late < 8, "signals were lost");
    return 0;
}
