"""A client that makes COUNT exchanges for each line "WORD COUNT" of its input: tapped.py redis|http|echo|PATH [PORT].

It prints a line when they are done.
"""

import http.client
import socket
import sys


def redis(word):
    # The servers use read, recv, write and writev, so this covers the other calls.
    sock.sendmsg([b"*2\r\n$4\r\nECHO\r\n", f"${len(word)}\r\n{word}\r\n".encode()])
    size = len(f"${len(word)}\r\n{word}\r\n")
    sock.recv(1, socket.MSG_PEEK)
    assert sock.recvmsg(size, 0, socket.MSG_WAITALL)[0].endswith(f"{word}\r\n".encode())


def echo(word: str) -> None:
    sock.sendall(word.encode())
    assert sock.recv(len(word), socket.MSG_WAITALL) == word.encode()


def web(word):
    connection.request("GET", f"/{word}")
    connection.getresponse().read()


if sys.argv[1] == "http":
    connection, exchange = http.client.HTTPConnection("::1", int(sys.argv[2])), web
elif sys.argv[1] in ("redis", "echo"):
    sock, exchange = socket.create_connection(("127.0.0.1", int(sys.argv[2]))), globals()[sys.argv[1]]
else:
    sock, exchange = socket.socket(socket.AF_UNIX), redis
    sock.connect(sys.argv[1])
for line in sys.stdin:
    word, count = line.split()
    for _ in range(int(count)):
        exchange(word)
    print(flush=True)
