"""The inside of a run: case registration, busy connections, the peer, and the proof of promotion.

A case is a generator of (label, value) pairs. It asserts nothing: the plain run supplies the expected values.
"""

from __future__ import annotations

import ctypes
import errno
import fcntl
import importlib.util
import os
import pickle
import select
import signal
import socket
import struct
import sys
import termios
import threading
import time
import zlib
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, suppress
from functools import cache
from typing import Any, NamedTuple

Socket = socket.socket
Observations = Iterator[tuple[str, object]]
Caller = Callable[..., Any]  # runs action(socket, *args) at one end of a connection

ROUND_TRIPS = 2000  # of the warm-up
PAUSE = 0.04  # long enough to outlast any spinning; no outcome may depend on it
TIMEOUT = 2.0  # how long to wait for something that must happen
PATIENCE = TIMEOUT  # another name for it, which case files outside the suite import
UNREAD = 20_000  # bytes left pending by the *_unread variants; every kernel buffer holds that many
OVERFLOW = 300_000  # more than a ring holds; the kernel does hold it, once the sender has called widen()
STOP = b"\xffstop\xff"  # ends echo_until_stopped()

NEEDS = "needs "
ROUTE = "route: "
IN_KERNEL = "the kernel carried both directions"
ONE_WAY = "the kernel carried one direction"
BYPASSED = "the kernel carried nothing"


# Cases

class Case(NamedTuple):
    name: str
    summary: str
    file: str
    run: Callable[..., Observations]
    args: tuple[object, ...]
    transports: tuple[str, ...]
    promoted: bool


CASES: dict[str, Case] = {}


def case(over: str = "tcp unix", promoted: bool = True, also_unread: bool = False,
         each: Mapping[str, object] | None = None) -> Callable[[Any], Any]:
    """Register a case. `promoted=False` excuses its warm-up from promotion.

    `also_unread` adds a NAME_unread variant. `each` makes one case, NAME_KEY, for every key, and passes the key's value
    after the link.
    """

    def register(function: Any) -> Any:
        summary = function.__doc__
        variants: list[tuple[str, str, tuple[object, ...]]] = [(function.__name__, summary, ())]
        if each:
            variants = [(f"{function.__name__}_{key}", summary, (value,)) for key, value in each.items()]
        if also_unread:
            variants = [variant for name, _, args in variants for variant in (
                (name, summary, (*args, b"")),
                (f"{name}_unread", "The same, with unread bytes pending.", (*args, pattern(UNREAD, "unread"))))]
        for name, summary, args in variants:
            if name in CASES:
                raise ValueError(f"two cases are named {name}")
            CASES[name] = Case(name, summary, function.__code__.co_filename, function, args, tuple(over.split()),
                               promoted)
        return function

    return register


def load(file: str) -> None:
    name = "cases_" + os.path.basename(file).removesuffix(".py")
    spec = importlib.util.spec_from_file_location(name, file)
    assert spec and spec.loader, f"{file} is not a Python file"
    sys.modules[name] = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(sys.modules[name])


def python(entry: str, module: str = "harness") -> list[str]:
    """The command that calls a function of the suite in a fresh interpreter."""
    return [sys.executable, "-PSB", "-c", f"import {module}; {module}.{entry}()"]


def say(line: str) -> None:
    os.write(1, f"{line}\n".encode())


def main() -> None:
    file, name, transport, scratch = sys.argv[1:]
    load(file)
    for label, value in CASES[name].run(Link(transport, scratch), *CASES[name].args):
        say(f"{label}: {value!r}")


def needs(what: str, present: bool) -> None:
    """End a case that this machine cannot run."""
    if not present:
        say(NEEDS + what)
        sys.exit()


# Calls, with failure turned into an errno name

libc = ctypes.CDLL(None, use_errno=True)  # the global scope, so preloaded symbols come first


def c(function: str, *args: Any) -> int | str:
    """Call libc directly: unlike Python's own calls, this never retries on EINTR."""
    ctypes.set_errno(0)
    result = getattr(libc, function)(*(ctypes.c_long(arg) if isinstance(arg, int) else arg for arg in args))
    return errno.errorcode.get(ctypes.get_errno(), "no errno") if result == -1 else result


