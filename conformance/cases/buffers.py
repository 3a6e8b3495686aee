"""What the kernel's buffers decide: how much is in flight, when there is room, and which bytes are held back."""

import socket
import struct
import time
from collections.abc import Callable
from ctypes import addressof, byref, c_int, create_string_buffer
from select import EPOLLET, EPOLLOUT, POLLIN, POLLOUT
from socket import IPPROTO_TCP, SO_RCVBUF, SO_SNDBUF, SOL_SOCKET, TCP_CORK

from harness import (PAUSE, ROUND_TRIPS, TIMEOUT, Link, Observations, Peer, Socket, accept, c, case, dial, digest, echo,
                     escape, events, fill, pattern, queued, read, ready, warm_up, watch)

SO_ATTACH_FILTER, SO_DETACH_FILTER, TCP_ZEROCOPY_RECEIVE = 26, 27, 35
WHEN = {"before": True, "after": False}  # promotion


def warmed_up(link: Link, early: bool, prepare: Callable[[Socket], object]) -> tuple[Socket, Peer]:
    sock, peer = link.fresh()
    if early:
        prepare(sock)
    warm_up(sock, peer)
    if not early:
        prepare(sock)
    return sock, peer


def limit_receiving(sock: Socket) -> None:
    """On TCP the receiver's buffer counts too, and would otherwise grow by itself."""
    sock.setsockopt(SOL_SOCKET, SO_RCVBUF, 1 << 16)


def kernel_capacity(link: Link, limit: Callable[[Socket], object]) -> int:
    listener = link.listen()
    with dial(listener.family, listener.getsockname()) as far, accept(listener) as near:
        escape(near)
        limit(near)
        limit_receiving(far)
        return len(fill(near))


@case(each={"before": (True, 1 << 14), "after": (False, 1 << 14), "after_and_larger": (False, 1 << 16)})
def send_buffer_set(link: Link, variant: tuple[bool, int]) -> Observations:
    """SO_SNDBUF lets about as much be in flight as on a connection in the kernel, and reading makes room again."""
    early, size = variant

    def limit(sock: Socket) -> None:
        sock.setsockopt(SOL_SOCKET, SO_SNDBUF, size)

    sock, peer = warmed_up(link, early, limit)
    peer.call(limit_receiving)
    expected, sent = kernel_capacity(link, limit), fill(sock)
    yield "in flight", "as in the kernel" if 0.4 <= len(sent) / expected <= 2.5 else f"{len(sent)} for {expected}"
    yield "full", ready(sock, POLLOUT)
    with peer.soon(is_next, sent):
        yield "woken", ready(sock, POLLOUT, 4 * TIMEOUT)
    yield "room", sock.send(b"more", socket.MSG_DONTWAIT)
    yield "peer reads", peer.read(4)
    warm_up(sock, peer)


def is_next(sock: Socket, expected: bytes) -> None:
    assert read(sock, len(expected)) == expected


@case(over="unix")
def writable_edge_when_the_peer_reads(link: Link) -> Observations:
    """A Unix socket that stays writable gets a new EPOLLOUT edge whenever its peer has read a write, and only then."""
    sock, peer = link.busy()
    epoll = watch(sock, EPOLLOUT | EPOLLET)
    yield "at first", (events(epoll), events(epoll, 0))
    for _ in range(3):
        sock.sendall(b"hello")
        yield "unread", events(epoll, 0)
        peer.read(5)
        yield "read", (events(epoll), events(epoll, 0))
    sock.sendall(b"hello")
    with peer.soon(read, 5, delay=2 * PAUSE):
        yield "read during the wait", events(epoll, 4 * TIMEOUT)


def cork(sock: Socket, on: bool) -> None:
    sock.setsockopt(IPPROTO_TCP, TCP_CORK, on)


