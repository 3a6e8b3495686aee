"""A seeded random walk over operations at both ends, judged by checksums.

Each step moves bytes one way. The seed fixes how many are sent and how many are read, so the checksums are the same
in every run, however the calls happen to split the stream.
"""

import os
import select
import time
from collections.abc import Callable
from random import Random
from socket import MSG_DONTWAIT, MSG_PEEK, MSG_WAITALL, SHUT_WR
from typing import Any

from harness import (TIMEOUT, PAUSE, UNREAD, Link, Observations, Peer, Socket, attempt, case, digest, fork, pattern,
                     queued, read, ready, reap, waits)
from last_proof import before_ending

STEPS = 160
SHARED_FROM, HALF_CLOSED_FROM = 120, 140  # late, because either may demote the connection
LARGEST = 6 << 20
PIPE = 1 << 16


# Ways to send a part of some bytes; each says how many it sent

def thirds(data: memoryview) -> list[memoryview]:
    return [data[:len(data) // 3], data[:0], data[len(data) // 3:]]


def send_file(sock: Socket, data: memoryview) -> int:
    with open(os.memfd_create("walk"), "wb") as file:
        file.write(data)
        file.flush()
        return os.sendfile(sock.fileno(), file.fileno(), 0, len(data))


def through_pipe(move: Callable[[int, int], Any]) -> Any:
    pipe_out, pipe_in = os.pipe()
    with open(pipe_out, "rb"), open(pipe_in, "wb"):
        return move(pipe_out, pipe_in)


def splice_out(sock: Socket, data: memoryview) -> Any:
    return through_pipe(lambda pipe_out, pipe_in: os.splice(pipe_out, sock.fileno(), os.write(pipe_in, data[:PIPE])))


def send_when_ready(sock: Socket, data: memoryview) -> Any:
    while (count := attempt(sock.send, data, MSG_DONTWAIT)) == "EAGAIN":
        if not ready(sock, select.POLLOUT, TIMEOUT):
            raise AssertionError("never writable")
    return count


SENDS: list[Callable[[Socket, memoryview], int]] = [
    Socket.send, send_file, splice_out, send_when_ready,
    lambda sock, data: os.write(sock.fileno(), data),
    lambda sock, data: os.writev(sock.fileno(), thirds(data)),
    lambda sock, data: sock.sendmsg(thirds(data)),
]


# Ways to receive at least one byte and at most so many

def scatter(call: Callable[[list[memoryview]], int], size: int) -> bytes:
    buffer = memoryview(bytearray(size))
    return bytes(buffer[:call(thirds(buffer))])


def peek_first(sock: Socket, size: int) -> bytes:
    seen = sock.recv(size, MSG_PEEK)
    if sock.recv(len(seen), MSG_DONTWAIT) != seen:
        raise AssertionError("a peek showed other bytes than the read after it")
    return seen


def count_first(sock: Socket, size: int) -> bytes:
    ready(sock, select.POLLIN, TIMEOUT)
    counted = min(size, queued(sock))
    if not counted or len(taken := sock.recv(counted, MSG_DONTWAIT)) != counted:
        raise AssertionError("FIONREAD did not count what a read could take")
    return taken


def splice_in(sock: Socket, size: int) -> Any:
    return through_pipe(lambda pipe_out, pipe_in: os.read(pipe_out, os.splice(sock.fileno(), pipe_in, size)))


def wait_first(name: str) -> Callable[[Socket, int], bytes]:
    def receive(sock: Socket, size: int) -> bytes:
        if (outcome := waits(sock.fileno(), TIMEOUT)[name]()) != 1:
            raise AssertionError(f"{name} gave {outcome}")
        return sock.recv(size, MSG_DONTWAIT)

    return receive


RECEIVES: list[Callable[[Socket, int], bytes]] = [
    Socket.recv, peek_first, count_first, splice_in,
    lambda sock, size: sock.recv(size, MSG_WAITALL),
    lambda sock, size: os.read(sock.fileno(), size),
    lambda sock, size: scatter(lambda pieces: os.readv(sock.fileno(), pieces), size),
    lambda sock, size: scatter(lambda pieces: sock.recvmsg_into(pieces)[0], size),
    *map(wait_first, ("select", "pselect", "poll", "ppoll", "epoll_wait", "epoll_pwait", "epoll_pwait2")),
]


# What one end does in a step

def some_of(random: Random, size: int) -> int:
    return random.choice((size, random.randint(1, size)))


def give(sock: Socket, seed: str, size: int) -> int:
    random, data = Random(f"give {seed}"), memoryview(pattern(size, seed))
    while data:
        data = data[random.choice(SENDS)(sock, data[:some_of(random, len(data))]):]
    return size


def take(sock: Socket, seed: str, size: int, lag: float = 0) -> str:
    random, taken = Random(f"take {seed}"), bytearray()
    time.sleep(lag)
    while left := size - len(taken):
        if not (piece := random.choice(RECEIVES)(sock, some_of(random, min(left, 1 << 20)))):
            break
        taken += piece
    return digest(taken)


def directly(sock: Socket, action: Callable[..., Any], *args: Any) -> Any:
    return action(sock, *args)


def after_moving(sock: Socket, action: Callable[..., Any], *args: Any) -> Any:
    """Carry on under a copy of the descriptor, and close the original."""
    copy = sock.dup()
    sock.close()
    Socket.__init__(sock, fileno=copy.detach())
    return action(sock, *args)


def after_forking(sock: Socket, action: Callable[..., Any], *args: Any) -> Any:
    reap(fork(sock.close))
    return action(sock, *args)


def in_a_child(sock: Socket, action: Callable[..., Any], *args: Any) -> Any:
    def run(pipe_out: int, pipe_in: int) -> object:
        status = reap(fork(lambda: os.write(pipe_in, str(action(sock, *args)).encode())))
        return status or os.read(pipe_out, 1000).decode()

    return through_pipe(run)


# The walk

def together(sock: Socket, peer: Peer, here: tuple[Any, ...], there: tuple[Any, ...]) -> tuple[Any, Any]:
    peer.start(*there)
    return directly(sock, *here), peer.result()


@case(each={str(seed): seed for seed in range(1, 7)})
def random_walk(link: Link, seed: int) -> Observations:
    """Any mix of sizes, calls, waits, copies, forks and a half-close delivers both streams intact."""
    sock, peer = link.busy()
    random, ends = Random(seed), {"out": (lambda *call: directly(sock, *call)), "in": peer.call}
    unread, directions = dict.fromkeys(ends, 0), list(ends)
    for step in range(STEPS):
        if step == SHARED_FROM:
            before_ending(sock, peer)
        if step == HALF_CLOSED_FROM:
            ends[directions.pop(random.randrange(2))](Socket.shutdown, SHUT_WR)
        direction, name = random.choice(directions), f"{seed}.{step}"
        manners = [directly] * 20 + [after_moving] * 2 + [after_forking] + [in_a_child] * 3 * (step >= SHARED_FROM)
        size = int(LARGEST ** random.random())
        unread[direction] += size
        sending = (random.choice(manners), give, name, size)
        if unread[direction] <= UNREAD:  # it fits, so the sender finishes first and the reader may leave some
            wanted = random.randint(0, unread[direction])
            sent = ends[direction](*sending)
            taken = ends[opposite(direction)](random.choice(manners), take, name, wanted)
        else:  # a reader that lags lets the bytes pile up beyond a ring
            wanted = unread[direction]
            taking = (random.choice(manners), take, name, wanted, random.choice((0, PAUSE / 8)))
            sent, taken = (together(sock, peer, sending, taking) if direction == "out"
                           else together(sock, peer, taking, sending)[::-1])
        unread[direction] -= wanted
        yield f"step {step}, {direction}", (sent, taken)
    ends[directions[0]](Socket.shutdown, SHUT_WR)
    yield "the rest", [digest(end(read)) for end in ends.values()]


def opposite(direction: str) -> str:
    return "in" if direction == "out" else "out"
