"""What a socket still does after it was handed over with unread bytes that its idle peer could not send again."""

import os
import socket
from collections.abc import Callable
from select import EPOLLIN, POLLHUP, POLLPRI, POLLRDHUP
from socket import MSG_OOB, SHUT_WR, SO_LINGER, SO_PEERCRED, SO_RCVTIMEO, SOL_SOCKET
from struct import pack, unpack

from harness import (OVERFLOW, TIMEOUT, PAUSE, UNREAD, Link, Observations, Peer, Socket, abort, accept, attempt, c,
                     case, dial, digest, escape, events, fork, library, needs, once, open_stream, pattern, read, ready,
                     reap, talk, time_struct, warm_up, watch, widen)
from last_proof import before_ending

NOBODY = 65534


def relayed(link: Link) -> tuple[Socket, Peer]:
    sock, peer = link.busy()
    peer.send(pattern(UNREAD))
    escape(sock)
    return sock, peer


@case(over="tcp", each={"close": Peer.close, "kill": Peer.kill})
def relayed_reset_by(link: Link, end: Callable[[Peer], None]) -> Observations:
    """A peer that goes with our bytes unread resets the connection, after its own bytes."""
    sock, peer = relayed(link)
    sock.sendall(b"never all read")
    peer.read(1)
    before_ending(sock, peer)
    end(peer)
    yield "state", once(sock, POLLHUP)
    yield "bytes", digest(read(sock, UNREAD))
    yield "receives", [attempt(sock.recv, 10) for _ in range(2)]


@case(over="tcp")
def relayed_abort(link: Link) -> Observations:
    """An abortive close by the new holder reaches the peer as a reset."""
    sock, peer = relayed(link)
    yield "bytes", digest(read(sock, UNREAD))
    before_ending(sock, peer)
    peer.start(Socket.recv, 10)
    abort(sock)
    yield "peer", peer.result()


@case(over="tcp")
def relayed_close_with_unread_bytes(link: Link) -> Observations:
    """A new holder that closes without reading everything resets the connection."""
    sock, peer = relayed(link)
    sock.recv(1)
    before_ending(sock, peer)
    sock.close()
    yield "peer", (peer.call(once, POLLHUP), [peer.call(Socket.recv, 10) for _ in range(2)])


