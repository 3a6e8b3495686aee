"""Hand-overs that cross each other, fail, or lose a process on the way."""

import os
import resource
import select
import signal
import socket
import time
from collections.abc import Callable

from harness import (PATIENCE, ROUND_TRIPS, UNREAD, Link, Observations, Peer, Socket, ask, attempt, case, digest,
                     echo, events, fork, pattern, read, reap, talk, warm_up, watch)
from holders import (adopt_orphans, become_static, leave_unread, receive_and_read, send_socket, unlaunched_heir,
                     until_relays_end)
from last_proof import before_ending

# A hand-over waits this long for the writer, and then starts a relay.
RESEND_TIMEOUT = 0.02


def with_unread(link: Link) -> tuple[Socket, Peer]:
    adopt_orphans()
    sock, peer = link.busy()
    leave_unread(peer, pattern(UNREAD))
    return sock, peer


def on_signal(go: int, action: Callable[[], object]) -> int:
    return fork(lambda: (os.read(go, 1), action()))


@case(each={f"{late}": late / 1000 for late in range(5)})
def mishap_bytes_read_as_a_relay_starts(link: Link, late: float) -> Observations:
    """A holder that reads the last unread bytes just as another starts a relay still gets the later ones."""
    (sock, peer), file = with_unread(link), link.file()
    child = fork(lambda: become_static(sock, file, 0))
    time.sleep(RESEND_TIMEOUT + late)
    yield "unread", digest(read(sock, UNREAD))
    yield "no more", attempt(sock.recv, 1, socket.MSG_DONTWAIT)
    yield "child", reap(child)
    yield "talks", talk(sock, peer)


@case()
def mishap_two_hand_overs_at_once(link: Link) -> Observations:
    """Programs that get one socket at the same moment share one relay, and the one that reads gets every byte."""
    (sock, peer), file, (go_out, go_in) = with_unread(link), link.file(), os.pipe()
    reader = on_signal(go_out, lambda: become_static(sock, file, 2 * UNREAD))
    others = [on_signal(go_out, lambda: become_static(sock, file, 0)) for _ in range(3)]
    os.write(go_in, b"four")
    yield "the others", [reap(pid) for pid in others]
    for start in range(0, UNREAD, 100):
        peer.send(pattern(UNREAD, "later")[start:start + 100])
    yield "reader", (reap(reader), digest(os.pread(file, 2 * UNREAD, 0)))
    yield "talks", talk(sock, peer)


@case()
def mishap_many_holders_call_a_relay(link: Link) -> Observations:
    """Sixty holders that make their first call together can all write."""
    (sock, peer), file, (go_out, go_in) = with_unread(link), link.file(), os.pipe()
    writers = [on_signal(go_out, lambda: sock.send(b"y")) for _ in range(60)]
    yield "program", reap(fork(lambda: become_static(sock, file, UNREAD)))
    os.write(go_in, bytes(60))
    yield "writers", {reap(pid) for pid in writers}
    yield "peer gets", peer.read(60)


@case()
def mishap_holder_killed_before_a_relay(link: Link) -> Observations:
    """The peer sees the end when the living holders have closed, also of a socket that is too old to have a locker."""
    (sock, peer), file = with_unread(link), link.file()
    before_ending(sock, peer)
    newer = [Socket() for _ in range(70)]
    idle = fork(signal.pause)
    os.kill(idle, signal.SIGKILL)
    yield "killed", reap(idle)
    program = fork(lambda: become_static(sock, file, UNREAD))
    for each in (sock, *newer):
        each.close()
    yield "program", reap(program)
    yield "peer sees", peer.read()
    peer.close()
    until_relays_end()


def kill_the_next_child(parent: int, known: set[int], number: int) -> None:
    while True:
        with open(f"/proc/{parent}/task/{parent}/children") as listing:
            new = set(map(int, listing.read().split())) - known - {os.getpid()}
        if new:
            time.sleep(RESEND_TIMEOUT / 4)
            return os.kill(new.pop(), number)


