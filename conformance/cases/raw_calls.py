"""Arguments that libc's own functions hide or never pass, and that the kernel checks or writes back."""

from ctypes import addressof, create_string_buffer
from select import EPOLLIN, POLLIN
from socket import IPPROTO_TCP, MSG_DONTWAIT
from struct import pack, unpack

from harness import Link, Observations, Socket, attempt, c, case, time_struct, watch

SYS_POLL, SYS_SELECT, SYS_PSELECT6, SYS_PPOLL, SYS_EPOLL_PWAIT, SYS_EPOLL_PWAIT2 = 7, 23, 270, 271, 281, 441
MSG_CMSG_COMPAT = -1 << 31
TCP_ZEROCOPY_RECEIVE = 35
UNMAPPED = 1 << 44


def entry(sock: Socket) -> object:
    return create_string_buffer(pack("ihh", sock.fileno(), POLLIN, 0))


def bits(sock: Socket) -> tuple[object, ...]:
    return sock.fileno() + 1, create_string_buffer((1 << sock.fileno()).to_bytes(128, "little")), None, None


@case()
def raw_waits_write_back_the_time_left(link: Link) -> Observations:
    """ppoll, pselect6 and select leave in their time-out what they did not use."""
    sock, peer = link.busy()
    waits = {"ppoll": (10**9, lambda left: c("syscall", SYS_PPOLL, entry(sock), 1, left, None, 8)),
             "pselect6": (10**9, lambda left: c("syscall", SYS_PSELECT6, *bits(sock), left, None)),
             "select": (10**6, lambda left: c("syscall", SYS_SELECT, *bits(sock), left))}
    for name, (per_second, wait) in waits.items():
        left = create_string_buffer(time_struct(0.01, per_second), 16)
        yield f"{name} expires", (wait(left), unpack("ll", left))
        left = create_string_buffer(time_struct(100, per_second), 16)
        with peer.soon(Socket.sendall, b"x"):
            yield f"{name} is woken", (wait(left), 90 <= unpack("ll", left)[0] < 100, sock.recv(1))


@case()
def raw_waits_check_their_arguments(link: Link) -> Observations:
    """A mask must have the kernel's size, a bad time-out fails, and the upper half of poll's count is ignored."""
    sock, peer = link.busy()
    epoll, mask, events = watch(sock, EPOLLIN), create_string_buffer(128), create_string_buffer(12)
    epoll.poll(0)
    peer.send(b"x")
    for address, size in (addressof(mask), 8), (addressof(mask), 3), (addressof(mask), 128), (0, 3), (UNMAPPED, 8):
        yield f"size {size}", [c("syscall", SYS_PPOLL, entry(sock), 1, None, address, size),
                               c("syscall", SYS_PSELECT6, *bits(sock), None, pack("NN", address, size)),
                               c("syscall", SYS_EPOLL_PWAIT, epoll.fileno(), events, 1, -1, address, size),
                               c("syscall", SYS_EPOLL_PWAIT2, epoll.fileno(), events, 1, None, address, size)]
    yield "bad pointers", [c("syscall", SYS_PPOLL, entry(sock), 1, UNMAPPED, None, 8),
                           c("syscall", SYS_PSELECT6, *bits(sock), UNMAPPED, None),
                           c("syscall", SYS_PSELECT6, *bits(sock), None, UNMAPPED),
                           c("syscall", SYS_SELECT, *bits(sock), UNMAPPED),
                           c("syscall", SYS_EPOLL_PWAIT2, epoll.fileno(), events, 1, UNMAPPED, None, 8)]
    yield "wide count", c("syscall", SYS_POLL, entry(sock), 1 << 32 | 1, 0)


@case()
def messages_that_the_kernel_refuses(link: Link) -> Observations:
    """The kernel's own flag, or an address of negative length, fails a message's call before it moves a byte."""
    sock, peer = link.busy()
    peer.send(b"xy")
    byte = create_string_buffer(128)
    part = create_string_buffer(pack("PN", addressof(byte), 1))

    def message(name: int = 0, length: int = 0) -> object:
        return create_string_buffer(pack("PiPNPNi12x", name, length, addressof(part), 1, 0, 0, 0))

    yield "flag", [attempt(sock.recvmsg, 1, 0, MSG_CMSG_COMPAT), attempt(sock.sendmsg, [b"z"], [], MSG_CMSG_COMPAT),
                   c("recvmmsg", sock.fileno(), message(), 1, MSG_CMSG_COMPAT, None),
                   c("sendmmsg", sock.fileno(), message(), 1, MSG_CMSG_COMPAT)]
    yield "length", [c(call, sock.fileno(), message(addressof(byte), -1), 0) for call in ("recvmsg", "sendmsg")]
    yield "recv ignores the flag", attempt(sock.recv, 1, MSG_CMSG_COMPAT)
    yield "left", (sock.recv(10), peer.call(Socket.recv, 1, MSG_DONTWAIT))


@case(over="tcp")
def read_by_getsockopt(link: Link) -> Observations:
    """TCP_ZEROCOPY_RECEIVE copies a short message to the buffer that it is given."""
    sock, peer = link.busy()
    peer.send(b"hello")
    copy, size = create_string_buffer(16), create_string_buffer(pack("I", 64), 4)
    request = create_string_buffer(pack("24xQi", addressof(copy), len(copy)), 64)
    yield "call", (c("getsockopt", sock.fileno(), IPPROTO_TCP, TCP_ZEROCOPY_RECEIVE, request, size), copy.value)
