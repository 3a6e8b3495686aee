"""Threads that copy, close, register and fork while others talk."""

import subprocess
from ctypes import c_int, c_long
from select import EPOLLET, EPOLLIN, EPOLLONESHOT

from harness import (Link, Observations, case, digest, echo, fork, library, native, read, reap, talk, warm_up_pair,
                     watch)
from last_proof import before_ending

TRIPS = 1000


@case(each={name: f"race_{name}_with_close" for name in ("dup", "epoll_ctl", "fork")})
def close_races(link: Link, function: str) -> Observations:
    """A call on a copy that is being closed finds the socket or nothing, and the stream is none the worse."""
    sock, peer = link.busy()
    with peer.soon(echo, TRIPS, delay=0):
        yield "faults", getattr(library(), function)(sock.fileno(), TRIPS)
    if function == "race_epoll_ctl_with_close":
        with sock.dup() as copy:  # one outcome of the race, made certain, because it decides who carries the connection
            epoll = watch(copy, EPOLLIN)
        epoll.close()
    yield "talks", talk(sock, peer)
    before_ending(sock, peer)
    sock.close()
    yield "end", peer.read()


@case(each={"level": 0, "edge": EPOLLET, "one_shot": EPOLLONESHOT})
def epoll_stress(link: Link, mode: int) -> Observations:
    """Threads that share a set serve several clients at once, through their promotion, and lose no wake-up."""
    pairs = [link.pair() for _ in range(4)]
    numbers = (c_int * 8)(*(end.fileno() for pair in pairs for end in pair))
    yield "faults", library().stress_epoll(numbers, len(pairs), c_long(mode), 2 * TRIPS)
    warm_up_pair(*pairs[0])


@case(also_unread=True)
def fork_handlers_use_the_socket(link: Link, unread: bytes) -> Observations:
    """The program's own fork handlers may copy, poll, write to, open and close sockets."""
    sock, peer = link.busy()
    peer.send(unread)
    library().talk_in_fork_handlers(sock.fileno())
    yield "children", [reap(fork(lambda: None)) for _ in range(2)]
    yield "peer reads", peer.read(6)
    yield "talks", (digest(read(sock, len(unread))), talk(sock, peer))


@case(over="unix", promoted=False)
def earliest_fork_handler(_link: Link) -> Observations:
    """A fork handler that was registered before any preloaded library had started may write to a busy socket."""
    yield "status", subprocess.run([native("dynamic"), "fork"], check=False).returncode
