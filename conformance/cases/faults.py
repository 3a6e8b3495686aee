"""Bad pointers, which fail with EFAULT, and the program's own faults, which still reach its handlers."""

import mmap
import os
import resource
import signal
from collections.abc import Callable
from ctypes import addressof, c_char, c_long, c_void_p, cast, create_string_buffer, memmove
from select import EPOLLIN, POLLIN
from socket import MSG_DONTWAIT, MSG_PEEK, MSG_WAITALL, SO_RCVTIMEO, SOL_SOCKET
from struct import Struct, pack

from harness import (PAUSE, TIMEOUT, Link, Observations, Socket, Task, c, c_read, case, digest, fork, libc, library,
                     pattern, read, reap, talk, time_struct, until_asleep, warm_up, watch)

PAGE = mmap.PAGESIZE
SIZE = 32 * PAGE
SYS_RT_SIGACTION = 13
EPOLL_CTL_MOD = 3
SIGACTION = Struct("QQ120xI4xQ")  # the handler, the part of the mask that the kernel keeps, the flags and the restorer
SA_SIGINFO, SA_ONSTACK, SA_NODEFER, SA_RESETHAND = 1 << 2, 1 << 27, 1 << 30, 1 << 31
MSGHDR = Struct("PIPNPNi4x")
KEPT: list[mmap.mmap] = []


def mapped(fd: int = -1, size: int = SIZE) -> int:
    KEPT.append(mmap.mmap(fd, size))
    return addressof(c_char.from_buffer(KEPT[-1]))


def protected(access: int, content: bytes = b"") -> int:
    memmove(address := mapped(), content, len(content))
    c("mprotect", address, SIZE, access)
    return address


def truncated() -> int:
    os.ftruncate(fd := os.memfd_create("truncated"), SIZE)
    address = mapped(fd)
    os.ftruncate(fd, 0)
    return address


def edge(good: int) -> int:
    """The address of that many good bytes, which bad ones follow."""
    address = mapped(size=2 * SIZE)
    c("mprotect", address + SIZE, SIZE, 0)
    return address + SIZE - good


BAD: dict[str, Callable[[], int]] = {
    "unmapped": lambda: 1 << 44,  # far from where the kernel places anything
    "inaccessible": lambda: protected(0),
    "truncated": truncated,
    "non_canonical": lambda: 1 << 60,
}


def message(parts: int, count: int = 1, name: tuple[int, int] = (0, 0), control: tuple[int, int] = (0, 0)) -> bytes:
    return MSGHDR.pack(*name, parts, count, *control, 0)


def placed(content: bytes) -> int:
    return protected(mmap.PROT_READ | mmap.PROT_WRITE, content)


def vector(*parts: int) -> int:
    return placed(pack(f"{len(parts)}N", *parts))


@case(each=BAD)
def write_from_memory_that_is(link: Link, make: Callable[[], int]) -> Observations:
    """A write from a bad buffer fails, and sends nothing."""
    sock, peer = link.busy()
    fd, bad = sock.fileno(), make()
    for size in 1, 100, 5000, SIZE:
        yield f"write {size}", (c("write", fd, bad, size), talk(sock, peer))
    yield "send", (c("send", fd, bad, 10, 0), talk(sock, peer))
    yield "writev", (c("writev", fd, vector(placed(b"good"), 4, bad, 10), 2), talk(sock, peer))
    yield "sendmsg", (c("sendmsg", fd, message(vector(bad, 10)), 0), talk(sock, peer))


@case(each={**BAD, "read_only": lambda: protected(mmap.PROT_READ), "good_in_part": lambda: edge(10)})
def read_into_memory_that_is(link: Link, make: Callable[[], int]) -> Observations:
    """A read into a bad buffer fails once there are bytes, and leaves them all."""
    sock, peer = link.busy()
    fd, bad = sock.fileno(), make()
    yield "empty", c("recv", fd, bad, 100, int(MSG_DONTWAIT))
    for size in 20, 5000:
        with peer.soon(Socket.sendall, pattern(size)):
            yield "woken", c("read", fd, bad, size)
        yield "read", c("read", fd, bad, size)
        yield "recv", [c("recv", fd, bad, size, int(flags)) for flags in (0, MSG_PEEK, MSG_WAITALL, MSG_DONTWAIT)]
        yield "readv", c("readv", fd, vector(mapped(), 4, bad, size), 2)
        yield "recvmsg", c("recvmsg", fd, placed(message(vector(bad, size))), 0)
        yield "bytes", digest(read(sock, size))


