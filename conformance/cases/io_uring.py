"""A process that uses io_uring, whose requests pass through no wrapper but syscall()."""

import mmap
import select
from ctypes import addressof, create_string_buffer
from struct import pack, pack_into, unpack_from
from typing import Any

from harness import Link, Observations, Peer, Socket, bits, c, case, digest, events, needs, pattern, talk, warm_up

SYS_SETUP, SYS_ENTER, GET_EVENTS, ENTRIES_OFFSET = 425, 426, 1, 0x10000000
POLL_ADD, SEND, RECV, EPOLL_CTL = 6, 26, 27, 29
EPOLL_CTL_ADD = 1


class Ring:
    """An io_uring with room for one request."""

    def __init__(self) -> None:
        parameters = create_string_buffer(120)
        fd = c("syscall", SYS_SETUP, 1, parameters)
        needs("io_uring", isinstance(fd, int))
        self.fd, self.count = int(fd), 0
        self.submitted_at, self.reaped_at, self.completions_at = (
            unpack_from("I", parameters, field)[0] for field in (44, 80, 100))  # sq_off.tail, cq_off.head and .cqes
        self.queues, self.entry = mmap.mmap(self.fd, mmap.PAGESIZE), mmap.mmap(self.fd, 64, offset=ENTRIES_OFFSET)

    def call(self, operation: int, fd: int, buffer: Any = None, size: int = 0, flags: int = 0, offset: int = 0) -> int:
        """Submit one request and wait for its result."""
        self.entry[:] = pack("BxxxiQQII32x", operation, fd, offset, addressof(buffer) if buffer else 0, size, flags)
        slot, self.count = self.count % 2, self.count + 1
        pack_into("I", self.queues, self.submitted_at, self.count)
        if (outcome := c("syscall", SYS_ENTER, self.fd, 1, 1, GET_EVENTS, None, 0)) != 1:
            raise AssertionError(f"io_uring_enter gave {outcome}")
        result: int = unpack_from("8xi", self.queues, self.completions_at + 16 * slot)[0]
        pack_into("I", self.queues, self.reaped_at, self.count)
        return result

    def read(self, sock: Socket, size: int) -> bytes:
        buffer, taken = create_string_buffer(size), b""
        while len(taken) < size and (count := self.call(RECV, sock.fileno(), buffer, size - len(taken))) > 0:
            taken += buffer.raw[:count]
        return taken


def converse(ring: Ring, sock: Socket, peer: Peer, unread: bytes) -> Observations:
    yield "unread", digest(ring.read(sock, len(unread)))
    sock.sendall(b"<")
    yield "send", ring.call(SEND, sock.fileno(), create_string_buffer(b"ring"), 4)
    sock.sendall(b">")
    yield "peer reads", peer.read(6)
    with peer.soon(Socket.sendall, b"polled"):
        yield "poll", bits(ring.call(POLL_ADD, sock.fileno(), flags=select.POLLIN))
    yield "by turns", (ring.read(sock, 2), sock.recv(2), ring.read(sock, 2))
    with peer.soon(Socket.sendall, pattern(3000)):
        yield "woken", digest(ring.read(sock, 3000))
    yield "talks", talk(sock, peer)


@case(also_unread=True)
def io_uring_after_promotion(link: Link, unread: bytes) -> Observations:
    """A ring made once the connection is busy sends, receives and polls in order with ordinary calls."""
    sock, peer = link.busy()
    peer.send(unread)
    yield from converse(Ring(), sock, peer, unread)


@case(promoted=False, also_unread=True)
def io_uring_before_promotion(link: Link, unread: bytes) -> Observations:
    """A ring made before the connection got busy sends, receives and polls in order with ordinary calls."""
    sock, peer = link.fresh()
    ring = Ring()
    warm_up(sock, peer)
    peer.send(unread)
    yield from converse(ring, sock, peer, unread)


@case(promoted=False)
def io_uring_registers_with_epoll(link: Link) -> Observations:
    """A socket added to an epoll set through the ring, as libuv does it, wakes epoll_wait once it is busy."""
    sock, peer = link.fresh()
    ring, epoll, event = Ring(), select.epoll(), create_string_buffer(pack("I", select.EPOLLIN), 16)
    yield "added", ring.call(EPOLL_CTL, epoll.fileno(), event, EPOLL_CTL_ADD, offset=sock.fileno())
    warm_up(sock, peer)
    with peer.soon(Socket.sendall, b"x"):
        yield "woken", (events(epoll), sock.recv(10))
