"""Options and modes that are set on a busy socket, or that it inherits."""

import os
import signal
import socket
from fcntl import F_SETFL, F_SETOWN, fcntl, ioctl
from select import POLLIN, POLLRDHUP
from socket import (IPPROTO_TCP, MSG_MORE, MSG_OOB, MSG_PEEK, MSG_WAITALL, SO_RCVTIMEO, SO_SNDBUF, SOL_SOCKET,
                    TCP_CORK)
from struct import unpack
from termios import FIONBIO, TIOCOUTQ

from harness import (TIMEOUT, PAUSE, Link, Observations, Peer, Socket, accept, alarms, attempt, c, c_read, case, dial,
                     digest, fill, fork, once, pattern, read, ready, reap, talk, time_struct, warm_up)
from last_proof import before_ending

SO_PEEK_OFF = 42


def owns(sock: Socket, number: int) -> None:
    signal.pthread_sigmask(signal.SIG_BLOCK, [number])
    fcntl(sock, F_SETOWN, os.getpid())


@case(also_unread=True)
def signal_driven(link: Link, unread: bytes) -> Observations:
    """With O_ASYNC, new bytes raise SIGIO."""
    sock, peer = link.busy()
    peer.send(unread)
    owns(sock, signal.SIGIO)
    fcntl(sock, F_SETFL, os.O_ASYNC)
    yield "unread", digest(read(sock, len(unread)))
    signal.sigtimedwait([signal.SIGIO], 0)
    peer.send(b"new")
    yield "signalled", (signal.sigtimedwait([signal.SIGIO], TIMEOUT) is not None, sock.recv(10))


@case(over="tcp")
def urgent_signal(link: Link) -> Observations:
    """An urgent byte raises SIGURG, and with SO_OOBINLINE it stays in the stream."""
    sock, peer = link.busy()
    owns(sock, signal.SIGURG)
    sock.setsockopt(SOL_SOCKET, socket.SO_OOBINLINE, 1)
    peer.send(b"ab")
    peer.call(Socket.send, b"!", MSG_OOB)
    yield "signalled", signal.sigtimedwait([signal.SIGURG], TIMEOUT) is not None
    yield "reads", [(c("sockatmark", sock.fileno()), sock.recv(10)) for _ in range(2)]


@case(over="unix")
def peek_offset(link: Link) -> Observations:
    """SO_PEEK_OFF moves through bytes that were already waiting."""
    sock, peer = link.busy()
    peer.send(b"abcdef")
    sock.setsockopt(SOL_SOCKET, SO_PEEK_OFF, 0)
    yield "peeks", [sock.recv(2, MSG_PEEK) for _ in range(3)]
    yield "read", sock.recv(10)


@case(over="unix")
def credentials_with_bytes(link: Link) -> Observations:
    """With SO_PASSCRED, bytes come with their sender's process id."""
    sock, peer = link.busy()
    sock.setsockopt(SOL_SOCKET, socket.SO_PASSCRED, 1)
    peer.send(b"mine")
    data, control, _, _ = sock.recvmsg(10, 100)
    yield "received", (data, [(kind, unpack("i8x", body)[0] == peer.pid) for _, kind, body in control])


@case(over="tcp")
def corked(link: Link) -> Observations:
    """Bytes held back by TCP_CORK or MSG_MORE arrive in order once they are let go."""
    sock, peer = link.busy()
    sock.setsockopt(IPPROTO_TCP, TCP_CORK, 1)
    sock.sendall(b"head ")
    os.sendfile(sock.fileno(), link.file(b"body "), 0, 5)
    sock.setsockopt(IPPROTO_TCP, TCP_CORK, 0)
    sock.send(b"more ", MSG_MORE)
    sock.send(b"last")
    yield "peer reads", peer.read(19)


@case()
def time_out_from_the_start(link: Link) -> Observations:
    """A time-out set before the connection got busy still holds, until it is cleared."""
    sock, peer = link.fresh()
    sock.setsockopt(SOL_SOCKET, SO_RCVTIMEO, time_struct(0.5))
    warm_up(sock, peer)
    yield "timed out", attempt(sock.recv, 1)
    sock.setsockopt(SOL_SOCKET, SO_RCVTIMEO, time_struct(PAUSE))
    peer.send(b"part")
    yield "all or what came", sock.recv(10, MSG_WAITALL)
    sock.setsockopt(SOL_SOCKET, SO_RCVTIMEO, time_struct(0))
    with peer.soon(Socket.sendall, b"late", delay=3 * PAUSE):
        yield "cleared", sock.recv(10)


