"""The rarer vectored calls: many messages at once, and the forms that take an offset."""

import os
from ctypes import addressof, create_string_buffer
from select import POLLIN
from socket import MSG_DONTWAIT, SHUT_WR
from struct import Struct, pack

from harness import TIMEOUT, Link, Observations, Socket, attempt, c, case, ready
from last_proof import before_ending

MMSGHDR = Struct("16xPN24xI4x")  # msg_iov, msg_iovlen and msg_len
MSG_WAITFORONE = 0x10000


class Vector:
    """An iovec array and its buffers, each given as its bytes or its size."""

    def __init__(self, *pieces: bytes | int) -> None:
        self.buffers = [create_string_buffer(piece, len(piece)) if isinstance(piece, bytes)
                        else create_string_buffer(piece) for piece in pieces]
        self.array = create_string_buffer(b"".join(pack("PN", addressof(piece), len(piece)) for piece in self.buffers))

    def content(self) -> list[bytes]:
        return [buffer.value for buffer in self.buffers]


def many(function: str, sock: Socket, vectors: list[Vector], *rest: object) -> object:
    """Call sendmmsg or recvmmsg, and give its result with each message's length and buffers."""
    headers = b"".join(MMSGHDR.pack(addressof(vector.array), len(vector.buffers), 99) for vector in vectors)
    array = create_string_buffer(headers, len(headers))
    count = c(function, sock.fileno(), array, len(vectors), *rest)
    return count, [length for _, _, length in MMSGHDR.iter_unpack(array.raw)], [vector.content() for vector in vectors]


@case()
def send_many(link: Link) -> Observations:
    """sendmmsg sends its messages in order among ordinary sends, and reports each one's length."""
    sock, peer = link.busy()
    sock.sendall(b"<")
    yield "sent", many("sendmmsg", sock, [Vector(b"ab", b"c"), Vector(b""), Vector(b"defg")], 0)
    yield "none", many("sendmmsg", sock, [], 0)
    sock.sendall(b">")
    before_ending(sock, peer)
    sock.shutdown(SHUT_WR)
    yield "shut down", many("sendmmsg", sock, [Vector(b"x")], 0)
    yield "peer reads", peer.read()


@case()
def receive_many(link: Link) -> Observations:
    """recvmmsg fills one message after another, and waits for all, for one or for none."""
    sock, peer = link.busy()
    yield "nothing yet", many("recvmmsg", sock, [Vector(4)], MSG_DONTWAIT, None)
    with peer.soon(Socket.sendall, b"abcdefg"):
        yield "for one", many("recvmmsg", sock, [Vector(1, 2), Vector(10), Vector(10)], MSG_WAITFORONE, None)
    peer.send(b"hij")
    with peer.soon(Socket.sendall, b"klm"):
        yield "for all", many("recvmmsg", sock, [Vector(3), Vector(10)], 0, None)
    peer.send(b"end")
    before_ending(sock, peer)
    peer.close()
    yield "at the end", many("recvmmsg", sock, [Vector(10), Vector(10)], 0, None)


@case(each={"plain": ("preadv2", "pwritev2"), "64": ("preadv64v2", "pwritev64v2")})
def with_an_offset(link: Link, functions: tuple[str, str]) -> Observations:
    """preadv2 and pwritev2 use the stream at offset -1, honour RWF_NOWAIT, and refuse any other offset."""
    sock, peer = link.busy()
    (preadv2, pwritev2), fd = functions, sock.fileno()
    sent, received = Vector(b"ab", b"cde"), Vector(3, 10)
    yield "would wait", c(preadv2, fd, received.array, 2, -1, os.RWF_NOWAIT)
    sock.sendall(b"<")
    yield "write", [c(pwritev2, fd, sent.array, 2, offset, 0) for offset in (0, -1)]
    sock.sendall(b">")
    peer.send(peer.read(7))
    ready(sock, POLLIN, TIMEOUT)
    yield "pread", attempt(os.pread, fd, 10, 0)
    yield "read", ([c(preadv2, fd, received.array, 2, offset, 0) for offset in (0, -1)], received.content())