@case(each={"term": signal.SIGTERM, "kill": signal.SIGKILL})
def mishap_spawned_child_ends_by(link: Link, number: int) -> Observations:
    """A thread goes on with its socket when its child is ended between the spawn and the new program."""
    (sock, peer), parent = with_unread(link), os.getpid()
    killer = fork(lambda: kill_the_next_child(parent, {peer.pid}, number))
    sock.set_inheritable(True)
    yield "child", reap(os.posix_spawn("/bin/sleep", ["sleep", str(PATIENCE)], {}))
    yield "killer", reap(killer)
    yield "unread", digest(read(sock, UNREAD))
    yield "talks", talk(sock, peer)
    # That child may have ended before it handed anything over.
    yield "next child", reap(os.posix_spawn("/bin/true", ["true"], {}))


def converse(sock: Socket, peer: Peer, round_trips: int) -> None:
    with peer.soon(echo, 8 * round_trips, delay=0):
        ask(sock, round_trips)


def waits_while_the_parent_talks(link: Link, prepare: Callable[[Socket], select.epoll],
                                 meanwhile: Callable[[Socket], object]) -> Observations:
    sock, peer = link.busy()
    (ready_out, ready_in), (go_out, go_in), file = os.pipe(), os.pipe(), link.file()

    def wait() -> None:
        epoll = prepare(sock)
        os.write(ready_in, b"x")
        os.read(go_out, 1)
        os.write(file, repr((events(epoll), attempt(sock.recv, 10, socket.MSG_DONTWAIT))).encode())

    child = fork(wait)
    meanwhile(sock)
    os.read(ready_out, 1)
    converse(sock, peer, ROUND_TRIPS)
    peer.send(b"for you")
    os.write(go_in, b"x")
    yield "child", (reap(child), os.pread(file, 100, 0))
    converse(sock, peer, 5 * ROUND_TRIPS)  # the peer has backed off meanwhile


@case()
def mishap_exec_fails_in_a_holder(link: Link) -> Observations:
    """A holder whose `exec` has failed is still woken by the epoll set that it made before."""
    def prepare(sock: Socket) -> select.epoll:
        epoll = watch(sock, select.EPOLLIN)
        attempt(os.execv, "/etc/passwd", ["passwd"])
        return epoll

    yield from waits_while_the_parent_talks(link, prepare, lambda _: None)


@case()
def mishap_second_copy_is_closed(link: Link) -> Observations:
    """A holder that gets its own socket in a message, and closes that copy, is still woken for the first."""
    here, there = socket.socketpair()

    def prepare(sock: Socket) -> select.epoll:
        epoll = watch(sock, select.EPOLLIN)
        os.close(socket.recv_fds(there, 1, 1)[1][0])
        return epoll

    yield from waits_while_the_parent_talks(link, prepare, lambda sock: send_socket(sock, here))


@case()
def mishap_receiver_starts_after_the_message(link: Link) -> Observations:
    """A socket that is sent first has its unread bytes in a program that is started afterwards, and is not launched."""
    (sock, peer), (here, there) = with_unread(link), socket.socketpair()
    send_socket(sock, here)
    yield "taken", digest(unlaunched_heir(there).call(receive_and_read, UNREAD))
    yield "talks", talk(sock, peer)


@case()
def mishap_limit_reached_with_unread_bytes_in_a_set(link: Link) -> Observations:
    """The program gets every number up to its limit, while an epoll set watches a socket that has unread bytes."""
    resource.setrlimit(resource.RLIMIT_NOFILE, (256, 256))
    sock, peer = link.busy()
    epoll = watch(sock, select.EPOLLIN)
    leave_unread(peer, pattern(UNREAD))
    yield "events", events(epoll)
    socks: list[Socket] = []
    while isinstance(new := attempt(Socket), Socket):
        socks.append(new)
    yield "the last hundred", [each.fileno() for each in socks[-100:]] == list(range(156, 256))
    socks.clear()
    yield "unread", (events(epoll), digest(read(sock, UNREAD)))
    warm_up(sock, peer)
