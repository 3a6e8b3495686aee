"""The last proof of promotion: at the end of a case, and just before the case ends a connection itself.

A case that passes on the kernel's own path says nothing about the rings. So every connection is probed again, as in
the warm-up but with no new warm-up, at the last moment that its state allows.
"""

import os
import select
import sys
import termios
from contextlib import suppress
from ctypes import byref, c_int
from socket import MSG_DONTWAIT

import demotions
import harness
from harness import Peer, Socket, attempt, caller, library, probe, queued, ready, say

LAST_ROUTE = "last route: "
KERNEL, RING = "kernel", "bypassed"
MARKER = b"\xff the end of what the case left unread \xff"

proved: list[Peer | Socket] = []  # the far ends of the connections that before_ending() has seen


def main() -> None:
    """Run a case, then probe each direction that it left open."""
    harness.CONNECTIONS = {}
    harness.main()
    for far, near in harness.CONNECTIONS.items():
        if not probe_open_directions(near, far) and far not in proved:
            sys.exit("the case ended a connection, or left its peer at work, with no call of before_ending()")


def before_ending(near: Socket, far: Peer | Socket, has_spilled: bool = False) -> None:
    """Prove promotion before a close, shutdown or kill, and leave unread bytes as they are.

    No thread may be inside a call on the connection, and the peer must have no order outstanding. If the case
    `has_spilled`, the unread bytes of both directions may rightly be in the kernel.
    """
    proved.append(far)
    if not any(receiver(queued) for _, _, receiver in directions(near, far)):
        warm_up_again(near, far)
    in_kernel, by_unread_bytes = {}, []
    for name, sender, receiver in directions(near, far):
        if unread := receiver(queued):
            in_kernel[name] = receiver(queued_in_kernel) >= unread
            by_unread_bytes.append(name)
        else:
            in_kernel[name] = probe(sender, receiver)
    for name, finding in in_kernel.items():
        # A promoted connection too sends the odd write through the kernel, so unread bytes there prove little.
        if not (finding and name in by_unread_bytes) or (all(in_kernel.values()) and not has_spilled):
            report(name, finding)


def probe_open_directions(near: Socket, far: Peer | Socket) -> bool:
    """Discard unread bytes and probe. Gives whether both directions were still open."""
    if near.fileno() < 0 or not is_available(far):
        return False
    still_open = [(name, sender, receiver) for name, sender, receiver in directions(near, far)
                  if not sender(ready, 0) and not receiver(ready, select.POLLRDHUP)]
    for name, sender, receiver in still_open:
        receiver(discard_queued)
        sender(Socket.sendall, MARKER)
        receiver(discard_through_marker)
    if len(still_open) == 2:
        warm_up_again(near, far)
    for name, sender, receiver in still_open:
        report(name, probe(sender, receiver))
    return len(still_open) == 2


def warm_up_again(near: Socket, far: Peer | Socket) -> None:
    """Let a connection that has changed hands be promoted afresh. Between hosts, a write that failed needs that too."""
    if harness.FAR_HOST in os.environ and isinstance(far, Peer):
        # The first warm-up may have been a child's, whose findings this process does not have.
        was_promoted = harness.BYPASSED in harness.FINDINGS or demotions.is_afresh(*sys.argv[2:4])
        is_due = was_promoted and not demotions.reason(sys.argv[2], sys.argv[3], True)
        if is_due and (probe(caller(near), far.call) or probe(far.call, caller(near))):
            for _ in range(harness.PARTS):
                with far.soon(converse, False, delay=0):
                    caller(near)(converse, True)
    elif demotions.is_afresh(*sys.argv[2:4]):
        for _, sender, receiver in directions(near, far) * (harness.ROUND_TRIPS // 8):
            sender(Socket.sendall, b"w")
            receiver(harness.receive_some, 1)


def converse(sock: Socket, speaks_first: bool) -> None:
    for _ in range(harness.ROUND_TRIPS // harness.PARTS):
        if not speaks_first:
            harness.receive_some(sock, 1)
        sock.sendall(b"w")
        if speaks_first:
            harness.receive_some(sock, 1)


def directions(near: Socket, far: Peer | Socket) -> list[tuple[str, harness.Caller, harness.Caller]]:
    return [("outward", caller(near), caller(far)), ("inward", caller(far), caller(near))]


def report(direction: str, in_kernel: bool) -> None:
    say(f"{LAST_ROUTE}{direction} {KERNEL if in_kernel else RING}")


def is_available(end: Peer | Socket) -> bool:
    """Whether an end still has its socket, and can take an order."""
    if isinstance(end, Socket):
        return end.fileno() >= 0
    with suppress(ChildProcessError):
        alive = os.waitid(os.P_PID, end.pid, os.WEXITED | os.WNOHANG | os.WNOWAIT) is None
        return alive and not end.at_work and end.call(Socket.fileno) >= 0
    return False


def queued_in_kernel(sock: Socket) -> int:
    count = c_int()
    assert library().raw_ioctl(sock.fileno(), termios.FIONREAD, byref(count)) == 0
    return count.value


def discard_queued(sock: Socket) -> None:
    while isinstance(piece := attempt(sock.recv, 1 << 20, MSG_DONTWAIT), bytes) and piece:
        pass


def discard_through_marker(sock: Socket) -> None:
    """Bytes that were still in the sender's buffer come before the marker."""
    tail = b""
    while tail != MARKER:
        tail = (tail + harness.receive_some(sock, 1 << 20))[-len(MARKER):]
