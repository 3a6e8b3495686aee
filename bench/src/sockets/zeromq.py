"""One end of ZeroMQ's request and reply. The requester prints its count, its seconds and its p99 in microseconds."""

import sys
import time

import zmq

MESSAGE = b"x" * 64
WARM_UP = 500


def reply(address: str) -> None:
    socket = zmq.Context().socket(zmq.REP)
    socket.bind(address)
    print("ready")
    while True:
        socket.send(socket.recv())


def request(address: str, seconds: float) -> None:
    socket = zmq.Context().socket(zmq.REQ)
    socket.connect(address)

    def ask() -> float:
        sent = time.perf_counter()
        socket.send(MESSAGE)
        if socket.recv() != MESSAGE:
            sys.exit("wrong reply")
        return time.perf_counter() - sent

    for _ in range(WARM_UP):
        ask()
    print("ready")
    start, times = time.perf_counter(), []
    while (elapsed := time.perf_counter() - start) < seconds:
        times.append(ask())
    print(len(times), elapsed, sorted(times)[len(times) * 99 // 100] * 1e6)


if sys.argv[1] == "reply":
    reply(sys.argv[2])
else:
    request(sys.argv[2], float(sys.argv[3]))
