"""Handing over a socket with unread bytes when its peer is in no position to help."""

import os
import socket
from collections.abc import Callable
from ctypes import create_string_buffer
from functools import partial

from harness import (OVERFLOW, UNREAD, Link, Observations, Peer, Socket, c, case, digest, native, open_stream, pattern,
                     read, reap, talk, until_asleep, widen)
from last_proof import before_ending

# A taker has some new holder read that many bytes, or up to the end of the stream, and gives what it read.
Taker = Callable[[Socket, int], bytes]


def program(name: str, link: Link) -> Taker:
    def take(sock: Socket, size: int) -> bytes:
        file = link.file()
        actions = [(os.POSIX_SPAWN_DUP2, sock.fileno(), 0), (os.POSIX_SPAWN_DUP2, file, 1)]
        if status := reap(os.posix_spawn(native(name), [name, "copy", "0", "1", str(size)], os.environ,
                                         file_actions=actions)):
            raise AssertionError(f"the program ended with {status}")
        return os.pread(file, size, 0)

    return take


def stdio(_link: Link) -> Taker:
    def take(sock: Socket, size: int) -> bytes:
        stream, buffer = open_stream(sock), create_string_buffer(size)
        count = int(c("fread", buffer, 1, size, stream))
        return buffer.raw[:count]

    return take


def rights(_link: Link) -> Taker:
    here, there = socket.socketpair()
    receiver = Peer.holding(lambda: there)

    def take(sock: Socket, size: int) -> bytes:
        socket.send_fds(here, [b"x"], [sock.fileno()])
        return bytes(receiver.call(receive_and_read, size))

    return take


def receive_and_read(channel: Socket, size: int) -> bytes:
    with Socket(fileno=socket.recv_fds(channel, 1, 1)[1][0]) as sock:
        return read(sock, size)


WAYS: dict[str, Callable[[Link], Taker]] = {
    **{name: partial(program, name) for name in ("dynamic", "entered", "static")}, "stdio": stdio, "rights": rights}
Way = tuple[Callable[[Link], Taker], int]
SMALL: dict[str, Way] = {name: (way, UNREAD) for name, way in WAYS.items()}
ANY_SIZE = SMALL | {f"{name}_overflow": (way, OVERFLOW) for name, way in WAYS.items()}


def pending(link: Link, way: Way) -> tuple[Socket, Peer, Callable[..., str]]:
    """A busy connection with unread bytes, and a function that has them taken, with `beyond` more if there are."""
    prepare, size = way
    take = prepare(link)  # first, so that no process it starts inherits the socket
    sock, peer = link.busy()
    peer.call(widen)
    peer.send(pattern(size))
    return sock, peer, lambda beyond=0: digest(take(sock, size + beyond))


@case(each=ANY_SIZE)
def idle_peer_to(link: Link, way: Way) -> Observations:
    """The new holder gets the unread bytes though the peer makes no further call on the socket."""
    sock, peer, take = pending(link, way)
    yield "taken", take()
    yield "talks", talk(sock, peer)


@case(each=SMALL)
def blocked_peer_to(link: Link, way: Way) -> Observations:
    """The new holder gets the unread bytes while the peer sleeps in recv, which then gets only what is sent."""
    sock, peer, take = pending(link, way)
    peer.start(Socket.recv, 100)
    until_asleep(peer.pid)
    yield "taken", take()
    sock.sendall(b"reply")
    yield "peer gets", peer.result()
    yield "talks", talk(sock, peer)


def after(end: Callable[[Peer], None], link: Link, way: Way) -> Observations:
    sock, peer, take = pending(link, way)
    before_ending(sock, peer)
    end(peer)
    yield "taken", take(beyond=1)
    yield "end", sock.recv(1)


@case(each=SMALL)
def closed_peer_to(link: Link, way: Way) -> Observations:
    """The new holder gets the unread bytes of a peer that has closed, then the end of the stream."""
    yield from after(Peer.close, link, way)


@case(each=ANY_SIZE)
def killed_peer_to(link: Link, way: Way) -> Observations:
    """The new holder gets the unread bytes of a peer that was killed, then the end of the stream."""
    yield from after(Peer.kill, link, way)
