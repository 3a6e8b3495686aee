"""Many connections between two processes: their descriptors, their wake-ups, and the order of their events."""

import os
import random
import select
import time
from collections.abc import Callable, Iterable
from select import EPOLLET, EPOLLIN, POLLIN

from crowd import Crowd
from harness import OVERFLOW, PAUSE, TIMEOUT, Link, Observations, Socket, Task, case, read, ready, until_asleep, watch

FEW = 8  # descriptors: a doorbell, the counters, and some to spare
FOREVER = 3600  # seconds; a wait that timed out could hide a lost wake-up


def shuffled(count: int, seed: int) -> list[int]:
    return random.Random(seed).sample(range(count), count)


def count_descriptors(_socks: list[Socket]) -> int:
    return len(os.listdir("/proc/self/fd"))


@case()
def crowd_adds_few_descriptors(link: Link) -> Observations:
    """Promoting 200 connections between two processes adds only a few descriptors to either."""
    crowd = Crowd(link, 200)

    def counts() -> tuple[int, int]:
        return count_descriptors(crowd.socks), crowd.peer.call(count_descriptors)

    before = counts()
    crowd.warm_up()
    yield "added beyond a few", [max(0, now - then - FEW) for now, then in zip(counts(), before, strict=True)]
    crowd.last_proof()


def in_recv(sock: Socket) -> Callable[[], object]:
    return lambda: sock.recv(10)


def in_poll(sock: Socket) -> Callable[[], object]:
    return lambda: (ready(sock, POLLIN, FOREVER), sock.recv(10))


def in_epoll(sock: Socket) -> Callable[[], object]:
    epoll = watch(sock, EPOLLIN)
    return lambda: (len(epoll.poll(FOREVER)), sock.recv(10))


@case(each={"recv": [in_recv], "poll": [in_poll], "epoll": [in_epoll], "all_three": [in_recv, in_poll, in_epoll]})
def crowd_of_threads_in(link: Link, ways: list[Callable[[Socket], Callable[[], object]]]) -> Observations:
    """Forty threads that each sleep on a connection of their own are woken one by one, and then all at once."""
    crowd = Crowd(link, 40).warm_up()
    waits = [ways[index % len(ways)](sock) for index, sock in enumerate(crowd.socks)]

    def sleepers() -> list[Task]:
        tasks = [Task(wait) for wait in waits]
        until_asleep(tasks[-1].thread.native_id or 0)
        return tasks

    tasks, results = sleepers(), []
    for index in shuffled(len(tasks), 1):
        crowd.send([index], b"%d" % index)
        results.append(tasks[index].result())
    yield "one by one", results
    tasks = sleepers()
    crowd.send(shuffled(len(tasks), 2))
    yield "at once", [task.result() for task in tasks]
    crowd.last_proof()


class Watched:
    """A warmed-up crowd in one epoll set. Connections go by their indices."""

    def __init__(self, link: Link, count: int, flags: int = 0) -> None:
        self.crowd, self.epoll = Crowd(link, count).warm_up(), select.epoll()
        self.indices = {sock.fileno(): index for index, sock in enumerate(self.crowd.socks)}
        for sock in self.crowd.socks:
            self.epoll.register(sock, EPOLLIN | flags)

    def wait(self, timeout: float = TIMEOUT, most: int = -1) -> list[int]:
        return [self.indices[fd] for fd, _ in self.epoll.poll(timeout, most)]

    def take(self, indices: Iterable[int]) -> None:
        for index in indices:
            read(self.crowd.socks[index], 1)

    def settle(self) -> None:
        """A level-triggered socket keeps its place in the ready list until a wait finds it empty."""
        assert self.wait(0) == []

    def idle(self, seconds: float = PAUSE) -> None:
        for _ in range(2000):
            self.settle()
        assert self.wait(seconds) == []

    def gather(self, count: int) -> list[int]:
        """Wait for a byte on that many connections, and take it."""
        found: list[int] = []
        while len(found) < count:
            self.take(batch := self.wait(FOREVER))
            found += batch
        return found


