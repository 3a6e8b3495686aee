"""What servers do around their connections: detach, drop privileges, run helpers, share a log, get stopped."""

import os
import resource
import select
import signal
import socket
import subprocess
from collections.abc import Callable
from select import EPOLLIN, POLLIN, POLLRDHUP
from socket import SHUT_WR

from harness import (TIMEOUT, UNREAD, Link, Observations, Peer, Socket, Task, accept, attempt, c, case, digest,
                     echo, escape, events, fill, fork, library, native, needs, pattern, read, ready, reap, talk,
                     until_asleep, waits, warm_up, watch, woken)
from last_proof import before_ending

NOBODY = 65534


@case(also_unread=True)
def daemon(link: Link, unread: bytes) -> Observations:
    """A process that detaches with daemon() keeps its busy connection and its epoll set."""
    sock, peer = link.busy()
    here, there = socket.socketpair()  # the two processes take turns to give the peer orders

    def detach() -> None:
        epoll = watch(sock, EPOLLIN)
        events(epoll, 0)
        c("daemon", 1, 1)
        sock.sendall(f"{events(epoll)} {digest(read(sock, len(unread) + 1))}".encode())
        there.recv(1)
        before_ending(sock, peer)

    peer.send(unread)
    before_ending(sock, peer)
    yield "parent", reap(fork(detach))
    sock.close()
    there.close()
    peer.send(b"!")
    here.send(b"x")
    here.recv(1)
    yield "peer reads", peer.read()


def confine(root: str) -> None:
    os.chroot(root)
    os.setgid(NOBODY)
    os.setuid(NOBODY)


@case(each={"before": True, "after": False}, promoted=False)
def privileges_dropped(link: Link, before: bool) -> Observations:
    """A connection works in a process that has changed its user and has no /proc, and can still be handed over."""
    needs("root", os.geteuid() == 0)
    sock, peer = link.fresh() if before else link.busy()
    library()
    confine(link.scratch)
    warm_up(sock, peer)
    yield "talks", (talk(sock, peer), woken(sock, peer))
    if link.transport == "tcp":  # a relay cannot show another user's credentials
        peer.send(pattern(UNREAD))
        escape(sock)
        yield "bytes", digest(read(sock, UNREAD))


HELPERS: dict[str, Callable[[list[str]], object]] = {
    "vfork": lambda command: subprocess.run(command, check=False).returncode,
    "fork": lambda command: reap(fork(lambda: os.execv(command[0], command))),
    "posix_spawn": lambda command: reap(os.posix_spawn(command[0], command, os.environ)),
    "system": lambda _: os.system("true"),
}


@case(each=HELPERS)
def helper_started_by(link: Link, start: Callable[[list[str]], object]) -> Observations:
    """A program that inherits no socket leaves the connection, its unread bytes and its epoll set as they were."""
    sock, peer = link.busy()
    epoll = watch(sock, EPOLLIN)
    peer.send(b"pending")
    yield "helper", (events(epoll), start([native("dynamic"), "echo", "0", "0"]))
    yield "afterwards", (events(epoll), sock.recv(100), events(epoll, 0))
    warm_up(sock, peer)
    before_ending(sock, peer)
    sock.close()
    yield "end", peer.read()


@case()
def shared_log(link: Link) -> Observations:
    """Short writes from several processes to one socket all arrive whole, each process's in order."""
    sock, peer = link.busy()

    def log(name: int) -> None:
        for number in range(300):
            sock.send(b"%d %d\n" % (name, number))

    peer.start(read, 4 * sum(len(b"0 %d\n" % number) for number in range(300)))
    # One stays, so that the parent is never left to promote the connection afresh.
    fork(lambda: (log(0), signal.pause()))
    children = [fork(lambda name=name: log(name)) for name in (1, 2)]
    log(3)
    yield "children", [reap(child) for child in children]
    lines = peer.result().splitlines()
    yield "lines", [digest(b",".join(line for line in lines if line.startswith(b"%d " % name))) for name in range(4)]


@case()
def child_writes_while_parent_reads(link: Link) -> Observations:
    """One process may sleep reading a socket while another writes to it, as in a terminal client."""
    sock, peer = link.busy()
    before_ending(sock, peer)
    reader = Task(read, sock).blocked()
    peer.start(echo_and_close)
    yield "child", reap(fork(lambda: (sock.sendall(pattern(50_000)), sock.shutdown(SHUT_WR))))
    yield "reader", digest(reader.result())


