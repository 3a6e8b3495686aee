"""Calls that reach libc's functions by another way than their exported names."""

import ctypes
import os
import shutil
from collections.abc import Callable
from ctypes import CDLL, byref, c_void_p, create_string_buffer
from select import POLLIN
from socket import MSG_DONTWAIT
from struct import pack, unpack

from harness import (TIMEOUT, Link, Observations, Socket, attempt, c, case, digest, libc, native, open_stream, read,
                     talk)
from last_proof import before_ending


def by_handle(_link: Link, fd: int) -> object:
    return CDLL("libc.so.6").write(fd, b"between", 7)


def by_alias(_link: Link, fd: int) -> object:
    return c("write", c("__dup2", fd, 100), b"between", 7), c("close", 100)


def by_backtrace(_link: Link, fd: int) -> object:
    libc.backtrace_symbols_fd(byref(c_void_p(0x1234)), 1, fd)
    return None


def under_a_stream(opener: str, *arguments: bytes) -> Callable[[Link, int], object]:
    def write(_link: Link, fd: int) -> object:
        getattr(libc, opener).restype = c_void_p
        stream = c_void_p(getattr(libc, opener)(*arguments))
        os.dup2(fd, int(c("fileno", stream)), inheritable=False)
        return c("fputs", b"between", stream), c("fflush", stream)

    return write


def deeply_bound(link: Link) -> CDLL:
    """A copy of the suite's library that prefers libc's names to all others, as PHP's extensions do."""
    return CDLL(shutil.copy(native("library.so"), link.path()), os.RTLD_NOW | os.RTLD_DEEPBIND)


@case(each={"handle": by_handle, "alias": by_alias, "backtrace": by_backtrace, "tmpfile": under_a_stream("tmpfile"),
            "popen": under_a_stream("popen", b"true", b"we"),
            "uncancellable_stream": under_a_stream("fopen", b"/dev/null", b"wc")})
def write_by(link: Link, write: Callable[[Link, int], object]) -> Observations:
    """The write takes its place between two ordinary ones."""
    sock, peer = link.busy()
    sock.sendall(b"<")
    yield "result", write(link, sock.fileno())
    sock.sendall(b">")
    yield "peer reads", peer.read(9)
    yield "the rest", peer.call(Socket.recv, 100, MSG_DONTWAIT)


@case(also_unread=True)
def read_by_handle(link: Link, unread: bytes) -> Observations:
    """poll and read from libc's own handle find the bytes."""
    sock, peer = link.busy()
    handle, entry = CDLL("libc.so.6"), create_string_buffer(pack("ihh", sock.fileno(), POLLIN, 0))
    peer.send(b"!" + unread)
    yield "poll", (handle.poll(entry, 1, int(TIMEOUT * 1000)), unpack("6xhx", entry.raw))
    buffer = create_string_buffer(1)
    yield "read", (handle.read(sock.fileno(), buffer, 1), buffer.raw, digest(read(sock, len(unread))))


@case()
def deep_binding(link: Link) -> Observations:
    """A library opened with RTLD_DEEPBIND writes, waits in select and reads, between the program's own calls."""
    sock, peer = link.busy()
    plugin = deeply_bound(link)
    with peer.soon(echo_once):
        yield "reply", plugin.ask_and_select(sock.fileno(), ord("?"))
    yield "talks", talk(sock, peer)


def echo_once(sock: Socket) -> None:
    sock.sendall(sock.recv(1))


def close_by_handle(sock: Socket) -> None:
    CDLL("libc.so.6").close(sock.detach())


def close_by_alias(sock: Socket) -> None:
    c("_IO_fclose", open_stream(sock))
    sock.detach()


@case(each={"handle": close_by_handle, "alias": close_by_alias})
def file_after_a_close_by(link: Link, close: Callable[[Socket], None]) -> Observations:
    """A file that gets the socket's number keeps its bytes, and the old peer sees only the end of the stream."""
    sock, peer = link.busy()
    number = sock.fileno()
    before_ending(sock, peer)
    close(sock)
    files = [c("mkstemp", create_string_buffer(f"{link.path()}XXXXXX".encode())) for _ in range(number)]
    yield "written", (number in files, os.write(number, b"private"), attempt(os.pread, number, 10, 0))
    yield "peer reads", peer.read()


def shout(sock: Socket) -> object:
    for fd in (0, 1):
        os.dup2(sock.fileno(), fd)
    stdin, stdout = (c_void_p.in_dll(libc, name) for name in ("stdin", "stdout"))
    line = ctypes.create_string_buffer(20)
    c("fgets", line, len(line), stdin)
    return c("fputs", line.value.upper(), stdout) != "EOF", c("fflush", stdout)


@case()
def standard_input_and_output(link: Link) -> Observations:
    """After dup2 onto 0 and 1, stdin and stdout use the socket."""
    sock, peer = link.busy()
    sock.sendall(b"quiet\n")
    yield "calls", peer.call(shout)
    yield "answer", read(sock, 6)
