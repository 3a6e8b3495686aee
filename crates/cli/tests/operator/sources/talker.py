"""A server and clients that go on until they are stopped: talker.py ROLE IP PORT [PYTHON TO RUN FIRST].

Every client checks each byte that comes back. On a line of input it prints how many it has checked.
"""

import ctypes
import os
import random
import resource
import socket
import sys
import threading
import time

PATTERN = random.Random(1).randbytes(1_000_003)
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


def ping(address):
    sock = socket.create_connection(address)
    while True:
        exchange(sock, 1 + checked % 997)


def short(address):
    while True:
        with socket.create_connection(address) as sock:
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
    sock = socket.create_connection(address)
    start(send, sock)
    while True:
        check(sock.recv(100_000))


def flood(address):
    sock = socket.create_connection(address)
    for _ in range(3000):
        exchange(sock, 10)
    while True:
        sock.sendall(bytes(100_000))


def answer(sock):
    with sock:
        try:
            while data := sock.recv(65536):
                if data.startswith(bytes(64)):
                    time.sleep(0.01)
                else:
                    sock.sendall(data)
        except ConnectionError:
            pass


def server(address):
    listener = socket.create_server(address)
    print("listening", flush=True)
    while True:
        start(answer, listener.accept()[0])


def forking(address):
    listener = socket.create_server(address)
    print("listening", flush=True)
    while True:
        with listener.accept()[0] as sock:
            if os.fork() == 0:
                answer(sock)
                os._exit(0)


def start(work, argument):
    threading.Thread(target=work, args=[argument], daemon=True).start()


def rename(name):
    ctypes.CDLL(None).prctl(15, name)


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
