"""What event loops rely on: one-shot registrations, short result lists, reused numbers and their own wake-ups."""

import os
import select
from collections.abc import Callable
from ctypes import create_string_buffer
from select import EPOLLET, EPOLLEXCLUSIVE, EPOLLIN, EPOLLONESHOT, EPOLLOUT, EPOLLRDHUP, POLLIN
from socket import SHUT_RDWR, SHUT_WR

from harness import (TIMEOUT, PAUSE, Link, Observations, Peer, Socket, Task, attempt, c, case, echo, escape, events,
                     fork, library, ready, reap, talk, warm_up, watch)
from last_proof import before_ending

UPSETS: dict[str, Callable[[Socket, Peer], object]] = {
    "handing_over": lambda sock, _: escape(sock),
    "peer_handing_over": lambda _, peer: peer.call(escape),
    "peer_close": lambda _, peer: peer.close(),
    "peer_kill": lambda _, peer: peer.kill(),
    "child": lambda sock, _: reap(fork(lambda: ready(sock))),
}


@case(each=UPSETS)
def one_shot_stays_spent_after(link: Link, upset: Callable[[Socket, Peer], object]) -> Observations:
    """A one-shot registration that has fired stays silent and stays registered, whatever happens to the connection."""
    sock, peer = link.busy()
    epoll = watch(sock, EPOLLIN | EPOLLONESHOT)
    peer.send(b"ab")
    yield "first", (events(epoll), sock.recv(1))
    ends_it = upset in (UPSETS["peer_close"], UPSETS["peer_kill"])
    if ends_it:
        before_ending(sock, peer)
    upset(sock, peer)
    yield "spent", (events(epoll, PAUSE), sock.recv(1), events(epoll, PAUSE))
    ready(sock)
    if not ends_it:
        before_ending(sock, peer)
    sock.shutdown(SHUT_RDWR)
    yield "hung up", events(epoll, PAUSE)
    yield "added again", attempt(epoll.register, sock, EPOLLIN)
    epoll.modify(sock, EPOLLOUT | EPOLLONESHOT)
    yield "armed", (events(epoll), events(epoll, 0))
    yield "deleted", [attempt(epoll.unregister, sock) for _ in range(2)]


@case()
def one_event_at_a_time(link: Link) -> Observations:
    """With room for one event, sockets and a pipe that stay ready all get their turn."""
    pairs, epoll, (reader, writer) = [link.busy_pair() for _ in range(3)], select.epoll(), os.pipe()
    for near, far in [(reader, writer), *((near.fileno(), far.fileno()) for near, far in pairs)]:
        epoll.register(near, EPOLLIN)
        os.write(far, b"x")
    yield "reported", len({fd for _ in range(12) for fd, _ in epoll.poll(TIMEOUT, 1)})


@case()
def empty_wait_writes_nothing(link: Link) -> Observations:
    """A wait that times out leaves the program's event as it was, to be used again for epoll_ctl."""
    sock, _peer = link.busy()
    epoll, event = watch(sock, EPOLLIN), create_string_buffer(b"as it was...")
    yield "waits", [(c("epoll_wait", epoll.fileno(), event, 1, millis), event.value) for millis in (0, 1)]


@case()
def number_reused(link: Link) -> Observations:
    """A new connection under the number of a closed one inherits neither its registration nor its bytes."""
    (old, old_peer), (new, new_peer) = link.busy(), link.busy()
    epoll = watch(old, EPOLLIN)
    old_peer.send(b"stale")
    yield "old", events(epoll)
    before_ending(old, old_peer)
    fd = os.dup2(new.fileno(), old.detach())
    new_peer.send(b"fresh")
    yield "not registered", attempt(epoll.modify, fd, EPOLLIN)
    epoll.register(fd, EPOLLIN | EPOLLOUT)
    yield "new", (ready(fd, POLLIN, TIMEOUT), os.read(fd, 100))


@case(each={"level": 0, "edge": EPOLLET})
def only_endings(link: Link, mode: int) -> Observations:
    """A registration for EPOLLRDHUP, or for nothing, sleeps through bytes and wakes at its own kind of ending."""
    sock, peer = link.busy()
    half, whole = watch(sock, EPOLLRDHUP | mode), watch(sock, mode)
    peer.send(b"ignored")
    yield "bytes", (events(half, PAUSE), events(whole, 0))
    before_ending(sock, peer)
    with peer.soon(Socket.shutdown, SHUT_WR):
        yield "half closed", (events(half), events(whole, 0))
    waiter = Task(events, whole).blocked()
    sock.shutdown(SHUT_WR)
    yield "closed", waiter.result()


@case(also_unread=True)
def exclusive(link: Link, unread: bytes) -> Observations:
    """An EPOLLEXCLUSIVE registration reports bytes, and cannot be changed."""
    sock, peer = link.busy()
    peer.send(unread)
    epoll = watch(sock, EPOLLIN | EPOLLEXCLUSIVE)
    peer.send(b"x")
    yield "event", (events(epoll), attempt(epoll.modify, sock, EPOLLIN))


@case()
def many_sets(link: Link) -> Observations:
    """One socket may be in many sets, and sets may come and go."""
    sock, peer = link.busy()
    for _ in range(20):
        with watch(sock, EPOLLIN) as epoll, peer.soon(Socket.sendall, b"x", delay=0):
            events(epoll)
        sock.recv(1)
    warm_up(sock, peer)
    sets = [watch(sock, EPOLLIN) for _ in range(8)]
    peer.send(b"x")
    yield "events", [events(epoll) for epoll in sets]


@case()
def long_idle(link: Link) -> Observations:
    """A socket that was idle through many waits still wakes the next one, and shows in one that does not sleep."""
    sock, peer = link.busy()
    epoll = watch(sock, EPOLLIN)
    for timeout in (TIMEOUT, 0):
        yield "idle", any(events(epoll, 0) for _ in range(1000))
        peer.send(b"x")
        yield "woken", (events(epoll, timeout), sock.recv(1))


@case(over="unix", each={"eventfd_write": "by_eventfd_write", "connect": "by_connect"})
def own_wake_up_by(link: Link, change: str) -> Observations:
    """A wait at once reports what its own thread has just made ready, beside a socket that is ready anyway."""
    sock, peer = link.busy()
    peer.send(b"x")
    listener = link.listen()
    other = listener.fileno() if change == "by_connect" else os.eventfd(0)
    yield "missed", [library().waits_that_miss(getattr(library(), change), sock.fileno(), other, by_epoll)
                     for by_epoll in (False, True)]


@case()
def errno_is_kept(link: Link) -> Observations:
    """Calls that succeed leave errno alone, before, during and after promotion."""
    sock, peer = link.fresh()
    with peer.soon(echo, 2000, delay=0):
        yield "changed", library().trips_that_change_errno(sock.fileno(), 2000)
    warm_up(sock, peer)
    yield "talks", talk(sock, peer)
