// Interrupts one holder of a socket at many points of a call, and checks that another holder goes on unharmed.
//
//     stepper tcp|unix read|write|close|exec stop|kill SPREAD
//
// Each trial has a new connection with unread bytes, and three processes:
//
// - The peer has the far end. It echoes, and once it sends the unread bytes.
// - The victim is a forked holder of the near end. It makes the call, between two stops that mark its extent.
// - This process is the other holder, and the victim's tracer.
//
// A first trial single-steps through the whole call to measure it. The others stop at SPREAD evenly spaced
// instructions, and at the return from each system call. Single steps are slow, so they skip ahead by system calls and
// step only from the last one. For the same reason, only the first MOST_STEPS instructions between two system calls
// count, and the start of a new program is tried at its system calls only.
//
// It prints how many trials it made, and in how many the unread bytes were outside the kernel. It names each trial
// on standard error as it starts, so the last one shown has failed.

#define _GNU_SOURCE
#include <arpa/inet.h>
#include <netinet/tcp.h>
#include <poll.h>
#include <signal.h>
#include <stdbool.h>
#include <stddef.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/ioctl.h>
#include <sys/mman.h>
#include <sys/ptrace.h>
#include <sys/syscall.h>
#include <sys/user.h>
#include <sys/wait.h>
#include <time.h>
#include <unistd.h>

#include "../../../../../conformance/native/unseen.h"

enum {
    UNREAD = 5000,
    PIECE = 100,       // what the victim asks to read, or writes
    WATCHDOG = 30,     // seconds for one trial
    MOST_STEPS = 4000, // between two system calls
    MOST_CALLS = 4096,
};

// Ordinary bytes count up modulo PERIOD, so these values are free.
enum { PERIOD = 251, SEND_UNREAD = 253, FROM_VICTIM = 254, END_OF_UNREAD = 255 };

static const char *program, *transport, *call;
static bool kills;
static int trials, promoted_trials;

#define CHECK(condition) ((condition) ? (void)0 : (fprintf(stderr, "failed: %s\n", #condition), _exit(1)))

// A call that hangs may have every other signal blocked, so the watchdog sends SIGKILL.
static void restart_watchdog(void) {
    static timer_t timer;
    struct sigevent event = {.sigev_notify = SIGEV_SIGNAL, .sigev_signo = SIGKILL};
    CHECK(trials > 0 || !timer_create(CLOCK_MONOTONIC, &event, &timer));
    CHECK(!timer_settime(timer, 0, &(struct itimerspec){.it_value = {.tv_sec = WATCHDOG}}, NULL));
}

static bool is(const char *text, const char *word) {
    return strcmp(text, word) == 0;
}

static int queued_in_kernel(int fd) {
    int count = 0;
    CHECK(unseen_syscall(SYS_ioctl, fd, FIONREAD, (long)&count, 0, 0) == 0);
    return count;
}

static int reap(pid_t pid) {
    int status;
    CHECK(waitpid(pid, &status, 0) == pid);
    return status;
}

static void count_up(unsigned char *bytes, int size) {
    for (int index = 0; index < size; index++)
        bytes[index] = index % PERIOD;
}

// The connection

struct connection {
    int fd;
    pid_t peer;
    int victims_bytes; // how many of them have come back from the peer
};

static void run_peer(int fd, int sent) {
    unsigned char bytes[UNREAD];
    ssize_t size;
    while ((size = read(fd, bytes, sizeof bytes)) > 0) {
        if (bytes[0] != SEND_UNREAD) {
            CHECK(write(fd, bytes, size) == size);
            continue;
        }
        count_up(bytes, UNREAD);
        bytes[UNREAD - 1] = END_OF_UNREAD;
        // On TCP one write a second takes the kernel, so there are two.
        CHECK(write(fd, bytes, UNREAD / 2) == UNREAD / 2 && write(fd, bytes + UNREAD / 2, UNREAD / 2) == UNREAD / 2);
        CHECK(write(sent, "", 1) == 1);
    }
    CHECK(size == 0);
    _exit(0);
}

static int without_delay(int fd) {
    CHECK(fd >= 0 && (is(transport, "unix") || !setsockopt(fd, IPPROTO_TCP, TCP_NODELAY, &(int){1}, sizeof(int))));
    return fd;
}

static struct connection connect_to_a_new_peer(int sent) {
    int family = is(transport, "unix") ? AF_UNIX : AF_INET, listener = socket(family, SOCK_STREAM, 0);
    union {
        struct sockaddr any;
        struct sockaddr_in inet;
    } address = {.inet = {.sin_family = family, .sin_addr = {htonl(INADDR_LOOPBACK)}}};
    // The kernel picks the port, or an abstract name.
    socklen_t size = sizeof address;
    CHECK(!bind(listener, &address.any, family == AF_UNIX ? sizeof(sa_family_t) : size) && !listen(listener, 1));
    CHECK(!getsockname(listener, &address.any, &size));
    pid_t peer = fork();
    CHECK(peer >= 0);
    if (peer == 0) {
        int fd = without_delay(socket(family, SOCK_STREAM, 0));
        CHECK(!close(listener) && !connect(fd, &address.any, size));
        run_peer(fd, sent);
    }
    int fd = without_delay(accept(listener, NULL, NULL));
    close(listener);
    return (struct connection){.fd = fd, .peer = peer};
}

