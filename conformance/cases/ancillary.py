"""The control data that comes with a stream's bytes: credentials, and how many bytes remain."""

import os
import socket
from select import POLLRDHUP
from socket import IPPROTO_TCP, MSG_PEEK, MSG_WAITALL, SHUT_WR, SO_PASSCRED, SO_PEERCRED, SOL_SOCKET
from struct import unpack

from harness import (OVERFLOW, TIMEOUT, Link, Observations, Peer, Socket, accept, attempt, case, dial, digest, escape,
                     library, needs, pattern, queued, ready, warm_up, widen)
from last_proof import before_ending

TCP_INQ = 36
USER = 1234


def with_remainder(sock: Socket, size: int, room: int = 100, flags: int = 0) -> object:
    data, control, reported, _ = sock.recvmsg(size, room, flags)
    return data, [(level, kind, int.from_bytes(body, "little")) for level, kind, body in control], reported


@case(over="tcp", each={"before": True, "after": False})
def remaining_bytes_asked(link: Link, before: bool) -> Observations:
    """With TCP_INQ, which gRPC sets, each message says how many bytes remain, and the end counts as one."""
    sock, peer = link.fresh() if before else link.busy()
    sock.setsockopt(IPPROTO_TCP, TCP_INQ, 1)
    warm_up(sock, peer)
    peer.send(b"0123456789")
    yield "peek", with_remainder(sock, 2, flags=MSG_PEEK)
    yield "little room", [with_remainder(sock, 1, room) for room in (0, 15, 16, 18, 20)]
    yield "the rest", with_remainder(sock, 100)
    before_ending(sock, peer)
    peer.send(b"last")
    peer.call(Socket.shutdown, SHUT_WR)
    ready(sock, POLLRDHUP, TIMEOUT)
    yield "at the end", [with_remainder(sock, 3) for _ in range(3)]


@case(over="tcp")
def remaining_bytes_across_routes(link: Link) -> Observations:
    """TCP_INQ does not cut a read short where the bytes change their route."""
    sock, peer = link.busy()
    sock.setsockopt(IPPROTO_TCP, TCP_INQ, 1)
    for _ in range(2):
        peer.send(b"ring")
        peer.call(Socket.sendmsg, [b"kernel"], [(0, 0, b"")])
    yield "read", (queued(sock), with_remainder(sock, 15), sock.recv(100))
    peer.call(widen)
    peer.send(pattern(OVERFLOW))
    yield "all", digest(sock.recv(OVERFLOW, MSG_WAITALL))


@case(over="unix")
def remaining_bytes_refused(link: Link) -> Observations:
    """A Unix socket refuses TCP_INQ, which gRPC tries on every socket."""
    sock, _ = link.busy()
    yield "set", attempt(sock.setsockopt, IPPROTO_TCP, TCP_INQ, 1)


def become(_sock: object, user: int) -> None:
    os.setresgid(user, user, user)
    os.setresuid(user, user, user)


def with_another_user(from_the_start: bool) -> tuple[Socket, Peer]:
    """A busy connection to a peer that is not root by now."""
    needs("root", os.geteuid() == 0)
    library()  # the other user may not be able to read it
    listener = Socket(socket.AF_UNIX)
    listener.bind("")
    listener.listen()

    def connect() -> Socket:
        become(None, USER if from_the_start else 0)
        return dial(listener.family, listener.getsockname())

    peer = Peer.holding(connect)
    sock = accept(listener)
    warm_up(sock, peer)
    peer.call(become, USER)
    return sock, peer


def with_sender(sock: Socket, sender: int, flags: int = 0) -> object:
    data, control, _, _ = sock.recvmsg(100, 100, flags)
    return data, [(pid == sender, user, group) for pid, user, group in (unpack("iII", body) for *_, body in control)]


PEERS = {"another_user": True, "dropped_privileges": False}


@case(over="unix", each=PEERS)
def credentials_asked_late_of(_link: Link, from_the_start: bool) -> Observations:
    """Bytes from before SO_PASSCRED was set are nobody's, and later ones are their sender's."""
    sock, peer = with_another_user(from_the_start)
    peer.send(b"early")
    sock.setsockopt(SOL_SOCKET, SO_PASSCRED, 1)
    peer.send(b"later")
    yield "peek", with_sender(sock, peer.pid, MSG_PEEK)
    yield "messages", [with_sender(sock, peer.pid) for _ in range(2)]


def ask_for_credentials(sock: Socket) -> None:
    sock.setsockopt(SOL_SOCKET, SO_PASSCRED, 1)


@case(over="unix", each=PEERS)
def relayed_credentials_with_bytes_of(_link: Link, from_the_start: bool) -> Observations:
    """After the socket was handed over with unread bytes, each side still learns who the other is now."""
    sock, peer = with_another_user(from_the_start)
    peer.send(b"early")
    escape(sock)
    ask_for_credentials(sock)
    yield "early", sock.recv(5)
    peer.send(b"later")
    yield "here", with_sender(sock, peer.pid)
    pid, *ids = unpack("iII", sock.getsockopt(SOL_SOCKET, SO_PEERCRED, 12))
    yield "at connect", (pid == peer.pid, ids)
    peer.call(ask_for_credentials)
    become(None, USER + 1)
    sock.sendall(b"reply")
    yield "there", peer.call(with_sender, os.getpid())
