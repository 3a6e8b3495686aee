"""A holder that is not launched gets every unread byte, whatever the writer is doing, at the cost of one relay."""

import fcntl
import os
import shlex
import socket
import time
from collections.abc import Callable
from ctypes import c_void_p, create_string_buffer

from crowd import Crowd
from harness import (OVERFLOW, UNREAD, Link, Observations, Peer, Socket, accept, attempt, c, case, dial, digest, fork,
                     libc, library, native, needs, pattern, read, reap, talk, until_asleep, warm_up, widen)
from holders import (NOBODY, adopt_orphans, become, become_static, identity, leave_unread, receive_and_read, relays,
                     send_socket, stopped, unlaunched_heir, until_relays_end)
from last_proof import before_ending

# Has a holder that is not launched read that many bytes, or up to the end of the stream, and gives what it read.
Taker = Callable[[Socket, int], bytes]

LATER = pattern(10_000, "later")
CLONE_NEWNET = 0x40000000


def by_exec(link: Link) -> Taker:
    def take(sock: Socket, size: int) -> bytes:
        file = link.file()
        if status := reap(fork(lambda: become_static(sock, file, size))):
            raise AssertionError(f"the program ended with {status}")
        return os.pread(file, size, 0)

    return take


def passing_to(receiver: Peer, carrier: Socket) -> Taker:
    def take(sock: Socket, size: int) -> bytes:
        send_socket(sock, carrier)
        return receiver.call(receive_and_read, size)

    return take


def by_rights(link: Link) -> Taker:
    listener = Socket(socket.AF_UNIX)
    listener.bind(link.path())
    listener.listen()
    return passing_to(Peer.outside(listener), accept(listener))


def by_inherited_pair(_link: Link) -> Taker:
    here, there = socket.socketpair()
    with there:
        return passing_to(unlaunched_heir(there), here)


Variant = tuple[Callable[[Link], Taker], int]
VARIANTS: dict[str, Variant] = {
    "exec": (by_exec, UNREAD), "exec_with_a_spill": (by_exec, OVERFLOW),
    "rights": (by_rights, UNREAD), "rights_with_a_spill": (by_rights, OVERFLOW)}


def pending(link: Link, variant: Variant) -> tuple[Socket, Peer, Callable[..., str]]:
    """A busy connection with unread bytes, and a function that has them taken, with `beyond` more if there are."""
    prepare, size = variant
    adopt_orphans()
    take = prepare(link)  # first, so that no process it starts inherits the socket
    sock, peer = link.busy()
    leave_unread(peer, pattern(size))
    return sock, peer, lambda beyond=0: digest(take(sock, size + beyond))


def carry_on(sock: Socket, peer: Peer, original: object) -> Observations:
    yield "at most one relay", len(relays()) <= 1
    yield "the same ends", identity(sock) == original
    yield "talks", talk(sock, peer)


def trickle(sock: Socket) -> None:
    for start in range(0, len(LATER), 100):
        sock.sendall(LATER[start:start + 100])
        time.sleep(0.0005)


@case(each=VARIANTS)
def unlaunched_with_busy_writer_by(link: Link, variant: Variant) -> Observations:
    """The holder gets the unread bytes, and then those that the writer keeps sending during the hand-over."""
    sock, peer, take = pending(link, variant)
    original = identity(sock)
    with peer.soon(trickle, delay=0):
        yield "taken", take(beyond=len(LATER))
    yield from carry_on(sock, peer, original)


@case(each=VARIANTS | {"inherited_pair": (by_inherited_pair, UNREAD)})
def unlaunched_with_stopped_writer_by(link: Link, variant: Variant) -> Observations:
    """The holder gets the unread bytes while the writer is stopped, and the writer repeats none when it continues."""
    sock, peer, take = pending(link, variant)
    original = identity(sock)
    with stopped(peer):
        yield "taken", take()
    yield from carry_on(sock, peer, original)


@case(each=VARIANTS)
def unlaunched_with_waiting_writer_by(link: Link, variant: Variant) -> Observations:
    """The holder gets the unread bytes while the writer sleeps until it has an answer."""
    sock, peer, take = pending(link, variant)
    original = identity(sock)
    peer.start(Socket.recv, 100)
    until_asleep(peer.pid)
    yield "taken", take()
    sock.sendall(b"answer")
    yield "writer gets", peer.result()
    yield from carry_on(sock, peer, original)


@case(each={"exec": UNREAD, "exec_with_a_spill": OVERFLOW})
def unlaunched_with_parent_as_writer_by(link: Link, size: int) -> Observations:
    """The holder gets the unread bytes while the writer, its own parent, waits for it to exit."""
    near, far = link.busy_pair_in_one_thread()
    widen(far)
    far.sendall(b"first")
    far.sendall(pattern(size))
    yield "taken", digest(by_exec(link)(near, 5 + size))
    far.sendall(b"later")
    yield "afterwards", read(near, 5)


def after(end: Callable[[Peer], None], link: Link, variant: Variant) -> Observations:
    sock, peer, take = pending(link, variant)
    before_ending(sock, peer)
    end(peer)
    yield "taken", take(beyond=1)
    yield "at most one relay", len(relays()) <= 1
    yield "end", sock.recv(1)
    sock.close()
    until_relays_end()