// Reads at most `size` bytes, and sets aside those that the victim wrote. Gives -1 at the end of the stream.
static int receive(struct connection *connection, unsigned char *bytes, int size) {
    int count = read(connection->fd, bytes, size), kept = 0;
    CHECK(count >= 0);
    for (int index = 0; index < count; index++)
        if (bytes[index] == FROM_VICTIM)
            connection->victims_bytes++;
        else
            bytes[kept++] = bytes[index];
    return count ? kept : -1;
}

static void expect(struct connection *connection, const unsigned char *expected, int size) {
    unsigned char bytes[PIECE];
    for (int done = 0, count; done < size; done += count) {
        count = receive(connection, bytes, size - done);
        CHECK(count >= 0 && !memcmp(bytes, expected + done, count));
    }
}

// Makes round trips, and gives whether the last answer came past the kernel.
static bool converse(struct connection *connection) {
    bool bypassed = false;
    for (unsigned char round = 0; round < 8; round++) {
        CHECK(write(connection->fd, &round, 1) == 1);
        CHECK(poll(&(struct pollfd){.fd = connection->fd, .events = POLLIN}, 1, -1) == 1);
        bypassed = queued_in_kernel(connection->fd) == 0;
        expect(connection, &round, 1);
    }
    return bypassed;
}

static struct connection connect_with_unread_bytes(void) {
    int sent[2];
    char byte;
    CHECK(!pipe(sent));
    struct connection connection = connect_to_a_new_peer(sent[1]);
    close(sent[1]);
    // Promotions are paced, so a pause brings the next one nearer.
    for (int attempt = 0; attempt < 200 && !(converse(&connection) && converse(&connection)); attempt++)
        usleep(10 * attempt);
    CHECK(write(connection.fd, &(unsigned char){SEND_UNREAD}, 1) == 1 && read(sent[0], &byte, 1) == 1);
    close(sent[0]);
    promoted_trials += queued_in_kernel(connection.fd) < UNREAD;
    return connection;
}

// Reads what is left of the unread bytes, and gives how many are missing from their start.
static int read_the_rest(struct connection *connection) {
    unsigned char expected[UNREAD], bytes[UNREAD];
    int size = 0;
    while (size == 0 || bytes[size - 1] != END_OF_UNREAD) {
        CHECK(size < UNREAD);
        int count = receive(connection, bytes + size, UNREAD - size);
        CHECK(count >= 0);
        size += count;
    }
    count_up(expected, UNREAD);
    CHECK(!memcmp(bytes, expected + UNREAD - size, size - 1));
    return UNREAD - size;
}

// Both ends must see a clean end of the stream, with no byte before it that is not the victim's.
static void finish(struct connection *connection) {
    unsigned char bytes[PIECE];
    int count;
    CHECK(!shutdown(connection->fd, SHUT_WR));
    while ((count = receive(connection, bytes, PIECE)) >= 0)
        CHECK(count == 0);
    CHECK(reap(connection->peer) == 0 && !close(connection->fd));
}

// The victim

// Shared with the victim.
static struct outcome {
    long result;
    unsigned char bytes[PIECE];
} *outcome;

static void mark(void) {
    unseen_syscall(SYS_kill, unseen_syscall(SYS_getpid, 0, 0, 0, 0, 0), SIGSTOP, 0, 0, 0);
}

static pid_t start_victim(int fd) {
    pid_t victim = fork();
    CHECK(victim >= 0);
    if (victim == 0) {
        bool reads = is(call, "read"), writes = is(call, "write"), closes = is(call, "close");
        memset(outcome->bytes, FROM_VICTIM, PIECE);
        CHECK(!ptrace(PTRACE_TRACEME, 0, NULL, NULL));
        mark();
        outcome->result = reads    ? read(fd, outcome->bytes, PIECE)
                          : writes ? write(fd, outcome->bytes, PIECE)
                          : closes ? close(fd)
                                   : execl(program, program, NULL);
        mark();
        _exit(outcome->result < 0);
    }
    CHECK(WIFSTOPPED(reap(victim)));
    CHECK(!ptrace(PTRACE_SETOPTIONS, victim, NULL, PTRACE_O_EXITKILL | PTRACE_O_TRACEEXEC | PTRACE_O_TRACESYSGOOD));
    return victim;
}

enum stop { STEPPED, AT_SYSTEM_CALL, AT_MARK };

// Whether a victim has got past its exec. Only the first trial asks.
static bool has_new_program;

static enum stop resume(pid_t victim, enum __ptrace_request request) {
    for (long signal = 0;;) {
        CHECK(!ptrace(request, victim, NULL, signal));
        int status = reap(victim);
        CHECK(WIFSTOPPED(status));
        if (status >> 16 == PTRACE_EVENT_EXEC) {
            has_new_program = true;
            signal = 0;
            continue;
        }
        switch (signal = WSTOPSIG(status)) {
        case SIGTRAP:
            return STEPPED;
        case SIGTRAP | 0x80:
            return AT_SYSTEM_CALL;
        case SIGSTOP:
            return AT_MARK;
        }
    }
}

