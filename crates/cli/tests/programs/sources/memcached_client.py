"""Eight threads, each on its own connection to the given port, store and fetch values and raise one counter."""

import socket
import sys
from concurrent.futures import ThreadPoolExecutor
from random import Random

THREADS, ROUNDS = 8, 500


class Connection:
    def __init__(self) -> None:
        self.sock = socket.create_connection(("127.0.0.1", int(sys.argv[1])))
        self.replies = self.sock.makefile("rb")

    def ask(self, command: bytes) -> bytes:
        self.sock.sendall(command + b"\r\n")
        return self.replies.readline().rstrip()

    def store(self, key: bytes, value: bytes) -> None:
        assert self.ask(b"set %b 0 0 %d\r\n%b" % (key, len(value), value)) == b"STORED"

    def fetch(self, key: bytes) -> bytes:
        value = self.replies.read(int(self.ask(b"get " + key).split()[-1]))
        assert self.replies.read(7) == b"\r\nEND\r\n"
        return value


def work(thread: int) -> int:
    connection, random, key, right = connections[thread], Random(thread), b"key%d" % thread, 0
    for _ in range(ROUNDS):
        value = random.randbytes(random.randint(1, 8000))
        connection.store(key, value)
        right += connection.fetch(key) == value
        assert connection.ask(b"incr counter 1").isdigit()
    return right


connections = [Connection() for _ in range(THREADS)]
connections[0].store(b"counter", b"0")
with ThreadPoolExecutor(THREADS) as pool:
    total = sum(pool.map(work, range(THREADS)))
counter = int(connections[0].fetch(b"counter"))
print(f"{total} of {THREADS * ROUNDS} values are right, and the counter is at {counter}", flush=True)
sys.stdin.read()