@case()
def mode_is_shared(link: Link) -> Observations:
    """O_NONBLOCK that is set through a copy, by ioctl or in a child holds for everyone."""
    sock, peer = link.busy()
    with sock.dup() as copy:
        ioctl(copy, FIONBIO, b"\1\0\0\0")
    yield "by a copy", attempt(sock.recv, 1)
    reap(fork(lambda: os.set_blocking(sock.fileno(), True)))
    with peer.soon(Socket.sendall, b"late"):
        yield "cleared by a child", sock.recv(10)
    reap(fork(lambda: os.set_blocking(sock.fileno(), False)))
    yield "set by a child", attempt(sock.recv, 1)


@case()
def small_send_buffer(link: Link) -> Observations:
    """With the smallest send buffer, a writer is stopped, let go again, and loses nothing."""
    sock, peer = link.busy()
    sock.setsockopt(SOL_SOCKET, SO_SNDBUF, 1)
    sent = fill(sock)
    yield "intact", peer.read(len(sent)) == sent
    yield "talks", talk(sock, peer)


def unsent(sock: Socket) -> int:
    return unpack("i", ioctl(sock, TIOCOUTQ, bytes(4)))[0]


@case(over="unix")
def output_queue(link: Link) -> Observations:
    """SIOCOUTQ is zero exactly when the peer has read everything."""
    sock, peer = link.busy()
    sock.sendall(pattern(1000))
    yield "unread", unsent(sock) >= 1000
    peer.read(1000)
    yield "read", unsent(sock)


@case()
def names(link: Link) -> Observations:
    """A busy socket has the names and the identity that it had, and refuses what a connected socket must."""
    sock, peer = link.fresh()

    def identity() -> object:
        return sock.getsockname(), sock.getpeername(), os.fstat(sock.fileno()).st_ino

    before = identity()
    warm_up(sock, peer)
    yield "same", identity() == before
    yield "refused", [attempt(sock.listen), attempt(sock.accept), attempt(sock.connect, sock.getsockname()),
                      attempt(sock.shutdown, 7), attempt(os.lseek, sock.fileno(), 0, 0), attempt(sock.recv, 1, MSG_OOB)]
    yield "talks", talk(sock, peer)


@case(over="tcp", also_unread=True)
def reconnect(link: Link, unread: bytes) -> Observations:
    """Connecting to AF_UNSPEC resets the peer and drops what is unread, and the socket can then be used again."""
    listener = link.listen()
    sock = dial(listener.family, listener.getsockname())
    peer = Peer.holding(lambda: (sock.close(), accept(listener))[1])
    warm_up(sock, peer)
    peer.send(unread)
    before_ending(sock, peer)
    yield "disconnected", c("connect", sock.fileno(), bytes(16), 16)
    yield "peer", peer.call(Socket.recv, 1)
    sock.connect(listener.getsockname())
    with accept(listener) as far:
        far.sendall(b"anew")
    yield "second life", read(sock)


@case()
def empty_calls(link: Link) -> Observations:
    """Calls for no bytes move none, wake nobody, and are not taken for the end."""
    sock, peer = link.busy()
    fd = sock.fileno()
    yield "sends", (sock.send(b""), os.write(fd, b""), os.writev(fd, []), peer.call(ready, POLLIN))
    yield "idle", (c_read("read", fd, 0), c_read("recv", fd, 0, socket.MSG_DONTWAIT))
    peer.send(b"x")
    ready(sock, POLLIN, TIMEOUT)
    yield "pending", (c_read("read", fd, 0), c_read("recv", fd, 0, 0), c_read("recv", fd, 0, MSG_PEEK), sock.recv(5))
    before_ending(sock, peer)
    peer.close()
    once(sock, POLLRDHUP)
    yield "ended", (c_read("recv", fd, 0, 0), attempt(sock.send, b""))


@case()
def interrupted_part_way(link: Link) -> Observations:
    """A signal ends MSG_WAITALL and a long send with what they have moved, even under SA_RESTART."""
    sock, peer = link.busy()
    peer.send(b"part")
    data = pattern(1 << 24)
    with alarms(restart=True):
        received, sent = c_read("recv", sock.fileno(), 10, MSG_WAITALL), c("write", sock.fileno(), data, len(data))
    yield "received", received
    before_ending(sock, peer)
    sock.close()
    yield "sent", (0 < int(sent) < len(data), peer.read() == data[:int(sent)])