def c_read(function: str, fd: int, size: int, *rest: Any) -> bytes | str:
    """Call something shaped like read(fd, buffer, size, ...) and return the bytes."""
    buffer = ctypes.create_string_buffer(size)
    count = c(function, fd, buffer, size, *rest)
    return count if isinstance(count, str) else buffer.raw[:count]


def attempt(action: Callable[..., Any], *args: Any) -> Any:
    try:
        return action(*args)
    except OSError as error:
        return errno.errorcode[error.errno or 0]


def native(name: str) -> str:
    """The path of `library.so`, or of a program: `dynamic`, `entered` (static) or `static` (never launched)."""
    return os.path.join(os.environ["SUITE_NATIVE"], name)


@cache
def library() -> ctypes.CDLL:
    return ctypes.CDLL(native("library.so"))


def time_struct(seconds: float, per_second: int = 10**6) -> bytes:
    """A timeval, or with per_second=10**9 a timespec."""
    return struct.pack("ll", int(seconds), int(seconds % 1 * per_second))


@contextmanager
def alarms(restart: bool) -> Iterator[None]:
    """Deliver SIGALRM again and again, so that one is sure to land inside a blocking call."""
    signal.signal(signal.SIGALRM, lambda *_: None)
    signal.siginterrupt(signal.SIGALRM, not restart)
    signal.setitimer(signal.ITIMER_REAL, PAUSE / 2, PAUSE / 2)
    try:
        yield
    finally:
        signal.setitimer(signal.ITIMER_REAL, 0)


# Bytes

