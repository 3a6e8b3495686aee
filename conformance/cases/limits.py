"""Calls at the edges: long lists, many arguments, small stacks, and limits on descriptors and memory."""

import os
import resource
import subprocess
from collections.abc import Callable
from ctypes import c_double, c_void_p, create_string_buffer
from pwd import getpwnam
from select import POLLIN
from socket import AF_UNIX, MSG_PEEK, SOCK_DGRAM, recv_fds, send_fds, socketpair
from struct import iter_unpack, pack

from harness import (OVERFLOW, TIMEOUT, Link, Observations, Peer, Socket, attempt, c, case, digest, echo, fork, libc,
                     library, native, needs, pattern, queued, read, ready, reap, talk, time_struct, warm_up, widen,
                     woken)
from last_proof import before_ending

MOST_VECTORS = 1024
MCL_CURRENT, MCL_FUTURE = 1, 2


def all_arrived(sock: Socket, size: int) -> None:
    while queued(sock) < size:
        ready(sock, POLLIN, TIMEOUT)


def in_the_ring(peer: Peer, data: bytes) -> None:
    peer.send(data)


def partly_in_the_kernel(peer: Peer, data: bytes) -> None:
    """Control data, even an empty list of it, is for the kernel to send."""
    peer.send(data[:100])
    peer.call(Socket.sendmsg, [data[100:]], [(0, 0, b"")])


@case(each={"ring": in_the_ring, "both_routes": partly_in_the_kernel})
def most_vectors_from(link: Link, send: Callable[[Peer, bytes], None]) -> Observations:
    """A peek and a read fill as many vectors as one call may have."""
    sock, peer = link.busy()
    send(peer, pattern(MOST_VECTORS * 7))
    all_arrived(sock, MOST_VECTORS * 7)
    peeked, taken = ([bytearray(7) for _ in range(MOST_VECTORS)] for _ in range(2))
    yield "peek", (sock.recvmsg_into(peeked, 0, MSG_PEEK)[0], digest(b"".join(peeked)))
    yield "readv", (os.readv(sock.fileno(), taken), digest(b"".join(taken)))


@case()
def most_vectors_overflow(link: Link) -> Observations:
    """One writev of as many vectors, and of more than a ring holds, is taken whole while nobody reads."""
    sock, peer = link.busy()
    widen(sock)
    size = OVERFLOW // MOST_VECTORS
    data = pattern(size * MOST_VECTORS)
    yield "writev", os.writev(sock.fileno(), [data[at:at + size] for at in range(0, len(data), size)])
    yield "peer reads", digest(peer.read(len(data)))


def set_limit(kind: int, soft: int) -> None:
    resource.setrlimit(kind, (soft, resource.getrlimit(kind)[1]))


@case()
def select_with_a_huge_count(link: Link) -> Observations:
    """A count far beyond the sets, as from getdtablesize, touches nothing after them."""
    sock, peer = link.busy()
    peer.send(b"x")
    wanted = (1 << sock.fileno()).to_bytes(128, "little")
    for count in (1025, 20_000, 1 << 20, 2**31 - 1):
        bits = create_string_buffer(wanted + b"\xff" * (1 << 17))
        result = c("select", count, bits, None, None, create_string_buffer(time_struct(TIMEOUT)))
        yield f"count {count}", (result, bits.raw[:128] == wanted, set(bits.raw[128:-1]))
    yield "negative", c("select", -1, create_string_buffer(wanted), None, None, None)


@case()
def select_above_the_usual_size(link: Link) -> Observations:
    """A longer set may name a socket with a high number."""
    sock, peer = link.busy()
    needs("2,000 descriptors", attempt(set_limit, resource.RLIMIT_NOFILE, 2000) is None)
    wanted = (1 << os.dup2(sock.fileno(), 1500)).to_bytes(256, "little")
    for count in (1501, 2000):
        bits = create_string_buffer(wanted, 256)
        with peer.soon(Socket.sendall, b"x"):
            yield f"count {count}", (c("select", count, bits, None, None, None), bits.raw == wanted, sock.recv(1))


@case()
def poll_at_the_descriptor_limit(link: Link) -> Observations:
    """poll takes as many entries as the limit allows, and no more."""
    sock, peer = link.busy()
    set_limit(resource.RLIMIT_NOFILE, 40)

    def poll(count: int) -> object:
        entries = create_string_buffer(pack("ihh", sock.fileno(), POLLIN, 0) + pack("ihh", -1, 0, 0) * 40, 8 * 41)
        result = c("poll", entries, count, -1)
        return result, result == 1 and [events for _, _, events in iter_unpack("ihh", entries.raw) if events]

    with peer.soon(Socket.sendall, b"x"):
        yield "at the limit", poll(40)
    yield "over it", poll(41)
    yield "talks", (sock.recv(1), talk(sock, peer))


@case(also_unread=True)
def forked_holder_after_a_full_table(link: Link, unread: bytes) -> Observations:
    """A parent gets what its child left unread, though the child had used every descriptor since it got busy."""
    sock, peer = link.fresh()

    def child() -> None:
        resource.setrlimit(resource.RLIMIT_NOFILE, (64, 64))
        warm_up(sock, peer)
        peer.send(unread)
        while attempt(os.dup, 0) != "EMFILE":
            pass

    yield "child", reap(fork(child))
    yield "left over", digest(read(sock, len(unread)))
    yield "talks", talk(sock, peer)


