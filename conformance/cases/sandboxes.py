"""Confined processes: seccomp filters, and peers in namespaces of their own."""

import os
from pathlib import Path

from harness import (Link, Observations, Peer, Socket, accept, c, case, dial, digest, fork, library, needs, pattern,
                     read, reap, talk, warm_up, woken)
from last_proof import before_ending

INSTALLERS = {"prctl": True, "syscall": False}
NEW_USER, NEW_PID, NEW_NET = 0x10000000, 0x20000000, 0x40000000


def carry_on(sock: Socket, peer: Peer) -> Observations:
    yield "talks", talk(sock, peer)
    yield "woken", woken(sock, peer)
    before_ending(sock, peer)
    sock.sendall(pattern(5000))
    sock.close()
    yield "peer reads", digest(peer.read())


@case(each=INSTALLERS, promoted=False)
def seccomp_before_promotion_by(link: Link, by_prctl: bool) -> Observations:
    """A connection gets busy under a filter that kills for calls that the program itself never makes."""
    sock, peer = link.fresh()
    needs("seccomp", library().forbid_unused_calls(by_prctl) == 0)
    warm_up(sock, peer)
    yield from carry_on(sock, peer)


@case(each=INSTALLERS, also_unread=True)
def seccomp_after_promotion_by(link: Link, by_prctl: bool, unread: bytes) -> Observations:
    """A busy connection carries on under a filter that kills for calls that the program itself never makes."""
    sock, peer = link.busy()
    peer.send(unread)
    needs("seccomp", library().forbid_unused_calls(by_prctl) == 0)
    yield "unread", digest(read(sock, len(unread)))
    yield from carry_on(sock, peer)


def unshare(namespaces: int, own_uid_as: int | None) -> None:
    """Move to a new user namespace and these others. A new pid namespace is for children, so go on as one."""
    uid = os.getuid()
    if c("unshare", NEW_USER | namespaces) != 0:
        os._exit(1)
    if own_uid_as is not None:
        Path("/proc/self/uid_map").write_text(f"{own_uid_as} {uid} 1")
    if namespaces & NEW_PID and (pid := os.fork()):
        os._exit(reap(pid))


def with_a_peer_in(link: Link, namespaces: int, own_uid_as: int | None) -> Observations:
    needs("user namespaces", reap(fork(lambda: unshare(namespaces, own_uid_as))) == 0)
    listener = link.listen()

    def connect() -> Socket:
        unshare(namespaces, own_uid_as)
        return dial(listener.family, listener.getsockname())

    peer = Peer.holding(connect)
    sock = accept(listener)
    warm_up(sock, peer)
    yield "peer is", peer.call(identity)
    yield from carry_on(sock, peer)


def identity(_sock: Socket) -> str:
    return f"user {os.getuid()}{', process 1' * (os.getpid() == 1)}"


@case(each={"user_namespace": 0, "pid_namespace": NEW_PID})
def peer_in_a(link: Link, namespaces: int) -> Observations:
    """A peer that knows our user under another number, and perhaps cannot see our process, is promoted."""
    yield from with_a_peer_in(link, namespaces, own_uid_as=1234)


@case(promoted=False)
def peer_without_a_user_map(link: Link) -> Observations:
    """A peer to whom all users look alike still has a working connection."""
    yield from with_a_peer_in(link, 0, own_uid_as=None)


@case(over="unix", promoted=False)
def peer_in_a_network_namespace(link: Link) -> Observations:
    """A peer that shares the socket's path but no abstract names still has a working connection."""
    yield from with_a_peer_in(link, NEW_NET, own_uid_as=0)