def wake_after_idling(watched: Watched, groups: Iterable[list[int]]) -> Observations:
    for group in groups:
        watched.idle()
        sleeper = Task(watched.gather, len(group)).blocked()
        watched.crowd.send(group)
        yield f"{len(group)} for a sleeper", sorted(sleeper.result()) == sorted(group)
    watched.idle()
    watched.crowd.send(watched.indices.values())
    yield "all for a wait that comes later", len(watched.wait())
    watched.take(watched.indices.values())
    watched.crowd.last_proof()


@case(each={"level": 0, "edge": EPOLLET})
def idle_crowd_wakes(link: Link, flags: int) -> Observations:
    """Connections that have gone idle in an epoll set wake it, singly and together."""
    yield from wake_after_idling(Watched(link, 20, flags), [[19], [7, 0, 12]])


@case()
def idle_crowd_wakes_500_at_once(link: Link) -> Observations:
    """More idle connections than a doorbell socket has room for all wake their epoll set."""
    yield from wake_after_idling(Watched(link, 500), [shuffled(500, 3)])


@case(each={"2": (2, 0), "20": (20, 0), "20_edges": (20, EPOLLET)})
def ready_order_of(link: Link, variant: tuple[int, int]) -> Observations:
    """epoll lists sockets in the order in which they became readable, and further writes do not move a socket."""
    count, flags = variant
    watched = Watched(link, count, flags)
    for seed in range(12):
        order = shuffled(count, seed)
        first = order[0]
        writes = (order, [first] * 5 + order, [*order, first, first])[seed % 3]
        watched.settle()
        watched.crowd.send(writes)
        yield f"sent {writes}", watched.wait()
        watched.take(writes)
    watched.crowd.last_proof()


@case(each={"1": 1, "3": 3})
def ready_order_with_room_for(link: Link, most: int) -> Observations:
    """Short result lists follow one another in the order of readiness, and a late socket queues behind the others."""
    watched = Watched(link, 10)
    for seed in range(3):
        *early, late = shuffled(10, seed)
        watched.settle()
        watched.crowd.send(early)
        lists = [watched.wait(most=most)]
        watched.take(lists[0])
        watched.crowd.send([late])
        while sum(map(len, lists)) < 10:
            lists.append(watched.wait(FOREVER, most))
            watched.take(lists[-1])
        yield f"sent {early} and {late}", lists
    watched.crowd.last_proof()


@case()
def ready_order_after_idling(link: Link) -> Observations:
    """The order holds among idle sockets, and between those and sockets that have just been busy."""
    watched = Watched(link, 20)
    for seed, busy in enumerate(([], range(0, 20, 2), range(5))):
        watched.idle()
        if seed == 1 and link.transport == "tcp":
            time.sleep(1.1)  # the next write on each connection is the one a second that takes the kernel
        for _ in range(3):
            watched.crowd.send(busy)
            watched.gather(len(busy))
        watched.settle()
        watched.crowd.send(order := shuffled(20, seed))
        yield f"sent {order}", watched.wait()
        watched.take(order)
    watched.crowd.last_proof()


@case()
def crowd_in_one_poll(link: Link) -> Observations:
    """A poll over many quiet connections reports each that has bytes, and no other."""
    crowd, poller = Crowd(link, 64), select.poll()
    crowd.warm_up()
    for sock in crowd.socks:
        poller.register(sock, POLLIN)
    places = {sock.fileno(): place for place, sock in enumerate(crowd.socks)}
    for turn in range(40):
        # A long write spills, so its end is in the kernel when its start has been read.
        place, size = turn * 7 % 64, OVERFLOW if turn % 10 == 0 else 1
        crowd.peer.start(send_zeros, place, size)
        reported = set()
        while size:
            reported |= {places[fd] for fd, _ in poller.poll(FOREVER * 1000)}
            size -= len(crowd.socks[place].recv(1 << 16))
        crowd.peer.result()
        yield f"turn {turn}", (reported, poller.poll(0))
    crowd.last_proof()


def send_zeros(socks: list[Socket], place: int, size: int) -> None:
    socks[place].sendall(bytes(size))
