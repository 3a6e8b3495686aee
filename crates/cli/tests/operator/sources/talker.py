"""A server and clients that go on until they are stopped: talker.py ROLE IP PORT [PYTHON TO RUN FIRST].

An IP that starts with a slash is the path of a Unix socket. Every client checks each byte that comes back.
On a line of input it prints how many it has checked.
"""

import ctypes
import itertools
import os
import random
import resource
import socket
import subprocess
import sys
import threading
import time

PATTERN = random.Random(1).randbytes(1_000_003)
# How long the server takes over each piece of a flood, in seconds.
READER_PAUSE = 0.0
checked = 0


def piece(offset, size):
    start = offset % len(PATTERN)
    return (PATTERN[start : start + size] + PATTERN[: max(0, start + size - len(PATTERN))])[:size]


def check(data):
    global checked
    assert data and data == piece(checked, len(data)), f"wrong bytes after {checked}"
    checked += len(data)


def exchange(sock, size):
    sock.sendall(piece(checked, size))
    check(sock.recv(size, socket.MSG_WAITALL))


def connect(address):
    if not address[0].startswith("/"):
        return socket.create_connection(address)
    sock = socket.socket(socket.AF_UNIX)
    sock.connect(address[0])
    return sock


def listen(address):
    if address[0].startswith("/"):
        listener = socket.create_server(address[0], family=socket.AF_UNIX)
    else:
        listener = socket.create_server(address)
    print("listening", flush=True)
    return listener


def idle(address):
    with connect(address):
        threading.Event().wait()


def ping(address):
    sock = connect(address)
    while True:
        exchange(sock, 1 + checked % 997)


def short(address):
    while True:
        with connect(address) as sock:
            exchange(sock, 10)
        time.sleep(0.002)


def send(sock):
    sent, sizes = 0, random.Random(2)
    while True:
        size = sizes.choice([1, 100, 5000, 70_000])
        sock.sendall(piece(sent, size))
        sent += size
        # The reader never falls far behind, so that nothing spills.
        while sent - checked > 100_000:
            time.sleep(0.0001)


def stream(address):
    sock = connect(address)
    start(send, sock)
    while True:
        check(sock.recv(100_000))


def flood(address):
    sock = connect(address)
    for _ in range(3000):
        exchange(sock, 10)
    while True:
        sock.sendall(bytes(10_000))
        time.sleep(0.001)


def halves(address: tuple[str, int]) -> None:
    """Writes here, and reads in whatever `start` starts."""
    sock = connect(address)
    start(drain, sock)
    while True:
        sock.sendall(b"x")
        time.sleep(0.0002)


def drain(sock: socket.socket) -> None:
    while sock.recv(100):
        pass


def answer(sock):
    with sock:
        try:
            while data := sock.recv(65536):
                if data.startswith(bytes(64)):
                    time.sleep(READER_PAUSE)
                else:
                    sock.sendall(data)
        except ConnectionError:
            pass


def answer_without_copying(sock: socket.socket) -> None:
    """Takes turns at `splice` and at both forms of `sendfile`, once the client has sent "go"."""
    while (data := sock.recv(65536)) != b"go":
        sock.sendall(data)
    sock.sendall(data)
    (output, entry), file = os.pipe(), os.memfd_create("reply")
    for turn in itertools.cycle(["splice", "offset", "position"]):
        size = os.splice(sock.fileno(), entry, 65536)
        if size == 0:
            return
        if turn == "splice":
            os.splice(output, sock.fileno(), size)
        else:
            os.pwrite(file, os.read(output, size), 7)
            os.lseek(file, 7, os.SEEK_SET)
            os.sendfile(sock.fileno(), file, 7 if turn == "offset" else None, size)


def lend(sock: socket.socket, environment: dict[str, str]) -> None:
    """Runs a program that holds the socket, and does not use it."""
    subprocess.run(["/bin/true"], pass_fds=[sock.fileno()], env=environment, check=True)


def server(address):
    listener = listen(address)
    while True:
        start(answer, listener.accept()[0])


def forking(address):
    listener = listen(address)
    while True:
        with listener.accept()[0] as sock:
            if os.fork() == 0:
                answer(sock)
                os._exit(0)


def start(work, argument):
    threading.Thread(target=work, args=[argument], daemon=True).start()


def rename(name):
    ctypes.CDLL(None).prctl(15, name)


def submit_to_io_uring() -> None:
    setup, enter, syscall = 425, 426, ctypes.CDLL(None).syscall
    syscall(enter, syscall(setup, 1, ctypes.create_string_buffer(120)), 1, 0, 0, None, 0)


def limit_files(count):
    resource.setrlimit(resource.RLIMIT_NOFILE, (count, count))


def fail(failure):
    sys.excepthook(failure.exc_type, failure.exc_value, failure.exc_traceback)
    os._exit(1)


threading.excepthook = fail
role, ip, port, *preludes = sys.argv[1:]
for prelude in preludes:
    exec(prelude)  # noqa: S102 (the test that started it wrote this)
start(globals()[role], (ip, int(port)))
for _ in sys.stdin:
    print(checked, flush=True)
os._exit(0)
