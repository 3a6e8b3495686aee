"""Calls that the kernel answers at once, and that must neither wait nor fail."""

import os
import signal
from ctypes import addressof, create_string_buffer
from select import EPOLLIN, POLLIN
from socket import MSG_DONTWAIT, MSG_PEEK, SO_RCVTIMEO, SO_SNDTIMEO, SOL_SOCKET
from struct import pack

from harness import (TIMEOUT, Link, Observations, Peer, Socket, accept, attempt, c, case, dial, fill, ready, talk,
                     until_asleep, watch)
from last_proof import before_ending

PASSED, NO_LIMIT = pack("ll", -1, 0), pack("ll", 0, 0)


@case()
def negative_receive_timeout(link: Link) -> Observations:
    """A negative SO_RCVTIMEO makes a receive fail at once, until it is set again."""
    sock, peer = link.busy()
    sock.setsockopt(SOL_SOCKET, SO_RCVTIMEO, PASSED)
    yield "empty", attempt(sock.recv, 1)
    sock.setsockopt(SOL_SOCKET, SO_SNDTIMEO, NO_LIMIT)
    peer.send(b"x")
    yield "with a byte", [attempt(sock.recv, 1) for _ in range(2)]
    sock.setsockopt(SOL_SOCKET, SO_RCVTIMEO, NO_LIMIT)
    with peer.soon(Socket.sendall, b"y"):
        yield "without the time-out", sock.recv(1)


@case()
def negative_send_timeout(link: Link) -> Observations:
    """A negative SO_SNDTIMEO makes a send on a full connection fail at once."""
    sock, peer = link.busy()
    sock.setsockopt(SOL_SOCKET, SO_SNDTIMEO, PASSED)
    size = len(fill(sock))
    yield "full", attempt(sock.sendall, bytes(1 << 26))
    sock.setsockopt(SOL_SOCKET, SO_SNDTIMEO, NO_LIMIT)
    yield "read", len(peer.read(size)) == size


@case(over="tcp", promoted=False, each={"before": True, "after": False})
def negative_timeout_inherited_from(link: Link, before: bool) -> Observations:
    """A socket has the negative SO_RCVTIMEO that its listener was given before or after it listened."""
    listener = Socket()
    for step in (lambda: listener.setsockopt(SOL_SOCKET, SO_RCVTIMEO, PASSED), listener.listen)[::1 if before else -1]:
        step()
    far = dial(listener.family, ("127.0.0.1", listener.getsockname()[1]))
    near = accept(listener)
    for _ in range(500):
        far.send(b"x")
        near.send(near.recv(1))
        far.recv(1)
    yield "empty", attempt(near.recv, 1)


@case()
def null_buffer(link: Link) -> Observations:
    """A read into a null buffer fails once there are bytes, and leaves them."""
    sock, peer = link.busy()
    fd, first = sock.fileno(), create_string_buffer(2)
    yield "empty", c("recv", fd, None, 10, int(MSG_DONTWAIT))
    with peer.soon(Socket.sendall, b"kept"):
        yield "woken", c("read", fd, None, 10)
    yield "calls", [c("recv", fd, None, 10, flags) for flags in (0, int(MSG_PEEK), int(MSG_DONTWAIT))]
    yield "vectors", c("readv", fd, pack("PNPN", addressof(first), 2, 0, 10), 2)
    yield "write", c("write", fd, None, 10)
    yield "bytes", sock.recv(10)
    yield "talks", talk(sock, peer)


@case()
def null_event_list(link: Link) -> Observations:
    """epoll_wait with a null list fails once there is an event."""
    sock, peer = link.busy()
    epoll = watch(sock, EPOLLIN)
    epoll.poll(0)
    peer.send(b"x")
    yield "wait", c("epoll_wait", epoll.fileno(), None, 1, int(TIMEOUT * 1000))


def look_and_leave(sock: Socket, close: bool) -> None:
    ready(sock, POLLIN, TIMEOUT)
    sock.recv(10, MSG_PEEK)
    sock.close() if close else os._exit(0)


def give_way_to(peer: Peer) -> None:
    """Share one CPU with the peer, which then runs as soon as it is woken."""
    for pid in (0, peer.pid):
        os.sched_setaffinity(pid, [min(os.sched_getaffinity(0))])
    os.sched_setscheduler(0, os.SCHED_IDLE, os.sched_param(0))


@case(each={"close": True, "exit": False})
def send_that_makes_the_peer(link: Link, close: bool) -> Observations:
    """A send succeeds, with no SIGPIPE, although the peer that it wakes leaves the bytes unread before it returns."""
    sock, peer = link.busy()
    before_ending(sock, peer)
    signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGPIPE])
    peer.start(look_and_leave, close)
    until_asleep(peer.pid)
    give_way_to(peer)
    yield "send", (attempt(sock.send, b"abc"), signal.sigpending())
    yield "then", attempt(sock.recv, 10)
