"""Echo servers that give their connection to another program. Their command line is described in ../handover.rs.

It follows the name of the server: `inetd` or `acceptor`.
"""

import os
import socket
import subprocess
import sys

PART = 100  # bytes that the acceptor reads for itself, which end within a request


def echo(sock: socket.socket, size: int) -> None:
    while size and (piece := sock.recv(min(size, 1 << 16))):
        sock.sendall(piece)
        size -= len(piece)


def serve_until_told(port: str, size: str) -> socket.socket:
    with socket.create_server(("127.0.0.1", int(port))) as listener:
        print("listening", flush=True)
        sock = listener.accept()[0]
    sock.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    echo(sock, int(size))
    sys.stdin.readline()
    return sock


def inetd(port: str, size: str) -> None:
    with serve_until_told(port, size) as sock:
        if not (handler := os.fork()):
            os.dup2(sock.fileno(), 0)
            os.dup2(sock.fileno(), 1)
            os.execvp("cat", ["cat"])
    print(handler, flush=True)
    os.waitpid(handler, 0)


def acceptor(port: str, size: str) -> None:
    here, there = socket.socketpair()
    with there:
        process = subprocess.Popen([sys.executable, "-B", __file__, "worker"], stdin=there)
    with serve_until_told(port, size) as sock:
        socket.send_fds(here, [sock.recv(PART, socket.MSG_WAITALL)], [sock.fileno()])
    print(process.pid, flush=True)
    process.wait()


def worker() -> None:
    part, (fd,), _, _ = socket.recv_fds(socket.socket(fileno=0), PART, 1)
    with socket.socket(fileno=fd) as sock:
        sock.sendall(part)
        echo(sock, sys.maxsize)


{"inetd": inetd, "acceptor": acceptor, "worker": worker}[sys.argv[1]](*sys.argv[2:])
