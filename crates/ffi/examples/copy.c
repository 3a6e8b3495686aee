/* copy FROM TO: copies a file to a new one, at the speed of their devices. */

#include <fcntl.h>
#include <stdio.h>
#include <stdlib.h>

#include <tollfree.h>

static void check(int ok) {
    if (!ok) {
        fprintf(stderr, "copy: %s\n", tollfree_error());
        exit(1);
    }
}

static int open_or_exit(const char *path, int flags) {
    int fd = open(path, flags, 0666);
    if (fd < 0) {
        perror(path);
        exit(1);
    }
    return fd;
}

int main(int count, char **words) {
    if (count != 3) {
        fputs("usage: copy FROM TO\n", stderr);
        return 2;
    }
    tollfree_reader *from = tollfree_reader_new(open_or_exit(words[1], O_RDONLY));
    check(from != NULL);
    tollfree_writer *to = tollfree_writer_new(open_or_exit(words[2], O_WRONLY | O_CREAT | O_EXCL));
    check(to != NULL);
    const void *bytes;
    ssize_t length;
    while ((length = tollfree_reader_next(from, &bytes)) > 0 && tollfree_writer_write(to, bytes, length) == length)
        continue;
    check(length >= 0);
    /* This also reports a write that fell short. */
    check(tollfree_writer_finish(to) == 0);
    tollfree_reader_free(from);
}