@case(also_unread=True)
def forked_holder_with_a_full_table(link: Link, unread: bytes) -> Observations:
    """A parent with no descriptor to spare reads what its living child has left unread."""
    sock, peer = link.fresh()
    done_out, done_in = os.pipe()
    fork(lambda: (warm_up(sock, peer), peer.send(unread), os.write(done_in, b"x"), os.read(os.pipe()[0], 1)))
    os.read(done_out, 1)
    library()  # the probe cannot be loaded once the table is full
    set_limit(resource.RLIMIT_NOFILE, 32)
    while attempt(os.dup, 0) != "EMFILE":
        pass
    yield "left over", digest(read(sock, len(unread)))
    yield "talks", talk(sock, peer)


@case(each={"dprintf": (), "checked": (1,)})
def many_arguments_to(link: Link, level: tuple[int, ...]) -> Observations:
    """dprintf gets the integers and floats that come in registers and those that come on the stack."""
    sock, peer = link.busy()
    values = [value for number in range(12) for value in (number, c_double(number / 4), b"s%d" % number)]
    sock.sendall(b"<")
    yield "count", c("__dprintf_chk" if level else "dprintf", sock.fileno(), *level, b"%d %g %s," * 12, *values)
    sock.sendall(b">")
    before_ending(sock, peer)
    sock.close()
    yield "peer reads", peer.read()


@case(each={"execl": "execl", "execlp": "execlp", "execle": "execle"})
def many_arguments_through(link: Link, function: str) -> Observations:
    """The list forms of exec pass every argument on, and the new program gets the unread bytes."""
    sock, peer = link.busy()
    sock.set_inheritable(True)
    peer.send(b"unread\n")
    script = f'read line <&{sock.fileno()}; echo "$line $*" >&{sock.fileno()}'.encode()
    words = [b"word%d" % number for number in range(20)]
    yield "missing", c(function, b"/nonexistent", *words, None, None)
    yield "shell", reap(fork(lambda: c(function, b"/bin/sh", b"sh", b"-c", script, *words, None, None)))
    yield "peer reads", peer.read(len(b" ".join([b"unread", *words[1:]]) + b"\n"))
    before_ending(sock, peer)
    sock.close()
    yield "and then", peer.read()


@case(each={"before": True, "after": False})
def memory_locked(link: Link, before: bool) -> Observations:
    """A process that has locked all its memory is promoted, and forks with idle sockets without growing."""
    sock, peer = link.fresh() if before else link.busy()
    needs("the right to lock memory", c("mlockall", MCL_CURRENT | MCL_FUTURE) == 0)
    if before:
        warm_up(sock, peer)
    idle = [Socket() for _ in range(200)]
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    yield "child", reap(fork(idle.clear))
    yield "grew by under 20 MB", resource.getrusage(resource.RUSAGE_SELF).ru_maxrss - peak < 20_000
    yield "talks", (talk(sock, peer), woken(sock, peer))


@case(over="unix", promoted=False)
def memory_locked_without_privilege(_link: Link) -> Observations:
    """A small program still fits in the 8 MiB that anyone may lock."""
    needs("8 MiB of lockable memory", not 0 <= resource.getrlimit(resource.RLIMIT_MEMLOCK)[1] < 8 << 20)
    yield "status", subprocess.run([native("dynamic"), "lock", str(8 << 20)], check=False).returncode


@case()
def smallest_stack(link: Link) -> Observations:
    """A thread with the smallest stack there is gets its connection promoted, and waits in every way."""
    sock, peer = link.fresh()
    with peer.soon(echo, 2000, delay=0):
        yield "round trips", library().converse_on_a_small_stack(sock.fileno(), 2000)
    warm_up(sock, peer)


def receive_many(count: int) -> int:
    """Pass that many descriptors to this process in one message, and say how many arrived."""
    sender, receiver = socketpair(AF_UNIX, SOCK_DGRAM)
    with sender, receiver:
        send_fds(sender, [b"x"], [0] * count)
        return len(recv_fds(receiver, 1, count)[1])


def temporary_files(count: int) -> int:
    libc.tmpfile.restype = c_void_p
    return sum(bool(libc.tmpfile()) for _ in range(count))


@case(over="unix", promoted=False, each={"libc": temporary_files, "messages": receive_many})
def free_numbers_taken_by(_link: Link, take: Callable[[int], int]) -> Observations:
    """With many busy sockets and no room above the soft limit, every free number can still be had."""
    resource.setrlimit(resource.RLIMIT_NOFILE, (200, 200))
    pairs = [socketpair() for _ in range(50)]
    for near, far in pairs:
        for sender, receiver in [(near, far), (far, near)] * 150:
            sender.send(b"x")
            receiver.recv(1)
    yield "taken", [take(40), take(40), bool(getpwnam("root"))]
    yield "talk", {(near.send(b"y"), far.recv(1)) for near, far in pairs}


@case(over="unix")
def soft_limit_seen_by_a_thread(link: Link) -> Observations:
    """No thread ever sees another limit on descriptors, which a child would keep for good."""
    set_limit(resource.RLIMIT_NOFILE, 512)
    yield "changes", library().watch_the_descriptor_limit(200)
    link.busy()
