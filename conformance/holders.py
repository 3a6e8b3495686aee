"""Other holders of a case's socket, and what a case can observe about a hand-over to them.

A holder is a `Peer` that has the near end of the connection. This module is importable in a new interpreter, so a
holder that was started by exec can be told to run its functions.
"""

from __future__ import annotations

import os
import signal
import socket
import struct
import sys
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import NamedTuple

from harness import PAUSE, UNREAD, Peer, Socket, c, digest, native, python, queued, read, serve, widen

NOBODY = 65534
PR_SET_CHILD_SUBREAPER = 36
RELAY = "tollfree-relay"
RECORD = struct.Struct("Q")
LAST = 2**64 - 1  # the record that ends read_records()


def serve_inherited() -> None:
    """The main function of a holder that was started by exec. It first writes its pid to `hello`."""
    fd, orders, replies, hello = map(int, sys.argv[1:])
    os.write(hello, b"%d" % os.getpid())
    serve(Socket(fileno=fd), orders, replies)


def receive_socket(carrier: Socket) -> Socket:
    return Socket(fileno=socket.recv_fds(carrier, 1, 1)[1][0])


def send_socket(sock: Socket, carrier: Socket) -> None:
    socket.send_fds(carrier, [b"x"], [sock.fileno()])


def receive_and_read(carrier: Socket, size: int) -> bytes:
    with receive_socket(carrier) as sock:
        return read(sock, size)


def leave(_sock: Socket) -> None:
    os._exit(0)


def look_and_read(sock: Socket, size: int) -> object:
    return queued(sock), digest(sock.recv(10, socket.MSG_PEEK | socket.MSG_WAITALL)), digest(read(sock, size))


def read_records(sock: Socket) -> list[int]:
    numbers = []
    while (number := RECORD.unpack(sock.recv(RECORD.size))[0]) != LAST:
        numbers.append(number)
    return numbers


def identity(sock: Socket) -> object:
    """Both addresses, and the peer's pid, user and group. Compare it only within a run."""
    return sock.getsockname(), sock.getpeername(), sock.getsockopt(socket.SOL_SOCKET, socket.SO_PEERCRED, 12)


def become(user: int) -> None:
    os.setgroups([])
    os.setgid(user)
    os.setuid(user)


def leave_unread(peer: Peer, data: bytes) -> None:
    """Have the peer send in two writes, since on TCP one write a second takes the kernel."""
    if len(data) > UNREAD:
        peer.call(widen)
    peer.send(data[:100])
    peer.send(data[100:])


@contextmanager
def stopped(peer: Peer) -> Iterator[None]:
    os.kill(peer.pid, signal.SIGSTOP)
    os.waitpid(peer.pid, os.WUNTRACED)
    yield
    os.kill(peer.pid, signal.SIGCONT)


class Process(NamedTuple):
    pid: int
    parent: int
    name: str
    state: str


def adopt_orphans() -> None:
    """Keep every process that this run starts among its descendants, as a zombie once it has ended."""
    assert c("prctl", PR_SET_CHILD_SUBREAPER, 1, 0, 0, 0) == 0


def descendants() -> list[Process]:
    everyone = []
    for pid in filter(str.isdigit, os.listdir("/proc")):
        with suppress(FileNotFoundError, ProcessLookupError):
            head, _, tail = Path(f"/proc/{pid}/stat").read_text(errors="replace").rpartition(")")
            state, parent = tail.split()[:2]
            everyone.append(Process(int(pid), int(parent), head.partition("(")[2], state))
    found: list[Process] = []
    parents = {os.getpid()}
    while children := [process for process in everyone if process.parent in parents]:
        found += children
        parents = {child.pid for child in children}
    return found


def processes_besides(*known: Peer) -> list[str]:
    """The names of the run's other processes, living or not. It must have called `adopt_orphans`."""
    return sorted(process.name for process in descendants() if process.pid not in {peer.pid for peer in known})


def relays() -> list[Process]:
    """The relays of this run, living or not. It must have called `adopt_orphans`."""
    return [process for process in descendants() if process.name == RELAY]


def until_relays_end() -> None:
    while any(relay.state != "Z" for relay in relays()):
        time.sleep(PAUSE / 4)


def become_static(sock: Socket, file: int, size: int) -> None:
    """Become a static program that copies that many bytes from the socket to the file."""
    os.dup2(sock.fileno(), 0)
    os.dup2(file, 1)
    os.execv(native("static"), ["static", "copy", "0", "1", str(size)])


def unlaunched_heir(sock: Socket) -> Peer:
    """Start a program that is not launched, and inherits the socket."""
    def start(orders: int, replies: int) -> int:
        fds = [sock.fileno(), orders, replies, os.open(os.devnull, os.O_WRONLY)]
        for fd in fds:
            os.set_inheritable(fd, True)
        command = [native("static"), "bare", *python("serve_inherited", "holders"), *map(str, fds)]
        return os.posix_spawn(command[0], command, os.environ)

    return Peer(start)
