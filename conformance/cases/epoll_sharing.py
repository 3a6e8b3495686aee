"""Epoll sets and their sockets with more than one name, waiter or set."""

import os
import select
import signal
import subprocess
import sys
import time
from collections.abc import Callable
from select import EPOLLET, EPOLLIN, EPOLLONESHOT, EPOLLOUT

from harness import (TIMEOUT, PAUSE, Link, Observations, Peer, Socket, Task, attempt, caller, case, digest, events,
                     fork, read, ready, reap, route, say, talk, until_asleep, watch)
from last_proof import before_ending


@case()
def epoll_in_a_child(link: Link) -> Observations:
    """A forked child is woken through the set that it inherited, and its changes reach the parent."""
    sock, peer = link.busy()
    epoll = watch(sock, EPOLLIN)

    def child() -> None:
        say(f"child woken: {events(epoll)}, {sock.recv(1)!r}")
        epoll.modify(sock, EPOLLIN | EPOLLOUT)

    pid = fork(child)
    until_asleep(pid)
    peer.send(b"ab")
    yield "child", reap(pid)
    yield "parent", (events(epoll), sock.recv(10), events(epoll))
    yield "talks", talk(sock, peer)


@case()
def epoll_duplicated(link: Link) -> Observations:
    """A copy of an epoll descriptor is the same set, also once the original is closed."""
    sock, peer = link.busy()
    original = watch(sock, EPOLLOUT)
    copy = select.epoll.fromfd(os.dup(original.fileno()))
    yield "known to the copy", (events(copy), attempt(copy.register, sock, EPOLLIN))
    copy.modify(sock, EPOLLIN)
    yield "changed for both", events(original, 0)
    original.close()
    yield "a new set under the old number", attempt(select.epoll().unregister, sock)
    with peer.soon(Socket.sendall, b"x"):
        yield "woken", events(copy)


@case()
def epoll_outlives_the_number(link: Link) -> Observations:
    """A registration lasts until the last copy of its socket is closed, and no longer."""
    sock, peer = link.busy()
    epoll, copy = watch(sock, EPOLLIN), sock.dup()
    sock.close()
    with peer.soon(Socket.sendall, b"x"):
        yield "one copy left", events(epoll)
    before_ending(copy, peer)
    copy.close()
    yield "none left", events(epoll, PAUSE)


@case()
def epoll_level_wakes_all(link: Link) -> Observations:
    """Every thread asleep on a set hears of a level-triggered event that nobody clears."""
    sock, peer = link.busy()
    epoll = watch(sock, EPOLLIN)
    waiters = [Task(events, epoll).blocked() for _ in range(3)]
    peer.send(b"x")
    yield "woken", [waiter.result() for waiter in waiters]


@case(each={"edge": EPOLLET, "one_shot": EPOLLONESHOT})
def epoll_wakes_one(link: Link, mode: int) -> Observations:
    """Of several threads asleep on a set, exactly one gets an edge-triggered or one-shot event."""
    sock, peer = link.busy()
    epoll, (heard_out, heard_in), (stop_out, stop_in) = watch(sock, EPOLLIN | mode), os.pipe(), os.pipe()
    epoll.register(stop_out, EPOLLIN)

    def wait() -> bool:
        found = [fd for fd, _ in epoll.poll(2 * TIMEOUT)]
        os.write(heard_in, b"x")
        return sock.fileno() in found

    waiters = [Task(wait).blocked() for _ in range(3)]
    peer.send(b"x")
    yield "heard", ready(heard_out, select.POLLIN, TIMEOUT)
    os.write(stop_in, b"x")
    yield "got the socket", sorted(waiter.result() for waiter in waiters)


@case()
def epoll_two_sets(link: Link) -> Observations:
    """One socket in two sets wakes a sleeper in each, and each set keeps its own mode."""
    sock, peer = link.busy()
    level, edge = watch(sock, EPOLLIN), watch(sock, EPOLLIN | EPOLLET)
    waiters = [Task(events, epoll).blocked() for epoll in (level, edge)]
    peer.send(b"a")
    yield "woken", [waiter.result() for waiter in waiters]
    yield "again", (events(level, 0), events(edge, 0))
    level.unregister(sock)
    with peer.soon(Socket.sendall, b"b"):
        yield "left in one", (events(edge), events(level, 0))


def exec_when_told() -> Callable[[], object]:
    """Fork a child that starts another program once the result is called, which then waits for it."""
    go_out, go_in = os.pipe()
    pid = fork(lambda: (os.read(go_out, 1), os.execv("/bin/true", ["true"])))
    return lambda: (os.write(go_in, b"x"), reap(pid))


def in_use(link: Link, mode: int) -> tuple[Socket, Peer, select.epoll]:
    """A busy socket that has had an event in a set which a new program would inherit."""
    sock, peer = link.busy()
    epoll = watch(sock, EPOLLIN | mode)
    os.set_inheritable(epoll.fileno(), True)
    for _ in range(2):
        epoll.modify(sock, EPOLLIN | mode)
        peer.send(b"x")
        events(epoll)
        sock.recv(1)
    return sock, peer, epoll


def rearm(sock: Socket, epoll: select.epoll) -> None:
    epoll.modify(sock, EPOLLIN | EPOLLONESHOT)