@case(over="tcp", each=WHEN, promoted=False)
def cork_set(link: Link, early: bool) -> Observations:
    """TCP_CORK holds a short write back until it is cleared, or until the kernel's 200 ms have passed."""
    sock, peer = link.fresh() if early else link.busy()
    cork(sock, True)
    if early:
        with peer.soon(echo, ROUND_TRIPS, delay=0):
            for _ in range(ROUND_TRIPS):
                sock.sendall(b"x")
                cork(sock, False)
                cork(sock, True)
                read(sock, 1)
    start = time.monotonic()
    sock.sendall(b"head ")
    sock.sendall(b"body")
    yield "arrived too soon", peer.call(queued) > 0 and time.monotonic() - start < 0.15
    cork(sock, False)
    yield "let go", peer.read(9)
    cork(sock, True)
    sock.sendall(b"left corked")
    yield "in the end", peer.read(11)
    cork(sock, False)


def drop_long_packets(sock: Socket) -> None:
    load_length, jump_if_greater, give = 0x80, 0x25, 0x06
    rules = [(load_length, 0, 0, 0), (jump_if_greater, 0, 1, 500), (give, 0, 0, 0), (give, 0, 0, 0xFFFFFFFF)]
    code = create_string_buffer(b"".join(struct.pack("HBBI", *rule) for rule in rules))
    sock.setsockopt(SOL_SOCKET, SO_ATTACH_FILTER, struct.pack("HP", len(rules), addressof(code)))


def filtered(sock: Socket, peer: Peer) -> Observations:
    peer.send(b"short")
    yield "passes", read(sock, 5)
    peer.send(pattern(1000))
    yield "dropped", ready(sock, POLLIN, PAUSE)
    sock.setsockopt(SOL_SOCKET, SO_DETACH_FILTER, 0)
    yield "sent again", digest(read(sock, 1000))


@case(over="tcp", each=WHEN, promoted=False)
def filter_attached(link: Link, early: bool) -> Observations:
    """A socket filter stops the packets that it rejects, and their bytes arrive once it is detached."""
    yield from filtered(*warmed_up(link, early, drop_long_packets))


@case(over="tcp", promoted=False)
def filter_attached_to_the_listener(link: Link) -> Observations:
    """The same for a filter that the socket has inherited."""
    listener = link.listen()
    drop_long_packets(listener)
    peer = Peer.holding(lambda: dial(listener.family, listener.getsockname()))
    sock = accept(listener)
    warm_up(sock, peer)
    yield from filtered(sock, peer)


def receive_by_option(sock: Socket) -> object:
    """TCP_ZEROCOPY_RECEIVE with no mapping, so that short runs of bytes land in its copy buffer."""
    layout, buffer = struct.Struct("QIIIiQiI"), create_string_buffer(4096)
    request = create_string_buffer(layout.pack(0, 0, 0, 0, 0, addressof(buffer), len(buffer), 0), layout.size)
    result = c("getsockopt", sock.fileno(), IPPROTO_TCP, TCP_ZEROCOPY_RECEIVE, request, byref(c_int(layout.size)))
    return result, buffer.raw[:max(0, layout.unpack(request.raw)[6])]


@case(over="tcp", each=WHEN, promoted=False)
def zero_copy_receive_first_used(link: Link, early: bool) -> Observations:
    """TCP_ZEROCOPY_RECEIVE takes the waiting bytes, in order with ordinary reads."""
    sock, peer = link.fresh()
    if early:
        peer.send(b"early")
        ready(sock, POLLIN, TIMEOUT)
        yield "before the warm-up", receive_by_option(sock)
    warm_up(sock, peer)
    for _ in range(2):
        peer.send(b"one, ")
        peer.send(b"two")
        # The option may have brought a relay, which passes each write on in its own time.
        while queued(sock) < len(b"one, two"):
            time.sleep(PAUSE / 10)
        yield "read", read(sock, 2)
        yield "by the option", receive_by_option(sock)
        yield "left", queued(sock)