@case()
def relayed_writer_closes(link: Link) -> Observations:
    """All that the new holder wrote before it closed arrives, and then the end, though the peer reads only later."""
    sock, peer = relayed(link)
    yield "bytes", digest(read(sock, UNREAD))
    before_ending(sock, peer)
    widen(sock)
    sock.sendall(pattern(OVERFLOW // 3))
    sock.close()
    yield "peer reads", digest(peer.read())


@case()
def relayed_peer_closes(link: Link) -> Observations:
    """A new holder that keeps writing to a peer that has closed comes to fail."""
    sock, peer = relayed(link)
    yield "bytes", digest(read(sock, UNREAD))
    before_ending(sock, peer)
    peer.close()
    yield "end", sock.recv(1)
    yield "failed", attempt(sock.sendall, bytes(1 << 26)) in ("EPIPE", "ECONNRESET")
    yield "afterwards", attempt(sock.send, b"x")


@case()
def relayed_half_close(link: Link) -> Observations:
    """Each direction ends by itself."""
    sock, peer = relayed(link)
    before_ending(sock, peer)
    peer.call(Socket.shutdown, SHUT_WR)
    yield "state", once(sock, POLLRDHUP)
    yield "bytes", digest(read(sock))
    sock.sendall(b"answer")
    sock.shutdown(SHUT_WR)
    yield "peer reads", peer.read()


@case(over="unix", each={"own_user": None, "other_user": NOBODY})
def relayed_credentials_of(link: Link, user: int | None) -> Observations:
    """SO_PEERCRED still names the peer's user and group."""
    needs("root", user is None or os.geteuid() == 0)
    listener = Socket(socket.AF_UNIX)
    listener.bind("")
    listener.listen()

    def connect() -> Socket:
        if user:
            os.setgid(user)
            os.setuid(user)
        return dial(listener.family, listener.getsockname())

    library()  # the other user may not be able to read it
    peer = Peer.holding(connect)
    sock = accept(listener)
    warm_up(sock, peer)
    peer.send(pattern(UNREAD))
    escape(sock)
    yield "user and group", unpack("4xII", sock.getsockopt(SOL_SOCKET, SO_PEERCRED, 12))
    yield "bytes", digest(read(sock, UNREAD))


@case(over="tcp")
def relayed_urgent_data(link: Link) -> Observations:
    """An urgent byte stays out of the stream in either direction."""
    sock, peer = relayed(link)
    peer.call(Socket.send, b"ab!", MSG_OOB)
    peer.send(b"cd")
    yield "here", (ready(sock, POLLPRI, TIMEOUT), sock.recv(1, MSG_OOB), digest(read(sock, UNREAD + 4)))
    sock.send(b"ef?", MSG_OOB)
    sock.sendall(b"gh")
    yield "there", (peer.call(ready, POLLPRI, TIMEOUT), peer.call(Socket.recv, 1, MSG_OOB), peer.read(4))


def send_a_pipe(sock: Socket) -> None:
    reader, writer = os.pipe()
    os.write(writer, b"piped")
    socket.send_fds(sock, [b"x"], [reader])


def receive_a_pipe(sock: Socket) -> object:
    data, fds, _, _ = socket.recv_fds(sock, 10, 2)
    return data, [os.read(fd, 10) for fd in fds]


@case(over="unix")
def relayed_descriptors(link: Link) -> Observations:
    """Descriptors still pass in either direction."""
    sock, peer = relayed(link)
    yield "bytes", digest(read(sock, UNREAD))
    peer.call(send_a_pipe)
    yield "here", receive_a_pipe(sock)
    send_a_pipe(sock)
    yield "there", peer.call(receive_a_pipe)


@case()
def relayed_keeps_its_state(link: Link) -> Observations:
    """Copies, flags, time-outs and epoll registrations from before all still hold."""
    sock, peer = link.busy()
    copy, epoll = sock.dup(), watch(sock, EPOLLIN)
    sock.setsockopt(SOL_SOCKET, SO_RCVTIMEO, time_struct(PAUSE))
    copy.set_inheritable(True)
    events(epoll, 0)
    peer.send(pattern(UNREAD))
    escape(sock)
    yield "inheritable", (sock.get_inheritable(), copy.get_inheritable())
    yield "event", events(epoll)
    yield "bytes", (digest(read(copy, 100)), digest(read(sock, UNREAD - 100)))
    yield "idle", (events(epoll, 0), attempt(sock.recv, 1))
    peer.send(b"more")
    yield "later", (events(epoll), copy.recv(10))


def options(sock: Socket) -> object:
    wanted = [(SOL_SOCKET, socket.SO_KEEPALIVE, 4), (SOL_SOCKET, SO_LINGER, 8), (SOL_SOCKET, socket.SO_TYPE, 4),
              (SOL_SOCKET, socket.SO_DOMAIN, 4), (socket.IPPROTO_TCP, socket.TCP_KEEPIDLE, 4)]
    return [attempt(sock.getsockopt, *option) for option in wanted]


@case(over="tcp tcp6 unix")
def relayed_keeps_its_options(link: Link) -> Observations:
    """Options read back as they were set."""
    sock, peer = link.busy()
    sock.setsockopt(SOL_SOCKET, socket.SO_KEEPALIVE, 1)
    sock.setsockopt(SOL_SOCKET, SO_LINGER, pack("ii", 1, 5))
    attempt(sock.setsockopt, socket.IPPROTO_TCP, socket.TCP_KEEPIDLE, 77)
    peer.send(pattern(UNREAD))
    escape(sock)
    yield "options", options(sock)


@case()
def relayed_to_a_forked_holder(link: Link) -> Observations:
    """A forked holder that knew nothing of it gets the unread bytes, and the program has no child but its own."""
    sock, peer = link.busy()
    go_out, go_in = os.pipe()
    peer.send(pattern(UNREAD))
    pid = fork(lambda: (os.read(go_out, 1), sock.sendall(read(sock, UNREAD))))
    escape(sock)
    os.write(go_in, b"x")
    yield "echoed", (digest(peer.read(UNREAD)), reap(pid))
    yield "talks", talk(sock, peer)
    before_ending(sock, peer)
    peer.kill()
    yield "children", attempt(os.wait)


@case(also_unread=True)
def reset_then_handed_over(link: Link, unread: bytes) -> Observations:
    """A socket handed over after the peer was killed with our bytes unread gives its bytes, and then the reset."""
    sock, peer = link.busy()
    peer.send(unread)
    before_ending(sock, peer)
    sock.sendall(b"never read")
    peer.kill()
    once(sock, POLLHUP)
    escape(sock)
    stream = open_stream(sock)
    yield "bytes", digest(bytes(int(c("fgetc", stream)) for _ in unread))
    yield "then", (c("fgetc", stream), c("ferror", stream), sock.recv(1))