def delete(sock: Socket, epoll: select.epoll) -> None:
    epoll.unregister(sock)


def add_back(sock: Socket, epoll: select.epoll) -> None:
    epoll.register(sock, EPOLLIN)


def spend(sock: Socket, epoll: select.epoll) -> None:
    epoll.modify(sock, EPOLLIN | EPOLLOUT | EPOLLONESHOT)
    events(epoll)


Change = Callable[[Socket, select.epoll], None]


@case(each={"rearm": (spend, rearm), "add_back": (delete, add_back), "spend": (rearm, spend),
            "delete": (rearm, delete)})
def epoll_between_fork_and_exec(link: Link, changes: tuple[Change, Change]) -> Observations:
    """What the parent makes of a registration after a fork stands when the child starts another program."""
    sock, peer, epoll = in_use(link, EPOLLONESHOT)
    changes[0](sock, epoll)
    run_child = exec_when_told()
    changes[1](sock, epoll)
    waiter = Task(events, epoll, 10 * PAUSE if changes[1] in (spend, delete) else TIMEOUT).blocked()
    yield "child", run_child()
    peer.send(b"x")
    yield "events", waiter.result()


@case()
def epoll_changed_for_a_child(link: Link) -> Observations:
    """A child that waits in its parent's set gets the events that the parent asked for after the fork."""
    sock, _, epoll = in_use(link, 0)
    go_out, go_in = os.pipe()
    pid = fork(lambda: (os.read(go_out, 1), say(f"child: {events(epoll)}")))
    epoll.modify(sock, EPOLLOUT)
    os.write(go_in, b"x")
    yield "child", reap(pid)


@case()
def epoll_added_for_a_child(link: Link) -> Observations:
    """A child is woken for a busy socket that it does not have, and that its parent added after the fork."""
    epoll, (go_out, go_in) = select.epoll(), os.pipe()
    pid = fork(lambda: (os.read(go_out, 1), say(f"child: {events(epoll)}")))
    near, far = link.busy_pair()
    epoll.register(near, EPOLLIN)
    events(epoll, 0)
    far.send(b"x")
    os.write(go_in, b"x")
    yield "child", reap(pid)


@case(each={"exit": signal.SIGUSR1, "kill": signal.SIGKILL})
def epoll_after_children(link: Link, ending: int) -> Observations:
    """A socket that joined a set while children held it too is promoted once they have gone."""
    near, far = link.pair()
    epoll, (started_out, started_in) = select.epoll(), os.pipe()
    signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGUSR1])

    def child() -> None:
        near.close()
        far.close()
        os.write(started_in, b"x")
        signal.sigwait([signal.SIGUSR1])

    children = [(fork(child), os.read(started_out, 1))[0] for _ in range(20)]
    epoll.register(near, EPOLLIN)

    def converse() -> None:
        for _ in range(500):
            far.send(b"x")
            events(epoll)
            near.send(near.recv(1))
            far.recv(1)

    converse()
    yield "children", {(os.kill(pid, ending), reap(pid)) for pid in children}
    time.sleep(PAUSE)
    converse()
    route(near, caller(far))


@case()
def epoll_across_a_background_save(link: Link) -> Observations:
    """A set stays in use, and changes, while a child that never touches it comes and goes."""
    sock, peer, epoll = in_use(link, 0)
    go_out, go_in = os.pipe()
    pid = fork(lambda: os.read(go_out, 1))
    for change in (spend, rearm, delete, add_back):
        change(sock, epoll)
    peer.send(b"x")
    yield "with the child", (events(epoll), sock.recv(1))
    os.write(go_in, b"x")
    yield "child", reap(pid)
    peer.send(b"y")
    yield "without", (events(epoll), sock.recv(1))


@case()
def epoll_left_to_a_child(link: Link) -> Observations:
    """A daemon's set is as its parent last made it, although the daemon uses the socket before the set."""
    link.busy()
    done_out, done_in = os.pipe()

    def parent() -> None:
        near, far = link.busy_pair()
        epoll, (gone_out, gone_in) = watch(near, 0), os.pipe()
        events(epoll, 0)

        def daemon() -> None:
            os.close(gone_in)
            os.read(gone_out, 1)
            near.send(b"x")
            far.send(far.recv(1))
            say(f"daemon: {events(epoll)}")

        fork(daemon)
        epoll.modify(near, EPOLLIN)

    child = fork(parent)
    os.close(done_in)
    yield "both have ended", (os.read(done_out, 1), reap(child))


@case(also_unread=True)
def epoll_passed_to_a_program(link: Link, unread: bytes) -> Observations:
    """A set that loses its close-on-exec flag only in the child gives the new program its parent's own events."""
    sock, peer = link.busy()
    epoll = watch(sock, EPOLLIN | EPOLLOUT)
    events(epoll)
    peer.send(unread)
    program = f"import select; print(select.epoll.fromfd({epoll.fileno()}).poll({TIMEOUT}))"
    output = subprocess.check_output([sys.executable, "-Sc", program], pass_fds=[epoll.fileno(), sock.fileno()])
    yield "program", output.replace(str(sock.fileno()).encode(), b"socket", 1)
    yield "parent", (events(epoll), digest(read(sock, len(unread))), events(epoll))