def echo_and_close(sock: Socket) -> None:
    with sock:
        echo(sock, 1 << 30)


def wait_and_read(sock: Socket, call: str) -> object:
    return call != "recv" and waits(sock.fileno(), 5 * TIMEOUT)[call](), sock.recv(10)


@case()
def stopped_and_continued(link: Link) -> Observations:
    """Job control does not end a blocked read, poll or select."""
    sock, peer = link.busy()
    for call in ("recv", "poll", "select"):
        peer.start(wait_and_read, call)
        until_asleep(peer.pid)
        os.kill(peer.pid, signal.SIGSTOP)
        os.waitpid(peer.pid, os.WUNTRACED)
        os.kill(peer.pid, signal.SIGCONT)
        until_asleep(peer.pid)
        sock.sendall(b"go on")
        yield call, peer.result()


@case(each={name: f"wait_in_{name}" for name in ("poll", "epoll", "send", "sendfile", "syscall")})
def cancelled_in(link: Link, wait: str) -> Observations:
    """pthread_cancel ends a thread in any blocked call, and a close afterwards still reaches the peer."""
    sock, peer = link.busy()
    sent = fill(sock) if wait.startswith("wait_in_send") else b""
    epoll = watch(sock, EPOLLIN)
    yield "cancelled", library().cancel_blocked(getattr(library(), wait), sock.fileno(), epoll.fileno())
    yield "woken", woken(sock, peer)
    before_ending(sock, peer)
    sock.close()
    yield "peer reads", peer.read().startswith(sent)


@case()
def highest_numbers(link: Link) -> Observations:
    """A program may move its own descriptors to the top of its table, as shells do."""
    resource.setrlimit(resource.RLIMIT_NOFILE, (256, 256))
    sock, peer = link.busy()
    file = link.file(b"abcdefgh")
    peer.send(b"pending")
    yield "unused", [(attempt(os.read, fd, 1), ready(fd)) for fd in range(252, 256)]
    yield "moved", [os.read(os.dup2(file, fd), 1) for fd in range(248, 256)]
    yield "talks", (read(sock, 7), talk(sock, peer), woken(sock, peer))


@case()
def many_connections(link: Link) -> Observations:
    """Of many busy connections, poll, select and epoll name exactly those that have bytes or have ended."""
    pairs = [link.busy_pair_in_one_thread() for _ in range(24)]
    nears = [near for near, _ in pairs]
    poller, epoll, index = select.poll(), select.epoll(), {near.fileno(): number for number, near in enumerate(nears)}
    for near in nears:
        poller.register(near, POLLIN)
        epoll.register(near, EPOLLIN)
    for near, far in pairs[::5]:
        far.send(b"x")
        ready(near, POLLIN, TIMEOUT)
    for near, far in pairs[3::7]:
        before_ending(near, far)
        far.close()
        ready(near, POLLRDHUP, TIMEOUT)
    for name, found in (("poll", poller.poll(0)), ("epoll", epoll.poll(0))):
        yield name, sorted((index[fd], mask) for fd, mask in found)
    yield "select", sorted(index[near.fileno()] for near in select.select(nears, [], [], 0)[0])


@case(over="tcp", promoted=False)
def fast_open(link: Link) -> Observations:
    """A connection that was opened by its first send carries the whole stream."""
    listener = link.listen()
    attempt(listener.setsockopt, socket.IPPROTO_TCP, socket.TCP_FASTOPEN, 4)
    sock = Socket()
    needs("TCP Fast Open", attempt(sock.sendto, b"first", socket.MSG_FASTOPEN, listener.getsockname()) == 5)
    peer = Peer.holding(lambda: accept(listener))
    yield "first", peer.read(5)
    warm_up(sock, peer)
    yield "talks", talk(sock, peer)


@case(over="tcp")
def connected_at_the_second_try(link: Link) -> Observations:
    """A socket whose first connect was refused is promoted like any other."""
    listener, sock = Socket(), Socket()
    listener.bind(("127.0.0.1", 0))
    yield "first", attempt(sock.connect, listener.getsockname())
    listener.listen()
    sock.connect(listener.getsockname())
    sock.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    peer = Peer.holding(lambda: accept(listener))
    warm_up(sock, peer)
    yield "talks", talk(sock, peer)
