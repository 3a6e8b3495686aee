"""Has Redis echo random bytes on many connections, checks them, and then holds the connections open."""

import os
import socket
import sys

port, count, rounds, length = map(int, sys.argv[1:])
connections = [socket.create_connection(("127.0.0.1", port)) for _ in range(count)]
for _ in range(rounds):
    for start in range(0, count, 100):
        answers = [(one, b"$%d\r\n%s\r\n" % (length, os.urandom(length))) for one in connections[start : start + 100]]
        for one, answer in answers:
            one.sendall(b"*2\r\n$4\r\nECHO\r\n" + answer)
        for one, answer in answers:
            if one.recv(len(answer), socket.MSG_WAITALL) != answer:
                sys.exit("wrong bytes")
print("right", flush=True)
sys.stdin.read()