def pattern(size: int, seed: str = "") -> bytes:
    """Reproducible bytes. The period is prime, so a slip by any buffer size changes the checksum."""
    block = b"".join(zlib.crc32(f"{seed}{n}".encode()).to_bytes(4) for n in range(1025))[:4099]
    return (block * (size // len(block) + 1))[:size]


def digest(data: bytes | bytearray) -> str:
    return f"{len(data)} bytes, crc {zlib.crc32(data):08x}"


def abort(sock: Socket) -> None:
    sock.setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, struct.pack("ii", 1, 0))
    sock.close()


def read(sock: Socket, size: int = sys.maxsize) -> bytes:
    """Receive `size` bytes, or fewer if the stream ends first."""
    pieces = []
    while size and (piece := sock.recv(min(size, 1 << 16))):
        pieces.append(piece)
        size -= len(piece)
    return b"".join(pieces)


def echo(sock: Socket, size: int) -> None:
    while size and (piece := sock.recv(min(size, 1 << 16))):
        sock.sendall(piece)
        size -= len(piece)


def echo_until_stopped(sock: Socket) -> None:
    """Echo until STOP, which is echoed too."""
    tail = b""
    while tail != STOP and (piece := sock.recv(1 << 16)):
        sock.sendall(piece)
        tail = (tail + piece)[-len(STOP):]


def fill(sock: Socket) -> bytes:
    """Send until the connection stays full; return what it took. How much that is must not be observed."""
    block, taken = pattern(1 << 15, "fill"), bytearray()
    while len(taken) < 1 << 27:
        try:
            taken += block[:sock.send(block, socket.MSG_DONTWAIT)]
        except BlockingIOError:
            time.sleep(2 * PAUSE)  # a delayed acknowledgement can still make room
            if not ready(sock, select.POLLOUT):
                return bytes(taken)
    raise AssertionError("no back-pressure")


def widen(sock: Socket) -> None:
    sock.setsockopt(socket.SOL_SOCKET, socket.SO_SNDBUF, 2 * OVERFLOW)


def queued(sock: Socket) -> int:
    return int.from_bytes(fcntl.ioctl(sock, termios.FIONREAD, bytes(4)), sys.byteorder)


# Readiness

BITS = {name: getattr(select, f"POLL{name}") for name in ("IN", "PRI", "OUT", "ERR", "HUP", "NVAL", "RDHUP")}
ANYTHING = select.POLLIN | select.POLLPRI | select.POLLOUT | select.POLLRDHUP


def bits(mask: int) -> str:
    names = [name for name, bit in BITS.items() if mask & bit]
    others = mask & ~sum(BITS.values())
    return "|".join(names + [hex(others)] * bool(others))


def ready(fd: Any, wanted: int = ANYTHING, timeout: float = 0) -> str:
    """What poll says of one descriptor."""
    poller = select.poll()
    poller.register(fd, wanted)
    return "".join(bits(mask) for _, mask in poller.poll(timeout * 1000))


def once(sock: Socket, awaited: int) -> str:
    """Wait for one event, then give the whole state of the socket."""
    if not ready(sock, awaited, TIMEOUT):
        return "never happened"
    if awaited & (select.POLLHUP | select.POLLRDHUP):
        time.sleep(PAUSE / 4)  # the kernel sets the bits of a closing socket one at a time
    return ready(sock)


def watch(fd: Any, wanted: int) -> select.epoll:
    epoll = select.epoll()
    epoll.register(fd, wanted)
    return epoll


def events(epoll: select.epoll, timeout: float = TIMEOUT) -> list[str]:
    return sorted(bits(mask) for _, mask in epoll.poll(timeout))


def waits(fd: int, seconds: float) -> dict[str, Callable[[], object]]:
    """Every libc call that waits for one descriptor to become readable."""
    epoll, buffer, millis = watch(fd, select.EPOLLIN), ctypes.create_string_buffer, int(seconds * 1000)
    fd_set, pollfd = (1 << fd).to_bytes(128, "little"), struct.pack("ihh", fd, select.POLLIN, 0)
    timeval, timespec = time_struct(seconds), time_struct(seconds, 10**9)
    return {
        "select": lambda: c("select", fd + 1, buffer(fd_set), None, None, buffer(timeval)),
        "pselect": lambda: c("pselect", fd + 1, buffer(fd_set), None, None, timespec, None),
        "poll": lambda: c("poll", buffer(pollfd), 1, millis),
        "ppoll": lambda: c("ppoll", buffer(pollfd), 1, timespec, None),
        "epoll_wait": lambda: c("epoll_wait", epoll.fileno(), buffer(64), 4, millis),
        "epoll_pwait": lambda: c("epoll_pwait", epoll.fileno(), buffer(64), 4, millis, None),
        "epoll_pwait2": lambda: c("epoll_pwait2", epoll.fileno(), buffer(64), 4, timespec, None),
    }


# Two hosts

ADDRESSES = ("10.9.0.1", "10.9.0.2")
FAR_HOST, FOLDERS = "SUITE_FAR_HOST", "SUITE_FOLDERS"  # a process on the second host, and each host's folder
# A warm-up can outrun a gateway that waits for a CPU. So it comes in parts, between which the gateways catch up.
PARTS = 8 if FAR_HOST in os.environ else 1


def move_to_far_host() -> None:
    for kind in ("net", "mnt"):
        with open(f"/proc/{os.environ[FAR_HOST]}/ns/{kind}", "rb") as namespace:
            assert c("setns", namespace.fileno(), 0) == 0


def let_gateways_catch_up() -> None:
    """Between hosts, wait until all that either end has done has reached the other, as it has at once on loopback.

    A gateway takes a turn at its work between any two callers. Sealing the rings takes up to three round trips.
    """
    for folder in os.environ[FOLDERS].split(os.pathsep) * 3 if FOLDERS in os.environ else []:
        for _ in range(2):
            with suppress(OSError), Socket(socket.AF_UNIX) as call:  # a case may have left no descriptor
                call.connect(f"{folder}/tollfree-gateway")
                call.send(b"?")
                call.recv(1)


# Other threads and processes

class Task:
    """A call on another thread."""

    def __init__(self, action: Callable[..., Any], *args: Any) -> None:
        self.outcome: list[Any] = []
        self.thread = threading.Thread(target=lambda: self.outcome.append(attempt(action, *args)), daemon=True)
        self.thread.start()

    def blocked(self) -> Task:
        until_asleep(self.thread.native_id or 0)
        return self

    def result(self) -> Any:
        self.thread.join()
        return self.outcome[0]


def until_asleep(task_id: int) -> None:
    """Wait until a thread or process sleeps in the kernel, or has ended."""
    while True:
        time.sleep(PAUSE)
        try:
            with open(f"/proc/{task_id}/stat") as stat:
                if stat.read().rpartition(")")[2].split()[0] in "SZ":
                    return
        except (FileNotFoundError, ProcessLookupError):
            return


def fork(action: Callable[[], object]) -> int:
    """Run a function in a child that ends with _exit, and so closes nothing by itself."""
    if pid := os.fork():
        return pid
    try:
        action()
    except BaseException as error:  # noqa: BLE001 (nothing may unwind into the parent's code)
        say(f"child failed: {error!r}")
        os._exit(1)
    os._exit(0)


def reap(pid: int) -> int:
    return os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1])


