"""A client that makes numbered requests as its standard input tells it. The commands are described in ../handover.rs.

The arguments are `echo` or `postgresql`, and a port on 127.0.0.1.
"""

import select
import socket
import struct
import sys


class Client:
    def __init__(self) -> None:
        self.sent = self.answered = 0

    def request(self, number: int) -> None:
        raise NotImplementedError

    def check_answer(self, number: int) -> None:
        raise NotImplementedError

    def send(self, count: int) -> None:
        for _ in range(count):
            self.request(self.sent)
            self.sent += 1

    def collect(self) -> None:
        while self.answered < self.sent:
            self.check_answer(self.answered)
            self.answered += 1

    def talk(self, round_trips: int) -> None:
        for _ in range(round_trips):
            self.send(1)
            self.collect()

    def trickle(self, most: int) -> None:
        print("trickling", flush=True)
        while most and not select.select([sys.stdin], [], [], 0.0002)[0]:
            self.send(1)
            most -= 1
        sys.stdin.readline()

    def obey(self) -> None:
        for line in sys.stdin:
            command, *numbers = line.split()
            print(getattr(self, command)(*map(int, numbers)) or "ok", flush=True)


def message(number: int) -> bytes:
    return b"%063d\n" % number


class EchoClient(Client):
    def __init__(self, port: int) -> None:
        super().__init__()
        self.sock = socket.create_connection(("127.0.0.1", port))
        self.sock.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)

    def read(self, size: int) -> bytes:
        data = self.sock.recv(size, socket.MSG_WAITALL)
        assert len(data) == size, f"the stream ended after {data!r}"
        return data

    def request(self, number: int) -> None:
        self.sock.sendall(message(number))

    def check_answer(self, number: int) -> None:
        answer = self.read(len(message(number)))
        assert answer == message(number), f"request {number} brought back {answer!r}"


class PostgresqlClient(EchoClient):
    """Each request is a simple query that selects its own message."""

    def __init__(self, port: int) -> None:
        super().__init__(port)
        version = 3 << 16
        self.write(b"", struct.pack("!I", version) + b"user\0tester\0database\0postgres\0\0")
        self.rows()

    def write(self, kind: bytes, body: bytes) -> None:
        self.sock.sendall(kind + struct.pack("!I", 4 + len(body)) + body)

    def rows(self) -> list[bytes]:
        """Read up to ReadyForQuery, and give the only column of each DataRow."""
        rows = []
        while True:
            kind, size = struct.unpack("!cI", self.read(5))
            body = self.read(size - 4)
            assert kind != b"E", body
            if kind == b"D":
                rows.append(body[6:])
            if kind == b"Z":
                return rows

    def request(self, number: int) -> None:
        self.write(b"Q", b"SELECT '%s'\0" % message(number))

    def check_answer(self, number: int) -> None:
        rows = self.rows()
        assert rows == [message(number)], f"query {number} brought back {rows!r}"


if __name__ == "__main__":
    {"echo": EchoClient, "postgresql": PostgresqlClient}[sys.argv[1]](int(sys.argv[2])).obey()
