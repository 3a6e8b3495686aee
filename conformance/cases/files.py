"""Where sockets meet files: stdio streams, asynchronous I/O, and odd sources for sendfile."""

import os
from ctypes import addressof, c_void_p, create_string_buffer
from socket import SHUT_WR
from struct import pack

from harness import OVERFLOW, Link, Observations, Socket, attempt, c, case, digest, libc, pattern, read, talk, widen
from last_proof import before_ending


@case(also_unread=True)
def dup2_under_a_stream(link: Link, unread: bytes) -> Observations:
    """A stdio stream whose descriptor is replaced by the socket uses the socket, in order with direct calls."""
    sock, peer = link.busy()
    libc.fopen.restype = c_void_p
    reader, writer = (c_void_p(libc.fopen(os.devnull.encode(), mode)) for mode in (b"r", b"w"))
    peer.send(unread)
    for stream in (reader, writer):
        os.dup2(sock.fileno(), int(c("fileno", stream)))
    sock.sendall(b"direct, ")
    yield "fputs", (c("fputs", b"stream", writer), c("fflush", writer), peer.read(14))
    peer.send(b"!")
    buffer = create_string_buffer(len(unread) + 1)
    yield "fread", (c("fread", buffer, 1, len(buffer), reader), digest(buffer.raw))


@case(also_unread=True)
def asynchronous_io(link: Link, unread: bytes) -> Observations:
    """aio_read and aio_write use the stream in order with direct calls."""
    sock, peer = link.busy()

    def complete(function: str, data: bytes) -> object:
        buffer = create_string_buffer(data, len(data))
        request = create_string_buffer(pack("iiiPN12xi", sock.fileno(), 0, 0, addressof(buffer), len(data), 1), 168)
        c(function, request)
        c("aio_suspend", pack("P", addressof(request)), 1, None)
        return c("aio_return", request), buffer.raw

    peer.send(unread + b"!")
    sock.sendall(b"direct, ")
    yield "read", complete("aio_read", b"?")
    yield "write", (complete("aio_write", b"aio"), peer.read(11))
    yield "the rest", digest(read(sock, len(unread)))


@case()
def send_file_edges(link: Link) -> Observations:
    """sendfile stops at the end of its file, and refuses what the kernel refuses."""
    sock, peer = link.busy()
    fd, file, (reader, writer) = sock.fileno(), link.file(b"0123456789"), os.pipe()
    os.write(writer, b"piped")
    yield "past the end", [os.sendfile(fd, file, offset, 100) for offset in (5, 10, 50)]
    yield "nothing", os.sendfile(fd, file, 0, 0)
    sources = {"write-only": os.open(link.path(), os.O_WRONLY | os.O_CREAT), "folder": os.open("/", os.O_RDONLY),
               "pipe": reader, "closed": 99, "zeros": os.open("/dev/zero", os.O_RDONLY),
               "generated": os.open("/proc/self/status", os.O_RDONLY)}
    for name, source in sources.items():
        yield name, [attempt(os.sendfile, fd, source, offset, 5) for offset in (None, 0)]
    yield "negative", attempt(os.sendfile, fd, file, -1, 5)
    before_ending(sock, peer)
    sock.close()
    yield "peer reads", peer.read()


@case()
def send_file_overflow(link: Link) -> Observations:
    """One sendfile of more than a ring holds is taken whole while nobody reads, and moves the file's position."""
    sock, peer = link.busy()
    widen(sock)
    file = link.file(pattern(OVERFLOW))
    yield "sent", (os.sendfile(sock.fileno(), file, None, 2 * OVERFLOW), os.lseek(file, 0, os.SEEK_CUR))
    yield "peer reads", digest(peer.read(OVERFLOW))
    yield "talks", talk(sock, peer)


@case()
def splice_between_sockets(link: Link) -> Observations:
    """A proxy moves a long stream from one busy socket to another through a pipe, up to its end."""
    (source, sender), (sink, receiver), (reader, writer) = link.busy(), link.busy(), os.pipe()
    left = 4 * OVERFLOW
    receiver.start(read, left)
    with sender.soon(Socket.sendall, pattern(left), delay=0):
        while left and (count := os.splice(source.fileno(), writer, 1 << 16)):
            left -= count
            while count:
                count -= os.splice(reader, sink.fileno(), count)
    yield "received", digest(receiver.result())
    before_ending(source, sender)
    with sender.soon(Socket.shutdown, SHUT_WR):
        yield "end", os.splice(source.fileno(), writer, 1 << 16)


@case()
def splice_by_habit(link: Link) -> Observations:
    """A proxy splices hundreds of small messages in a row, some of which have piled up."""
    (sock, peer), (reader, writer), received = link.busy(), os.pipe(), b""
    for number in range(100):
        peer.send(pattern(30, str(number)))
        received += b"".join(os.read(reader, os.splice(sock.fileno(), writer, 10)) for _ in range(3))
    yield "received", digest(received)