// Runs to the next return from a system call. Gives false if the victim's call ended first.
static bool pass_a_system_call(pid_t victim) {
    for (int stops = 0; stops < 2;) {
        enum stop stop = resume(victim, PTRACE_SYSCALL);
        if (stop == AT_MARK)
            return false;
        stops += stop == AT_SYSTEM_CALL;
    }
    return true;
}

// A point in the call: so many system calls, and then so many instructions.
struct point {
    int calls;
    long steps;
};

// How many instructions were stepped up to the return from each system call.
static long returns[MOST_CALLS];
static int measured_calls;

static void measure(pid_t victim) {
    for (long total = 0;; returns[measured_calls++] = total) {
        CHECK(measured_calls < MOST_CALLS);
        bool has_returned = false;
        for (int steps = 0; steps < MOST_STEPS && !has_returned && !has_new_program; steps++, total++) {
            if (resume(victim, PTRACE_SINGLESTEP) == AT_MARK)
                return;
            // The kernel keeps the number of a system call here, and -1 after any other way in.
            has_returned = ptrace(PTRACE_PEEKUSER, victim, offsetof(struct user, regs.orig_rax), NULL) >= 0;
        }
        if (!has_returned && !pass_a_system_call(victim))
            return;
    }
}

static struct point after_instructions(long count) {
    int calls = 0;
    while (calls < measured_calls && returns[calls] <= count)
        calls++;
    return (struct point){calls, count - (calls ? returns[calls - 1] : 0)};
}

// Gives whether the victim's call ended first, as it may where this run takes a shorter path than the measured one.
static bool advance(pid_t victim, struct point point) {
    for (int done = 0; done < point.calls; done++)
        if (!pass_a_system_call(victim))
            return true;
    for (long done = 0; done < point.steps; done++)
        if (resume(victim, PTRACE_SINGLESTEP) == AT_MARK)
            return true;
    return false;
}

static void let_finish(pid_t victim, bool has_ended) {
    while (!has_ended)
        has_ended = resume(victim, PTRACE_CONT) == AT_MARK;
    CHECK(!ptrace(PTRACE_CONT, victim, NULL, NULL) && reap(victim) == 0);
}

// A stopped reader that continues has either the bytes that were missing, or else the next to arrive.
static void continue_reader(struct connection *connection, pid_t victim, bool has_ended, int missing) {
    unsigned char expected[PIECE];
    count_up(expected, PIECE);
    if (missing == 0) {
        for (int index = 0; index < PIECE; index++)
            expected[index] += PIECE;
        CHECK(write(connection->fd, expected, PIECE) == PIECE);
    }
    let_finish(victim, has_ended);
    CHECK(outcome->result > 0 && !memcmp(outcome->bytes, expected, outcome->result));
    if (missing == 0)
        expect(connection, expected + outcome->result, PIECE - outcome->result);
    else
        CHECK(outcome->result == missing);
}

// Without a point, it measures the call.
static void trial(const struct point *point) {
    if (point)
        fprintf(stderr, "after %d system calls and %ld instructions\n", point->calls, point->steps);
    restart_watchdog();
    trials++;
    struct connection connection = connect_with_unread_bytes();
    pid_t victim = start_victim(connection.fd);
    bool has_ended = point ? advance(victim, *point) : (measure(victim), true);
    if (kills)
        CHECK(!kill(victim, SIGKILL) && WIFSIGNALED(reap(victim)));

    int missing = read_the_rest(&connection);
    CHECK(missing <= (is(call, "read") ? PIECE : 0));
    if (has_ended && is(call, "read"))
        CHECK(missing == outcome->result);
    converse(&connection);
    if (!kills && is(call, "read"))
        continue_reader(&connection, victim, has_ended, missing);
    else if (!kills)
        let_finish(victim, has_ended);
    converse(&connection);
    finish(&connection);

    bool may_have_written = is(call, "write"), must_have_written = may_have_written && (has_ended || !kills);
    CHECK(connection.victims_bytes == PIECE ? may_have_written : connection.victims_bytes == 0 && !must_have_written);
}

int main(int argc, char **argv) {
    if (argc == 1) { // the victim's new program
        mark();
        return 0;
    }
    CHECK(argc == 5);
    program = argv[0], transport = argv[1], call = argv[2], kills = is(argv[3], "kill");
    int spread = atoi(argv[4]);
    outcome = mmap(NULL, sizeof *outcome, PROT_READ | PROT_WRITE, MAP_SHARED | MAP_ANONYMOUS, -1, 0);
    CHECK(outcome != MAP_FAILED);

    trial(NULL);
    long instructions = returns[measured_calls - 1];
    for (int index = 0; index < spread; index++) {
        struct point point = after_instructions(instructions * (2 * index + 1) / (2 * spread));
        trial(&point);
    }
    for (int calls = 1; calls <= measured_calls; calls++)
        trial(&(struct point){calls, 0});
    printf("%d trials, %d promoted\n", trials, promoted_trials);
    return 0;
}
