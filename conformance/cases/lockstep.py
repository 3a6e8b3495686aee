"""Seeded sequences of calls at both ends by one thread. None waits, so every single answer can be compared."""

import os
import select
from collections.abc import Callable
from random import Random
from select import EPOLLET, EPOLLIN, EPOLLONESHOT, EPOLLOUT, EPOLLRDHUP
from socket import MSG_PEEK, MSG_WAITALL, SHUT_RD, SHUT_RDWR, SHUT_WR, SO_ERROR, SO_RCVLOWAT, SOL_SOCKET

from harness import Link, Observations, Socket, abort, attempt, case, digest, events, fork, pattern, queued, ready, reap
from last_proof import before_ending

SEEDS, CONNECTIONS, STEPS = range(1, 9), 12, 60
BYTES = pattern(3000)


class End:
    """One end, with an epoll set of its own. Each public method is a step, and gives what the program would see."""

    def __init__(self, sock: Socket, random: Random, link: Link) -> None:
        sock.setblocking(False)
        self.sock, self.random, self.epoll, self.file = sock, random, select.epoll(), link.file(BYTES)

    def _size(self) -> int:
        return self.random.choice([1, 7, 100, len(BYTES)])

    def _interest(self) -> int:
        # Plain EPOLLET is left out: the kernel may report more edges, or fewer, than a program can rely on.
        wanted = sum(bit for bit in (EPOLLIN, EPOLLOUT, EPOLLRDHUP) if self.random.random() < 0.6)
        return wanted | self.random.choice([0, 0, EPOLLONESHOT, EPOLLET | EPOLLONESHOT])

    def send(self) -> object:
        return self.sock.send(BYTES[:self._size()])

    def writev(self) -> object:
        return os.writev(self.sock.fileno(), [BYTES[:self._size()], b"", b"tail"])

    def sendfile(self) -> object:
        return os.sendfile(self.sock.fileno(), self.file, 5, self._size())

    def send_by_kernel(self) -> object:
        return self.sock.sendmsg([BYTES[:self._size()]], [(0, 0, b"")])

    def recv(self) -> object:
        return digest(self.sock.recv(self._size(), self.random.choice([0, 0, MSG_PEEK, MSG_WAITALL])))

    def drain(self) -> object:
        return digest(os.read(self.sock.fileno(), 1 << 20))

    def state(self) -> object:
        return ready(self.sock), queued(self.sock)

    def select(self) -> object:
        return [bool(found) for found in select.select(*[[self.sock]] * 3, 0)]

    def error(self) -> object:
        return self.sock.getsockopt(SOL_SOCKET, SO_ERROR)

    def register(self) -> object:
        return self.epoll.register(self.sock, self._interest())

    def modify(self) -> object:
        return self.epoll.modify(self.sock, self._interest())

    def unregister(self) -> object:
        return self.epoll.unregister(self.sock)

    def wait(self) -> object:
        return events(self.epoll, 0)

    def copy(self) -> object:
        return self.sock.dup().close()

    def fork(self) -> object:
        return reap(fork(self.sock.close))

    def child_reads(self) -> object:
        return reap(fork(lambda: os._exit(len(self.sock.recv(7)) if queued(self.sock) else 99)))

    def low_water(self) -> object:
        return None if queued(self.sock) else self.sock.setsockopt(SOL_SOCKET, SO_RCVLOWAT, 2)

    def shut_reading(self) -> object:
        return self.sock.shutdown(SHUT_RD)

    def shut_writing(self) -> object:
        return self.sock.shutdown(SHUT_WR)

    def shut_both(self) -> object:
        return self.sock.shutdown(SHUT_RDWR)

    def close(self) -> object:
        return self.sock.close()

    def abort(self) -> object:
        return abort(self.sock)


WEIGHTS: dict[Callable[[End], object], float] = {
    End.send: 8, End.writev: 2, End.sendfile: 1, End.send_by_kernel: 1, End.recv: 8, End.drain: 4, End.state: 8,
    End.select: 2, End.error: 1, End.register: 3, End.modify: 3, End.unregister: 1, End.wait: 8, End.copy: 1,
    End.fork: 0.2, End.child_reads: 0.2, End.low_water: 0.2, End.shut_reading: 0.3, End.shut_writing: 0.8,
    End.shut_both: 0.2, End.close: 0.6, End.abort: 0.3}
ENDING = {End.shut_reading, End.shut_writing, End.shut_both, End.close, End.abort}
DEMOTING = {End.low_water, End.child_reads}  # promotion is proved just before the first of these


@case(each={str(seed): seed for seed in SEEDS})
def lockstep(link: Link, seed: int) -> Observations:
    """Each call's result, through half-closes, resets and changes of registration, is the kernel's."""
    # With one CPU, loopback TCP has delivered a segment by the time that the call which sent it returns.
    os.sched_setaffinity(0, [Random(os.getpid()).choice(list(os.sched_getaffinity(0)))])
    for connection in range(CONNECTIONS):
        random = Random(seed * CONNECTIONS + connection)
        pair = link.busy_pair_in_one_thread()
        ends = {name: End(sock, random, link) for name, sock in zip("AB", pair, strict=True)}
        taken: set[Callable[[End], object]] = set()
        for number in range(STEPS):
            name, (step,) = random.choice("AB"), random.choices(list(WEIGHTS), list(WEIGHTS.values()))
            if step in ENDING | DEMOTING and not taken & (ENDING | DEMOTING):
                before_ending(*pair, has_spilled=End.send_by_kernel in taken)
            taken.add(step)
            if ends[name].sock.fileno() >= 0:
                yield f"{connection}.{number} {name} {step.__name__}", attempt(step, ends[name])
        if taken & DEMOTING:
            for sock in pair:
                sock.close()