class Peer:
    """Another process that holds one socket and does to it what it is told, over pipes."""

    def __init__(self, start: Callable[[int, int], int]) -> None:
        (their_orders, orders), (replies, their_replies) = os.pipe(), os.pipe()
        self.pid = start(their_orders, their_replies)
        os.close(their_orders)
        os.close(their_replies)
        self.orders, self.replies = os.fdopen(orders, "wb"), os.fdopen(replies, "rb")
        self.at_work = False

    @classmethod
    def holding(cls, obtain: Callable[[], Socket]) -> Peer:
        """Fork a peer, which calls `obtain` for its socket."""
        return cls(lambda orders, replies: fork(lambda: serve(obtain(), orders, replies)))

    @classmethod
    def outside(cls, listener: Socket) -> Peer:
        """Start a peer that connects from beyond the launcher, by way of a static program."""
        target = repr((int(listener.family), listener.getsockname()))
        command = [native("static"), "bare", *python("serve_outside"), target]
        return cls(lambda orders, replies: os.posix_spawn(command[0], command, os.environ, file_actions=[
            (os.POSIX_SPAWN_DUP2, orders, 0), (os.POSIX_SPAWN_DUP2, replies, 1)]))

    def start(self, action: Callable[..., Any], *args: Any, delay: float = 0) -> None:
        """Have it run action(socket, *args), a top-level function or a Socket method. Follow with result()."""
        pickle.dump((delay, action, args), self.orders)
        self.orders.flush()
        self.at_work = True

    def result(self) -> Any:
        self.at_work = False
        return pickle.load(self.replies)

    def call(self, action: Callable[..., Any], *args: Any) -> Any:
        self.start(action, *args)
        return self.result()

    def send(self, data: bytes) -> None:
        if data and (error := self.call(Socket.sendall, data)):
            raise AssertionError(f"the peer could not send: {error}")

    def read(self, size: int = sys.maxsize) -> Any:
        return self.call(read, size)

    def close(self) -> None:
        self.call(Socket.close)

    def kill(self) -> None:
        os.kill(self.pid, signal.SIGKILL)
        reap(self.pid)
        let_gateways_catch_up()

    @contextmanager
    def soon(self, action: Callable[..., Any], *args: Any, delay: float = PAUSE) -> Iterator[None]:
        """Have it act while the body is blocked."""
        self.start(action, *args, delay=delay)
        yield
        if isinstance(error := self.result(), str):
            raise AssertionError(f"the peer failed: {error}")  # noqa: TRY004 (a string is an errno name)


def serve(sock: Socket, orders_fd: int, replies_fd: int) -> None:
    with open(orders_fd, "rb") as orders, open(replies_fd, "wb") as replies:
        while orders.peek(1):
            delay, action, args = pickle.load(orders)
            time.sleep(delay)
            # A probe waits for its own bytes, and makes hundreds of calls.
            is_probe = action in (is_substitute, is_tcp, kernel_total, send_probe, came_through_kernel)
            catch_up: Callable[[], None] = (lambda: None) if is_probe else let_gateways_catch_up
            catch_up()
            result = attempt(action, sock, *args)
            catch_up()
            pickle.dump(result, replies)
            replies.flush()


def serve_outside() -> None:
    import ast

    serve(dial(*ast.literal_eval(sys.argv[1])), 0, 1)


# Connections

TRANSPORTS = {"tcp": (socket.AF_INET, "127.0.0.1"), "tcp6": (socket.AF_INET6, "::1"), "unix": (socket.AF_UNIX, "")}