@case(each=VARIANTS)
def unlaunched_after_writer_closed_by(link: Link, variant: Variant) -> Observations:
    """The holder gets the unread bytes of a writer that has closed, then the end, and no relay outlives that."""
    yield from after(Peer.close, link, variant)


@case(each=VARIANTS)
def unlaunched_after_writer_killed_by(link: Link, variant: Variant) -> Observations:
    """The holder gets the unread bytes of a writer that was killed, then the end, and no relay outlives that."""
    yield from after(Peer.kill, link, variant)


@case(each={"closed": Peer.close, "killed": Peer.kill})
def sole_holder_after_writer(link: Link, end: Callable[[Peer], None]) -> Observations:
    """No relay is started when the writer is gone and the static program is the only holder."""
    adopt_orphans()
    sock, peer = link.busy()
    file, (go_out, go_in) = link.file(), os.pipe()
    leave_unread(peer, pattern(UNREAD))
    before_ending(sock, peer)
    end(peer)
    pid = fork(lambda: (os.read(go_out, 1), become_static(sock, file, UNREAD + 1)))
    sock.close()
    os.write(go_in, b"x")
    yield "status", reap(pid)
    yield "taken", digest(os.pread(file, UNREAD + 1, 0))
    yield "relays", len(relays())


def copier(link: Link) -> Callable[[list[Socket], int], object]:
    """A function that has system() start a static program, which reads that many bytes from each socket.

    The files are opened now, because another user may not be able to reach them.
    """
    program, file = os.open(native("static"), os.O_RDONLY), link.file()

    def copy(socks: list[Socket], size: int) -> object:
        for fd in (program, file, *(sock.fileno() for sock in socks)):
            os.set_inheritable(fd, True)
        static = f"/proc/self/fd/{program}"
        script = " && ".join(f"{static} copy {sock.fileno()} {file} {size}" for sock in socks)
        status = c("system", f"{static} bare /bin/sh -c {shlex.quote(script)}".encode())
        return status, digest(os.pread(file, size * len(socks), 0))

    return copy


def share_with_a_static_program(sock: Socket, peer: Peer, copy: Callable[..., object]) -> Observations:
    original = identity(sock)
    leave_unread(peer, pattern(UNREAD))
    yield "system", copy([sock], UNREAD // 2)
    yield "the rest", digest(read(sock, UNREAD // 2))
    yield from carry_on(sock, peer, original)


@case()
def static_by_system_without_root(link: Link) -> Observations:
    """system() of a static program works in an ordinary user's server, whose idle client is another user."""
    needs("root", os.geteuid() == 0)
    adopt_orphans()
    library()  # the other users may not be able to read it
    copy = copier(link)
    listener = link.listen() if link.transport == "tcp" else socket.create_server("", family=socket.AF_UNIX)

    def connect() -> Socket:
        become(NOBODY - 1)
        return dial(listener.family, listener.getsockname())

    peer = Peer.holding(connect)
    become(NOBODY)
    sock = accept(listener)
    warm_up(sock, peer)
    yield from share_with_a_static_program(sock, peer, copy)


@case()
def static_by_system_in_a_new_network(link: Link) -> Observations:
    """system() of a static program works after the server has moved to a network namespace with no interface up."""
    adopt_orphans()
    sock, peer = link.busy()
    needs("the right to make a network namespace", c("unshare", CLONE_NEWNET) == 0)
    yield from share_with_a_static_program(sock, peer, copier(link))


def attach_a_segment() -> tuple[int, c_void_p]:
    """Attach a new System V segment, which the kernel removes at its last detach."""
    ipc_private, ipc_rmid = 0, 0
    segment = int(c("shmget", ipc_private, 4096, 0o600))
    libc.shmat.restype = c_void_p
    address = c_void_p(libc.shmat(segment, None, 0))
    assert c("shmctl", segment, ipc_rmid, None) == 0
    return segment, address


def close_all(socks: list[Socket]) -> None:
    for sock in socks:
        sock.close()


@case()
def static_by_system_with_many_sockets(link: Link) -> Observations:
    """Fifty sockets with unread bytes cost one relay at most, which pins nothing and ends with its connections."""
    adopt_orphans()
    crowd = Crowd(link, 50).warm_up()
    (segment, address), path = attach_a_segment(), link.path()
    with open(path, "wb") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        os.set_inheritable(lock.fileno(), True)
        for index in range(50):
            crowd.send([index, index], pattern(1000, str(index)))
        yield "system", copier(link)(crowd.socks, 1500)
    yield "at most one relay", len(relays()) <= 1
    ipc_stat = 2
    yield "segment", (c("shmdt", address), c("shmctl", segment, ipc_stat, create_string_buffer(256)))
    with open(path, "wb") as lock:
        yield "lock", attempt(fcntl.flock, lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
    yield "the rest", digest(b"".join(read(sock, 500) for sock in crowd.socks))
    crowd.last_proof()
    close_all(crowd.socks)
    yield "ends", crowd.peer.call(read_all)
    crowd.peer.call(close_all)
    until_relays_end()


def read_all(socks: list[Socket]) -> set[bytes]:
    return {read(sock) for sock in socks}