@case()
def buffer_that_is_good_as_far_as_needed(link: Link) -> Observations:
    """A read touches no more of its buffer than it has bytes for, and recv takes any length."""
    sock, peer = link.busy()
    peer.send(b"0123456789")
    yield "read", c("read", sock.fileno(), edge(10), 1000)
    peer.send(b"x")
    yield "endless read", c("read", sock.fileno(), mapped(), -1)
    yield "endless recv", c("recv", sock.fileno(), mapped(), -1, 0)


@case()
def write_that_is_good_in_part(link: Link) -> Observations:
    """A write that meets a bad page sends just the bytes that it says, however they are stored."""
    sock, peer = link.busy()
    yield "short", (c("write", sock.fileno(), edge(10), 20), talk(sock, peer))
    data, outcomes = pattern(100_000), set()
    memmove(start := edge(len(data)), data, len(data))
    for _ in range(140):
        sent = c("write", sock.fileno(), start, len(data) + PAGE)
        size = 0 if sent == "EFAULT" else int(sent)
        outcomes.add((size <= len(data), peer.read(size) == data[:size], talk(sock, peer)))
    yield "long", outcomes


@case(each=BAD)
def arguments_in_memory_that_is(link: Link, make: Callable[[], int]) -> Observations:
    """A call whose list, message, set, mask or option cannot be read fails, and leaves the bytes."""
    sock, peer = link.busy()
    fd, bad, epoll = sock.fileno(), make(), watch(sock, EPOLLIN)
    epoll.poll(0)
    peer.send(b"kept")
    entry, bits = placed(pack("ihh", fd, POLLIN, 0)), placed((1 << fd).to_bytes(128, "little"))
    calls = [("readv", fd, bad, 2), ("writev", fd, bad, 2), ("recvmsg", fd, bad, 0), ("sendmsg", fd, bad, 0),
             ("recvmsg", fd, placed(message(bad)), 0), ("sendmsg", fd, message(bad), 0),
             ("sendmsg", fd, message(vector(mapped(), 1), control=(bad, 24)), 0),
             ("recvmmsg", fd, bad, 1, 0, None), ("sendmmsg", fd, bad, 1, 0),
             ("recvmmsg", fd, placed(message(vector(mapped(), 1))), 1, 0, bad),
             ("poll", bad, 1, 0), ("ppoll", entry, 1, None, bad),
             ("select", fd + 1, bad, None, None, None), ("select", fd + 1, bits, bad, None, None),
             ("pselect", fd + 1, bits, None, None, None, bad), ("epoll_ctl", epoll.fileno(), EPOLL_CTL_MOD, fd, bad),
             ("epoll_pwait", epoll.fileno(), mapped(), 1, 0, bad),
             ("setsockopt", fd, SOL_SOCKET, SO_RCVTIMEO, bad, 16), ("connect", fd, bad, 16),
             ("sendfile", fd, link.file(b"file"), bad, 4)]
    for call in calls:
        yield str(call[0]), c(*call)
    yield "bytes", sock.recv(10)


@case(promoted=False, over="unix")
def bad_arguments_before_promotion(link: Link) -> Observations:
    """The same holds while the kernel carries the connection."""
    sock, peer = link.fresh()
    fd, bad = sock.fileno(), protected(0)
    yield "calls", [c("readv", fd, bad, 2), c("writev", fd, bad, 2), c("sendmsg", fd, bad, 0), c("poll", bad, 1, 0)]
    warm_up(sock, peer)


