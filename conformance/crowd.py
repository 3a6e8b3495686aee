"""Many connections to one peer process, warmed up and probed together because one at a time would take too long."""

from __future__ import annotations

import resource
from collections.abc import Iterable
from ctypes import c_int
from select import POLLIN
from typing import Any

from harness import BYPASSED, IN_KERNEL, ROUTE, TIMEOUT, Link, Peer, Socket, dial, library, prompt, read, ready, say
from last_proof import queued_in_kernel, report

ROUNDS = 100  # round trips on each connection in one pass of the warm-up
PASSES = 20  # at most; promotions are paced, so the last of many connections may need several
PROBES = 4  # writes in a row, of which a promoted TCP connection may give one to the kernel


class Crowd:
    """The near ends are `socks`. The peer's actions get the list of far ends, in the same order."""

    def __init__(self, link: Link, count: int) -> None:
        hard = resource.getrlimit(resource.RLIMIT_NOFILE)[1]
        resource.setrlimit(resource.RLIMIT_NOFILE, (min(hard, 4096), hard))
        with link.listen() as listener:
            listener.listen(count)

            def far_ends() -> Any:
                return [dial(listener.family, listener.getsockname()) for _ in range(count)]

            self.peer = Peer.holding(far_ends)
            self.socks = [prompt(listener.accept()[0]) for _ in range(count)]

    def warm_up(self) -> Crowd:
        """Make every connection busy, and report who carries them."""
        for done in range(1, PASSES + 1):
            with self.peer.soon(exchange, False, delay=0):
                exchange(self.socks, True)
            in_kernel, total = sum(self.count_in_kernel()), 2 * len(self.socks)
            if in_kernel == 0 or (in_kernel == total and done > 1):
                break
        say(ROUTE + {0: BYPASSED, total: IN_KERNEL}.get(in_kernel, f"the kernel carried {in_kernel} of {total}"))
        return self

    def count_in_kernel(self) -> tuple[int, int]:
        """How many connections the kernel carries outward, and how many inward. No bytes may be unread."""
        outward, inward = set(range(len(self.socks))), set(range(len(self.socks)))
        # On TCP one write a second takes the kernel, and so do those behind it until it is read. That can strike any
        # connection in any pass, so only those count that the kernel carries every time.
        for _ in range(3):
            send_probes(self.socks)
            outward &= self.peer.call(receive_probes)
            self.peer.call(send_probes)
            inward &= receive_probes(self.socks)
            if not outward and not inward:
                break
        return len(outward), len(inward)

    def last_proof(self) -> None:
        """The proof that `last_proof.py` gives for single connections. Every case must call it."""
        for direction, count in zip(("outward", "inward"), self.count_in_kernel(), strict=True):
            report(direction, count > 0)

    def send(self, indices: Iterable[int], data: bytes = b"x") -> None:
        """Have the peer write to these connections, in this order."""
        if error := self.peer.call(send_on, list(indices), data):
            raise AssertionError(f"the peer could not send: {error}")


def exchange(socks: list[Socket], asks: bool) -> None:
    fds = (c_int * len(socks))(*(sock.fileno() for sock in socks))
    assert library().exchange_on_all(fds, len(fds), ROUNDS, asks) == 0


def send_on(socks: list[Socket], indices: list[int], data: bytes) -> None:
    for index in indices:
        socks[index].sendall(data)


def send_probes(socks: list[Socket]) -> None:
    for sock in socks:
        for _ in range(PROBES):
            sock.sendall(b"p")


def receive_probes(socks: list[Socket]) -> set[int]:
    """Gives the places of the sockets that had most of their probes in the kernel's queue."""
    in_kernel = set()
    for place, sock in enumerate(socks):
        ready(sock, POLLIN, TIMEOUT)
        if queued_in_kernel(sock) > PROBES // 2:
            in_kernel.add(place)
        assert read(sock, PROBES) == b"p" * PROBES
    return in_kernel
