"""Launched holders take turns on a socket: each gets the unread bytes without help, and is promoted afresh."""

import os
import shlex
import signal
import socket
from collections.abc import Callable
from ctypes import c_void_p
from functools import partial

from harness import (OVERFLOW, ROUND_TRIPS, UNREAD, Link, Observations, Peer, Socket, Task, ask, c, case, digest, echo,
                     fork, libc, library, native, needs, pattern, python, queued, read, reap, route, serve,
                     until_asleep, warm_up)
from holders import (LAST, NOBODY, RECORD, adopt_orphans, become, identity, leave, leave_unread, look_and_read,
                     processes_besides, read_records, receive_socket, send_socket, stopped)
from last_proof import before_ending

# Starts a command, and gives a function that waits for its status.
Starter = Callable[[list[str]], Callable[[], object]]


class Turn:
    """A busy connection, and a way to give its near end to another launched process and to get it back."""

    holder: Peer
    stays_in_use = False  # whether the first holder has used the socket since it shared it, which holds a promotion off

    def __init__(self, link: Link) -> None:
        self.sock, self.peer = link.busy()

    def hand_over(self) -> Peer:
        raise NotImplementedError

    def take_back(self) -> object:
        """End the holder, and give its status."""
        self.holder.start(leave)
        return self.wait()

    def wait(self) -> object:
        return reap(self.holder.pid)


class ForkAfter(Turn):
    def hand_over(self) -> Peer:
        self.holder = Peer.holding(lambda: self.sock)
        return self.holder


class ForkBefore(Turn):
    stays_in_use = True

    def __init__(self, link: Link) -> None:
        self.sock, self.peer = link.fresh()
        self.holder = Peer.holding(lambda: self.sock)
        warm_up(self.sock, self.peer)

    def hand_over(self) -> Peer:
        return self.holder


class Program(Turn):
    def __init__(self, starter: Starter, link: Link) -> None:
        super().__init__(link)
        self.starter = starter

    def hand_over(self) -> Peer:
        def start(orders: int, replies: int) -> int:
            hello_out, hello_in = os.pipe()
            fds = [self.sock.fileno(), orders, replies, hello_in]
            for fd in fds:
                os.set_inheritable(fd, True)
            self.wait = self.starter([*python("serve_inherited", "holders"), *map(str, fds)])
            return int(os.read(hello_out, 20))

        self.holder = Peer(start)
        return self.holder


class Rights(Turn):
    """Each sender closes its copy."""

    def __init__(self, link: Link) -> None:
        self.here, self.there = socket.socketpair()
        self.holder = Peer.holding(partial(receive_socket, self.there))
        super().__init__(link)

    def hand_over(self) -> Peer:
        with self.sock:
            send_socket(self.sock, self.here)
        return self.holder

    def take_back(self) -> object:
        self.holder.call(send_back, self.there.fileno())
        self.sock = receive_socket(self.here)
        return super().take_back()


def send_back(sock: Socket, carrier: int) -> None:
    with sock, Socket(fileno=os.dup(carrier)) as copy:
        send_socket(sock, copy)


def by_exec(command: list[str]) -> Callable[[], object]:
    return partial(reap, fork(lambda: os.execv(command[0], command)))


def by_posix_spawn(command: list[str]) -> Callable[[], object]:
    return partial(reap, os.posix_spawn(command[0], command, os.environ))


def by_system(command: list[str]) -> Callable[[], object]:
    return Task(c, "system", f"exec {shlex.join(command)}".encode()).result


def by_popen(command: list[str]) -> Callable[[], object]:
    libc.popen.restype = c_void_p
    return partial(c, "pclose", c_void_p(libc.popen(f"exec {shlex.join(command)}".encode(), b"w")))


Way = Callable[[Link], Turn]
WAYS: dict[str, Way] = {
    "early_fork": ForkBefore, "late_fork": ForkAfter, "exec": partial(Program, by_exec),
    "posix_spawn": partial(Program, by_posix_spawn), "system": partial(Program, by_system),
    "popen": partial(Program, by_popen), "rights": Rights}


def ways(*names: str) -> dict[str, Way]:
    return {name: WAYS[name] for name in names}


def warm_up_holder(holder: Peer, peer: Peer) -> None:
    with peer.soon(echo, ROUND_TRIPS * 8, delay=0):
        assert holder.call(ask, ROUND_TRIPS) is True
    route(holder, peer.call)


def there_and_back(link: Link, way: Way, size: int) -> Observations:
    adopt_orphans()
    turn = way(link)
    peer, original = turn.peer, identity(turn.sock)
    leave_unread(peer, pattern(size, "there"))
    with stopped(peer):
        holder = turn.hand_over()
        yield "holder reads", digest(holder.read(size))
        yield "holder sees the same ends", holder.call(identity) == original
        holder.send(b"from the holder")
    yield "peer reads", peer.read(15)
    if not turn.stays_in_use:
        warm_up_holder(holder, peer)
    yield "other processes", processes_besides(peer, holder)
    leave_unread(peer, pattern(size, "back"))
    with stopped(peer):
        yield "holder reads a part", digest(holder.read(777))
        yield "holder ends", turn.take_back()
        yield "the rest", digest(read(turn.sock, size - 777))
    yield "the same ends", identity(turn.sock) == original
    warm_up(turn.sock, peer)
    yield "other processes", processes_besides(peer)


