"""The highest descriptors that a process may have, and rings in a process that locks its memory."""

import fcntl
import os
import resource
from select import EPOLLIN, POLLIN

from harness import (TIMEOUT, Link, Observations, Socket, attempt, c, case, needs, ready, record, talk, warm_up, watch,
                     woken)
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