def prompt(sock: Socket) -> Socket:
    """Turn off Nagle's delay, which would make arrival a matter of timing."""
    if sock.family != socket.AF_UNIX:
        sock.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    return sock


def dial(family: int, address: Any) -> Socket:
    sock = prompt(Socket(family))
    sock.connect(address)
    return sock


def accept(listener: Socket) -> Socket:
    with listener:
        return prompt(listener.accept()[0])


class Link:
    """Makes a case's connections, over the transport of this run."""

    def __init__(self, transport: str, scratch: str) -> None:
        self.transport, self.scratch, self.count = transport, scratch, 0

    def path(self) -> str:
        self.count += 1
        return f"{self.scratch}/{self.count}"

    def file(self, content: bytes = b"") -> int:
        fd = os.open(self.path(), os.O_RDWR | os.O_CREAT)
        os.pwrite(fd, content, 0)
        return fd

    def listen(self, address: str = "") -> Socket:
        family, host = TRANSPORTS[self.transport]
        listener = Socket(family)
        listener.bind((address or host, 0) if host else self.path())
        listener.listen()
        return listener

    def fresh(self) -> tuple[Socket, Peer]:
        """A connection to another process that has carried nothing yet."""
        is_far = FAR_HOST in os.environ
        listener = self.listen(ADDRESSES[0] if is_far else "")

        def connect() -> Socket:
            if is_far:
                move_to_far_host()
            return dial(listener.family, listener.getsockname())

        peer = Peer.holding(connect)
        sock = accept(listener)
        record(sock, peer)
        return sock, peer

    def busy(self) -> tuple[Socket, Peer]:
        """A warmed-up connection to another process."""
        sock, peer = self.fresh()
        warm_up(sock, peer)
        return sock, peer

    def pair(self) -> tuple[Socket, Socket]:
        """Both ends of a connection that has carried nothing yet."""
        listener = self.listen()
        near, far = dial(listener.family, listener.getsockname()), accept(listener)
        record(near, far)
        return near, far

    def busy_pair(self) -> tuple[Socket, Socket]:
        """Both ends of a connection, made by one thread and warmed up by two."""
        near, far = self.pair()
        warm_up_pair(near, far)
        return near, far

    def busy_pair_in_one_thread(self) -> tuple[Socket, Socket]:
        """The same at less cost, for cases that need many."""
        near, far = self.pair()
        for sender, receiver in [(near, far), (far, near)] * (ROUND_TRIPS // 4):
            sender.send(b"x")
            receiver.recv(1)
        route(near, caller(far))
        return near, far


def escape(sock: Socket) -> None:
    """Send a socket to a receiver that could be any program, so that the kernel has to carry the connection."""
    sender, receiver = socket.socketpair(socket.AF_UNIX, socket.SOCK_DGRAM)
    with sender, receiver:
        socket.send_fds(sender, [b"x"], [sock.fileno()])


def open_stream(sock: Socket, mode: bytes = b"r") -> ctypes.c_void_p:
    """Open a stdio stream on a socket."""
    libc.fdopen.restype = ctypes.c_void_p
    if not (stream := libc.fdopen(sock.fileno(), mode)):
        raise AssertionError("fdopen failed")
    return ctypes.c_void_p(stream)


def talk(sock: Socket, peer: Peer) -> bool:
    """Whether the connection still carries a short conversation."""
    with peer.soon(echo, 20 * 8, delay=0):
        return ask(sock, 20)


def woken(sock: Socket, peer: Peer) -> bytes:
    """What a receive brings that has had time to fall asleep."""
    with peer.soon(Socket.sendall, b"late", delay=2 * PAUSE):
        return sock.recv(10)


def ask(sock: Socket, round_trips: int) -> bool:
    for number in range(round_trips):
        message = number.to_bytes(8)
        sock.sendall(message)
        if (reply := read(sock, 8)) != message:
            raise AssertionError(f"round trip {number} brought back {reply!r}")
    return True


# Promotion

PROBE = bytes(range(64))
PROBES = 16  # in each direction
FINDINGS: set[str] = set()  # of this run's warm-ups

# The near end of each connection by its far end, for last_proof.py. Without it nothing is recorded or kept open.
CONNECTIONS: dict[Peer | Socket, Socket] | None = None


def warm_up(sock: Socket, peer: Peer) -> str:
    """Make a connection busy, then find out and report who carries it."""
    record(sock, peer)
    for _ in range(PARTS):
        with peer.soon(echo, ROUND_TRIPS // PARTS * 8, delay=0):
            ask(sock, ROUND_TRIPS // PARTS)
    return route(sock, peer.call)


def warm_up_pair(near: Socket, far: Socket) -> str:
    record(near, far)
    task = Task(echo, far, ROUND_TRIPS * 8)
    ask(near, ROUND_TRIPS)
    task.result()
    return route(near, caller(far))


def record(near: Socket, far: Peer | Socket) -> None:
    if CONNECTIONS is not None:
        CONNECTIONS[far] = near


def caller(end: Peer | Socket) -> Caller:
    return end.call if isinstance(end, Peer) else lambda action, *args: action(end, *args)


def route(sock: Socket, at_far_end: Caller) -> str:
    """Probe both directions, and report who carries them."""
    finding = (BYPASSED, ONE_WAY, IN_KERNEL)[probe(caller(sock), at_far_end) + probe(at_far_end, caller(sock))]
    say(ROUTE + finding)
    FINDINGS.add(finding)
    return finding


def probe(sender: Caller, receiver: Caller) -> bool:
    """Whether the kernel carries this direction."""
    if sender(is_substitute) or receiver(is_substitute):
        return True
    # Between hosts, writes follow the one for firewalls into the kernel until a late gateway says that it was read.
    return all(takes_kernel(sender, receiver) for _ in range(2 if FAR_HOST in os.environ else 1))


def takes_kernel(sender: Caller, receiver: Caller) -> bool:
    """Send messages in lockstep, and ask the kernel at the receiving end whether it has carried them."""
    start, seen = time.monotonic(), 0
    for _ in range(PROBES):
        before = receiver(kernel_total)
        sender(send_probe)
        seen += receiver(came_through_kernel, before)
    # A promoted TCP connection may make one write a second through the kernel, for firewalls to see.
    allowed = 1 + int(time.monotonic() - start) if receiver(is_tcp) else 0
    return seen > min(allowed, PROBES // 2)


def send_probe(sock: Socket) -> None:
    sock.sendall(PROBE)


def is_substitute(sock: Socket) -> bool:
    """Whether a relay stands behind a socket. Its bytes take the kernel, but too late for a probe to see that."""
    true = ctypes.create_string_buffer(12)
    assert library().raw_getsockopt(sock.fileno(), socket.SOL_SOCKET, socket.SO_PEERCRED, true, len(true)) == 0
    return true.raw != sock.getsockopt(socket.SOL_SOCKET, socket.SO_PEERCRED, len(true))


def is_tcp(sock: Socket) -> bool:
    return sock.family != socket.AF_UNIX


def receive_some(sock: Socket, size: int) -> bytes:
    """Wait for bytes that must come, whatever mode and time-out the case has given the socket."""
    while (piece := attempt(sock.recv, size)) == "EAGAIN":
        ready(sock, select.POLLIN, TIMEOUT)
    assert isinstance(piece, bytes) and piece, f"a probe got {piece!r}"
    return piece


def kernel_total(sock: Socket) -> int:
    """tcpi_bytes_received, by raw system call. Unix sockets keep no such count."""
    info = ctypes.create_string_buffer(136)
    if sock.family != socket.AF_UNIX:
        assert library().raw_getsockopt(sock.fileno(), socket.IPPROTO_TCP, socket.TCP_INFO, info, len(info)) == 0
    return int.from_bytes(info.raw[128:], sys.byteorder)


def came_through_kernel(sock: Socket, total_before: int) -> bool:
    """Receive a probe that is already sent, looking at the kernel's queue before any wrapper touches the socket."""
    waiting = ctypes.c_int()
    assert library().raw_ioctl(sock.fileno(), termios.FIONREAD, ctypes.byref(waiting)) == 0
    received = b""
    while len(received) < len(PROBE):
        received += receive_some(sock, len(PROBE) - len(received))
    assert received == PROBE
    return max(waiting.value, kernel_total(sock) - total_before) >= len(PROBE)