@case()
def answers_that_cannot_be_written(link: Link) -> Observations:
    """A call that cannot write its answer fails only once it has one, and a read has taken its bytes by then."""
    sock, peer = link.busy()
    fd, parts = sock.fileno(), vector(mapped(), 1)
    entry = protected(mmap.PROT_READ, pack("ihh", fd, POLLIN, 0))
    bits = protected(mmap.PROT_READ, (1 << fd).to_bytes(128, "little"))
    with peer.soon(Socket.sendall, b"abcdefg"):
        yield "poll", c("poll", entry, 1, -1)
    yield "select", c("select", fd + 1, bits, None, None, None)
    yield "recvmsg", c("recvmsg", fd, protected(mmap.PROT_READ, message(parts)), 0)
    yield "bad control", c("recvmsg", fd, placed(message(parts, control=(protected(0), 64))), 0)
    for length in protected(0), 0, placed(pack("i", -1)):
        yield "recvfrom", c("recvfrom", fd, mapped(), 1, 0, mapped(), length)
    yield "bytes", sock.recv(10)


@case()
def event_list_that_is_good_in_part(link: Link) -> Observations:
    """epoll_wait gives the events that fit before a bad page, and keeps the rest."""
    pairs = [link.busy_pair_in_one_thread() for _ in range(2)]
    epoll = watch(pairs[0][0], EPOLLIN)
    epoll.register(pairs[1][0], EPOLLIN)
    epoll.poll(0)
    for _, far in pairs:
        far.send(b"x")
    yield "in part", c("epoll_wait", epoll.fileno(), edge(12), 8, int(TIMEOUT * 1000))
    yield "whole", len(epoll.poll(TIMEOUT))


@case(over="unix", each={"inaccessible": 0, "read_only": mmap.PROT_READ})
def bad_event_list_that_is(link: Link, access: int) -> Observations:
    """epoll_wait with a bad list fails once there is an event, and keeps it."""
    sock, peer = link.busy()
    epoll = watch(sock, EPOLLIN)
    epoll.poll(0)
    peer.send(b"x")
    yield "wait", c("epoll_wait", epoll.fileno(), protected(access), 1, int(TIMEOUT * 1000))
    yield "again", len(epoll.poll(TIMEOUT))


@case(over="unix")
def wild_pointer_with_faults_blocked(link: Link) -> Observations:
    """A pointer near null, or MAP_FAILED, fails even on a thread that blocks every signal."""
    sock, peer = link.busy()
    signal.pthread_sigmask(signal.SIG_BLOCK, signal.valid_signals())
    yield "empty", c("read", sock.fileno(), -1, 2)
    peer.send(b"kept")
    for wild in 16, -1:
        yield "calls", [c(call, sock.fileno(), wild, 2) for call in ("read", "write", "readv", "writev")]
    yield "bytes", sock.recv(10)


def exchange(number: int, new: bytes | None = None) -> object:
    """sigaction, with the old action in a form that is the same in every run."""
    old = create_string_buffer(SIGACTION.size)
    c("sigaction", number, new, old)
    address, mask, flags, restorer = SIGACTION.unpack(old.raw)
    return {note_fault(): "ours", 0: "default", 1: "ignored"}.get(address, "another"), mask, hex(flags), bool(restorer)


def note_fault() -> int:
    return cast(library().note_fault, c_void_p).value or 0


def seen() -> list[int]:
    return list((c_long * 5).in_dll(library(), "fault_seen"))


FLAGS = {"plain": 0, "onstack": SA_ONSTACK, "nodefer": SA_NODEFER, "resethand": SA_RESETHAND}


@case(over="unix", each={f"{name}_{when}": (flags, when == "before") for name, flags in FLAGS.items()
                         for when in ("before", "after")})
