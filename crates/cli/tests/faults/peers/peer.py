"""One end of a connection, which does a command for each line of its input and answers with a line.

Usage: peer.py LEDGER

Both directions carry the same endless pattern, and every byte read is checked against it. After each call, the file
LEDGER holds the bytes sent and received so far, so they are known even once this process is stopped or killed.

The answer is `ok` unless the command gives one. A call that fails is answered with the name of its error, and the end
of the stream with `end`.
"""

import errno
import os
import random
import resource
import select
import signal
import socket
import struct
import sys
from contextlib import suppress
from types import SimpleNamespace

PERIOD = 65521
LARGEST_CALL = 1 << 20
PATTERN = random.Random(0).randbytes(PERIOD) * (LARGEST_CALL // PERIOD + 2)
MESSAGE = 100
ENDLESS = 1 << 60
PAGE = resource.getpagesize()
HEADER_SIZE = 4096  # as in crates/shm/src/channel.rs


def pattern(position, size):
    start = position % PERIOD
    return PATTERN[start : start + size]


def socket_for(address):
    """A new socket, and the address in Python's form. It is a port on loopback, or a path."""
    if isinstance(address, int):
        return socket.socket(), ("127.0.0.1", address)
    return socket.socket(socket.AF_UNIX), address


def raw_write(fd, data):
    """Writes as a JIT's code would, by a system call instruction that is in no library."""
    import ctypes
    import mmap

    code = mmap.mmap(-1, PAGE, prot=mmap.PROT_READ | mmap.PROT_WRITE | mmap.PROT_EXEC)
    code.write(bytes.fromhex("b8 01 00 00 00  0f 05  c3"))  # mov eax, 1; syscall; ret
    signature = ctypes.CFUNCTYPE(ctypes.c_long, ctypes.c_long, ctypes.c_char_p, ctypes.c_long)
    return signature(ctypes.addressof(ctypes.c_char.from_buffer(code)))(fd, data, len(data))


def header():
    """The header of the connection's shared memory."""
    import ctypes

    with open("/proc/self/maps") as maps:
        (mapping,) = (line for line in maps if "memfd:tollfree-ring" in line)
    return memoryview((ctypes.c_char * HEADER_SIZE).from_address(int(mapping.split("-")[0], 16))).cast("B")


class Stream:
    """The commands of an ordinary program."""

    def __init__(self, ledger):
        self.ledger = os.open(ledger, os.O_WRONLY)
        self.sent = self.received = 0
        self.poller = None

    def record(self, sent=0, received=0):
        self.sent += sent
        self.received += received
        os.pwrite(self.ledger, struct.pack("QQ", self.sent, self.received), 0)

    def listen(self, address):
        self.listener, address = socket_for(address)
        self.listener.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        self.listener.bind(address)
        self.listener.listen()

    def accept(self):
        with self.listener:
            return self.use(self.listener.accept()[0])

    def connect(self, address):
        connection, address = socket_for(address)
        connection.connect(address)
        return self.use(connection)

    def use(self, connection):
        """Answers with the socket's inode."""
        self.socket = connection
        self.record(-self.sent, -self.received)
        if connection.family == socket.AF_INET:
            connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        return os.fstat(connection.fileno()).st_ino

    def use_epoll(self):
        """From now on, reads wait in epoll and not in the read itself."""
        self.poller = select.epoll()
        self.poller.register(self.socket, select.EPOLLIN)

    def use_poll(self):
        """Likewise in poll."""
        self.poller = select.poll()
        self.poller.register(self.socket, select.POLLIN)

    def use_select(self):
        """Likewise in select."""
        self.poller = SimpleNamespace(poll=lambda: select.select([self.socket], [], []))

    def close(self):
        self.socket.close()
        self.poller = None

    def send(self, size=MESSAGE):
        goal = self.sent + size
        while self.sent < goal:
            self.record(sent=self.socket.send(pattern(self.sent, min(goal - self.sent, LARGEST_CALL))))

    def receive(self, size=MESSAGE):
        goal = self.received + size
        while self.received < goal:
            data = self.read(min(goal - self.received, LARGEST_CALL))
            if not data:
                raise EOFError
            assert data == pattern(self.received, len(data)), f"wrong bytes after {self.received}"
            self.record(received=len(data))

    def read(self, size):
        while self.poller:
            self.poller.poll()
            try:
                return self.socket.recv(size, socket.MSG_DONTWAIT)
            except BlockingIOError:
                pass
        return self.socket.recv(size)

    def flood(self):
        self.send(ENDLESS)

    def drain(self):
        self.receive(ENDLESS)

    def ping(self, rounds):
        for _ in range(rounds):
            self.send()
            self.receive()

    def pong(self, rounds):
        for _ in range(rounds):
            self.receive()
            self.send()

    def begin(self, command, *arguments):
        """Answers `ok` before a command as well, so that any sleep from then on is known to be the command's."""
        print("ok", flush=True)
        return getattr(self, command)(*arguments)

    def serve(self):
        for line in sys.stdin:
            command, *words = line.split()
            try:
                answer = getattr(self, command)(*(int(word) if word.isdigit() else word for word in words))
            except EOFError:
                answer = "end"
            except OSError as error:
                answer = errno.errorcode[error.errno]
            print("ok" if answer is None else answer, flush=True)


class Peer(Stream):
    """The commands that cause faults."""

    def starve(self, name, spare_pages=96):
        """Lowers a soft limit to where the program can go on, but a ring cannot be set up."""
        signal.signal(signal.SIGXFSZ, signal.SIG_DFL)
        with open("/proc/self/statm") as sizes:
            mapped, lowest_free = int(sizes.read().split()[0]) * PAGE, sizes.fileno()
        soft = {"NOFILE": lowest_free, "AS": mapped + spare_pages * PAGE, "FSIZE": PAGE}[name]
        self.starved = getattr(resource, f"RLIMIT_{name}")
        self.plenty = resource.getrlimit(self.starved)
        resource.setrlimit(self.starved, (soft, self.plenty[1]))

    def starve_for_good(self, name):
        """Lowers the hard limit too, with nothing to spare."""
        self.starve(name, 0)
        resource.setrlimit(self.starved, [resource.getrlimit(self.starved)[0]] * 2)

    def restore_limit(self):
        resource.setrlimit(self.starved, self.plenty)

    def cap_descriptors(self, limit):
        resource.setrlimit(resource.RLIMIT_NOFILE, (limit, limit))

    def count_free_descriptors(self):
        """Answers with how many more files can be open at once."""
        files = []
        try:
            while True:
                files.append(os.open(os.devnull, os.O_RDONLY))
        except OSError as error:
            assert error.errno == errno.EMFILE
        for file in files:
            os.close(file)
        return len(files)

    def corrupt(self, kind, seed):
        """Overwrites the header of the shared memory."""
        noise = random.Random(seed)
        garbage = {
            "repeated": bytes([seed]) * HEADER_SIZE,
            "random": noise.randbytes(HEADER_SIZE),
            "small": b"".join(struct.pack("I", noise.randrange(1 << 16)) for _ in range(HEADER_SIZE // 4)),
        }[kind]
        header()[:] = garbage

    def tamper(self, seed):
        """Changes one word near the start of one cache line, and leaves the rest of the header believable."""
        noise, page = random.Random(seed), header()
        offset = noise.randrange(0, len(bytes(page).rstrip(b"\0")), 64) + 4 * noise.randrange(4)
        (old,) = struct.unpack_from("I", page, offset)
        new = noise.choice([0, -1, old + 1, old - 1, old + (1 << 18), old ^ 1 << noise.randrange(32)])
        struct.pack_into("I", page, offset, new % (1 << 32))

    def try_calls(self):
        """Makes calls that need not wait, whatever comes of them."""
        room = bytearray(LARGEST_CALL)
        for size in (1, MESSAGE, LARGEST_CALL):
            select.select([self.socket], [self.socket], [], 0)
            for flags in (socket.MSG_PEEK, 0):
                with suppress(BlockingIOError, ConnectionError):
                    self.socket.recv_into(room, size, flags | socket.MSG_DONTWAIT)
            with suppress(BlockingIOError, ConnectionError):
                self.socket.send(pattern(0, size), socket.MSG_DONTWAIT)

    def discard(self):
        """Reads to the end without checking."""
        while self.read(LARGEST_CALL):
            pass
        raise EOFError

    def fork(self):
        """Has a child that exits at once."""
        os.waitpid(os.fork() or os._exit(0), 0)

    def send_wake_up(self):
        """Wakes the other end, unknown to the library at this one. The doorbell is the only other socket here."""
        links = {int(entry.name): os.readlink(entry) for entry in os.scandir("/proc/self/fd")}
        (doorbell,) = (fd for fd, link in links.items() if link.startswith("socket:") and fd != self.socket.fileno())
        assert raw_write(doorbell, b"\0") == 1

    def send_raw(self):
        self.record(sent=raw_write(self.socket.fileno(), pattern(self.sent, MESSAGE)))

    def shut_down(self):
        self.socket.shutdown(socket.SHUT_WR)

    def hand_over(self):
        """Sends the socket to a receiver that could be any program, and goes on using it."""
        sender, receiver = socket.socketpair(socket.AF_UNIX, socket.SOCK_DGRAM)
        with sender, receiver:
            socket.send_fds(sender, [b"x"], [self.socket.fileno()])

    def unshare_network(self):
        """Moves to a network namespace with no address, where no TCP socket can be made to stand in for this one."""
        import ctypes

        assert ctypes.CDLL(None).unshare(0x40000000) == 0

    def describe(self):
        """Answers as `holder.c` does."""
        names = (self.socket.getsockname(), self.socket.getpeername())
        local, remote = (name if isinstance(name, str) else f"{name[0]}:{name[1]}" for name in names)
        return f"{os.fstat(self.socket.fileno()).st_ino} [{local}] [{remote}]"

    def become(self, program):
        self.socket.set_inheritable(True)
        os.execv(program, [program, str(self.socket.fileno())])


if __name__ == "__main__":
    Peer(sys.argv[1]).serve()
