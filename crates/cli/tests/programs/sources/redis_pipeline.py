"""Makes a connection to the Redis on the given port busy, then writes 50 MB of commands before it reads a reply."""

import socket
import sys
from random import Random

COMMANDS, SIZE = 50_000, 1000

with socket.create_connection(("127.0.0.1", int(sys.argv[1]))) as sock, sock.makefile("rb") as replies:
    for _ in range(1000):
        sock.sendall(b"PING\r\n")
        assert replies.readline() == b"+PONG\r\n"
    random = Random(0)
    values = [b"$%d\r\n%b\r\n" % (SIZE, random.randbytes(SIZE)) for _ in range(COMMANDS)]
    sock.sendall(b"".join(b"*2\r\n$4\r\nECHO\r\n" + value for value in values))
    right = sum(replies.read(len(value)) == value for value in values)
    print(f"{right} of {COMMANDS} replies are right", flush=True)
    sys.stdin.read()
