"""Epoll sets and their sockets with more than one name, waiter or set."""

import os
import select
from select import EPOLLET, EPOLLIN, EPOLLONESHOT, EPOLLOUT

from harness import (PATIENCE, PAUSE, Link, Observations, Socket, Task, attempt, case, events, fork, ready, reap, say,
                     talk, until_asleep, watch)
from last_proof import before_ending


@case()
def epoll_in_a_child(link: Link) -> Observations:
    """A forked child is woken through the set that it inherited, and its changes reach the parent."""
    sock, peer = link.busy()
    epoll = watch(sock, EPOLLIN)

    def child() -> None:
        say(f"child woken: {events(epoll)}, {sock.recv(1)!r}")
        epoll.modify(sock, EPOLLIN | EPOLLOUT)

    pid = fork(child)
    until_asleep(pid)
    peer.send(b"ab")
    yield "child", reap(pid)
    yield "parent", (events(epoll), sock.recv(10), events(epoll))
    yield "talks", talk(sock, peer)


@case()
def epoll_duplicated(link: Link) -> Observations:
    """A copy of an epoll descriptor is the same set, also once the original is closed."""
    sock, peer = link.busy()
    original = watch(sock, EPOLLOUT)
    copy = select.epoll.fromfd(os.dup(original.fileno()))
    yield "known to the copy", (events(copy), attempt(copy.register, sock, EPOLLIN))
    copy.modify(sock, EPOLLIN)
    yield "changed for both", events(original, 0)
    original.close()
    yield "a new set under the old number", attempt(select.epoll().unregister, sock)
    with peer.soon(Socket.sendall, b"x"):
        yield "woken", events(copy)


@case()
def epoll_outlives_the_number(link: Link) -> Observations:
    """A registration lasts until the last copy of its socket is closed, and no longer."""
    sock, peer = link.busy()
    epoll, copy = watch(sock, EPOLLIN), sock.dup()
    sock.close()
    with peer.soon(Socket.sendall, b"x"):
        yield "one copy left", events(epoll)
    before_ending(copy, peer)
    copy.close()
    yield "none left", events(epoll, PAUSE)


@case()
def epoll_level_wakes_all(link: Link) -> Observations:
    """Every thread asleep on a set hears of a level-triggered event that nobody clears."""
    sock, peer = link.busy()
    epoll = watch(sock, EPOLLIN)
    waiters = [Task(events, epoll).blocked() for _ in range(3)]
    peer.send(b"x")
    yield "woken", [waiter.result() for waiter in waiters]


@case(each={"edge": EPOLLET, "one_shot": EPOLLONESHOT})
def epoll_wakes_one(link: Link, mode: int) -> Observations:
    """Of several threads asleep on a set, exactly one gets an edge-triggered or one-shot event."""
    sock, peer = link.busy()
    epoll, (heard_out, heard_in), (stop_out, stop_in) = watch(sock, EPOLLIN | mode), os.pipe(), os.pipe()
    epoll.register(stop_out, EPOLLIN)

    def wait() -> bool:
        found = [fd for fd, _ in epoll.poll(2 * PATIENCE)]
        os.write(heard_in, b"x")
        return sock.fileno() in found

    waiters = [Task(wait).blocked() for _ in range(3)]
    peer.send(b"x")
    yield "heard", ready(heard_out, select.POLLIN, PATIENCE)
    os.write(stop_in, b"x")
    yield "got the socket", sorted(waiter.result() for waiter in waiters)


@case()
def epoll_two_sets(link: Link) -> Observations:
    """One socket in two sets wakes a sleeper in each, and each set keeps its own mode."""
    sock, peer = link.busy()
    level, edge = watch(sock, EPOLLIN), watch(sock, EPOLLIN | EPOLLET)
    waiters = [Task(events, epoll).blocked() for epoll in (level, edge)]
    peer.send(b"a")
    yield "woken", [waiter.result() for waiter in waiters]
    yield "again", (events(level, 0), events(edge, 0))
    level.unregister(sock)
    with peer.soon(Socket.sendall, b"b"):
        yield "left in one", (events(edge), events(level, 0))
