"""A connection that lies idle among hundreds of sockets while processes start, and is used afterwards."""

import fcntl
import os
import resource
import socket
import termios
import threading
from collections.abc import Callable
from select import EPOLLIN

from harness import (UNREAD, Link, Observations, Peer, Socket, ask, case, digest, echo, events, fork, native, pattern,
                     read, reap, talk, warm_up, watch)
from holders import leave, leave_unread, receive_socket, send_socket

ROUND_TRIPS = 300  # enough for a promotion, and too few for the peer to lose hope of one
DATA = pattern(UNREAD)
kept: list[Socket] = []


def add_sockets(count: int = 400) -> list[Socket]:
    """The process's earlier sockets are old from now on."""
    resource.setrlimit(resource.RLIMIT_NOFILE, (resource.getrlimit(resource.RLIMIT_NOFILE)[1],) * 2)
    kept.extend(sock for _ in range(count // 2) for sock in socket.socketpair())
    return kept[-count:]


def idle(link: Link) -> tuple[Socket, Peer]:
    sock, peer = link.fresh()
    talk(sock, peer)
    add_sockets()
    return sock, peer


def chat(sock: Socket, peer: Peer) -> None:
    with peer.soon(echo, ROUND_TRIPS * 8, delay=0):
        ask(sock, ROUND_TRIPS)


def dismiss(holder: Peer) -> None:
    holder.start(leave)
    reap(holder.pid)


def spawn() -> None:
    reap(os.posix_spawn(native("dynamic"), ["dynamic", "copy", "0", "1", "0"], os.environ))


@case(each={"fork": lambda: reap(fork(lambda: None)), "spawn": spawn,
            "fork_and_exec": lambda: reap(fork(lambda: os.execv("/bin/true", ["true"])))})
def dormant_through(link: Link, start: Callable[[], object]) -> Observations:
    """Children that have come and gone leave an idle connection in an epoll set as it was."""
    sock, peer = link.fresh()
    epoll = watch(sock, EPOLLIN)
    # The first child finds the socket new.
    start()
    add_sockets()
    start()
    start()
    yield "idle", events(epoll, 0)
    warm_up(sock, peer)
    peer.send(b"news")
    yield "ready", (events(epoll), read(sock, 4))


@case(each={"exits": dismiss, "is_killed": Peer.kill})
def dormant_in_a_child_that(link: Link, end: Callable[[Peer], None]) -> Observations:
    """A child reads what its parent left, after the parent has kept the connection busy. Then the parent goes on."""
    sock, peer = idle(link)
    child = Peer.holding(lambda: sock)
    chat(sock, peer)
    leave_unread(peer, DATA)
    yield "the child reads", digest(child.read(UNREAD))
    end(child)
    warm_up(sock, peer)


@case()
def dormant_in_the_parent(link: Link) -> Observations:
    """The parent reads what its child left, after the child has kept the connection busy."""
    sock, peer = idle(link)
    child = Peer.holding(lambda: sock)
    with peer.soon(echo, ROUND_TRIPS * 8, delay=0):
        child.call(ask, ROUND_TRIPS)
    leave_unread(peer, DATA)
    yield "the parent reads", digest(read(sock, UNREAD))
    dismiss(child)
    warm_up(sock, peer)


@case(promoted=False)
def dormant_passed_on_by_a_child(link: Link) -> Observations:
    """The parent reads what a stranger left, to whom a child had sent the socket."""
    near, far = socket.socketpair()
    stranger = Peer.holding(lambda: receive_socket(far))
    sock, peer = idle(link)
    reap(fork(lambda: send_socket(sock, near)))
    with peer.soon(echo, ROUND_TRIPS * 8, delay=0):
        stranger.call(ask, ROUND_TRIPS)
    leave_unread(peer, DATA)
    yield "the parent reads", digest(read(sock, UNREAD))


def clear_by_fcntl(fd: int) -> list[tuple[int, ...]]:
    fcntl.fcntl(fd, fcntl.F_SETFD, 0)
    return []


def clear_by_ioctl(fd: int) -> list[tuple[int, ...]]:
    fcntl.ioctl(fd, termios.FIONCLEX)
    return []


@case(each={"fcntl": clear_by_fcntl, "ioctl": clear_by_ioctl, "the_spawn": lambda fd: [(os.POSIX_SPAWN_DUP2, fd, fd)]})
def dormant_made_inheritable_by(link: Link, clear: Callable[[int], list[tuple[int, ...]]]) -> Observations:
    """A program that inherits the socket reads what its parent left, after the parent has kept the connection busy."""
    (sock, peer), (go, says_go), (output, writes_output) = idle(link), os.pipe(), os.pipe()
    spawn()
    actions = [(os.POSIX_SPAWN_DUP2, go, 0), (os.POSIX_SPAWN_DUP2, writes_output, 1), *clear(sock.fileno())]
    script = f"read line; exec {native('dynamic')} copy {sock.fileno()} 1 {UNREAD}"
    pid = os.posix_spawn("/bin/sh", ["sh", "-c", script], os.environ, file_actions=actions)
    chat(sock, peer)
    leave_unread(peer, DATA)
    os.write(says_go, b"\n")
    yield "it reads", (reap(pid), digest(os.read(output, UNREAD)))
    warm_up(sock, peer)


@case()
def dormant_while_a_thread_wakes_them(link: Link) -> Observations:
    """Each child can use every socket, whichever one another thread was using during the fork."""
    sock, peer = idle(link)
    sockets, done = add_sockets(), threading.Event()

    def use_all() -> None:
        for each in sockets:
            each.setblocking(True)

    def keep_using() -> None:
        while not done.is_set():
            use_all()

    thread = threading.Thread(target=keep_using)
    thread.start()
    yield "statuses", {reap(fork(use_all)) for _ in range(30)}
    done.set()
    thread.join()
    warm_up(sock, peer)


@case(over="unix")
def dormant_sockets_cost_a_fork_no_pages(link: Link) -> Observations:
    """A fork causes no more page faults among thousands of idle sockets than among hundreds."""
    def faults() -> int:
        counts = []
        for _ in range(4):
            before = resource.getrusage(resource.RUSAGE_SELF).ru_minflt
            in_child = os.wait4(fork(lambda: None), 0)[2].ru_minflt
            counts.append(in_child + resource.getrusage(resource.RUSAGE_SELF).ru_minflt - before)
        return min(counts)

    sock, peer = idle(link)
    among_hundreds = faults()
    add_sockets(3000)
    yield "about as many", faults() < among_hundreds + 150
    warm_up(sock, peer)
