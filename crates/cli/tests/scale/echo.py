"""For each line of its input, has Redis echo random bytes on many connections, and checks them."""

import os
import socket
import sys


def connect(address: str) -> socket.socket:
    one = socket.socket(socket.AF_INET if address.isdigit() else socket.AF_UNIX)
    one.connect(("127.0.0.1", int(address)) if address.isdigit() else address)
    return one


count, rounds, length = map(int, sys.argv[2:])
connections = [connect(sys.argv[1]) for _ in range(count)]
for _ in sys.stdin:
    # A handshake needs a few calls that are close together, however slow the machine is.
    for start in sorted(rounds * list(range(0, count, 100))):
        answers = [(one, b"$%d\r\n%s\r\n" % (length, os.urandom(length))) for one in connections[start : start + 100]]
        for one, answer in answers:
            one.sendall(b"*2\r\n$4\r\nECHO\r\n" + answer)
        for one, answer in answers:
            if one.recv(len(answer), socket.MSG_WAITALL) != answer:
                sys.exit("wrong bytes")
    print("right", flush=True)