def fault_handler(link: Link, setting: tuple[int, bool]) -> Observations:
    """A handler from before or after promotion gets the program's faults as it asked to, and no bad buffer's."""
    (flags, before), faults = setting, {signal.SIGSEGV: protected(0), signal.SIGBUS: truncated()}
    action = SIGACTION.pack(note_fault(), 1 << signal.SIGUSR2 - 1, flags | SA_SIGINFO, 0)
    library().use_alternate_stack()
    connection = None if before else link.busy()
    yield "at first", [exchange(number, action) for number in faults]
    sock, peer = connection or link.busy()
    for number, bad in faults.items():
        yield "as set", exchange(number)
        yield "bad buffer", (c("write", sock.fileno(), bad, 10), seen(), talk(sock, peer))
        yield "own fault", (library().touch(c_void_p(bad)), seen())
        yield "afterwards", (exchange(number), c("write", sock.fileno(), bad, 10), talk(sock, peer))


@case(over="unix")
def fault_handler_by_other_calls(link: Link) -> Observations:
    """signal and syscall read back the program's action, and whatever they set, a bad buffer fails."""
    sock, peer = link.busy()
    bad, old = protected(0), create_string_buffer(32)
    libc.signal.restype = c_void_p
    yield "raw at first", (c("syscall", SYS_RT_SIGACTION, signal.SIGSEGV, None, old, 8), old.raw)
    for handler in note_fault(), None:
        yield "signal", libc.signal(signal.SIGSEGV, c_void_p(handler)) == note_fault()
        yield "bad buffer", (exchange(signal.SIGSEGV), c("write", sock.fileno(), bad, 10), talk(sock, peer))
    yield "raw default", c("syscall", SYS_RT_SIGACTION, signal.SIGSEGV, bytes(32), None, 8)
    yield "bad buffer", (exchange(signal.SIGSEGV), c("write", sock.fileno(), bad, 10), talk(sock, peer))
    yield "bad actions", [c("syscall", SYS_RT_SIGACTION, signal.SIGSEGV, *pair, 8) for pair in ((bad, 0), (0, bad))]


@case(over="unix")
def stack_overflow_reaches_its_handler(link: Link) -> Observations:
    """A handler on the alternate stack still gets the overflow of a thread's own."""
    link.busy()
    library().use_alternate_stack()
    exchange(signal.SIGSEGV, SIGACTION.pack(note_fault(), 0, SA_SIGINFO | SA_ONSTACK, 0))
    resource.setrlimit(resource.RLIMIT_STACK, (1 << 20, resource.getrlimit(resource.RLIMIT_STACK)[1]))
    yield "overflow", (library().overflow_the_stack(), seen())


@case(over="unix")
def default_action_of_a_fault(link: Link) -> Observations:
    """With no handler, a fault or a sent signal kills by that signal. One that is ignored stays so in a new program."""
    link.busy()
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    resource.setrlimit(resource.RLIMIT_STACK, (1 << 20, resource.getrlimit(resource.RLIMIT_STACK)[1]))
    for name, make in BAD.items():
        yield name, reap(fork(lambda make=make: library().touch(c_void_p(make()))))
    yield "overflow", reap(fork(library().overflow_the_stack))
    for number in signal.SIGSEGV, signal.SIGBUS:
        yield "sent", reap(fork(lambda number=number: os.kill(os.getpid(), number)))
    signal.signal(signal.SIGSEGV, signal.SIG_IGN)
    yield "ignored", reap(fork(lambda: os.execv("/bin/sh", ["sh", "-c", "kill -SEGV $$"])))


@case(each={"segv": signal.SIGSEGV, "abrt": signal.SIGABRT})
def read_interrupted_by_a_sent(link: Link, number: int) -> Observations:
    """A fault's signal that another thread sends interrupts a read, like any other."""
    sock, _ = link.busy()
    exchange(number, SIGACTION.pack(note_fault(), 0, SA_SIGINFO, 0))
    sock.setsockopt(SOL_SOCKET, SO_RCVTIMEO, time_struct(TIMEOUT + PAUSE))
    Task(lambda: (until_asleep(os.getpid()), c("tgkill", os.getpid(), os.getpid(), number)))
    yield "recv", (c_read("recv", sock.fileno(), 10, 0), seen()[:2])
