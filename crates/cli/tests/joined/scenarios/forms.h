/* Every way to read or write a connected socket, behind one signature. Vectors have an empty part in the middle. */
#pragma once

#include "stage.h"

#define PARTS(data, size) ((struct iovec[]){{data, 2}, {NULL, 0}, {(char *)data + 2, size - 2}})
#define MESSAGE(data, size) ((struct msghdr){.msg_iov = PARTS(data, size), .msg_iovlen = 3})
#define FORM(name, call)                                                                                               \
    static ssize_t by_##name(int fd, void *data, size_t size)                                                          \
    {                                                                                                                  \
        struct mmsghdr one __attribute__((unused)) = {MESSAGE(data, size), 0};                                         \
        return call;                                                                                                   \
    }

/* What _FORTIFY_SOURCE turns reads into. */
ssize_t __read_chk(int, void *, size_t, size_t);
ssize_t __recv_chk(int, void *, size_t, size_t, int);

FORM(read, read(fd, data, size))
FORM(read_chk, __read_chk(fd, data, size, size))
FORM(readv, readv(fd, PARTS(data, size), 3))
FORM(recv, recv(fd, data, size, 0))
FORM(recv_chk, __recv_chk(fd, data, size, size, 0))
FORM(recvfrom, recvfrom(fd, data, size, 0, NULL, NULL))
FORM(recvmsg, recvmsg(fd, &one.msg_hdr, 0))
FORM(recvmmsg, recvmmsg(fd, &one, 1, 0, NULL) == 1 ? (ssize_t)one.msg_len : -1)
FORM(write, write(fd, data, size))
FORM(writev, writev(fd, PARTS(data, size), 3))
FORM(send, send(fd, data, size, 0))
FORM(sendto, sendto(fd, data, size, 0, NULL, 0))
FORM(sendmsg, sendmsg(fd, &one.msg_hdr, 0))
FORM(sendmmsg, sendmmsg(fd, &one, 1, 0) == 1 ? (ssize_t)one.msg_len : -1)

struct form {
    const char *name;
    ssize_t (*call)(int fd, void *data, size_t size);
};

#define NAMED(name) {#name, by_##name}
static const struct form reads[] __attribute__((unused)) = {
    NAMED(read),     NAMED(read_chk), NAMED(readv),   NAMED(recv),
    NAMED(recv_chk), NAMED(recvfrom), NAMED(recvmsg), NAMED(recvmmsg),
};
static const struct form writes[] __attribute__((unused)) = {
    NAMED(write), NAMED(writev), NAMED(send), NAMED(sendto), NAMED(sendmsg), NAMED(sendmmsg),
};

/* Loops over a list, and notes each entry's name. */
#define EACH(entry, list)                                                                                              \
    for (__auto_type entry = &list[0]; entry < list + COUNT(list) && (note("by %s", entry->name), true); entry++)
