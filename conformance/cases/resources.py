"""The highest descriptors that a process may have, and the memory and time that rings may take."""

import fcntl
import mmap
import os
import resource
import time
from collections.abc import Callable
from ctypes import c_size_t, c_void_p, create_string_buffer
from select import EPOLLIN, POLLIN
from socket import MSG_DONTWAIT, MSG_PEEK

from harness import (PATIENCE, PAUSE, ROUND_TRIPS, TIMEOUT, Link, Observations, Socket, Task, attempt, c, caller, case,
                     dial, needs, pattern, prompt, read, ready, record, route, talk, warm_up, watch, woken)
from last_proof import before_ending

MCL_FUTURE = 2
WANTED = 70_000


def highest_number() -> int:
    """A number above 65,536, or else as near to that as this machine allows. There is room above it."""
    hard = resource.getrlimit(resource.RLIMIT_NOFILE)[1]
    for limit in max(hard, 2 * WANTED), hard:
        try:
            resource.setrlimit(resource.RLIMIT_NOFILE, (limit, limit))
        except (OSError, ValueError):
            continue
        return min(WANTED, limit * 3 // 4)
    raise AssertionError("the hard limit was refused")


@case(each={"before": True, "after": False})
def moved_to_a_high_number(link: Link, before: bool) -> Observations:
    """A socket with a high number is promoted, waited for, copied and closed like any other."""
    number = highest_number()
    low, peer = link.fresh() if before else link.busy()
    sock = Socket(fileno=fcntl.fcntl(low, fcntl.F_DUPFD, number))
    record(sock, peer)
    os.close(low.detach())
    warm_up(sock, peer)
    epoll = watch(sock, EPOLLIN)
    with peer.soon(Socket.sendall, b"x"):
        yield "epoll", epoll.poll(TIMEOUT) == [(number, EPOLLIN)]
    yield "poll", (ready(sock, POLLIN), sock.recv(1))
    yield "talks", (talk(sock, peer), woken(sock, peer))
    before_ending(sock, peer)
    yield "close_range", (c("close_range", number, number + 1, 0), attempt(os.fstat, sock.detach()))
    yield "peer reads", peer.read()


def locked_kib() -> int:
    with open("/proc/self/status") as status:
        return next(int(line.split()[1]) for line in status if line.startswith("VmLck"))


@case(over="unix")
def rings_stay_unlocked(link: Link) -> Observations:
    """After mlockall, busy connections leave the allowance of locked memory to the program."""
    link.busy_pair_in_one_thread()
    needs("the right to lock memory", c("mlockall", MCL_FUTURE) == 0)
    before = locked_kib()
    for _ in range(4):
        link.busy_pair_in_one_thread()
    yield "under 2 MiB", locked_kib() - before < 2048


def resident_kib() -> int:
    """What this process's mappings of rings have in memory, whoever touched it."""
    total = 0
    with open("/proc/self/maps") as maps:
        for line in maps:
            if "tollfree-ring" in line:
                start, end = (int(address, 16) for address in line.split()[0].split("-"))
                pages = create_string_buffer((end - start) // resource.getpagesize())
                assert c("mincore", c_void_p(start), c_size_t(end - start), pages) == 0
                total += sum(page & 1 for page in pages.raw) * resource.getpagesize()
    return total >> 10


WAITS: dict[str, Callable[[Socket], Callable[[], object]]] = {
    "recv": lambda sock: lambda: sock.recv(1, MSG_PEEK),
    "poll": lambda sock: lambda: ready(sock, POLLIN, 2 * PATIENCE),
    "epoll": lambda sock: watch(sock, EPOLLIN).poll}


@case(each=WAITS)
def idle_rings_shrink_in(link: Link, prepare: Callable[[Socket], Callable[[], object]]) -> Observations:
    """One end that waits frees the pages of a burst in both directions, and the next burst is whole."""
    sock, peer = link.busy()
    wait = prepare(sock)
    for burst in pattern(100_000), pattern(100_000, "again"):
        yield "talks", talk(sock, peer)
        sock.sendall(burst)
        yield "sent", peer.read(len(burst)) == burst
        peer.send(burst)
        yield "received", read(sock, len(burst)) == burst
        waiter, limit = Task(wait), time.monotonic() + PATIENCE
        while resident_kib() > 32 and time.monotonic() < limit:
            time.sleep(0.05)
        yield "at most 32 KiB", resident_kib() <= 32
        peer.send(b"x")
        waiter.result()
        yield "woken", sock.recv(1)


@case(over="unix")
def rings_leave_address_space(link: Link) -> Observations:
    """Under a limit on address space, many busy connections leave most of it to the program."""
    link.busy_pair_in_one_thread()
    with open("/proc/self/statm") as sizes:
        used = int(sizes.read().split()[0]) * resource.getpagesize()
    resource.setrlimit(resource.RLIMIT_AS, (used + (48 << 20), resource.RLIM_INFINITY))
    pairs = [link.pair() for _ in range(40)]
    for near, far in pairs:
        for _ in range(200):
            for sender, receiver in (near, far), (far, near):
                sender.sendall(b"x")
                receiver.recv(1)
    yield "allocated", len(mmap.mmap(-1, 24 << 20))


@case()
def full_ring_never_sleeps(link: Link) -> Observations:
    """Writes that must not block do not sleep, when the reader has stopped reading."""
    sock, peer = link.busy()
    sent, before = 0, resource.getrusage(resource.RUSAGE_THREAD).ru_nvcsw
    while isinstance(count := attempt(sock.send, bytes(4096), MSG_DONTWAIT), int):
        sent += count
    yield "sleeps", resource.getrusage(resource.RUSAGE_THREAD).ru_nvcsw - before
    yield "all arrive", len(peer.read(sent)) == sent


@case(over="tcp")
def known_listener_promotes_early(link: Link) -> Observations:
    """After a long connection, the next one to that listener leaves the kernel within its first 20 calls."""
    listener = link.listen()
    for round_trips in ROUND_TRIPS, 0:
        near, far = dial(listener.family, listener.getsockname()), prompt(listener.accept()[0])
        for sender, receiver in [(near, far), (far, near)] * (round_trips or 10):
            # Promotions are paced.
            time.sleep(0 if round_trips else PAUSE / 40)
            sender.send(b"x")
            receiver.recv(1)
    record(near, far)
    route(near, caller(far))
    yield "done", True