@case(each=WAYS)
def turn_by(link: Link, way: Way) -> Observations:
    """A socket goes to a launched holder and back, with bytes unread and its peer stopped, and is promoted in each."""
    yield from there_and_back(link, way, UNREAD)


@case(each=ways("early_fork", "exec", "rights"))
def turn_with_a_spill_by(link: Link, way: Way) -> Observations:
    """The same with more unread bytes than a ring holds."""
    yield from there_and_back(link, way, OVERFLOW)


@case(each=ways("early_fork", "late_fork", "exec"))
def alternate_reads_after(link: Link, way: Way) -> Observations:
    """Parent and child count, peek at and read the unread bytes by turns, while more arrive behind them."""
    turn = way(link)
    leave_unread(turn.peer, pattern(UNREAD))
    holder = turn.hand_over()
    for size in (1, 4095, 13, 5000):
        yield "child", holder.call(look_and_read, size)
        yield "parent", look_and_read(turn.sock, size + 1)
        turn.peer.send(pattern(300, str(size)))
    yield "child ends", turn.take_back()
    yield "the rest", look_and_read(turn.sock, queued(turn.sock))
    warm_up(turn.sock, turn.peer)


@case()
def chain_of_shells(link: Link) -> Observations:
    """Shells that replace one another each have a program read a part of the unread bytes, and the rest is left."""
    adopt_orphans()
    sock, peer = link.busy()
    file, original = link.file(), identity(sock)
    take = shlex.join([native("dynamic"), "copy", "0", "1", "3001"])
    script = f"exec {take}"
    for _ in range(3):
        script = f"{take} && exec sh -c {shlex.quote(script)}"
    leave_unread(peer, pattern(UNREAD))
    with stopped(peer):
        actions = [(os.POSIX_SPAWN_DUP2, sock.fileno(), 0), (os.POSIX_SPAWN_DUP2, file, 1)]
        yield "status", reap(os.posix_spawn("/bin/sh", ["sh", "-c", script], os.environ, file_actions=actions))
        yield "programs read", digest(os.pread(file, UNREAD, 0))
        yield "the rest", digest(read(sock, UNREAD - 4 * 3001))
    yield "the same ends", identity(sock) == original
    yield "other processes", processes_besides(peer)
    warm_up(sock, peer)


def drop_privileges(_sock: Socket) -> None:
    become(NOBODY)


@case(each={"sibling": (False, False), "child": (True, False),
            "sibling_after_setuid": (False, True), "child_after_setuid": (True, True)})
def promoter_killed_before_its(link: Link, variant: tuple[bool, bool]) -> Observations:
    """A relative goes on where the process that promoted the socket was killed, and needs no help from the peer."""
    is_child, changes_user = variant
    needs("root", not changes_user or os.geteuid() == 0)
    adopt_orphans()
    library()  # the other user may not be able to read it
    sock, peer = link.fresh()
    original = identity(sock)

    def promote_and_die(start_child: Callable[[], object]) -> None:
        warm_up(sock, peer)
        leave_unread(peer, pattern(UNREAD))
        start_child()
        read(sock, 777)
        os.kill(os.getpid(), signal.SIGKILL)

    def start(orders: int, replies: int) -> int:
        start_relative = partial(fork, partial(serve, sock, orders, replies))
        if not is_child:
            start_relative()
        return fork(partial(promote_and_die, start_relative if is_child else lambda: None))

    relative = Peer(start)
    yield "promoter", reap(relative.pid)
    if changes_user:
        yield "setuid", relative.call(drop_privileges)
    with stopped(peer):
        yield "the rest", digest(relative.read(UNREAD - 777))
    yield "the same ends", relative.call(identity) == original
    if not changes_user:  # only the socket's owner can promote it
        warm_up_holder(relative, peer)
    before_ending(relative, peer)
    relative.close()
    sock.close()
    yield "end", peer.read()


RECORDS = 3000  # so few that TCP never has to split one at the edge of its window


def send_records(sock: Socket, numbers: list[int], per_write: int) -> None:
    for start in range(0, len(numbers), per_write):
        sock.sendall(b"".join(map(RECORD.pack, numbers[start:start + per_write])))


@case(each=ways("early_fork", "late_fork", "exec"))
def simultaneous_reads_after(link: Link, way: Way) -> Observations:
    """Two holders that read at once get every record exactly once between them, and each gets its own in order."""
    turn = way(link)
    sock, peer = turn.sock, turn.peer
    before_ending(sock, peer)
    peer.call(send_records, list(range(RECORDS)), 100)
    holder = turn.hand_over()
    holder.call(Socket.fileno)  # so that it is running when both start
    holder.start(read_records)
    parent = Task(read_records, sock).blocked()
    until_asleep(holder.pid)
    peer.call(send_records, [*range(RECORDS, 2 * RECORDS), LAST, LAST], 3)
    shares = [parent.result(), holder.result()]
    yield "each in order", [share == sorted(share) for share in shares]
    yield "each record once", sorted(shares[0] + shares[1]) == list(range(2 * RECORDS))
    yield "child ends", turn.take_back()
    sock.close()
    yield "end", peer.read()
