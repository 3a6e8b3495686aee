/* File streams: bytes in order, the caller's descriptor, and errors. */

#include <fcntl.h>
#include <sys/socket.h>
#include <sys/wait.h>

#include "check.h"

enum { LENGTH = (9 << 20) + 17 };

static void round_trip(size_t client, void *arg) {
    (void)client, (void)arg;
    unsigned char *all = malloc(LENGTH);
    for (size_t i = 0; i < LENGTH; i++)
        all[i] = (unsigned char)(i % 251 + i / 251);
    FILE *scratch = tmpfile();
    int fd = fileno(scratch);

    tollfree_writer *writer = tollfree_writer_new(fd);
    CHECK(tollfree_writer_write(writer, all, 5) == 5);
    OK(tollfree_writer_flush(writer));
    CHECK(lseek(fd, 0, SEEK_CUR) == 5);
    CHECK(tollfree_writer_write(writer, NULL, 0) == 0);
    CHECK(tollfree_writer_write(writer, all + 5, LENGTH - 5) == LENGTH - 5);
    OK(tollfree_writer_finish(writer));

    CHECK(lseek(fd, 3, SEEK_SET) == 3);
    tollfree_reader *reader = tollfree_reader_new(fd);
    OK(fclose(scratch));
    const void *bytes;
    ssize_t at = 3, length;
    for (; (length = tollfree_reader_next(reader, &bytes)) > 0; at += length)
        CHECK(at + length <= LENGTH && memcmp(bytes, all + at, length) == 0);
    CHECK(length == 0 && at == LENGTH);
    FAILS(tollfree_reader_next(reader, NULL), EINVAL, "bytes is null");
    OK(tollfree_reader_free(reader));
    free(all);
}

static int is_locked(int fd) {
    int status;
    if (fork() == 0)
        _exit(lockf(fd, F_TEST, 0) != 0);
    return wait(&status) > 0 && WEXITSTATUS(status);
}

static void streams_keep_record_locks(void) {
    int fd = fileno(tmpfile());
    OK(lockf(fd, F_LOCK, 0));
    for (int i = 0; i < 100; i++) {
        OK(tollfree_reader_free(tollfree_reader_new(fd)));
        OK(tollfree_writer_finish(tollfree_writer_new(fd)));
    }
    CHECK(is_locked(fd));
    /* The streams have all used one duplicate. */
    CHECK(open("/dev/null", O_RDONLY) <= fd + 10);
}

int main(void) {
    streams_keep_record_locks();
    round_trip(0, NULL);
    on_fiber(round_trip);

    tollfree_writer *full = tollfree_writer_new(open("/dev/full", O_WRONLY));
    FAILS(tollfree_writer_write(full, NULL, 1), EINVAL, "bytes is null");
    CHECK(tollfree_writer_write(full, "x", 1) == 1);
    FAILS(tollfree_writer_finish(full), ENOSPC, "No space");

    GIVES_NULL(tollfree_writer_new(socket(AF_UNIX, SOCK_STREAM, 0)), EINVAL, "is a socket");
}
